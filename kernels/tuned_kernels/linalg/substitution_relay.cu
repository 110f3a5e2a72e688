// Solves l x = b for a lower triangle, with a task for each tile of x and a chain down each column
// of tiles. Cholesky's factorisation is the same solve with x = lᵀ: the tiles on the diagonal are
// then factored, and those below it are zero.
//
// Totals that lie outside the matrix or its triangle, or whose row is finished, are never used. So
// no arithmetic is masked, and they may hold anything.
#include "failures.cuh"
#include "pivot_scale.cuh"
#include "relay.cuh"

constexpr int TILE = 64, THREADS = 256;

enum Solving : u32 { STORED_DIAGONAL, UNIT_DIAGONAL, FACTORING };

template <typename T>
struct Tile {
  // The gap spreads 8 rows over the banks.
  static constexpr int PITCH = TILE + 4;

  alignas(16) T elements[TILE * PITCH];

  INLINE T& operator()(int i, int j) { return elements[i * PITCH + j]; }

  // Run n of row i.
  template <int N>
  INLINE Run<T, N>& run(int i, int n) {
    return reinterpret_cast<Run<T, N>*>(elements + i * PITCH)[n];
  }

  // Calls `visit(here, there)` for each element of `part`. Threads follow its order in memory.
  template <typename Visit>
  INLINE void pair_with(const Matrix<T>& part, Visit visit) {
    const bool by_rows = larger(part.across, -part.across) < larger(part.down, -part.down);
    if (by_rows) {
      const int i = threadIdx.x / TILE, j = threadIdx.x % TILE;
      if (j < part.columns) sweep<PITCH>(i, j, &part(i, j), part.down, part.rows - i, visit);
    } else {
      const int i = warp_id() * 8 + lane_id() % 8, j = lane_id() / 8;
      if (i < part.rows) sweep<1>(i, j, &part(i, j), part.across, part.columns - j, visit);
    }
  }

  INLINE void fetch(const Matrix<T>& part) {
    pair_with(part, [](T& here, const T& there) { stage(&here, &there); });
  }

 private:
  // Takes every fourth element of a line. A whole one is worth a loop with no tests.
  template <int STRIDE, typename Visit>
  INLINE void sweep(int i, int j, T* there, i64 stride, int length, Visit visit) {
    T* const here = &(*this)(i, j);
    const auto take = [&](int n) {
      visit(here[n * STRIDE], *there);
      there += 4 * stride;
#ifdef __CUDA_ARCH__
      asm("" : "+l"(there));  // Or the compiler would work out each address anew.
      __builtin_assume(__isGlobal(there));
#endif
    };
    if (length > TILE - 4) {
#pragma unroll
      for (int n = 0; n < TILE; n += 4) take(n);
    } else {
#pragma unroll 1
      for (int n = 0; n < length; n += 4) take(n);
    }
  }
};

// A thread's totals, in a tile of COLUMNS. A warp has whole columns, and so substitutes with no
// barrier. A narrow tile is less work, which shortens each link of a chain.
template <typename T, int COLUMNS>
struct Patch {
  static constexpr int HIGH = COLUMNS == TILE ? 4 : 2, ABREAST = WARP * HIGH / TILE;
  static constexpr int OF_WARP = COLUMNS / (THREADS / WARP), WIDE = OF_WARP / ABREAST;
  using Row = Run<T, WIDE>;
  using Column = Run<T, HIGH>;

  Row rows[HIGH];

  static INLINE int down() { return lane_id() / ABREAST; }
  static INLINE int across() { return warp_id() * ABREAST + lane_id() % ABREAST; }

  // The parts of row k of a tile that go with this patch's rows, and with its columns.
  static INLINE Column& beside(Tile<T>& tile, int k) { return tile.template run<HIGH>(k, down()); }
  static INLINE Row& above(Tile<T>& tile, int k) { return tile.template run<WIDE>(k, across()); }

  // Takes an outer product from the rows from `first` on.
  INLINE void subtract(const Column column, const Row row, int first = 0) {
#pragma unroll
    for (int e = 0; e < HIGH * WIDE; ++e) {
      if (e / WIDE >= first) rows[e / WIDE][e % WIDE] -= column[e / WIDE] * row[e % WIDE];
    }
  }

  template <int N>
  static INLINE Run<T, N> times(Run<T, N> run, T factor) {
    return {unrolled<N>([&](int j) { return run[j] * factor; })};
  }

  // `corner` is the transpose of the triangle, with each equation's scale on its diagonal. Each
  // thread in turn solves for all of its rows.
  INLINE void substitute(Tile<T>& corner, const T* reciprocals, int height, Tile<T>& solved) {
    const auto own = unrolled<HIGH>([&](int i) { return reciprocals[down() * HIGH + i]; });
#pragma unroll
    for (int i = 0; i < HIGH; ++i) {
      const int row = down() * HIGH + i;
      rows[i] = times(rows[i], corner(row, row));
    }
#pragma unroll 1
    for (int k = 0; k < height; k += HIGH) {
      const auto columns = unrolled<HIGH>([&](int i) { return beside(corner, k + i); });
      if (down() * HIGH == k) {
#pragma unroll
        for (int i = 0; i < HIGH; ++i) {
          const Row row = above(solved, k + i) = times(rows[i], own[i]);
          subtract(columns[i], row, i + 1);
        }
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < HIGH; ++i) subtract(columns[i], above(solved, k + i));
    }
  }

