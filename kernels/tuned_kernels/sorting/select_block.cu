// Radix selection with a block for each row.
//
// A row that fits is read once, into shared memory, where each pass over it costs a load and a
// count for each key. A longer one is read again at each pass, mostly from the caches.
#include "shared.cuh"
#include "take.cuh"

template <int THREADS, bool STAGED, typename Source, typename Results>
__global__ void __launch_bounds__(THREADS) select_ranks(Source source, Results results) {
  using Key = typename Source::Key;
  using Offset = typename Source::Offset;
  using Around = Neighbours<typename Source::Element, Offset>;
  const auto row = source.row(blockIdx.x);
  const Offset width = source.width();
  const auto key_at = keys_to_sweep<THREADS, STAGED>(row, width, dynamic_shared<Key>());

  for (Offset query = 0; query < results.queries(); ++query) {
    const auto start = Search<Key, u32>::start(results.rank(query, width));
    const auto search = settle<THREADS>(start, width, key_at);
    Around own = Around::identity();
    sweep<THREADS>(0u, u32(width), key_at,
                   [&](Key key, u32 place) { own.see(key, place, search.bound()); });
    const Around around = block_reduce<Around, THREADS>(own);
    if (threadIdx.x == 0) results.answer(row, query, around.found(search));
  }
}

// Shared memory holds the k entries, in whole pairs to keep alignment, and then any staged keys.
template <int THREADS, bool STAGED, typename Source, typename Results>
__global__ void __launch_bounds__(THREADS) select_least(Source source, Results listing) {
  using Key = typename Source::Key;
  const auto row = source.row(blockIdx.x);
  const u32 width = source.width();
  const Taken<THREADS, Key> taken = {dynamic_shared<Entry<Key, u32>>(), u32(listing.count)};
  Key* const shared_keys = reinterpret_cast<Key*>(taken.entries + taken.count + taken.count % 2);

  const auto key_at = keys_to_sweep<THREADS, STAGED>(row, width, shared_keys);
  taken.take_least(width, key_at, [](u32 place) { return place; }, width);
  taken.sort();
  listing.finish(row, taken, Lanes::whole_block());
}
