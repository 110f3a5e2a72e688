// The rows of a product of two sparse matrices, where each row's products fit in a block.
//
// A team of 2^`lane_bits` threads makes a row's products, ITEMS each, and sorts their columns in
// registers. Equal columns then stand together, and are added in the order in which they were made,
// so the bits never vary as they would with a hash table. No product goes through global memory.
#include "../sorting/network.cuh"
#include "expansion.cuh"
#include "shared.cuh"

// A row is written where its products began, and its length to `counts`.
template <int THREADS, int ITEMS, typename Total, typename Rows, typename Left, typename Columns,
          typename Right>
__global__ void __launch_bounds__(THREADS)
    multiply_in_teams(Rows rows, Vector<i64> starts, Vector<i64> firsts, Left left, Columns columns,
                      Right right, u32 lane_bits, i32* counts, u32* out_columns,
                      typename Left::Element* out_values) {
  using Product = Entry<u32, u16>;
  Total* const shared_terms = dynamic_shared<Total>();
  const Shelves<Product, ITEMS> shelves = {
      reinterpret_cast<Product*>(shared_terms + THREADS * ITEMS)};
  __shared__ u16 shared_heads[THREADS * ITEMS];  // The rank at which each run of a column begins.
  __shared__ u16 shared_runs_before[THREADS + 1];

  const auto seat = Seat<i64>::among(rows.rows(), lane_bits);
  const Lanes team = seat.team;
  const Span span = {rows.pointers[seat.row], rows.pointers[seat.row + 1]};
  const i64 start = starts.data[span.begin];
  const u32 count = team.writes ? starts.data[span.end] - start : 0;

  auto own = unrolled<ITEMS>([&](int i) {
    const u32 number = i * team.lanes + team.lane, place = i * THREADS + threadIdx.x;
    if (number >= count) return Product::last();
    const auto term = term_at<Total>(start + number, span, starts, firsts, left, columns, right);
    shared_terms[place] = term.value;
    return Product::of(term.column, place);
  });
  sort_across(own, team, shelves);
  shelves.store(threadIdx.x, own);
  __syncthreads();

  const u32 first_rank = threadIdx.x * ITEMS;
  u32 heads = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const bool is_new = i ? own[i].key() != own[i - 1].key()
                          : team.lane == 0 || own[0].key() != shelves.key(first_rank - 1);
    heads |= u32(is_new && team.lane * ITEMS + i < count) << i;
  }
  const auto runs = block_scan<Sum, THREADS>(u32(__popc(heads)));
  for (u32 run = runs.before; heads; heads &= heads - 1) {
    shared_heads[run++] = first_rank + __ffs(heads) - 1;
  }
  shared_runs_before[threadIdx.x] = runs.before;
  if (threadIdx.x == 0) shared_runs_before[THREADS] = runs.total;
  __syncthreads();

  const u32 leader = threadIdx.x - team.lane, first_run = shared_runs_before[leader];
  const u32 length = shared_runs_before[leader + team.lanes] - first_run;
  for (u32 n = team.lane; n < length; n += team.lanes) {
    const u32 head = shared_heads[first_run + n];
    const u32 end = n + 1 < length ? shared_heads[first_run + n + 1] : leader * ITEMS + count;
    Total total = shared_terms[shelves.place(head)];
#pragma unroll 1
    for (u32 rank = head + 1; rank < end; ++rank) total = total + shared_terms[shelves.place(rank)];
    out_columns[start + n] = shelves.key(head);
    out_values[start + n] = convert<typename Left::Element>(total);
  }
  if (team.writes && team.lane == 0) counts[seat.row] = length;
}
