// Races, found by which accesses are ordered and not by what the threads happened to compute.
//
// A barrier orders all of a block's accesses. Between barriers, vector clocks say which lanes of a
// warp have met in a collective. Any collective ends the reads before it, but only __syncwarp makes
// writes visible. Other warps are not ordered at all.
#pragma once

#include "buffers.h"

namespace emulator {

enum class Use { read, write, atomic_update, atomic_exchange, compare_and_swap };

Access this_access(Site site, Use use) {
  return {site,
          block->epoch,
          thread->clock[thread->lane()],
          (unsigned short)thread->index,
          use == Use::read,
          use == Use::compare_and_swap};
}

// Whether an access by this block precedes what the running thread does now.
inline bool precedes(const Access& earlier) {
  if (earlier.epoch != block->epoch || earlier.thread == thread->index) return true;
  const unsigned* clock = earlier.is_read ? thread->clock : thread->visible;
  return earlier.thread / WARP == thread->index / WARP &&
         earlier.time <= clock[earlier.thread % WARP];
}

// Accesses that do not conflict with one another. Three stand for all of them.
struct Accesses {
  Access last, of_another_lane, of_another_warp;

  void add(const Access& now) {
    if (!precedes(last)) {
      (last.thread / WARP == now.thread / WARP ? of_another_lane : of_another_warp) = last;
    }
    last = now;
  }

  const Access* concurrent(bool ignores_compare_and_swap = false) const {
    for (const Access* each : {&last, &of_another_lane, &of_another_warp}) {
      if (!precedes(*each) && !(ignores_compare_and_swap && each->is_compare_and_swap)) return each;
    }
    return nullptr;
  }
};

struct Cell {
  unsigned written_epoch;
  Access write;
  Accesses reads, atomics;
};

// What one block has done to one shared buffer. A cell is a word, until an access takes less.
struct Shadow {
  unsigned shift = 2;
  std::vector<Cell> cells;
  std::vector<char> saved;  // The buffer's contents, while another block runs.

