// Radix selection with many blocks for each row, and a launch for each pass.
//
// A pass only reads, so it runs at the speed of memory. Its blocks add their counts to the search's
// own in global memory. Every later block replays the passes so far from those counts, which is
// cheaper than a launch to do it once, and leaves at once if the search has settled.
#include "dependent_launch.cuh"
#include "select.cuh"

// A search is one query of one row. Each of its `shares` blocks takes `share` consecutive keys.
struct Searches {
  u64* counts;  // BUCKETS for each pass of each search. They start as zeros.
  u32 shares, share;
};

// A block's part in a search.
template <typename Source, typename Results>
struct Part {
  using Key = typename Source::Key;
  using Offset = typename Source::Offset;

  Offset number, query, begin, end;
  u64* counts;
  Search<Key, Offset> search;

  // As it stands after `passes`. Every warp works that out for itself.
  INLINE Part(const Source& source, const Results& results, Searches searches, u32 block,
              u32 passes = sizeof(Key)) {
    const u32 which = block / searches.shares;
    number = which / results.queries(), query = which % results.queries();
    begin = Offset(block % searches.shares) * searches.share;
    end = lesser<Offset>(begin + searches.share, source.width());
    counts = searches.counts + u64(which) * sizeof(Key) * BUCKETS;
    search = search.start(results.rank(query, source.width()));
    for (u32 pass = 0; pass < passes && !search.is_settled(); ++pass) {
      search = search.narrowed(counts + pass * BUCKETS);
    }
  }

  template <int THREADS, typename Visit>
  INLINE void visit_keys(const Source& source, Visit visit) const {
    const auto row = source.row(number);
    sweep<THREADS>(begin, end, [&](Offset place) { return row.key(place); }, visit);
  }
};

template <int THREADS, typename Source, typename Results>
__global__ void __launch_bounds__(THREADS)
    count_buckets(Source source, Results results, Searches searches, u32 pass) {
  __shared__ u32 shared_counts[BUCKETS + 1];
  take_turn();
  const Part<Source, Results> part(source, results, searches, blockIdx.x, pass);
  if (part.search.is_settled()) return;
  clear_buckets<THREADS>(shared_counts);
  part.template visit_keys<THREADS>(source,
                                    [&](auto key, auto) { part.search.tally(key, shared_counts); });
  __syncthreads();
  for (u32 i = threadIdx.x; i < BUCKETS; i += THREADS) {
    if (shared_counts[i]) atomicAdd(part.counts + pass * BUCKETS + i, u64(shared_counts[i]));
  }
}

template <typename Source>
using Around = Neighbours<typename Source::Element, typename Source::Offset>;

template <int THREADS, typename Source, typename Results>
__global__ void __launch_bounds__(THREADS)
    find_neighbours(Source source, Results results, Searches searches, Around<Source>* of_blocks) {
  take_turn();
  const Part<Source, Results> part(source, results, searches, blockIdx.x);
  auto own = Around<Source>::identity();
  part.template visit_keys<THREADS>(
      source, [&](auto key, auto place) { own.see(key, place, part.search.bound()); });
  own = block_reduce<Around<Source>, THREADS>(own);
  if (threadIdx.x == 0) of_blocks[blockIdx.x] = own;
}

// A block for each search.
template <int THREADS, typename Source, typename Results>
__global__ void __launch_bounds__(THREADS)
    answer_search(Source source, Results results, Searches searches, Around<Source>* of_blocks) {
  take_turn();
  const u32 first = blockIdx.x * searches.shares;
  const Part<Source, Results> part(source, results, searches, first);
  auto own = Around<Source>::identity();
  for (u32 i = threadIdx.x; i < searches.shares; i += THREADS) {
    own = own.combine(own, of_blocks[first + i]);
  }
  own = block_reduce<Around<Source>, THREADS>(own);
  if (threadIdx.x == 0) results.answer(source.row(part.number), part.query, own.found(part.search));
}

// Of some keys, how many are surely among the least k, and how many tie for the last places.
template <typename Offset>
struct Claims {
  Offset sure, tied;

  template <typename Key>
  static INLINE Claims of(Key key, const Search<Key, Offset>& search) {
    return {key < search.low, key >= search.low && key <= search.bound()};
  }

  INLINE Claims operator+(Claims other) const { return {sure + other.sure, tied + other.tied}; }
};

template <int THREADS, typename Source, typename Results, typename Offset = typename Source::Offset>
__global__ void __launch_bounds__(THREADS)
    count_claims(Source source, Results listing, Searches searches, Claims<Offset>* of_blocks) {
  take_turn();
  const Part<Source, Results> part(source, listing, searches, blockIdx.x);
  Claims<Offset> own = {};
  part.template visit_keys<THREADS>(source,
                                    [&](auto key, auto) { own = own + own.of(key, part.search); });
  own = block_reduce<Sum, THREADS>(own);
  if (threadIdx.x == 0) of_blocks[blockIdx.x] = own;
}

// Lists the places of each row's least k in ascending order, for a stable sort to follow.
template <int THREADS, typename Source, typename Results, typename Offset = typename Source::Offset>
__global__ void __launch_bounds__(THREADS)
    list_picks(Source source, Results listing, Searches searches, Claims<Offset>* of_blocks,
               Offset* picks) {
  constexpr int ITEMS = 8;
  take_turn();
  const Part<Source, Results> part(source, listing, searches, blockIdx.x);
  const u32 earlier = blockIdx.x % searches.shares;
  Claims<Offset> before = {};
  for (u32 i = threadIdx.x; i < earlier; i += THREADS)
    before = before + of_blocks[blockIdx.x - 1 - i];
  before = block_reduce<Sum, THREADS>(before);

  const auto row = source.row(part.number);
  const Offset ties_wanted = part.search.rank + 1;
  picks += u64(part.number) * listing.count;
  for (Offset start = part.begin; start < part.end; start += ITEMS * THREADS) {
    const Offset first = start + threadIdx.x * ITEMS;
    const auto claims = unrolled<ITEMS>([&](int i) {
      const auto claim = before.of(row.key(lesser(first + i, part.end - 1)), part.search);
      return first + i < part.end ? claim : Claims<Offset>{};
    });
    Claims<Offset> own = {};
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) own = own + claims[i];
    __syncthreads();
    const auto scanned = block_scan<Sum, THREADS>(own);
    own = before + scanned.before;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (claims[i].sure || claims[i].tied && own.tied < ties_wanted) {
        picks[own.sure + lesser(own.tied, ties_wanted)] = first + i;
      }
      own = own + claims[i];
    }
    before = before + scanned.total;
  }
}
