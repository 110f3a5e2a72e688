// Runs a grid on one CPU thread. Blocks run in turn. A block's threads are fibers, and each warp
// runs as far as it can before the next starts, so a missing barrier shows as a wrong result. The
// blocks of a cluster take turns between its exchanges.
//
// Kernels are built with the compiler's address and alignment instrumentation, whose hooks are at
// the end of this file: every access is checked before it happens.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "cuda.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Region {
  char *begin, *end;
  bool writable;
};

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, MAX_CLUSTER = 8, STACK_BYTES = 128 << 10;
constexpr unsigned MAX_SPINS = 1 << 16;
constexpr int POISON = 0xfb;

enum class State { ready, at_barrier, at_exchange, at_cluster, done };

struct Fiber {
  jmp_buf start, resume;
  char* stack;
  bool running;
  State state;
  const char* file;
  int line;
  Collective kind;
  unsigned mask, source_lane;
  unsigned long long sent, received;
};

// One block of a cluster. While another runs, its shared memory lies in `saved`.
struct Block {
  Fiber fibers[MAX_THREADS];
  char *saved, *dirty_begin, *dirty_end;
};

Block cluster[MAX_CLUSTER];
unsigned long long gathered[MAX_CLUSTER];
Fiber* fibers;  // The running block's.
const char* running_stack;
jmp_buf scheduler, abandon;
char message[400];

const EmulatedKernel* kernel;
alignas(16) char parameters[4096];
const Region* regions;
unsigned region_count;
Region dynamic_shared;
unsigned spins;
bool reversed;
char *dirty_begin, *dirty_end;  // The shared memory that the current block has written.

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  const int used =
      snprintf(message, sizeof message, "block %u, thread %u: ", blockIdx.x, threadIdx.x);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
  _longjmp(abandon, 1);
}

unsigned nth(unsigned n, unsigned count) { return reversed ? count - 1 - n : n; }

// ucontext only gives a fiber its stack. Switching uses _setjmp, which makes no system call.
void fiber_main() {
  if (_setjmp(fibers[threadIdx.x].start)) {
    kernel->thread(parameters);
    fibers[threadIdx.x].state = State::done;
  }
  _longjmp(scheduler, 1);
}

void create_fiber(unsigned thread) {
  static ucontext_t context;
  threadIdx.x = thread;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) fail("no memory for its stack");
  fibers[thread].stack = static_cast<char*>(context.uc_stack.ss_sp);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void run_thread(unsigned thread) {
  Fiber& fiber = fibers[thread];
  threadIdx.x = thread;
  running_stack = fiber.stack;
  if (_setjmp(scheduler)) return;
  if (fiber.running) _longjmp(fiber.resume, 1);
  fiber.running = true;
  _longjmp(fiber.start, 1);
}

void suspend(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

template <typename Test>
unsigned lanes_where(unsigned mask, Test test) {
  unsigned lanes = 0;
  for (unsigned lane = 0; lane < WARP; ++lane) lanes |= unsigned(test(lane)) << lane;
  return lanes & mask;
}

// Completes the exchange that `lane` waits at, if all its members have arrived.
bool complete_exchange(Fiber* warp, unsigned lane) {
  const unsigned mask = warp[lane].mask;
  const Collective kind = warp[lane].kind;
  const auto has_arrived = [&](unsigned n) {
    return warp[n].state == State::at_exchange && warp[n].mask == mask && warp[n].kind == kind;
  };
  if (lanes_where(mask, has_arrived) != mask) return false;
  const unsigned votes = lanes_where(mask, [&](unsigned n) { return warp[n].sent != 0; });
  for (unsigned member = 0; member < WARP; ++member) {
    if (!(mask >> member & 1)) continue;
    Fiber& fiber = warp[member];
    const auto matches = [&](unsigned n) { return warp[n].sent == fiber.sent; };
    fiber.received = kind == Collective::shuffle  ? warp[fiber.source_lane].sent
                     : kind == Collective::ballot ? votes
                                                  : lanes_where(mask, matches);
    fiber.state = State::ready;
  }
  return true;
}

void run_warp(unsigned first) {
  Fiber* warp = fibers + first;
  for (bool progress = true; progress;) {
    for (unsigned n = 0; n < WARP; ++n) {
      if (warp[nth(n, WARP)].state == State::ready) run_thread(first + nth(n, WARP));
    }
    progress = false;
    for (unsigned lane = 0; lane < WARP; ++lane) {
      if (warp[lane].state == State::at_exchange) progress |= complete_exchange(warp, lane);
    }
  }
  for (unsigned lane = 0; lane < WARP; ++lane) {
    if (warp[lane].state != State::at_exchange) continue;
    threadIdx.x = first + lane;
    fail("divergent warp collective: some lanes of mask %#x never arrive", warp[lane].mask);
  }
}

// Lets the block through its barrier. False when none of its threads is at one.
bool pass_barrier() {
  unsigned waiter = 0;
  while (waiter < blockDim.x && fibers[waiter].state != State::at_barrier) ++waiter;
  if (waiter == blockDim.x) return false;
  const Fiber& site = fibers[waiter];
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    Fiber& fiber = fibers[threadIdx.x];
    if (fiber.state != State::at_barrier || fiber.file != site.file || fiber.line != site.line) {
      fail("divergent barrier: never reaches the one at %s:%d", site.file, site.line);
    }
    fiber.state = State::ready;
  }
  return true;
}

