// What a user's kernel asks of the emulator. `runtime/exports.cpp` implements it.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace emulator {

// The lanes that meet must have called the same function with the same mask.
enum class Collective { sync, shuffle, vote, match, reduce, matrix };
// An exchange initialises its location. A compare-and-swap is meant to follow a plain read.
enum class Atomic { update, exchange, compare_and_swap };

// How much of a read may be padding, which is never written. An array of bytes is cast to other
// types, of which up to half is taken to be padding.
enum class Padding { none, up_to_half, any };

struct Position {
  uint3 thread, block, threads, blocks;
};

struct Votes {
  int yes, no;
};

// How the kernel declared its `extern __shared__` array.
struct DynamicShared {
  const char* name;
  Padding padding;
};

// What a built library exports.
struct Kernel {
  void (*thread)(void* const* parameters);
  char *library_begin, *library_end;
  const DynamicShared* dynamic_shared;
};

}  // namespace emulator

extern "C" {
extern emulator::Position emulator_position;

emulator::Votes emulator_barrier(bool vote);
void emulator_grid_barrier();
// Waits for the lanes of `mask`, and puts the `bytes` of each in its place in `all`. Returns the
// lanes that took part, which leaves out those that have ended.
unsigned emulator_gather(emulator::Collective kind, unsigned mask, const void* own, unsigned bytes,
                         void* all);
// The thread has taken the value of a lane that was not among those.
void emulator_took_absent_lane(unsigned lane);
unsigned emulator_active_lanes();
// The thread has reached a `return;`.
void emulator_returning();
void emulator_fence();

// No other thread runs between the two halves of an atomic operation.
void emulator_atomic_read(emulator::Atomic kind, void* address, void* old, unsigned bytes);
void emulator_atomic_write(void* address, const void* value, unsigned bytes);

void* emulator_static_shared(const char* name, unsigned long bytes, emulator::Padding padding);
void* emulator_dynamic_shared();
void emulator_require_alignment(const void* address, unsigned long bytes);
void emulator_launch_bounds(unsigned most_threads, unsigned = 0, unsigned = 0);
[[noreturn]] void emulator_fail(const char* what);
[[noreturn]] void emulator_refuse(const char* what);

// For a binary float format. `mode` is one of "nzud": to nearest, to zero, up or down.
unsigned emulator_narrow(double value, int exponent_bits, int fraction_bits, char mode);
float emulator_widen(unsigned bits, int exponent_bits, int fraction_bits);
}
