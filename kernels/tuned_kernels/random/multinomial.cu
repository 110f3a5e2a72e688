// Drawing categories by their weights, with replacement. A row's categories are dealt out to
// leaves, as cards are, so that neighbouring threads read neighbouring weights. One pass adds up
// each leaf. Once those totals have been scanned, a draw finds its leaf by bisection, and reads
// only that leaf's weights. So a few draws cost one read of the weights, and write next to nothing.
#include "domains.cuh"
#include "layout.cuh"
#include "noise.cuh"

// Dimension 0 of `leaves` runs along a row. A thread adds up one leaf.
template <typename Weights>
__global__ void __launch_bounds__(256)
    total_leaves(Shape<u64, 2> leaves, u64 width, double* totals, Weights weights, Bounds fault) {
  constexpr int IN_FLIGHT = 8;
  const u64 flat = u64(blockIdx.x) * blockDim.x + threadIdx.x, step = leaves.sizes[0].value;
  if (flat >= leaves.count) return;
  const auto leaf = leaves.unravel(flat);
  double total = 0;
  for (u64 first = leaf[0]; first < width; first += step * IN_FLIGHT) {
    const auto loaded = unrolled<IN_FLIGHT>([&](int i) {
      const u64 column = first + step * i;
      return column < width ? weights.read({column, leaf[1]}) : typename Weights::Element{};
    });
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      total += checked<Domain::not_negative>(convert<double>(loaded[i]), fault);
    }
  }
  totals[flat] = total;
}

// A thread makes one draw. `running` holds each row's inclusive scan of its leaves' totals.
template <typename Weights>
__global__ void __launch_bounds__(256)
    pick_categories(Seed seed, Shape<u64, 2> draws, u64 width, u64 leaves, Tensor<i64, u64, 2> out,
                    Weights weights, const double* running, Bounds fault) {
  const u64 flat = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (flat >= draws.count) return;
  const auto position = draws.unravel(flat);
  const auto weight = [&](u64 column) {
    return convert<double>(weights.read({column, position[1]}));
  };
  running += position[1] * leaves;
  const double total = checked<Domain::positive>(running[leaves - 1], fault);

  Stream stream = seed.open().other(flat);
  u64 picked = 0;
  // The scan's rounding may give an empty leaf a sliver of the total. Then the draw starts again.
  for (int attempt = 0; attempt < 8 && total > 0; ++attempt) {
    const auto words = stream.next<u64>();
    const double target = uniform(words[0]) * total;
    u64 leaf = 0;
    for (u64 last = leaves - 1; leaf < last;) {
      const u64 middle = leaf + (last - leaf) / 2;
      if (running[middle] > target) {
        last = middle;
      } else {
        leaf = middle + 1;
      }
    }
    double in_leaf = 0;
#pragma unroll 8
    for (u64 column = leaf; column < width; column += leaves) in_leaf += weight(column);
    double left = uniform(words[1]) * in_leaf;
#pragma unroll 8
    for (u64 column = leaf; column < width; column += leaves) {
      const double own = weight(column);
      if (own > 0 && left >= 0) picked = column;
      left -= own;
    }
    if (in_leaf > 0) break;
  }
  *out.address(position) = picked;
}
