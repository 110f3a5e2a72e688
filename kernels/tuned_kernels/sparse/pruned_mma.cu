// A 2:4 matrix times a dense one, on the sparse tensor cores of sm_80 and later.
//
// The warps of a block stand in two columns on its tile. While they multiply one slice from shared
// memory, the next STAGES - 1 are being copied there, without passing through registers.
#include "../products/fragments.cuh"
#include "../products/tiles.cuh"
#include "pruned.cuh"

// Ends a group of staged copies.
INLINE void commit_staged() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// A barrier, after which all groups but the last PENDING can be read.
template <int PENDING>
INLINE void await_all_but() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
  __syncthreads();
}

// Adds the product of 16 rows of values and 32 depths of 16 columns. The positions are those of
// the first two lanes in each four, or for the second HALF of a patch those of the other two.
template <typename T, int HALF>
INLINE void multiply_add_sparse(Patch& c, const Fragment& a, const Array<Fragment, 2>& b,
                                u32 word) {
#ifdef __CUDA_ARCH__
#define MMA(TYPE)                                                                                \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0][2 * j]), "r"(b[0][2 * j + 1]),      \
        "r"(b[1][2 * j]), "r"(b[1][2 * j + 1]), "r"(word), "n"(HALF))
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if constexpr (same_type<T, Half>) MMA("f16");
    if constexpr (same_type<T, BFloat16>) MMA("bf16");
  }
#undef MMA
#else
  for (int part = 0; part < 2; ++part) {
    const u32 both = shuffle(word, lane_id() / 4 * 4 + 2 * HALF + part);
    for (int n = 0; n < 8; ++n) {
      const int lower = n / 2 % 2;
      for (int kept = 0; kept < 8; ++kept) {
        c[n / 4][n % 4] += a.lines[lower][8 * part + kept] *
                           b[part].lines[n / 4 * 2 + n % 2][column_of(kept, both >> 16 * lower)];
      }
    }
  }
#endif
}

// Starts to copy a slice, 16 bytes a thread. What lies beyond the matrix becomes zeros.
template <int THREADS, typename Shelf, typename T>
INLINE void stage_slice(Shelf& shelf, const T* matrix, u64 stride, u32 first_row, u32 rows,
                        u32 first_depth, u32 depth) {
  constexpr int PACKS = (Shelf::BY_DEPTH ? Shelf::DEPTH : Shelf::ROWS) / 8;
#pragma unroll
  for (u32 step = 0; step < Shelf::ROWS * Shelf::DEPTH / 8 / THREADS; ++step) {
    const u32 outer = threadIdx.x / PACKS + step * (THREADS / PACKS),
              inner = threadIdx.x % PACKS * 8;
    const u32 own_row = Shelf::BY_DEPTH ? outer : inner,
              own_depth = Shelf::BY_DEPTH ? inner : outer;
    const u32 row = first_row + own_row, k = first_depth + own_depth;
    auto* const to = reinterpret_cast<Word<16>*>(shelf.at(own_row, own_depth));
    const T* const from = matrix + (Shelf::BY_DEPTH ? row * stride + k : k * stride + row);
    if (row < rows && k < depth) {
      stage(to, reinterpret_cast<const Word<16>*>(from));
    } else {
      *to = {};
    }
  }
}

template <int THREADS, int ROWS, int COLUMNS, int STAGES, typename T, bool BY_DEPTH>
__global__ void __launch_bounds__(THREADS, 256 / THREADS)
    multiply_by_mma(const T* values, u64 values_stride, const T* other, u64 other_stride,
                    const u32* positions, T* out, PrunedSizes sizes) {
  constexpr int WARPS = THREADS / WARP, DOWN = ROWS / 8 / WARPS, ACROSS = COLUMNS / 32;
  struct Buffer {
    Shelf<T, ROWS, PATCH_DEPTH / 2, true, 8> a;
    Shelf<T, COLUMNS, PATCH_DEPTH, BY_DEPTH, 8> b;
    u32 words[ROWS / PATCH_ROWS][WARP];
  };
  const auto tile = sizes.tile(blockIdx.x);
  const u32 first_row = tile[0] * ROWS, first_column = tile[1] * COLUMNS;
  const u32 top = warp_id() / 2 * (16 * DOWN), left = warp_id() % 2 * (16 * ACROSS);
  const auto fetch = [&](u32 k) {
    Buffer& to = dynamic_shared<Buffer>()[k / PATCH_DEPTH % STAGES];
    if (k < sizes.depth) {
      stage_slice<THREADS>(to.a, values, values_stride, first_row, sizes.rows, k / 2,
                           sizes.depth / 2);
      stage_slice<THREADS>(to.b, other, other_stride, first_column, sizes.columns, k, sizes.depth);
#pragma unroll
      for (u32 step = 0; step < DOWN / 2; ++step) {
        const u32 patch = warp_id() + step * WARPS;
        if (const u32* word = sizes.word(positions, first_row + PATCH_ROWS * patch, k)) {
          stage(&to.words[patch][lane_id()], word);
        } else {
          to.words[patch][lane_id()] = PADDING_WORD;
        }
      }
    }
    commit_staged();
  };

  Patch totals[DOWN][ACROSS] = {};
#pragma unroll 1
  for (u32 ahead = 0; ahead < STAGES - 1; ++ahead) fetch(ahead * PATCH_DEPTH);
#pragma unroll 1
  for (u32 k = 0; k < sizes.depth; k += PATCH_DEPTH) {
    await_all_but<STAGES - 2>();
    fetch(k + (STAGES - 1) * PATCH_DEPTH);
    Buffer& shared = dynamic_shared<Buffer>()[k / PATCH_DEPTH % STAGES];
    const auto words =
        unrolled<DOWN>([&](int i) { return shared.words[top / PATCH_ROWS + i][lane_id()]; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto a = unrolled<DOWN>(
          [&](int i) { return load_fragment<false>(shared.a, top + 16 * i, 16 * half); });
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const auto b = unrolled<2>([&](int part) {
          return load_fragment<true>(shared.b, left + 16 * j, 32 * half + 16 * part);
        });
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
          if (half == 0) multiply_add_sparse<T, 0>(totals[i][j], a[i], b, words[i]);
          if (half == 1) multiply_add_sparse<T, 1>(totals[i][j], a[i], b, words[i]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * DOWN; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; ++j) {
      const auto& four = totals[i / 2][j / 2][j % 2];
      store_pair(out, sizes.rows, sizes.columns, first_row + top + 8 * i + lane_id() / 4,
                 first_column + left + 8 * j + lane_id() % 4 * 2, four[i % 2 * 2],
                 four[i % 2 * 2 + 1]);
    }
  }
}
