// The first pass of a covariance: each variable's weighted mean, in double precision, and the
// degrees of freedom. Blocks sum splits of the observations, and then a warp folds each variable's.
#include "covariance.cuh"

// As in `covariance.py`.
enum Verdict : i32 { fine, no_freedom, negative_frequency, negative_importance, zero_total };

template <typename Wide>
struct Sums {
  Wide weighted;
  double weights, weighted_importances;
  u32 negative_frequencies, negative_importances;

  INLINE Sums operator+(const Sums& other) const {
    return {weighted + other.weighted, weights + other.weights,
            weighted_importances + other.weighted_importances,
            negative_frequencies | other.negative_frequencies,
            negative_importances | other.negative_importances};
  }
};

// A block takes `lanes` neighbouring variables, which is a power of two.
template <int THREADS, typename Wide, typename In, typename Frequencies, typename Importances>
__global__ void __launch_bounds__(THREADS)
    sum_splits(In in, Frequencies frequencies, Importances importances, Sizes sizes, u32 lanes,
               Sums<Wide>* partial) {
  const Weights<Frequencies, Importances> weights = {frequencies, importances};
  __shared__ Sums<Wide> shared_sums[THREADS];
  const u64 split = blockIdx.x % sizes.splits;
  const u64 variable = blockIdx.x / sizes.splits * lanes + threadIdx.x % lanes;
  const u64 start = split * sizes.per_split, step = THREADS / lanes;
  const u64 end = sizes.end_of(split);

  Sums<Wide> sums = {};
  if (variable < sizes.variables) {
#pragma unroll 8
    for (u64 at = start + threadIdx.x / lanes; at < end; at += step) {
      const double weight = weights.of(at), importance = weights.importance(at);
      sums = sums + Sums<Wide>{scaled(convert<Wide>(in.read({variable, at})), weight), weight,
                               weight * importance, weights.frequency(at) < 0, !(importance >= 0)};
    }
  }
  for (u32 half = THREADS / 2; half >= lanes; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shared_sums[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x < half) sums = sums + shared_sums[threadIdx.x + half];
  }
  if (threadIdx.x < lanes && variable < sizes.variables) {
    partial[variable * sizes.splits + split] = sums;
  }
}

// `verdict` is null where there are no weights to judge.
template <typename Wide>
__global__ void __launch_bounds__(WARP)
    fold_means(const Sums<Wide>* partial, u64 splits, double correction, Wide* means,
               double* freedom, Verdict* verdict) {
  Sums<Wide> sums = {};
  for (u64 split = lane_id(); split < splits; split += WARP) {
    sums = sums + partial[blockIdx.x * splits + split];
  }
  sums = warp_reduce<Sum>(sums);
  if (lane_id()) return;
  means[blockIdx.x] = divided(sums.weighted, sums.weights);
  if (blockIdx.x) return;

  const double importance = sums.weights ? sums.weighted_importances / sums.weights : 1;
  const double left = sums.weights - correction * importance;
  *freedom = left <= 0 ? 0 : left;
  if (!verdict) return;
  *verdict = sums.negative_frequencies   ? negative_frequency
             : sums.negative_importances ? negative_importance
             : sums.weights == 0         ? zero_total
             : left <= 0                 ? no_freedom
                                         : fine;
}
