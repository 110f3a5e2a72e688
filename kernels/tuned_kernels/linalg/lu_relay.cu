// p a = l u with partial pivoting, with a task for each strip of columns.
//
// No row moves. Each has a place, which is where the swaps so far would have put it. A row of u is
// written as soon as it is known, and the registers that held it are never used again. Once all
// places are final, a further task for each panel writes its part of l.
#include "failures.cuh"
#include "pivoting.cuh"
#include "strip.cuh"

template <typename T, int WIDTH>
class Elimination {
  using Held = Strip<T, WIDTH>;
  using Row = typename Held::Row;
  using Column = typename Held::Column;
  using Size = decltype(pivot_size(T{}));
  static constexpr int HEIGHT = Held::HEIGHT, NOWHERE = 0x7fffffff;

 public:
  Held strip;
  Array<int, HEIGHT> places;  // Negative for a row past the matrix's last.

  INLINE void read_places(const int* noted) {
    places = unrolled<HEIGHT>([&](int r) { return noted[Held::row(r)]; });
  }

  INLINE void write_places(int* noted) const {
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) noted[Held::row(r)] = places[r];
  }

  // Takes in the fetched panel, whose pivots have the places from `top` on, and writes those rows
  // of the strip to `u`. Later panels may have changed `places`, but only those after the pivots'.
  INLINE void take_in(int top, const Matrix<T>& u) {
    __shared__ Row shared_rows[WIDTH];
    __shared__ int shared_sources[WIDTH];
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) {
      if (const u32 k = places[r] - top; k < WIDTH) {
        shared_rows[k] = strip.rows[r];
        shared_sources[k] = Held::slot(r);
      }
    }
    await_staged();
    if (const int j = threadIdx.x; j < WIDTH) {
      T solved[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        const int source = i < u.rows ? shared_sources[i] : 0;
        solved[i] = shared_rows[i][j];
#pragma unroll
        for (int k = 0; k < i; ++k)
          solved[i] -= Held::fetched()[source + k * Held::BAND] * solved[k];
      }
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) shared_rows[i][j] = solved[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int e = threadIdx.x; e < WIDTH * WIDTH; e += blockDim.x) {
      const int i = e % WIDTH, j = e / WIDTH;
      if (i < u.rows && j < u.columns) u(i, j) = shared_rows[i][j];
    }
    strip.subtract(shared_rows);
  }

  // Makes the panel whose pivots have the places from `top` on, and writes those rows of the strip
  // to `u`. A pivot is at most `reach` places below the diagonal.
  INLINE void factor(int top, u32 reach, T* panel, const Matrix<T>& u, const Matrix<int>& pivots) {
    __shared__ Row shared_rows[WIDTH];
    __shared__ int shared_pivots[WIDTH];
#pragma unroll 1
    for (u32 n = 0; n < smaller(WIDTH, pivots.rows); ++n) {
      const auto [chosen, pivotal] = choose(top + n, reach);
      const Column multipliers = over_pivot((*pivotal)[0]);
      strip.advance(multipliers, *pivotal);
      Held::write(panel, n, multipliers);
      if (threadIdx.x < WIDTH) shared_rows[n][threadIdx.x] = (*pivotal)[threadIdx.x];
      if (threadIdx.x == 0) shared_pivots[n] = chosen;
    }
    __syncthreads();
#pragma unroll 1
    for (int e = threadIdx.x; e < WIDTH * WIDTH; e += blockDim.x) {
      const int i = e % WIDTH, j = e / WIDTH;
      if (i <= j && i < pivots.rows && j < u.columns) u(i, j) = shared_rows[i][j - i];
      if (j == 0 && i < pivots.rows) pivots(i) = shared_pivots[i] + 1;
    }
  }

 private:
  struct Pivot {
    int place;
    const Row* row;
  };

  // Brings the row with the largest first element to place k.
  INLINE Pivot choose(int k, u32 reach) {
    // Each warp offers its best row, so one barrier is enough. Two sets of offers take turns.
    __shared__ Row shared_rows[2][MOST_WARPS];
    __shared__ Size shared_sizes[2][MOST_WARPS];
    __shared__ int shared_places[2][MOST_WARPS];
    const int turn = k & 1;
    Size best = -1;
    const auto sizes = unrolled<HEIGHT>([&](int r) {
      const Size size = u32(places[r] - k) <= reach ? pivot_size(strip.rows[r][0]) : -1;
      best = larger(best, size);
      return size;
    });
    best = warp_largest(best);
    int first = NOWHERE;
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) first = sizes[r] == best ? smaller(first, places[r]) : first;
    first = warp_least(best < 0 ? NOWHERE : first);
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) {
      if (places[r] == first) shared_rows[turn][warp_id()] = strip.rows[r];
    }
    if (lane_id() == 0)
      shared_sizes[turn][warp_id()] = best, shared_places[turn][warp_id()] = first;
    __syncthreads();

    const int warp = smaller(lane_id(), blockDim.x / WARP - 1);
    const Size size = shared_sizes[turn][warp];
    const int offer = shared_places[turn][warp] * u32(WARP) + warp;
    const u32 won = warp_least(size == warp_largest(size) ? offer : NOWHERE), chosen = won / WARP;
