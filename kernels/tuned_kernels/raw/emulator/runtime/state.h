// The launch that is running, its threads, and how a fault ends it.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <string>
#include <vector>

#include "../include/emulator/calls.h"

__attribute__((visibility("default"))) emulator::Position emulator_position;

namespace emulator {

constexpr unsigned WARP = 32;

// A place in the kernel's code, as an offset in its library. Python finds its line.
using Site = unsigned;

// As `launching.py` declares them.
struct Configuration {
  const Kernel* kernel;
  void* const* parameters;
  uint3 blocks, threads;
  unsigned dynamic_bytes, most_shared_bytes, most_resident_blocks;
  bool is_cooperative, is_reversed;
  bool may_hide_tensors;  // As by an address in a struct.
};

enum class Fault { none, memory, race, deadlock, trap, too_large, not_emulated };

struct Report {
  Fault fault;
  Site sites[2];
  char message[600];
};

enum class State {
  ready,
  polling,
  at_barrier,
  at_grid_barrier,
  at_collective,
  at_activemask,
  done
};

// `epoch` names the stretch between two barriers of one block, and `time` counts the thread's
// warp collectives.
struct Access {
  Site site;
  unsigned epoch, time;
  unsigned short thread;
  bool is_read, is_compare_and_swap;
};

struct Fiber;

struct Thread {
  unsigned index;
  uint3 position;
  Fiber* fiber;
  State state;
  Site site;  // Where it waits.
  bool is_returning, has_used_atomics;
  unsigned polls;
  unsigned clock[WARP];    // For each lane of its warp, the last time that precedes this thread's.
  unsigned visible[WARP];  // The same, for the writes that this thread can see.

  // The barrier or the collective that it waits at.
  Collective collective;
  unsigned mask, bytes;
  const void* own;
  void* all;

  unsigned lane() const { return index % WARP; }
};

struct Block {
  uint3 position;
  unsigned long number;
  unsigned first_epoch, epoch;
  std::vector<Thread> threads;
  Votes votes;
};

Configuration launch;
Block* block;
Thread* thread;  // Null between launches, when host code may run.
Report report;
jmp_buf abandon;
std::string printed;

struct Text {
  char chars[48];
};

// With as many coordinates as the launch has.
Text coordinates(uint3 at, uint3 size) {
  Text text;
  const char* format = size.z > 1 ? "(%u, %u, %u)" : size.y > 1 ? "(%u, %u)" : "%u";
  snprintf(text.chars, sizeof text, format, at.x, at.y, at.z);
  return text;
}

uint3 unravel(unsigned long index, uint3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

unsigned long volume(uint3 size) { return 1ul * size.x * size.y * size.z; }

struct Name {
  char chars[128];
};

Name name_of(unsigned index, unsigned long block_number = block->number) {
  Name name;
  snprintf(name.chars, sizeof name, "thread %s of block %s",
           coordinates(unravel(index, launch.threads), launch.threads).chars,
           coordinates(unravel(block_number, launch.blocks), launch.blocks).chars);
  return name;
}

Site site_of(const void* return_address) {
  return static_cast<const char*>(return_address) - 1 - launch.kernel->library_begin;
}

// Notes a fault, unless one is noted already, which may be the cause of this one. The block runs on
// to its next barrier, where a better explanation may turn up.
__attribute__((format(printf, 4, 5))) void note(Fault fault, Site first, Site second,
                                                const char* format, ...) {
  if (report.fault != Fault::none) return;
  report = {fault, {first, second}, {}};
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(report.message, sizeof report.message, format, arguments);
  va_end(arguments);
}

template <typename... Arguments>
[[noreturn]] void fail(Fault fault, Site first, Site second, Arguments... format) {
  note(fault, first, second, format...);
  _longjmp(abandon, 1);
}

// For a fault of the running thread alone.
[[noreturn]] void fail_here(Fault fault, Site site, const char* what) {
  fail(fault, site, 0, "%s %s", name_of(thread->index).chars, what);
}

void stop_if_noted() {
  if (report.fault != Fault::none) _longjmp(abandon, 1);
}

}  // namespace emulator
