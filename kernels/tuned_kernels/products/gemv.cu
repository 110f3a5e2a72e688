// A product whose `a` is a single row. It is a reduction, bound by reading `b` once.
//
// A team of threads shares each result. They read RUN depths at a time where `b` lies that way, and
// else WIDTH neighbouring columns, whose totals a thread then keeps side by side.
#include "../reduce/team.cuh"
#include "sinks.cuh"

// `runs` has the dimensions n / WIDTH and batch. The blocks of a team split the depth.
template <int WIDTH, int RUN, int UNROLL, typename Sizes, typename A, typename B, typename Ring,
          typename Sink, typename Offset = typename Sizes::Offset>
__global__ void __launch_bounds__(512, 2)
    product_with_vector(Team team, Sizes sizes, A a, B b, Ring ring, Sink sink,
                        Shape<Offset, 2> runs) {
  using Value = typename Ring::Value;
  using Totals = Each<Ring, typename Ring::State, WIDTH>;
  const auto place = team.place<Offset>();
  const bool has_run = place.row < runs.count;
  const auto at = runs.unravel(has_run ? place.row : 0);
  const auto vector = a.row(at[1], 0);
  const auto column = b.row(at[1], at[0] * WIDTH);
  const Offset depth = has_run ? sizes.k : 0, step = place.members * RUN;

  auto totals = unrolled<WIDTH>([](int) { return no_terms<Ring>(); });
  const auto read_a = [&](Offset k) { return a.template read<RUN>(vector, a.depth(k)); };
  const auto read_b = [&](Offset k) { return b.template read<WIDTH * RUN>(column, b.depth(k)); };
  const auto add = [&](auto from_a, auto from_b) {
    const auto left = A::template values<Value>(from_a);
    const auto right = B::template values<Value>(from_b);
#pragma unroll
    for (int i = 0; i < WIDTH * RUN; ++i) {
      totals[i / RUN] = Ring::combine(totals[i / RUN], ring.term(left[i % RUN], right[i]));
    }
  };

  Offset k = place.member * RUN;
#pragma unroll 1
  for (; k + (UNROLL - 1) * step < depth; k += UNROLL * step) {
    const auto right = unrolled<UNROLL>([&](int u) { return read_b(k + u * step); });
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) add(read_a(k + u * step), right[u]);
  }
#pragma unroll 2
  for (; k < depth; k += step) add(read_a(k), read_b(k));

  totals = team.total<Totals, false>(totals);
  if (!has_run || !place.leads_block) return;
  sink.store(sizes, Job<Offset>{at[1], place.block}, Offset(0), at[0] * WIDTH, totals);
}
