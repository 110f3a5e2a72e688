// A `RowTensor` whose values are stored less 1. The sum is found in T, as a half type would round
// a small value's digits away. The file follows `window.cuh`.
template <typename View, typename T>
struct PlusOne {
  using Element = typename View::Element;

  struct Row : View::Row {
    static INLINE T resolve(Element stored) { return convert<T>(View::Row::resolve(stored)) + 1; }
  };

  View view;

  template <typename Position>
  INLINE Row row(const Position& at) const {
    return {view.row(at)};
  }
};
