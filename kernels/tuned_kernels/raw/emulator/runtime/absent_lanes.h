// A shuffle from a lane that takes no part gives an undefined value, which a correct kernel may
// take and ignore. So such a launch runs twice, with all bits set in that value and then with none,
// and it is at fault if its results differ.
#pragma once

#include "grid.h"

namespace emulator {

struct {
  Site site;
  Name taker;
  unsigned lane;
} absence;  // The launch's first.

std::vector<std::string> first_results;  // Of each buffer.

void note_absent_lane(unsigned lane, Site site) {
  if (!absence.site) absence = {site, name_of(thread->index), lane};
}

void undo_launch() {
  for (GlobalBuffer& each : global_buffers) {
    first_results.emplace_back(each.begin, each.bytes);
    memcpy(each.begin, each.original, each.bytes);
    each.forget_writes();
  }
  for (const auto& [page, before] : variables_before) before.copy(page, before.size());
  variables.forget_writes();
  forget_threads();
}

void require_same_results() {
  for (unsigned n = 0; n < global_buffers.size(); ++n) {
    const GlobalBuffer& buffer = global_buffers[n];
    const auto differing =
        std::mismatch(buffer.begin, buffer.begin + buffer.bytes, first_results[n].data());
    const unsigned long offset = differing.first - buffer.begin;
    if (offset == buffer.bytes) continue;
    fail(Fault::race, absence.site, 0,
         "undefined shuffle: %s takes the value of lane %u, which takes no part, and offset %lu of "
         "%s depends on such a value",
         absence.taker.chars, absence.lane, offset - offset % buffer.item_bytes,
         buffer.name.c_str());
  }
}

// When the grid has run to its end. Returns whether it is to run once more.
bool run_again() {
  const auto is_copied = [](const GlobalBuffer& each) { return each.mapping; };
  if (!absence.site || global_buffers.empty()) return false;
  if (!std::all_of(global_buffers.begin(), global_buffers.end(), is_copied)) return false;
  if (absent_byte != POISON) return require_same_results(), false;
  undo_launch();
  absent_byte = 0;
  return true;
}

void forget_absent_lanes() {
  absence = {}, absent_byte = POISON;
  first_results.clear();
}

}  // namespace emulator