unsigned warp_count() { return (blockDim.x + WARP - 1) / WARP; }

void poison_shared() {
  if (dirty_begin < dirty_end) __builtin_memset(dirty_begin, POISON, dirty_end - dirty_begin);
  dirty_begin = kernel->shared_end;
  dirty_end = kernel->shared_begin;
  __builtin_memset(dynamic_shared.begin, POISON, dynamic_shared.end - dynamic_shared.begin);
}

void start_block() {
  spins = 0;
  for (unsigned thread = 0; thread < warp_count() * WARP; ++thread) {
    if (!fibers[thread].stack) create_fiber(thread);
    fibers[thread].state = thread < blockDim.x ? State::ready : State::done;
    fibers[thread].running = false;
  }
}

// Copies shared memory out to `saved`, or back. All of it: a write to a scalar calls no hook.
void move_shared(Block& block, bool out) {
  const unsigned long fixed = kernel->shared_end - kernel->shared_begin;
  const unsigned long dynamic = dynamic_shared.end - dynamic_shared.begin;
  if (out) block.saved = static_cast<char*>(realloc(block.saved, fixed + dynamic + 1));
  const auto move = [&](char* live, char* saved, unsigned long bytes) {
    __builtin_memcpy(out ? saved : live, out ? live : saved, bytes);
  };
  move(kernel->shared_begin, block.saved, fixed);
  move(dynamic_shared.begin, block.saved + fixed, dynamic);
}

void pause_block(Block& block) {
  block.dirty_begin = dirty_begin;
  block.dirty_end = dirty_end;
  move_shared(block, true);
}

void resume_block(Block& block) {
  dirty_begin = block.dirty_begin;
  dirty_end = block.dirty_end;
  move_shared(block, false);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = State::ready;
}

// Runs until the block ends or waits for its cluster. Returns the threads that wait.
unsigned run_block() {
  do {
    for (unsigned n = 0; n < warp_count(); ++n) run_warp(nth(n, warp_count()) * WARP);
  } while (pass_barrier());
  unsigned waiting = 0;
  for (unsigned n = 0; n < blockDim.x; ++n) waiting += fibers[n].state == State::at_cluster;
  return waiting;
}

void run_cluster(unsigned first, unsigned size) {
  for (bool is_start = true;; is_start = false) {
    unsigned waiting = 0;
    for (unsigned n = 0; n < size; ++n) {
      Block& block = cluster[nth(n, size)];
      blockIdx.x = first + nth(n, size);
      fibers = block.fibers;
      poison_shared();
      is_start ? start_block() : resume_block(block);
      if (const unsigned threads = run_block()) {
        waiting += threads;
        pause_block(block);
      }
    }
    if (!waiting) return;
    if (waiting != size * blockDim.x) fail("divergent cluster: some threads never arrive");
    for (unsigned n = 0; n < size; ++n) gathered[n] = cluster[n].fibers[0].sent;
  }
}