  void fit(unsigned long buffer_bytes, unsigned long offset, unsigned long bytes) {
    if (cells.empty()) cells.resize((buffer_bytes >> shift) + 1);
    while ((offset | bytes) & ((1 << shift) - 1)) {
      std::vector<Cell> halves(2 * cells.size());
      for (unsigned long n = 0; n < halves.size(); ++n) halves[n] = cells[n / 2];
      cells.swap(halves);
      --shift;
    }
  }
};

std::deque<Shadow>* shadows;  // The running block's, in the order of `used_buffers`.

// A race is no fault if the write changes nothing, which is known only once it has happened.
struct {
  const char* address;
  unsigned long bytes;
  char before[16];
  Report report;
} suspect;

// The read that `report` says was never written. A later write may show that it lacked a barrier.
const char* unwritten_address;

void settle_write() {
  if (!suspect.address) return;
  const bool has_changed = memcmp(suspect.address, suspect.before, suspect.bytes);
  suspect.address = nullptr;
  if (has_changed && report.fault == Fault::none) report = suspect.report;
}

// Takes back the fault that `note_fault` notes, until `settle_write` has seen the new value.
template <typename Note>
void suspect_write(const char* address, unsigned long bytes, Note note_fault) {
  if (suspect.address || report.fault != Fault::none) return;
  note_fault();
  if (bytes > sizeof suspect.before) return;
  suspect = {address, bytes, {}, report};
  memcpy(suspect.before, address, bytes);
  report.fault = Fault::none;
}

const char* verb_of(Use use) {
  return use == Use::read ? "reads" : use == Use::write ? "writes" : "atomically updates";
}

void note_race(const SharedBuffer& buffer, unsigned long offset, const Access& earlier,
               Use earlier_use, Use use, Site site) {
  note(Fault::race, earlier.site, site,
       "race in shared memory: %s %s offset %lu of %s, and %s %s it, with no %s between them",
       name_of(earlier.thread).chars, verb_of(earlier_use), offset, name_of(buffer),
       name_of(thread->index).chars, verb_of(use),
       earlier.thread / WARP == thread->index / WARP ? "__syncthreads() or __syncwarp()"
                                                     : "__syncthreads()");
}

struct Conflict {
  const Access* access;
  Use use;
};

inline Conflict conflict_with(const Cell& cell, Use use) {
  if (!precedes(cell.write)) return {&cell.write, Use::write};
  if (use != Use::read && use != Use::compare_and_swap) {
    if (const Access* read = cell.reads.concurrent()) return {read, Use::read};
  }
  if (use != Use::read && use != Use::write) return {};
  return {cell.atomics.concurrent(use == Use::read), Use::atomic_update};
}

void check_shared(unsigned number, char* address, unsigned long bytes, Use use, Site site) {
  const SharedBuffer& buffer = *used_buffers[number];
  if (shadows->size() <= number) shadows->resize(number + 1);
  Shadow& shadow = (*shadows)[number];
  const unsigned long start = address - buffer.begin;
  shadow.fit(buffer.bytes, start, bytes);
  const Access now = this_access(site, use);
  const bool needs_value = use != Use::write && use != Use::atomic_exchange;
  unsigned long unwritten = 0, first_unwritten = 0;

  for (unsigned long offset = start; offset < start + bytes; offset += 1 << shadow.shift) {
    Cell& cell = shadow.cells[offset >> shadow.shift];
    if (const auto [earlier, earlier_use] = conflict_with(cell, use); earlier) {
      if (buffer.begin + offset == unwritten_address) report = {}, unwritten_address = nullptr;
      const auto note_it = [&] { note_race(buffer, offset, *earlier, earlier_use, use, site); };
      // Many threads may run one statement that stores one value, as in `found = 1`.
      const bool may_repeat = use == Use::write && earlier_use == Use::write &&
                              earlier->site == site && !cell.atomics.concurrent();
      may_repeat ? suspect_write(address, bytes, note_it) : note_it();
    }
    if (needs_value && cell.written_epoch < block->first_epoch) {
      if (!unwritten) first_unwritten = offset;
      unwritten += 1 << shadow.shift;
    }
    if (use != Use::read) cell.written_epoch = block->epoch;
    if (use == Use::write) {
      cell.write = now;
    } else {
      (use == Use::read ? cell.reads : cell.atomics).add(now);
    }
  }
  // A struct is read with its padding, which never comes first.
  const unsigned long allowed = first_unwritten > start ? bytes * unsigned(buffer.padding) / 2 : 0;
  if (unwritten <= allowed) return;
  if (report.fault == Fault::none) unwritten_address = buffer.begin + first_unwritten;
  note(Fault::memory, site, 0,
       "uninitialised shared memory: %s %s offset %lu of %s, which was never written",
       name_of(thread->index).chars, verb_of(use), first_unwritten, name_of(buffer));
}

// In global memory only a lost update is a fault: a thread changes an element that it read while
// another could be writing it. Other races there are often meant, and a fence says that the kernel
// orders its accesses by a protocol of its own.
bool has_fenced;
unsigned grid_barrier_epoch;

void check_global(GlobalBuffer& buffer, char* address, unsigned long bytes, Use use, Site site) {
  const unsigned long offset = address - buffer.begin;
  if (use != Use::write) buffer.read.add(offset, bytes);
  if (use != Use::read) buffer.written.add(offset, bytes);
  const bool is_plain = use == Use::read || use == Use::write;
  if (!is_plain || has_fenced || bytes < buffer.item_bytes) return;
  if (use == Use::write && !buffer.writes) {
    buffer.writes = reinterpret_cast<LastWrite*>(reserve(buffer.writes_bytes()));
  }
  if (!buffer.writes) return;
  LastWrite& last = buffer.writes[offset / buffer.item_bytes];
  StaleRead& stale_read = buffer.stale_read;
  if (use == Use::read) {
    const bool is_ordered = last.access.epoch <= grid_barrier_epoch ||
                            (last.block == block->number && precedes(last.access));
    if (!is_ordered && !thread->has_used_atomics)
      stale_read = {thread, block->number, address, last};
    return;
  }
  if (stale_read.address == address && stale_read.reader == thread &&
      stale_read.reader_block == block->number) {
    const auto& [earlier, earlier_block] = stale_read.write;
    suspect_write(address, bytes, [&] {
      const std::string what = &buffer == &variables
                                   ? "a __device__ variable"
                                   : "offset " + std::to_string(offset) + " of " + buffer.name;
      note(Fault::race, earlier.site, site,
           "race in global memory: %s writes %s, and %s reads and changes it, with no "
           "barrier between them and no atomic",
           name_of(earlier.thread, earlier_block).chars, what.c_str(),
           name_of(thread->index).chars);
    });
  }
  last = {this_access(site, use), block->number};
}

}  // namespace emulator
