// Running a grid. Blocks run one after another, unless one waits for others. Then as many are
// resident as a GPU would hold, and they take turns.
#pragma once

#include "warps.h"

namespace emulator {

constexpr long FUEL = 1 << 24;
constexpr unsigned long MOST_IDLE_TURNS = 1 << 12;

struct Resident : Block {
  State state;
  std::deque<Shadow> shadows;
};

std::deque<std::unique_ptr<Resident>> residents;  // The first runs next.
std::unique_ptr<Resident> spare;                  // One that has ended, for its memory.
unsigned long started;

// Shared memory has one address, so it is saved while other blocks run.
void save_shared(Resident& resident) {
  resident.shadows.resize(used_buffers.size());
  for (unsigned n = 0; n < used_buffers.size(); ++n) {
    const SharedBuffer& buffer = *used_buffers[n];
    resident.shadows[n].saved.assign(buffer.begin, buffer.begin + buffer.bytes);
  }
}

void switch_to(Resident& next) {
  block = &next;
  shadows = &next.shadows;
  emulator_position.block = next.position;
  for (unsigned n = 0; n < used_buffers.size(); ++n) {
    const SharedBuffer& buffer = *used_buffers[n];
    if (n < next.shadows.size() && !next.shadows[n].saved.empty()) {
      memcpy(buffer.begin, next.shadows[n].saved.data(), buffer.bytes);
      next.shadows[n].saved.clear();
    } else {
      memset(buffer.begin, POISON, buffer.bytes);
    }
  }
}

void start_block() {
  auto next = spare ? std::move(spare) : std::make_unique<Resident>();
  next->number = nth(started++, volume(launch.blocks));
  next->position = unravel(next->number, launch.blocks);
  next->first_epoch = next->epoch = ++last_epoch;
  next->threads.resize(volume(launch.threads));
  for (unsigned index = 0; index < next->threads.size(); ++index) {
    Thread& each = next->threads[index] = {index, unravel(index, launch.threads)};
    each.clock[each.lane()] = 1;
  }
  residents.push_front(std::move(next));
  turns_without_progress = 0;
}

void pass_grid_barrier() {
  if (residents.size() < volume(launch.blocks)) {
    const Thread& waiter = *first_in(*block, State::at_grid_barrier);
    fail(Fault::deadlock, waiter.site, 0,
         "missed barrier: %s waits for the grid, and some blocks never reach that barrier",
         name_of(waiter.index).chars);
  }
  grid_barrier_epoch = last_epoch;
  for (auto& each : residents) pass_barrier(*each), each->state = State::ready;
}

// The first resident waits, so another runs.
void take_turns(Resident& waiting) {
  save_shared(waiting);
  residents.push_back(std::move(residents.front()));
  residents.pop_front();
  const auto is_at_barrier = [](auto& each) { return each->state == State::at_grid_barrier; };
  if (started < volume(launch.blocks) && residents.size() < launch.most_resident_blocks) {
    start_block();
  } else if (std::all_of(residents.begin(), residents.end(), is_at_barrier)) {
    pass_grid_barrier();
  } else if (const Thread* poller = first_in(waiting, State::polling)) {
    if (++turns_without_progress < MOST_IDLE_TURNS + residents.size()) return;
    fail(Fault::deadlock, poller->site, 0, "deadlock: %s waits for a value that no thread writes",
         name_of(poller->index).chars);
  }
}

// Returns whether there is more to run.
bool run_for_a_while() {
  for (fuel = FUEL; fuel >= 0;) {
    if (residents.empty()) {
      if (started == volume(launch.blocks)) return false;
      start_block();
    }
    Resident& next = *residents.front();
    if (block != &next) switch_to(next);
    fuel -= next.threads.size();
    next.state = run_block();
    if (next.state == State::ready) break;
    if (next.state == State::done) {
      spare = std::move(residents.front());
      residents.pop_front();
      turns_without_progress = 0;
    } else {
      take_turns(next);
    }
    block = nullptr;
  }
  return true;
}

void start_launch(const Configuration& configuration) {
  launch = configuration;
  emulator_position = {{}, {}, launch.threads, launch.blocks};
  dynamic_buffer = {{"", dynamic_memory(), launch.dynamic_bytes, FAR}, Padding::none};
  char* const library = launch.kernel->library_begin;
  variables.begin = library, variables.bytes = launch.kernel->library_end - library;
  variables.item_bytes = 1;
}

void forget_threads() {
  residents.clear();
  spare.reset();
  used_buffers.clear();
  printed.clear();
  idle_fibers = every_fiber;
  block = nullptr, thread = nullptr;
  report = {}, suspect = {};
  unwritten_address = nullptr, has_fenced = false;
  started = last_epoch = grid_barrier_epoch = 0;
}

// Whether or not it ran to its end.
void end_launch(bool keep_writes) {
  release_globals(keep_writes);
  forget_threads();
}

}  // namespace emulator