__attribute__((noinline)) void check_off_stack(char* address, unsigned long bytes, bool write) {
  const auto within = [&](const char* begin, const char* end) {
    return address >= begin && address < end && bytes <= (unsigned long)(end - address);
  };
  if (!write && within(parameters, parameters + kernel->parameter_bytes)) return;
  if (within(dynamic_shared.begin, dynamic_shared.end)) return;
  bool read_only = false;
  for (unsigned i = 0; i < region_count; ++i) {
    if (!within(regions[i].begin, regions[i].end)) continue;
    if (!write || regions[i].writable) return;
    read_only = true;
  }
  if (within(kernel->shared_begin, kernel->shared_end)) {
    if (write && address < dirty_begin) dirty_begin = address;
    if (write && address + bytes > dirty_end) dirty_end = address + bytes;
    return;
  }
  const auto is = [&](const dim3& built_in) {
    return within((char*)&built_in, (char*)(&built_in + 1));
  };
  if (!write && (is(threadIdx) || is(blockIdx) || is(blockDim) || is(gridDim) ||
                 within((char*)gathered, (char*)(gathered + MAX_CLUSTER)) ||
                 within(kernel->library, kernel->shared_begin))) {
    return;
  }
  fail("%s of %lu bytes %s", write ? "write" : "read", bytes,
       read_only ? "to an input" : "outside every tensor");
}

// Nearly every access is to a local variable, so that case is kept to one comparison.
inline void check(char* address, unsigned long bytes, bool write) {
  const unsigned long offset = (unsigned long)address - (unsigned long)running_stack;
  if (offset > STACK_BYTES - bytes || bytes > STACK_BYTES) check_off_stack(address, bytes, write);
}

}  // namespace

extern "C" {

// Returns null, or what went wrong.
const char* emulator_launch(const EmulatedKernel* launched, unsigned blocks, unsigned threads,
                            unsigned shared_bytes, unsigned cluster_size, const char* packed,
                            unsigned long packed_bytes, const Region* allowed,
                            unsigned allowed_count, bool in_reverse) {
  if (packed_bytes != launched->parameter_bytes) return "the arguments do not fit the parameters";
  if (packed_bytes > sizeof parameters) return "a kernel has at most 4096 bytes of parameters";
  if (threads == 0 || threads > MAX_THREADS) return "a block has 1 to 1024 threads";
  if (cluster_size > MAX_CLUSTER || blocks % cluster_size)
    return "a grid is whole clusters of 1 to 8";
  alignas(128) static char shared[227 << 10];
  if (shared_bytes > sizeof shared) return "a block has at most 227 KiB of shared memory";
  dynamic_shared = {shared, shared + shared_bytes, true};
  kernel = launched;
  __builtin_memcpy(parameters, packed, packed_bytes);
  regions = allowed;
  region_count = allowed_count;
  reversed = in_reverse;
  gridDim = {blocks, 1, 1};
  blockDim = {threads, 1, 1};
  dirty_begin = kernel->shared_begin;
  dirty_end = kernel->shared_end;
  if (_setjmp(abandon)) return message;
  const unsigned clusters = blocks / cluster_size;
  for (unsigned n = 0; n < clusters; ++n)
    run_cluster(nth(n, clusters) * cluster_size, cluster_size);
  return nullptr;
}

void emulator_barrier(const char* file, int line) {
  fibers[threadIdx.x].file = file;
  fibers[threadIdx.x].line = line;
  suspend(State::at_barrier);
}

unsigned long long emulator_exchange(Collective kind, unsigned mask, unsigned long long value,
                                     unsigned source_lane) {
  if (!(mask >> threadIdx.x % WARP & mask >> source_lane & 1)) {
    fail("warp collective whose mask %#x leaves out this lane or its source", mask);
  }
  Fiber& fiber = fibers[threadIdx.x];
  fiber.kind = kind;
  fiber.mask = mask;
  fiber.sent = value;
  fiber.source_lane = source_lane;
  suspend(State::at_exchange);
  return fiber.received;
}

const unsigned long long* emulator_cluster_gather(unsigned long long value) {
  fibers[threadIdx.x].sent = value;
  suspend(State::at_cluster);
  return gathered;
}

void emulator_spin() {
  if (++spins > MAX_SPINS) fail("deadlock: it waits for a thread that has not started");
}

char* emulator_dynamic_shared() { return dynamic_shared.begin; }

#define ACCESS_HOOKS(BYTES)                                                          \
  void __asan_load##BYTES##_noabort(char* address) { check(address, BYTES, false); } \
  void __asan_store##BYTES##_noabort(char* address) { check(address, BYTES, true); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __asan_loadN_noabort(char* address, unsigned long bytes) { check(address, bytes, false); }
void __asan_storeN_noabort(char* address, unsigned long bytes) { check(address, bytes, true); }
void __asan_handle_no_return() {}

void __ubsan_handle_type_mismatch_v1_abort(const void* site, void*) {
  struct Site {
    const char* file;
    unsigned line;
  };
  const auto* where = static_cast<const Site*>(site);
  fail("misaligned access at %s:%u", where->file, where->line);
}
}
