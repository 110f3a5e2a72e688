// The check that precedes each access to memory.
#pragma once

#include "races.h"

namespace emulator {

constexpr int POISON = 0xff;
// A thread that has read a flag so often lets the others run.
constexpr unsigned POLLS_PER_TURN = 64;

unsigned long turns_without_progress;

void start_using(SharedBuffer& buffer, Site site) {
  used_buffers.push_back(&buffer);
  memset(buffer.begin, POISON, buffer.bytes);
  unsigned long total = 0;
  for (const SharedBuffer* each : used_buffers) total += each == &dynamic_buffer ? 0 : each->bytes;
  if (total > MOST_STATIC_BYTES) {
    fail(Fault::too_large, site, 0,
         "with %s it has %lu bytes of static shared memory, and a kernel may have %lu",
         name_of(buffer), total, MOST_STATIC_BYTES);
  }
  if (total + launch.dynamic_bytes > launch.most_shared_bytes) {
    fail(Fault::too_large, site, 0,
         "it needs %lu static and %u dynamic bytes of shared memory, and a block may have %u",
         total, launch.dynamic_bytes, launch.most_shared_bytes);
  }
}

SharedBuffer* unused_buffer_at(const char* address, unsigned long bytes) {
  if (dynamic_buffer.holds(address, bytes)) {
    dynamic_buffer.padding = launch.kernel->dynamic_shared->padding;
    return &dynamic_buffer;
  }
  for (SharedBuffer& each : static_buffers) {
    if (each.holds(address, bytes)) return &each;
  }
  return nullptr;
}

void check_off_stack(char* address, unsigned long bytes, Use use, const void* caller) {
  if (!thread || !bytes) return;
  const Site site = site_of(caller);
  thread->is_returning = false;
  if (--fuel < 0) suspend(State::ready, site);
  if (use != Use::read) {
    settle_write();
    turns_without_progress *= use != Use::write;
  }
  if (variables.holds(address, bytes)) {
    if (use != Use::read) save_variables(address, bytes);
    return check_global(variables, address, bytes, use, site);
  }
  for (unsigned number = 0; number < used_buffers.size(); ++number) {
    if (used_buffers[number]->holds(address, bytes)) {
      return check_shared(number, address, bytes, use, site);
    }
  }
  for (GlobalBuffer& each : global_buffers) {
    if (!each.holds(address, bytes)) continue;
    if (use == Use::write) thread->polls = 0;
    return check_global(each, address, bytes, use, site);
  }
  const unsigned long in_position = address - reinterpret_cast<char*>(&emulator_position);
  if (use == Use::read && in_position < sizeof(Position)) return;
  SharedBuffer* unused = unused_buffer_at(address, bytes);
  if (!unused) fail_out_of_bounds(address, bytes, use != Use::read, site);
  start_using(*unused, site);
  check_shared(used_buffers.size() - 1, address, bytes, use, site);
}

inline void check(const void* address, unsigned long bytes, Use use, const void* caller) {
  if (!is_on_stack(address)) check_off_stack((char*)address, bytes, use, caller);
}

// The thread has looked at a flag that another may change.
void poll(const void* caller) {
  if (thread && ++thread->polls % POLLS_PER_TURN == 0) suspend(State::polling, site_of(caller));
}

}  // namespace emulator