#pragma unroll
    for (int& place : places.items) place = place == chosen ? k : place == k ? chosen : place;
    return {int(chosen), &shared_rows[turn][won % WARP]};
  }

  // A quotient that is exact must come out so, or equal rows would not cancel.
  INLINE Column over_pivot(T pivot) const {
    if (const T size = M::fabs(pivot); size > T(0x1p-100) && size < T(0x1p100)) {
      const T reciprocal = 1 / pivot;
      return unrolled<HEIGHT>([&](int r) {
        const T element = strip.rows[r][0], rough = element * reciprocal;
        return fma(fma(-rough, pivot, element), reciprocal, rough);
      });
    }
    return unrolled<HEIGHT>([&](int r) { return strip.rows[r][0] / (pivot == 0 ? 1 : pivot); });
  }
};

// `orders` gets the row of a that has come to each place.
template <typename T, int WIDTH, int RANK>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    lu_relay(Relay<RANK> relay, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> factors,
             Batch<int, RANK> swaps, Batch<int, RANK> orders, Batch<T, RANK> determinants,
             Batch<T, RANK> logarithms, Batch<T, RANK> all_panels, Batch<int, RANK> all_places,
             u32 may_swap) {
  using Held = Strip<T, WIDTH>;
  const auto& ticket = relay.draw();
  const auto& at = ticket.at;
  const auto lu = factors[at], panels = all_panels[at];
  const auto pivots = swaps[at];
  int* const noted = all_places[at].data;
  const int strips = ceil_div(lu.columns, WIDTH), links = ceil_div(pivots.rows, WIDTH);
  Progress progress = relay.progress(ticket.matrix);
  Elimination<T, WIDTH> work;

  if (const int own = ticket.task, left = own * WIDTH; own < strips) {
    work.strip.load(as[at].from(0, left));
    work.places =
        unrolled<Held::HEIGHT>([&](int r) { return Held::row(r) < lu.rows ? Held::row(r) : -1; });
#pragma unroll 1
    for (int link = 0; link < smaller(own, links); ++link) {
      progress.await(link + 1);
      work.read_places(noted);
      Held::fetch(&panels(0, link));
      work.take_in(link * WIDTH, lu.from(link * WIDTH, left));
    }
    if (own >= links) return;
    work.factor(left, may_swap ? lu.rows : 0, &panels(0, own), lu.from(left, left),
                pivots.from(left, 0));
    work.write_places(noted);
    return progress.announce(own + 1);
  }

  const int left = (ticket.task - strips) * WIDTH;
  progress.await(links);
  work.read_places(noted);
#pragma unroll 1
  for (int k = left; k < smaller(left + WIDTH, pivots.rows); ++k) {
    const auto column = Held::read(&panels(0, left / WIDTH), k - left);
#pragma unroll
    for (int r = 0; r < Held::HEIGHT; ++r) {
      if (work.places[r] > k) lu(work.places[r], k) = column[r];
    }
  }
  if (left) return;

  const auto sources = orders[at];
#pragma unroll
  for (int r = 0; r < Held::HEIGHT; ++r) {
    if (sources.data && work.places[r] >= 0) sources(work.places[r]) = Held::row(r);
  }
  T* const signed_pivots = dynamic_shared<T>();
#pragma unroll 1
  for (int k = threadIdx.x; k < pivots.rows; k += blockDim.x) {
    if (lu(k, k) == 0) report(at, k);
    signed_pivots[k] = pivots(k) == k + 1 ? lu(k, k) : -lu(k, k);
  }
  __syncthreads();
  if (threadIdx.x || !determinants.first.data) return;
  Determinant<T> product;
#pragma unroll 4
  for (int k = 0; k < pivots.rows; ++k) product.include(signed_pivots[k], false);
  product.write(determinants[at], logarithms[at]);
}
