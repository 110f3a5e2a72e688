// What one thread keeps while it combines the values of one place. Each has `of` a value, can `add`
// a later one of its kind, and gives the `result` of so many values.
//
// A mean or a product may fit its type where a partial result does not. So these keep a wider
// range.
#pragma once

#include "../scan/scaled.cuh"
#include "scatter_values.cuh"

template <typename Combiner, typename Value = typename Combiner::Total>
struct PlainTotal {
  Value total;

  static INLINE PlainTotal of(Value value) { return {value}; }
  INLINE void add(PlainTotal later) { total = Combiner::apply(total, later.total); }
  INLINE Value result(i64) const { return total; }
};

// `shrunk` is the sum over 2^64, which no count of values can overflow. It serves where `sum` has.
template <typename Value>
struct FloatMean {
  static constexpr Value SHRINKING = 0x1p-64;

  Value sum, shrunk;

  static INLINE FloatMean of(Value value) { return {value, value * SHRINKING}; }
  INLINE void add(FloatMean later) { sum += later.sum, shrunk += later.shrunk; }
  INLINE Value result(i64 count) const {
    return sum - sum == 0 ? sum / Value(count) : shrunk / Value(count) / SHRINKING;
  }
};

template <typename Part>
struct FloatMean<Complex<Part>> {
  FloatMean<Part> re, im;

  static INLINE FloatMean of(Complex<Part> value) {
    return {FloatMean<Part>::of(value.re), FloatMean<Part>::of(value.im)};
  }
  INLINE void add(FloatMean later) { re.add(later.re), im.add(later.im); }
  INLINE Complex<Part> result(i64 count) const { return {re.result(count), im.result(count)}; }
};

// The sum is high × 2^32 + low, exactly, for up to 2^32 values. The mean is rounded down.
template <typename Value>
struct IntegerMean {
  i64 high;
  u64 low;

  static INLINE IntegerMean of(i64 value) { return {value >> 32, u32(value)}; }
  INLINE void add(IntegerMean later) { high += later.high, low += later.low; }
  INLINE Value result(i64 count) const {
    const i64 upper = high + i64(low >> 32);
    const i64 quotient = upper / count - (upper % count < 0);
    const u64 rest = u64(upper - quotient * count) << 32 | u32(low);
    return Value((u64(quotient) << 32) + rest / u64(count));
  }
};

template <typename Value>
struct FloatProduct {
  Scaled<Value, i64> product;

  static INLINE FloatProduct of(Value value) { return {split(value, i64(0))}; }
  INLINE void add(FloatProduct later) { product = product * later.product; }
  INLINE Value result(i64) const { return joined(product); }
};

// An item's elements while they are being combined. `Running` is one of the above.
template <typename Running, typename T, typename Total, typename Item>
struct Totals {
  static constexpr int N = sizeof(Item) / sizeof(T);

  Array<Running, N> totals;

  static INLINE Totals of(Item item) { return of(bit_cast<Elements<T, Item>>(item)); }

  template <typename Element>
  static INLINE Totals of(const Array<Element, N>& elements) {
    return {unrolled<N>([&](int i) { return Running::of(convert<Total>(elements[i])); })};
  }

  INLINE void add(const Totals& later) {
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i].add(later.totals[i]);
  }

  INLINE Item result(i64 count) const {
    return bit_cast<Item>(unrolled<N>([&](int i) { return convert<T>(totals[i].result(count)); }));
  }
};
