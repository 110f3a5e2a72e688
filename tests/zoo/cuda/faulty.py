"""Each is a clean kernel after one slip, with what the emulator must say of it."""

from typing import NamedTuple

from zoo.cuda.clean import CLEAN


class Faulty(NamedTuple):
    """The error is of `kind`, has each of `words`, and quotes the line that holds `line`."""

    clean: str
    old: str
    new: str
    kind: str
    words: list[str]
    line: str

    @property
    def source(self):
        source = CLEAN[self.clean].source
        assert source.count(self.old) == 1
        return source.replace(self.old, self.new)


FAULTY = {
    "one past the end": Faulty(
        *("saxpy", "i < n", "i <= n", "memory"),
        ["out of bounds", "thread 232 of block 3 reads", "offset 4000 of x"],
        "y[i] =",
    ),
    "an unsigned index below zero": Faulty(
        *("saxpy", "a * x[i]", "a * x[threadIdx.x - 1]", "memory"),
        ["thread 0 of block 0", "offset 17179869180 of x"],
        "y[i] =",
    ),
    "a halo before the start": Faulty(
        *("stencil", "i > 0 ? x[i - 1] : 0", "x[i - 1]", "memory"),
        ["reads 8 bytes at offset -8 of x"],
        "line[0]",
    ),
    "an unguarded store": Faulty(
        *("matmul", "if (row < m && col < n) c", "c", "memory"),
        ["writes 4 bytes", "of c, which has 572 bytes", "of block (0, 1)"],
        "c[row",
    ),
    "an index off by one": Faulty(
        *("gather_rows", "ids[blockIdx.x] *", "(ids[blockIdx.x] + 1) *", "memory"),
        ["offset 640 of table"],
        "row[i] =",
    ),
    "a local array overrun": Faulty(
        *("gather_rows", "row[4]", "row[3]", "memory"), ["index 3 of row"], "row[i] ="
    ),
    "too short a static array": Faulty(
        *("stencil", "64 + 2", "64 + 1", "memory"), ["thread 63", "index 65 of line"], "line[65]"
    ),
    "too little dynamic shared memory": Faulty(
        *("tree_sum", "step = blockDim.x / 2", "step = blockDim.x", "memory"),
        ["offset 512 of the dynamic shared array partial", "shared_mem="],
        "partial[t + step]",
    ),
    "a pointer past a static array": Faulty(
        *("warp_tail", "last_warp(s,", "last_warp(s + 1,", "memory"),
        ["thread 31", "offset 256 of the shared array s"],
        "float v =",
    ),
    "a tile past a matrix": Faulty(
        *("tensor_cores", "at < k", "at <= k", "memory"), ["out of bounds", "of b"], "(right, b"
    ),
    "float4 from rows of odd width": Faulty(
        *("copy4", "width % 4 == 0 ? width / 4 : 0", "width / 4", "memory"),
        ["misaligned", "block 1", "multiple of 16", "offset 280 of x"],
        "float4 v",
    ),
    "a pair from an odd element": Faulty(
        *("scale_pairs", "*)x)[i]", "*)(x + 1))[i]", "memory"),
        ["misaligned", "multiple of 4", "offset 2 of x"],
        "__hmul2",
    ),
    "no barrier after loading": Faulty(
        *("transpose", "__syncthreads();", "", "race"),
        ["race in shared memory", "the shared array tile", "thread (1, 0)", "thread (0, 1)"],
        "out[c",
    ),
    "no barrier between levels": Faulty(
        *("tree_sum", "__syncthreads();  // each level", "", "race"),
        ["the dynamic shared array partial"],
        "partial[t + step]",
    ),
    "no barrier before the next tile": Faulty(
        *("matmul", "__syncthreads();  // before the next tile", "", "race"),
        ["writes offset 0 of the shared array as", "thread (1, 0) of block (0, 0) reads it"],
        "as[ty][tx] =",
    ),
    "no barrier between two reductions": Faulty(
        *("softmax", "__syncthreads();  // after the last call's reads", "", "race"),
        ["the shared array warps"],
        "% warpSize == 0",
    ),
    "a scan in place": Faulty(
        *("scan", "__syncthreads();  // between reading and writing", "", "race"),
        ["thread 0", "thread 1", "the shared array s"],
        "int before",
    ),
    "a warp that is taken to run in step": Faulty(
        *("warp_tail", "__syncwarp();\n    s[t] = v;", "s[t] = v;", "race"),
        ["__syncwarp()", "the shared array s"],
        "s[t] = v",
    ),
    "counting without atomics": Faulty(
        *("histogram", "atomicAdd(&bins[x[i]], 1)", "bins[x[i]]++", "race"),
        ["the shared array bins"],
        "bins[x[i]]++",
    ),
    "reading counts too soon": Faulty(
        *("histogram", "__syncthreads();  // after counting", "", "race"),
        ["atomically updates", "the shared array bins"],
        "counts + i",
    ),
    "threads that store different values": Faulty(
        *("float_max", "atomicMax(&top, x[threadIdx.x])", "top = x[threadIdx.x]", "race"),
        ["thread 0", "thread 1", "the shared array top"],
        "top = x[threadIdx.x]",
    ),
    "no barrier of the group": Faulty(
        *("tiles", "block.sync();", "tile.sync();", "race"), ["the shared array tops"], "tops[7"
    ),
    "a total without an atomic": Faulty(
        *("tree_sum", "atomicAdd(total, partial[0])", "*total += partial[0]", "race"),
        ["race in global memory", "of total", "of block 0", "of block 1"],
        "*total +=",
    ),
    "bins that are never cleared": Faulty(
        *("histogram", "i < 256; i += blockDim.x) bins", "i < 64; i += blockDim.x) bins", "memory"),
        ["never written", "the shared array bins"],
        "atomicAdd(&bins",
    ),
    "a last block that is not filled": Faulty(
        *("tree_sum", "partial[t] = i < n ? x[i] : 0.0f", "if (i < n) partial[t] = x[i]", "memory"),
        ["never written", "block 2", "partial"],
        "partial[t + step]",
    ),
    "more warps than the block has": Faulty(
        *("softmax", "threadIdx.x % 32 < blockDim.x / 32", "true", "memory"),
        ["never written", "thread 3", "offset 12 of the shared array warps"],
        "? warps[",
    ),
    "a barrier in a branch": Faulty(
        *(
            "scan",
            "__syncthreads();  // between",
            "if (t >= step) __syncthreads();  //",
            "deadlock",
        ),
        ["missed barrier", "thread 0 of block 0", "thread 1 of block 0"],
        "if (t >= step) __sync",
    ),
    "a barrier that idle threads skip": Faulty(
        *("compact", "  }\n  __syncthreads();", "  __syncthreads();\n  }", "deadlock"),
        ["missed barrier", "thread 0 of block 1", "thread 36 of block 1 never reaches it"],
        "__syncthreads",
    ),
    "a barrier in a loop of unequal length": Faulty(
        *("histogram", "1);\n  }", "1);\n    __syncthreads();  // in the loop\n  }", "deadlock"),
        ["missed barrier", "waits at another"],
        "in the loop",
    ),
    "a full mask in a branch": Faulty(
        *("compact", "__shfl_sync(inside", "__shfl_sync(0xffffffff", "deadlock"),
        ["divergent warp", "0xffffffff", "thread 36 of block 1"],
        "__shfl_sync",
    ),
    "a mask without the caller": Faulty(
        *("compact", "__shfl_sync(inside", "__shfl_sync(votes", "deadlock"),
        ["is not in the mask"],
        "__shfl_sync",
    ),
    "a block that skips the grid's barrier": Faulty(
        *("whole_grid", "grid.sync();", "blockIdx.x ? grid.sync() : __syncwarp();", "deadlock"),
        ["waits for the grid"],
        "grid.sync",
    ),
    "a flag that is never set": Faulty(
        *("chained", "ready[b] = 1", "ready[b] = 0", "deadlock"),
        ["a value that no thread writes"],
        "while (ready",
    ),
}
