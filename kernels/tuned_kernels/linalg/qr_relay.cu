// a = q r by Householder's reflectors, with a task for each strip of a and then for each of q.
//
// A panel holds its reflectors' directions v whole, with their zeros and ones. Its couplings are
// vᵀ v with the taus on the diagonal. From those and one product with v, a substitution finds what
// the reflectors would take away one after another.
#include "reflector.cuh"
#include "strip.cuh"

// Each lane gets the warp's total of `values[lane % N]`. It keeps half of its values at each step.
template <int N, typename T>
INLINE T warp_totals(Array<T, N> values) {
#pragma unroll
  for (int step = N / 2; step > 0; step /= 2) {
    const bool is_upper = lane_id() & step;
#pragma unroll
    for (int j = 0; j < step; ++j) {
      const T lower = values[j], upper = values[j + step];
      values[j] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, step);
    }
  }
#pragma unroll
  for (int step = N; step < WARP; step *= 2) values[0] += shuffle_xor(values[0], step);
  return values[0];
}

template <typename T, int WIDTH>
class Reflection {
  using Held = Strip<T, WIDTH>;
  using Row = typename Held::Row;
  using Column = typename Held::Column;
  static constexpr int HEIGHT = Held::HEIGHT;

 public:
  Held strip;

  // Applies a panel's reflectors, from the first to the last or else backwards. They leave the rows
  // before `top` as they are.
  INLINE void take_in(int top, const T* panel, const T* couplings, bool is_backwards) {
    __shared__ Row shared_sums[MOST_WARPS][WIDTH], shared_weights[WIDTH], shared_couplings[WIDTH];
    const int first_warp = top / Held::BAND;
    const bool has_work = warp_id() >= first_warp;
    if (has_work) Held::fetch(panel);
    if (threadIdx.x < WIDTH) {
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) {
        stage(&shared_couplings[k][threadIdx.x], couplings + k * WIDTH + threadIdx.x);
      }
    }
    await_staged();
#pragma unroll 2
    for (int k = 0; k < WIDTH * has_work; ++k) {
      const T sum = warp_totals(products_with(Held::read(Held::fetched(), k)));
      if (lane_id() < WIDTH) shared_sums[warp_id()][k][lane_id()] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int e = threadIdx.x; e < WIDTH * WIDTH; e += blockDim.x) {
      T sum = 0;
#pragma unroll
      for (int warp = 0; warp < MOST_WARPS; ++warp) {
        if (warp >= first_warp && warp < blockDim.x / WARP)
          sum += shared_sums[warp][e / WIDTH][e % WIDTH];
      }
      shared_weights[e / WIDTH][e % WIDTH] = sum;
    }
    __syncthreads();
    if (const int j = threadIdx.x; j < WIDTH) {
      const int flip = is_backwards ? WIDTH - 1 : 0;
      T weights[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        const Row& coupling = shared_couplings[i ^ flip];
        weights[i] = shared_weights[i ^ flip][j];
#pragma unroll
        for (int k = 0; k < i; ++k) weights[i] -= coupling[k ^ flip] * weights[k];
        weights[i] *= coupling[i ^ flip];
      }
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) shared_weights[i ^ flip][j] = weights[i];
    }
    __syncthreads();
    if (has_work) strip.subtract(shared_weights);
  }

  // Makes reflector k from the first column, and keeps that column of r in the fetched panel's
  // place. A strip that lies past the last row has no `panel` or `couplings`.
  INLINE void reduce(int k, T* panel, T* couplings) {
    using Bits = decltype(bits_of(T{}));
    __shared__ Bits shared_largest[MOST_WARPS];
    __shared__ Row shared_sums[MOST_WARPS], shared_heads[2];
    const int warps = blockDim.x / WARP, j = lane_id() % WIDTH, turned = u32(k) % WIDTH;
    Bits largest = 0;
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) {
      if (Held::row(r) >= k) largest = larger(largest, bits_of(strip.rows[r][0]));
      if (Held::row(r) == k) shared_heads[k & 1] = strip.rows[r];
    }
    largest = warp_largest(largest);
    if (lane_id() == 0) shared_largest[warp_id()] = largest;
    __syncthreads();

    largest = warp_largest(shared_largest[smaller<int>(lane_id(), warps - 1)]);
    const T scale = unit_scale(bit_cast<T>(largest));
    const Column tail =
        unrolled<HEIGHT>([&](int r) { return Held::row(r) > k ? strip.rows[r][0] * scale : 0; });
    auto products = products_with(tail);
    products[0] = 0;
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) products[0] += tail[r] * tail[r];
    T sum = warp_totals(products);
    if (lane_id() < WIDTH) shared_sums[warp_id()][j] = sum;
    __syncthreads();

    sum = 0;
