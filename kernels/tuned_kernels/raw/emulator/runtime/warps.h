// Running one block: each warp goes as far as it can before the next, up to a barrier.
#pragma once

#include "accesses.h"

namespace emulator {

constexpr unsigned MOST_GATHERED_BYTES = 128;

unsigned last_epoch;
int absent_byte = POISON;

unsigned long nth(unsigned long n, unsigned long count) {
  return launch.is_reversed ? count - 1 - n : n;
}

struct Warp {
  Thread* lanes;
  unsigned size;

  template <typename Test>
  unsigned where(Test test) const {
    unsigned found = 0;
    for (unsigned lane = 0; lane < size; ++lane) found |= unsigned(test(lanes[lane])) << lane;
    return found;
  }

  unsigned in(State state) const {
    return where([&](const Thread& each) { return each.state == state; });
  }

  template <typename Visit>
  void visit(unsigned mask, Visit visit) const {
    for (; mask; mask &= mask - 1) visit(lanes[__builtin_ctz(mask)]);
  }

  // The lanes that `waiter` still waits for.
  unsigned absent(const Thread& waiter) const {
    return waiter.mask & where([&](const Thread& each) {
             return each.state != State::done &&
                    !(each.state == State::at_collective && each.mask == waiter.mask &&
                      each.collective == waiter.collective && each.bytes == waiter.bytes);
           });
  }

  void complete_collective(unsigned members, unsigned bytes, bool orders_writes) const {
    char gathered[WARP * MOST_GATHERED_BYTES];
    unsigned clock[WARP] = {}, visible[WARP] = {};
    memset(gathered, absent_byte, WARP * bytes);  // What an absent lane gives is undefined.
    visit(members, [&](const Thread& each) {
      memcpy(gathered + each.lane() * bytes, each.own, bytes);
      for (unsigned n = 0; n < WARP; ++n) clock[n] = std::max(clock[n], each.clock[n]);
      if (!orders_writes) return;
      for (unsigned n = 0; n < WARP; ++n) visible[n] = std::max(visible[n], each.visible[n]);
      visible[each.lane()] = each.clock[each.lane()];
    });
    visit(members, [&](Thread& each) {
      memcpy(each.all, gathered, WARP * bytes);
      memcpy(each.clock, clock, sizeof clock);
      if (orders_writes) memcpy(each.visible, visible, sizeof visible);
      ++each.clock[each.lane()];
    });
    release(members);
  }

  void release(unsigned members) const {
    visit(members, [&](Thread& each) { each.state = State::ready, each.mask = members; });
  }

  // Whether any lane can go on.
  bool complete_collectives() const {
    const unsigned waiting = in(State::at_collective);
    visit(waiting, [&](const Thread& each) {
      if (each.state == State::at_collective && !absent(each)) {
        complete_collective(each.mask & waiting, each.bytes, each.collective == Collective::sync);
      }
    });
    if (in(State::ready)) return true;
    // The active lanes are those at one place, when no more can come.
    const unsigned asking = in(State::at_activemask);
    if (!asking) return false;
    Site first = ~0u;
    visit(asking, [&](const Thread& each) { first = std::min(first, each.site); });
    release(asking & where([&](const Thread& each) { return each.site == first; }));
    return true;
  }

  void run_until_stuck() const {
    do {
      for (unsigned n = 0; n < size && fuel >= 0; ++n) {
        if (Thread& next = lanes[nth(n, size)]; next.state == State::ready) run(next);
      }
    } while (fuel >= 0 && complete_collectives());
    const unsigned waiting = in(State::at_collective);
    if (!waiting || fuel < 0 || in(State::polling)) return;
    const Thread& waiter = lanes[__builtin_ctz(waiting)];
    const Thread& other = lanes[__builtin_ctz(absent(waiter))];
    fail(Fault::deadlock, waiter.site, other.site,
         "divergent warp: %s waits for the lanes of mask %#x, and %s waits somewhere else",
         name_of(waiter.index).chars, waiter.mask, name_of(other.index).chars);
  }
};

Thread* first_in(Block& of, State state) {
  for (Thread& each : of.threads) {
    if (each.state == state) return &each;
  }
  return nullptr;
}

// As on a GPU, a thread that has left by `return;` no longer counts. One that ran to the end of the
// kernel went around the barrier.
void require_all_at(const Thread& waiter) {
  for (const Thread& each : block->threads) {
    if (each.state == State::done ? each.is_returning : each.site == waiter.site) continue;
    report = {};  // Any race that was noted on the way comes of this.
    const bool has_ended = each.state == State::done;
    fail(Fault::deadlock, waiter.site, has_ended ? 0 : each.site,
         "missed barrier: %s waits at a barrier, and %s %s", name_of(waiter.index).chars,
         name_of(each.index).chars, has_ended ? "never reaches it" : "waits at another");
  }
}

void pass_barrier(Block& of) {
  of.epoch = ++last_epoch;
  of.votes = {};
  for (Thread& each : of.threads) {
    if (each.state == State::done) continue;
    ++(each.mask ? of.votes.yes : of.votes.no);
    each.state = State::ready;
  }
}

// Returns `done`, or why the block cannot go on. It is `ready` if the fuel ran out.
State run_block() {
  const unsigned count = block->threads.size(), warps = (count + WARP - 1) / WARP;
  for (Thread& each : block->threads) {
    if (each.state == State::polling) each.state = State::ready;
  }
  while (true) {
    for (unsigned n = 0; n < warps; ++n) {
      const unsigned first = nth(n, warps) * WARP;
      Warp{&block->threads[first], std::min(WARP, count - first)}.run_until_stuck();
      if (fuel < 0) return stop_if_noted(), State::ready;
    }
    if (first_in(*block, State::polling)) return stop_if_noted(), State::polling;
    const Thread* waiter = first_in(*block, State::at_barrier);
    if (!waiter) waiter = first_in(*block, State::at_grid_barrier);
    if (waiter) require_all_at(*waiter);
    stop_if_noted();
    if (!waiter) return State::done;
    if (waiter->state == State::at_grid_barrier) return State::at_grid_barrier;
    pass_barrier(*block);
  }
}

}  // namespace emulator
