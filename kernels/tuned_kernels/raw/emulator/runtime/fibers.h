// A stack for each thread that has started and not ended, and switching between them.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include "state.h"

namespace emulator {

// A GPU gives a thread 512 KiB. The compiler refuses a frame larger than that, and each call checks
// that it starts within that, so the rest is never overrun.
constexpr unsigned long LOCAL_BYTES = 512 << 10, STACK_BYTES = 2 * LOCAL_BYTES + (128 << 10);

struct Fiber {
  jmp_buf start, resume;
  char* stack;
};

std::vector<Fiber*> every_fiber, idle_fibers;
jmp_buf scheduler;
char* running_stack;
long fuel;  // Steps until Python gets its turn, so that Ctrl-C stops a kernel that never ends.

// Memory that costs nothing until it is touched.
char* reserve(unsigned long bytes, int protection = PROT_READ | PROT_WRITE) {
  void* memory =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<char*>(memory);
}

void settle_write();

// ucontext only gives a fiber its stack. Switching uses _setjmp, which makes no system call.
void fiber_main() {
  if (_setjmp(every_fiber.back()->start)) {
    launch.kernel->thread(launch.parameters);
    settle_write();
    thread->state = State::done;
    idle_fibers.push_back(thread->fiber);
  }
  _longjmp(scheduler, 1);
}

void add_fiber() {
  static ucontext_t context;
  getcontext(&context);
  char* stack = reserve(STACK_BYTES);
  if (!stack) fail_here(Fault::not_emulated, 0, "finds no memory for its stack");
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  every_fiber.push_back(new Fiber{{}, {}, stack});
  idle_fibers.push_back(every_fiber.back());
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Until it waits or ends.
void run(Thread& next) {
  thread = &next;
  emulator_position.thread = next.position;
  const bool has_started = next.fiber;
  if (!has_started) {
    if (idle_fibers.empty()) add_fiber();
    next.fiber = idle_fibers.back();
    idle_fibers.pop_back();
  }
  running_stack = next.fiber->stack;
  if (!_setjmp(scheduler)) _longjmp(has_started ? next.fiber->resume : next.fiber->start, 1);
}

void suspend(State state, Site site) {
  settle_write();
  fuel -= 32;  // A switch takes as long as many accesses.
  thread->state = state;
  thread->site = site;
  thread->is_returning = false;
  if (!_setjmp(thread->fiber->resume)) _longjmp(scheduler, 1);
}

inline bool is_on_stack(const void* address) {
  return (unsigned long)address - (unsigned long)running_stack < STACK_BYTES;
}

}  // namespace emulator
