// Scatters within rows. A block owns one row of the target: it copies the row into shared memory,
// combines all of the row's values into it there, and writes it back in coalesced stores. No atomic
// leaves the multiprocessor. Dimension 0 runs along the values.
#include "scatter_values.cuh"
#include "shared.cuh"

// Plain stores to one place would do no harm, but would hide real races from a race checker.
template <typename Combiner, typename T>
INLINE void combine_staged(T* target, T value) {
  if constexpr (Combiner::RULE != Rule::assign) {
    Combiner::update(target, value);
  } else if constexpr (sizeof(T) >= 4) {
    using Bits = BitsOfSize<sizeof(T)>;
    atomicExch(reinterpret_cast<Bits*>(target), bit_cast<Bits>(value));
  } else {
    atomic_update(target, [&](T) { return value; });
  }
}

// `rows` has size 1 in dimension 0.
template <int THREADS, int UNROLL, typename Combiner, typename Dims, typename Target,
          typename Source, typename Index>
__global__ void __launch_bounds__(THREADS)
    scatter_staged(Dims rows, typename Dims::Offset picks, Target target, Source source,
                   Index lookup) {
  using Offset = typename Dims::Offset;
  using T = typename Combiner::T;
  const auto tile = rows.unravel(blockIdx.x);
  const auto at = [&](Offset pick) {
    auto position = tile;
    position[0] = pick < picks ? pick : picks - 1;
    return position;
  };

  T* const row = reinterpret_cast<T*>(target.address(tile));
  T* const staged = dynamic_shared<T>();
  const u32 size = lookup.bounds.size;
  const Offset step = lookup.step;
  for (u32 i = threadIdx.x; i < size; i += THREADS) stage(staged + i, row + i * step);
  await_staged();

  for (Offset first = threadIdx.x; first < picks; first += THREADS * UNROLL) {
    const auto choices =
        unrolled<UNROLL>([&](int u) { return lookup.choice(at(first + u * THREADS)); });
    const auto items = unrolled<UNROLL>(
        [&](int u) { return source.template item<false>(at(first + u * THREADS)); });
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (first + u * THREADS >= picks) break;
      if (lookup.bounds.contain(choices[u])) {
        combine_staged<Combiner>(staged + u32(choices[u]), bit_cast<T>(items[u]));
      } else {
        lookup.report_if_bad(at(first + u * THREADS));
      }
    }
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < size; i += THREADS) row[i * step] = staged[i];
}
