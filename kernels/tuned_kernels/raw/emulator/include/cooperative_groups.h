// A block, the grid, and groups within a warp.
#pragma once

namespace cooperative_groups {

// Any group that is a block or lies within a warp.
class thread_group {
 public:
  void sync() const { lanes ? __syncwarp(lanes) : __syncthreads(); }
  unsigned num_threads() const {
    return lanes ? __popc(lanes) : blockDim.x * blockDim.y * blockDim.z;
  }
  unsigned size() const { return num_threads(); }
  unsigned thread_rank() const {
    return lanes ? __popc(below(emulator::lane())) : emulator::thread_rank();
  }

  unsigned below(unsigned lane) const { return lanes & ((1ul << lane) - 1); }
  unsigned lanes = 0;  // Zero for the whole block.
};

struct thread_block : thread_group {
  static void sync() { __syncthreads(); }
  static unsigned num_threads() { return thread_group().size(); }
  static unsigned size() { return num_threads(); }
  static unsigned thread_rank() { return emulator::thread_rank(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

struct grid_group {
  static bool is_valid() { return true; }
  static void sync() { emulator_grid_barrier(); }
  static dim3 dim_blocks() { return gridDim; }
  static dim3 group_dim() { return gridDim; }
  static dim3 block_index() { return blockIdx; }
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long num_threads() { return num_blocks() * thread_block().size(); }
  static unsigned long long size() { return num_threads(); }

  static unsigned long long block_rank() {
    return (1ull * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }

  static unsigned long long thread_rank() {
    return block_rank() * thread_block().size() + emulator::thread_rank();
  }
};

class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(unsigned members, unsigned rank = 0, unsigned groups = 1)
      : thread_group{members}, rank(rank), groups(groups) {}

  unsigned meta_group_rank() const { return rank; }
  unsigned meta_group_size() const { return groups; }

  template <typename T>
  T shfl(T value, unsigned source) const {
    return from(value, source % size());
  }

  template <typename T>
  T shfl_up(T value, unsigned distance) const {
    return from(value, long(thread_rank()) - distance);
  }

  template <typename T>
  T shfl_down(T value, unsigned distance) const {
    return from(value, long(thread_rank()) + distance);
  }

  int any(int vote) const { return __any_sync(lanes, vote); }
  int all(int vote) const { return __all_sync(lanes, vote); }
  unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes, vote)); }

  template <typename T>
  unsigned match_any(T value) const {
    return by_rank(__match_any_sync(lanes, value));
  }

  template <typename T>
  unsigned match_all(T value, int& are_equal) const {
    return by_rank(__match_all_sync(lanes, value, &are_equal));
  }

 protected:
  // A rank that the group lacks gives this thread's own value.
  template <typename T>
  T from(T value, long source) const {
    unsigned rest = lanes;
    for (long n = source >= 0 && source < size() ? source : thread_rank(); n; --n) rest &= rest - 1;
    return emulator::shuffle(lanes, value, __builtin_ctz(rest), 32);
  }

 private:
  unsigned by_rank(unsigned of_lanes) const {
    unsigned ranks = 0;
    for (; of_lanes; of_lanes &= of_lanes - 1)
      ranks |= 1u << __popc(below(__builtin_ctz(of_lanes)));
    return ranks;
  }

  unsigned rank, groups;
};

// The lanes of `parent` whose ranks lie in the same run of `size` as this thread's.
inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  if (size < 1 || size > 32 || size & (size - 1)) {
    emulator_refuse("asks for a tile whose size is not a power of two up to 32");
  }
  const thread_group warp = {parent.lanes ? parent.lanes : ~0u};
  unsigned members = 0;
  for (unsigned lane = 0; lane < 32; ++lane) {
    members |= unsigned(__popc(warp.below(lane)) / size == warp.thread_rank() / size) << lane;
  }
  return coalesced_group(members & warp.lanes, parent.thread_rank() / size,
                         (parent.size() + size - 1) / size);
}

template <unsigned SIZE, typename Parent = void>
struct thread_block_tile : coalesced_group {
  static_assert(SIZE <= 32, "the emulator has no tile of more than one warp");
  thread_block_tile(const coalesced_group& group) : coalesced_group(group) {}

  static constexpr unsigned num_threads() { return SIZE; }
  static constexpr unsigned size() { return SIZE; }

  template <typename T>
  T shfl_xor(T value, unsigned flipped) const {
    return from(value, thread_rank() ^ flipped);
  }
};

template <unsigned SIZE>
thread_block_tile<SIZE> tiled_partition(const thread_group& parent) {
  return tiled_partition(parent, SIZE);
}

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
inline thread_block_tile<1> this_thread() { return tiled_partition<1>(thread_block()); }
inline coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }

// The groups are ranked by their first lanes.
template <typename Label>
coalesced_group labeled_partition(const coalesced_group& parent, Label label) {
  const unsigned members = __match_any_sync(parent.lanes, label), first = members & -members;
  const unsigned firsts = __ballot_sync(parent.lanes, first >> emulator::lane() & 1);
  return coalesced_group(members, __popc(firsts & (first - 1)), __popc(firsts));
}

inline coalesced_group binary_partition(const coalesced_group& parent, bool side) {
  const unsigned members = __match_any_sync(parent.lanes, side);
  return members == parent.lanes ? coalesced_group(members) : coalesced_group(members, side, 2);
}

inline coalesced_group labeled_partition(const coalesced_group& parent, bool side) {
  return binary_partition(parent, side);
}

template <typename Group, typename Function, typename... Arguments>
void invoke_one(const Group& group, Function&& function, Arguments&&... arguments) {
  if (!group.thread_rank()) function(std::forward<Arguments>(arguments)...);
}

template <typename Group>
void sync(const Group& group) {
  group.sync();
}

}  // namespace cooperative_groups
