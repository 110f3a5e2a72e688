// Counts the elements in each of several equal bins. As in `bincount`, a few blocks for each
// multiprocessor stride over the input, and keep private bins in shared memory where those fit.
// Counts are integers until the end, so they are exact and repeat.
#include "../indexing/bins.cuh"

// Any layout, as the vector that `for_each_element` takes.
template <typename Dims, typename In>
struct Flattened {
  Dims shape;
  In tensor;

  static INLINE auto resolve(typename In::Element element) { return In::resolve(element); }
  INLINE auto address(const Array<u64, 1>& at) const {
    return tensor.address(shape.unravel(at[0]));
  }
  INLINE auto read(const Array<u64, 1>& at) const { return resolve(*address(at)); }
};

// PyTorch's formula, operation for operation, so that an element at an edge falls the same way.
template <typename T>
struct Binning {
  T low, high, bins, scale = 1;

  INLINE Binning(T low, T high, u64 count) : low(low), high(high), bins(count) {
    // Where that would overflow, a power of two brings it into range and changes no rounding.
    const T largest = (high - low) * bins;
    if (largest - largest != 0) scale = T(0x1p-66);
  }

  INLINE u64 bin(T value) const {
    return (value * scale - low * scale) * bins / (high * scale - low * scale);
  }
};

// For integers the quotient is exact: an estimate, corrected by comparing 128-bit products.
template <>
struct Binning<i64> {
  i64 low, high;
  u64 bins;
  double bins_per_unit;

  INLINE Binning(i64 low, i64 high, u64 count)
      : low(low), high(high), bins(count), bins_per_unit(double(count) / double(range())) {}

  INLINE u64 range() const { return u64(high) - u64(low); }

  INLINE bool reaches(u64 distance, u64 bin) const {
    const u64 reached = __umul64hi(distance, bins), edge = __umul64hi(bin, range());
    return reached != edge ? reached > edge : distance * bins >= bin * range();
  }

  INLINE u64 bin(i64 value) const {
    const u64 distance = u64(value) - u64(low), estimate = double(distance) * bins_per_unit;
    return estimate + reaches(distance, estimate + 1) - !reaches(distance, estimate);
  }
};

// Calls `visit(bin)` for each element in the range. The last bin includes its upper edge.
template <int THREADS, int PACK, typename T, typename In, typename Visit>
INLINE void for_each_bin(const In& in, T low, T high, u64 bins, Visit visit) {
  const Binning<T> binning(low, high, bins);
  for_each_element<THREADS, PACK>(in, Ones{}, in.shape.count, [&](auto element, u32) {
    const T value = convert<T>(element);
    if (!(value >= low && value <= high)) return;
    const u64 bin = binning.bin(value);
    visit(bin < bins ? bin : bins - 1);
  });
}

template <typename Out, typename Count>
INLINE void write_count(const Out& out, u64 bin, Count count) {
  *out.address({bin}) = Out::resolve(convert<typename Out::Element>(count));
}

// A lone block writes the result itself, and needs no `counts`.
template <int THREADS, int PACK, typename T, typename Count, typename Edge, typename In,
          typename Out>
__global__ void __launch_bounds__(THREADS)
    count_privately(In in, Edge low, Edge high, u64 bins, Count* counts, Out out) {
  u32* shared_bins = zeroed_private_bins<THREADS, u32>(bins);
  for_each_bin<THREADS, PACK, T>(in, low, high, bins,
                                 [&](u32 bin) { atomicAdd(shared_bins + bin, 1u); });
  if (gridDim.x > 1) return flush<THREADS>(shared_bins, bins, counts);
  __syncthreads();
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) write_count(out, bin, shared_bins[bin]);
}

// A thread adds a run of like elements at once, or equal values would queue at one address.
template <int THREADS, int PACK, typename T, typename Count, typename Edge, typename In,
          typename Out>
__global__ void __launch_bounds__(THREADS)
    count_globally(In in, Edge low, Edge high, u64 bins, Count* counts, Out) {
  u64 latest = 0;
  Count run = 0;
  for_each_bin<THREADS, PACK, T>(in, low, high, bins, [&](u64 bin) {
    if (bin != latest && run) atomicAdd(counts + latest, run);
    run = bin == latest ? run + 1 : 1;
    latest = bin;
  });
  if (run) atomicAdd(counts + latest, run);
}

template <int THREADS, typename Count, typename Out>
__global__ void __launch_bounds__(THREADS) write_counts(const Count* counts, u64 bins, Out out) {
  const u64 bin = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (bin < bins) write_count(out, bin, counts[bin]);
}
