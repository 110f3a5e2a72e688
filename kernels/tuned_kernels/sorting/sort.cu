// Sorts every row, and hands it to an op's `Results`.
//
// A short row is sorted by a network. Each thread of its team holds ITEMS entries, so most
// comparisons are between one thread's registers, and memory is read and written once. Longer rows
// take the radix sort.
#include "network.cuh"
#include "radix.cuh"

constexpr int MOST_NETWORK_THREADS = 512;
// Unless the bounds ask for just one block, NVRTC 12 spills some of 32 items to fit more blocks.
#if __CUDACC_VER_MAJOR__ == 12
#define NETWORK_BOUNDS __launch_bounds__(MOST_NETWORK_THREADS, ITEMS == 32 ? 1 : 0)
#else
#define NETWORK_BOUNDS __launch_bounds__(MOST_NETWORK_THREADS)
#endif

template <int ITEMS, typename Source, typename Results>
__global__ void NETWORK_BOUNDS sort_by_network(Source source, Results results, u32 lane_bits) {
  using Item = Entry<typename Source::Key, u16>;
  const Shelves<Item, ITEMS> shelves = {dynamic_shared<Item>()};
  const auto seat = Seat<typename Source::Offset>::among(source.rows(), lane_bits);
  const Lanes team = seat.team;
  const auto row = source.row(seat.row);

  auto own = load_entries<Item, ITEMS>(row, source.width(), team.lane, team.lanes);
  sort_across(own, team, shelves);
  shelves.store(threadIdx.x, own);
  team.sync();
  results.finish(row, shelves.from(threadIdx.x - team.lane), team);
}

// A block finishes a row that the radix sort left in `sorted`.
template <int THREADS, typename Source, typename Results, typename Buffer>
__global__ void __launch_bounds__(THREADS)
    finish_sorted(Source source, Results results, Buffer sorted) {
  results.finish(source.row(blockIdx.x), sorted.from(u64(blockIdx.x) * source.width()),
                 Lanes::whole_block());
}

// A mode depends on the whole sorted row, so each of `shares` blocks finds a run first.
template <int THREADS, typename Source, typename Results, typename Buffer,
          typename Offset = typename Source::Offset>
__global__ void __launch_bounds__(THREADS)
    find_runs(Source source, Results mode, Buffer sorted, u32 shares, Entry<Offset, Offset>* runs) {
  const u32 number = blockIdx.x / shares;
  const Offset first = blockIdx.x % shares * THREADS + threadIdx.x, step = shares * THREADS;
  const auto run = Lanes::whole_block().least(
      mode.longest_run(source.row(number), sorted.from(u64(number) * source.width()), first, step));
  if (threadIdx.x == 0) runs[blockIdx.x] = run;
}

template <int THREADS, typename Source, typename Results, typename Buffer,
          typename Offset = typename Source::Offset>
__global__ void __launch_bounds__(THREADS) finish_runs(Source source, Results mode, Buffer sorted,
                                                       u32 shares, Entry<Offset, Offset>* runs) {
  auto run = Entry<Offset, Offset>::last();
  for (u32 i = threadIdx.x; i < shares; i += THREADS)
    run = lesser(run, runs[blockIdx.x * shares + i]);
  mode.put_longest(source.row(blockIdx.x), sorted.from(u64(blockIdx.x) * source.width()),
                   Lanes::whole_block(), run);
}