#pragma unroll
    for (int first = 0; first < MOST_WARPS; first += WARP / WIDTH) {
      if (const int warp = first + lane_id() / WIDTH; warp < warps) sum += shared_sums[warp][j];
    }
#pragma unroll
    for (int step = WIDTH; step < WARP; step *= 2) sum += shuffle_xor(sum, step);
    const T head = k < HEIGHT * blockDim.x ? shared_heads[k & 1][j] : 0;
    const Reflector<T> reflector(shuffle(head, 0), shuffle(sum, 0), scale);
    // The last `turned` columns hold the earlier directions, whose products are the couplings.
    const T product = head + reflector.overlap(sum);
    const int earlier = j + turned - WIDTH;
    if (couplings && threadIdx.x < WIDTH && (earlier >= 0 || j == 0)) {
      const int other = j ? earlier : turned;
      couplings[turned * WIDTH + other] = couplings[other * WIDTH + turned] =
          j ? product : reflector.tau;
    }

    Held::write(Held::fetched(), turned, unrolled<HEIGHT>([&](int r) {
                  return Held::row(r) == k ? reflector.beta : strip.rows[r][0];
                }));
    const Column made =
        unrolled<HEIGHT>([&](int r) { return Held::row(r) == k ? 1 : reflector.overlap(tail[r]); });
    if (panel) Held::write(panel, turned, made);
    const T weight = earlier < 0 ? reflector.tau * product : 0;
    strip.advance(made, {unrolled<WIDTH>([&](int n) { return n ? shuffle(weight, n) : 0; })});
  }

 private:
  INLINE Array<T, WIDTH> products_with(const Column& column) const {
    return unrolled<WIDTH>([&](int j) {
      T sum = column[0] * strip.rows[0][j];
#pragma unroll
      for (int r = 1; r < HEIGHT; ++r) sum += column[r] * strip.rows[r][j];
      return sum;
    });
  }
};

template <typename T, int WIDTH, int RANK>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    qr_relay(Relay<RANK> relay, Batch<T, RANK> as, Batch<T, RANK> qs, Batch<T, RANK> rs,
             Batch<T, RANK> all_panels, Batch<T, RANK> all_couplings) {
  using Held = Strip<T, WIDTH>;
  const auto& ticket = relay.draw();
  const auto& at = ticket.at;
  const auto panels = all_panels[at], couplings = all_couplings[at];
  const int strips = ceil_div(as.first.columns, WIDTH), links = couplings.columns;
  const bool is_of_q = ticket.task >= strips;
  const int own = ticket.task - is_of_q * strips, left = own * WIDTH;
  Progress progress = relay.progress(ticket.matrix);
  Reflection<T, WIDTH> work;
  if (is_of_q) {
    work.strip.make_identity(left);
  } else {
    work.strip.load(as[at].from(0, left));
  }

  // Later reflectors leave a column of the identity as it is.
  const int count = smaller(own + is_of_q, links);
#pragma unroll 1
  for (int n = 0; n < count; ++n) {
    const int link = is_of_q ? count - 1 - n : n;
    progress.await(link + 1);
    work.take_in(link * WIDTH, &panels(0, link), &couplings(0, link), is_of_q);
  }

  if (is_of_q) {
    const auto q = qs[at].from(0, left);
#pragma unroll
    for (int e = 0; e < Held::HEIGHT * WIDTH; ++e) {
      const int r = e % Held::HEIGHT, j = e / Held::HEIGHT;
      if (Held::row(r) < q.rows && j < q.columns) q(Held::row(r), j) = work.strip.rows[r][j];
    }
    return;
  }
  const bool is_link = own < links;
  T* const panel = is_link ? &panels(0, own) : nullptr;
  T* const coupled = is_link ? &couplings(0, own) : nullptr;
#pragma unroll 1
  for (int k = left; k < left + WIDTH; ++k) work.reduce(k, panel, coupled);
  if (is_link) progress.announce(own + 1);

  const auto r = rs[at].from(0, left, 1 << 30, WIDTH);
#pragma unroll 1
  for (int j = 0; j < r.columns; ++j) {
    const auto column = Held::read(Held::fetched(), j);
#pragma unroll
    for (int n = 0; n < Held::HEIGHT; ++n) {
      if (const int i = Held::row(n); i < r.rows) r(i, j) = i <= left + j ? column[n] : 0;
    }
  }
}
