// The least KEEP entries of each row, for a small k.
//
// A thread sorts KEEP entries at a time in its registers, and merges them with the best so far,
// keeping the lower half. The few threads of a row then merge in the same way. There is no barrier
// and no branch on the data, and the cost of an element does not grow with the row.
#include "network.cuh"
#include "results.cuh"
#include "shared.cuh"

// Both are sorted. The lesser of each mirrored pair are the least N, in a bitonic sequence.
template <typename T, int N>
INLINE void keep_least(Array<T, N>& best, const Array<T, N>& others) {
#pragma unroll
  for (int i = 0; i < N; ++i) best[i] = lesser(best[i], others[N - 1 - i]);
  merge_own(best);
}

template <int THREADS, int KEEP, typename Source, typename Results>
__global__ void __launch_bounds__(THREADS)
    tournament(Source source, Results listing, u32 lane_bits) {
  using Item = Entry<typename Source::Key, u16>;
  const auto seat = Seat<typename Source::Offset>::among(source.rows(), lane_bits);
  const Lanes team = seat.team;
  const auto row = source.row(seat.row);

  auto best = unrolled<KEEP>([](int) { return Item::last(); });
#pragma unroll 1
  for (u32 first = 0; first < source.width(); first += KEEP * team.lanes) {
    auto batch = load_entries<Item, KEEP>(row, source.width(), first + team.lane, team.lanes);
    sort_own(batch);
    keep_least(best, batch);
  }
#pragma unroll 1
  for (u32 partner = 1; partner < team.lanes; partner *= 2) {
    keep_least(best, unrolled<KEEP>([&](int i) { return shuffle_xor(best[i], partner); }));
  }

  const auto shelf = Shelves<Item, KEEP>{dynamic_shared<Item>()}.from(threadIdx.x >> lane_bits);
  if (team.lane == 0) shelf.store(0, best);
  __syncwarp();
  listing.finish(row, shelf, team);
}