  // Leaves each row of the upper factor in `found`, times the root of its pivot.
  INLINE void eliminate(int height, Tile<T>& found) {
#pragma unroll 1
    for (int k = 0; k < height; k += HIGH) {
#pragma unroll
      for (int i = 0; i < HIGH; ++i) {
        if (down() * HIGH == k) above(found, k + i) = rows[i];
        __syncthreads();
        const T scale = M::rsqrt(found(k + i, k + i));
        subtract(times(beside(found, k + i), scale), times(above(found, k + i), scale));
      }
    }
  }
};

// Row i of the right-hand side is row `sources(i)` of b. With no b, it is that of the identity.
template <typename T, int COLUMNS, int RANK>
__global__ void __launch_bounds__(THREADS, 2)
    substitution_relay(Relay<RANK> relay, Report<RANK> report, Batch<T, RANK> ls, Batch<T, RANK> bs,
                       Batch<int, RANK> orders, Batch<T, RANK> xs, Solving solving) {
  using Own = Patch<T, COLUMNS>;
  __shared__ T shared_diagonal[TILE];
  Tile<T>*const tiles = dynamic_shared<Tile<T>>(), &lefts = tiles[0], &rights = tiles[1],
                &corner = tiles[2];
  const bool is_factoring = COLUMNS == TILE && solving == FACTORING;
  while (true) {
    const auto& ticket = relay.draw();
    if (ticket.task >= relay.tasks) return;
    const int link = ticket.task / relay.chains, chain = ticket.task % relay.chains;
    if (is_factoring && chain < link) continue;
    const bool is_pivotal = is_factoring && chain == link;
    const auto& at = ticket.at;
    const int top = link * TILE, left = chain * COLUMNS, own = threadIdx.x;
    const auto u = ls[at].transposed(), x = xs[at], part = x.from(top, left, TILE, COLUMNS);
    if (!is_factoring) {
      corner.fetch(u.from(top, top));
    } else if (!is_pivotal) {
      corner.pair_with(x.from(left, top), [](T&, T& there) { there = 0; });
    }

    Own patch;
    const auto b = bs[at];
    const auto sources = orders[at];
#pragma unroll
    for (int i = 0; i < Own::HIGH; ++i) {
      const int row = smaller(top + Own::down() * Own::HIGH + i, x.rows - 1);
      const int source = sources.data ? sources(row) : row;
#pragma unroll
      for (int j = 0; j < Own::WIDE; ++j) {
        const int column = smaller(left + Own::across() * Own::WIDE + j, x.columns - 1);
        patch.rows[i][j] = b.data ? b(source, column) : T(source == column);
      }
    }

    const bool has_columns = warp_id() * Own::OF_WARP < part.columns;
    Progress above = relay.progress(ticket.matrix, chain);
    Progress factor = relay.progress(ticket.matrix, is_factoring ? link : chain);
#pragma unroll 1
    for (int k = 0; k < link; ++k) {
      factor.await(is_factoring ? k + 1 : 0);
      lefts.fetch(u.from(k * TILE, top));
      above.await(k + 1);
      rights.fetch(x.from(k * TILE, left, TILE, COLUMNS));
      await_staged();
      if (!has_columns) continue;
#pragma unroll 16
      for (int d = 0; d < TILE; ++d) {
        patch.subtract(Own::beside(lefts, d), Own::above(rights, d));
      }
    }

    if (is_pivotal) {
      __syncthreads();
      patch.eliminate(part.rows, rights);
      if (own < part.rows) {
        if (!(rights(own, own) > 0)) report(at, top + own);
        shared_diagonal[own] = M::sqrt(rights(own, own));
      }
      __syncthreads();
#pragma unroll 4
      for (int i = own / TILE, j = own % TILE; i < part.rows; i += THREADS / TILE) {
        const T root = shared_diagonal[i];
        rights(i, j) = i < j ? rights(i, j) * (1 / root) : i == j ? root : 0;
      }
    } else {
      if (is_factoring) {
        factor.await(link + 1);
        corner.fetch(u.from(top, top));
      }
      await_staged();
      if (own < part.rows) {
        const T pivot = solving == UNIT_DIAGONAL ? 1 : corner(own, own);
        if (pivot == 0 && chain == 0) report(at, top + own);
        const T scale = corner(own, own) = pivot_scale(pivot);
#pragma unroll 1
        for (int k = 0; scale != 1 && k < own; ++k) corner(k, own) *= scale;
        shared_diagonal[own] = 1 / (pivot * scale);
      }
      __syncthreads();
      if (has_columns) patch.substitute(corner, shared_diagonal, part.rows, rights);
    }
    __syncthreads();
    rights.pair_with(part, [](const T& here, T& there) { there = here; });
    above.announce(link + 1);
  }
}
