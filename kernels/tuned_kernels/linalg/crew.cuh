// The blocks that work on one matrix. Each algorithm is written once, as a series of phases whose
// tasks are independent, and runs either on one block in shared memory or on many in global memory.
//
// Every block of a crew walks through the whole algorithm, and does the tasks whose tickets it
// draws. A task waits only for earlier tickets, which running blocks hold, so the crew cannot
// deadlock however few of its blocks are resident. One launch thus does all of a factorisation, and
// an iteration stops when it has converged without asking the host.
//
// A block that starts late must take the same branches as the others did. So a branch may depend
// only on memory that is read after `wait`, and that later phases leave as it was.
#pragma once

#include "block.cuh"
#include "matrix.cuh"
#include "shared.cuh"

struct Queue {
  u64 drawn, finished;
};

template <int RANK>
struct Site {
  Span<RANK> span;
  Queue* queues;  // One for each matrix, zeroed, or none if a crew is one block.
  char* scratch;  // None if all pieces lie in shared memory.
  u64 scratch_bytes;
  u32 blocks;
};

// A column-major matrix of working memory, which `variants.py` has found a place for.
struct Piece {
  enum Place { SHARED, SCRATCH, RESULT } place;
  int rows, columns, pitch;
  u64 offset;
};

class Crew {
 public:
  template <int RANK>
  INLINE explicit Crew(const Site<RANK>& site) : number(blockIdx.x / site.blocks) {
    const u64 matrix = site.span.first + number;
    queue = site.queues ? site.queues + matrix : nullptr;
    scratch = site.scratch + matrix * site.scratch_bytes;
    in_shared = !site.scratch;
    if (queue) draw(false);
  }

  const u32 number;  // Of its matrix, in the launch.
  bool in_shared;

  // A piece in the place of a result borrows that result's memory.
  template <typename T>
  INLINE Matrix<T> memory(const Piece& piece, const Matrix<T>& result = {}) const {
    if (piece.place == Piece::RESULT) {
      return {result.data, result.down, result.across, result.rows, result.columns};
    }
    char* base = piece.place == Piece::SHARED ? dynamic_shared<char>() : scratch;
    return {reinterpret_cast<T*>(base + piece.offset), 1, piece.pitch, piece.rows, piece.columns};
  }

  // Some block calls `task(t)` for each t below `tasks`, once all earlier phases have finished.
  template <typename Task>
  INLINE void phase(u32 tasks, Task task) {
    while (ticket < start + tasks) {
      wait();
      task(u32(ticket - start));
      draw(true);
    }
    start += tasks;
  }

  template <typename Task>
  INLINE void one_block(Task task) {
    phase(1, [&](u32) { task(); });
  }

  // A phase of `task(i, j)` for the first element of each tile.
  template <typename Task>
  INLINE void tiles(int rows, int columns, int height, int width, Task task) {
    const u32 down = ceil_div(rows, height);
    phase(down * ceil_div(columns, width),
          [&](u32 tile) { task(tile % down * height, tile / down * width); });
  }

  // A phase of `visit(i, j)` for each element, by one thread.
  template <typename Visit>
  INLINE void elements(int rows, int columns, Visit visit) {
    const int shift = smaller(ceil_log2(rows), larger(6, 12 - ceil_log2(columns)));
    const int height = 1 << shift, width = 4096 >> shift;
    tiles(rows, columns, height, width, [&](int top, int left) {
      for_elements(smaller(height, rows - top), smaller(width, columns - left),
                   [&](int i, int j) { visit(top + i, left + j); });
    });
  }

  // A phase of `visit(i)` for each i, where a visit is long work for a thread.
  template <typename Visit>
  INLINE void items(int count, Visit visit) {
    phase(ceil_div(count, blockDim.x), [&](u32 task) {
      if (const int i = task * blockDim.x + threadIdx.x; i < count) visit(i);
    });
  }

  // A phase of `use(j, sum)` by one thread, where `sum` adds up `term(i, j)` over column j.
  template <typename Term, typename Use>
  INLINE void column_sums(int rows, int columns, Term term, Use use) {
    const int width = rows > 64 ? blockDim.x / WARP : blockDim.x;
    tiles(1, columns, 1, width, [&](int, int left) {
      for_teams(smaller(width, columns - left), rows, [&](int j, Team team) {
        decltype(term(0, 0)) sum = {};
#pragma unroll 8
        for (int i = team.lane; i < rows; i += team.lanes) sum = sum + term(i, left + j);
        sum = team.sum(sum);
        if (team.lane == 0) use(left + j, sum);
      });
    });
  }

  // The largest `magnitude(i, j)`, or NaN if there is one. `cell` must serve nothing else.
  template <typename Magnitude>
  INLINE double largest(i64& cell, int rows, int columns, Magnitude magnitude) {
    one_block([&] { cell = 0; });
    tiles(rows, columns, 256, 64, [&](int top, int left) {
      i64 most = 0;
      for_elements(smaller(256, rows - top), smaller(64, columns - left), [&](int i, int j) {
        most = larger(most, bits_of(double(magnitude(top + i, left + j))));
      });
      most = across_block<Largest>(most);
      if (threadIdx.x == 0) atomicMax(&cell, most);
    });
    wait();
    return bit_cast<double>(cell);
  }

  // Returns when this block can read all that earlier phases wrote.
  INLINE void wait() {
    if (queue && seen < start) wait_for_others();
  }

 private:
  Queue* queue;
  char* scratch;
  u64 ticket = 0;  // The next task that this block will do.
  u64 start = 0;   // The first ticket of the current phase.
  u64 seen = 0;    // So many tasks are known to have finished.

  INLINE void wait_for_others() { await(queue, seen = start); }

  INLINE void draw(bool has_finished) {
    __syncthreads();
    ticket = queue ? exchange(queue, has_finished) : ticket + 1;
  }

  static OUTLINE void await(const volatile Queue* queue, u64 tasks) {
    if (threadIdx.x == 0) {
      while (queue->finished < tasks) __nanosleep(40);
      __threadfence();
    }
    __syncthreads();
  }

  static OUTLINE u64 exchange(Queue* queue, bool has_finished) {
    __shared__ u64 shared_ticket;
    if (threadIdx.x == 0) {
      shared_ticket = atomicAdd(&queue->drawn, 1ull);
      __threadfence();
      if (has_finished) atomicAdd(&queue->finished, 1ull);
    }
    __syncthreads();
    return shared_ticket;
  }
};

// Which elements a copy takes. It makes the others zero.
enum Part { WHOLE, LOWER, UPPER, HERMITIAN };

// `to` = `scale` × a part of `from`. The two may be the same memory. `from` may be the smaller.
template <typename T>
OUTLINE void copy(Crew& crew, Matrix<T> to, Matrix<T> from, Part part = WHOLE, Real<T> scale = 1) {
  const bool has_flags = to.is_conjugated || to.is_negated;
  if (to.data == from.data && part == WHOLE && scale == 1 && !has_flags) return;
  crew.elements(to.rows, to.columns, [&](int i, int j) {
    const bool is_taken = (part != LOWER || i >= j) && (part != UPPER || i <= j);
    T value = {};
    if (is_taken && i < from.rows && j < from.columns) {
      value = part == HERMITIAN ? from.mirrored(i, j) : from.get(i, j);
    }
    to.set(i, j, value * scale);
  });
}

template <typename T>
OUTLINE void make_identity(Crew& crew, Matrix<T> a) {
  crew.elements(a.rows, a.columns, [&](int i, int j) { a(i, j) = convert<T>(i == j); });
}
