// Set operations on two lists of sorted, distinct keys.
//
// A thread has one key, and bisects the other list for it. So a row may have any length, and a
// matrix any number of columns.
#include "matrix.cuh"

// Marks the keys that are among `others`, or with `is_wanted` 0 those that are not.
template <typename Keys, typename Others, typename Marks>
__global__ void mark_shared(Keys keys, Others others, i64 is_wanted, Marks marks) {
  const i64 i = thread_number();
  if (i >= keys.size) return;
  const i64 rank = rank_among(others, keys[i]);
  marks[i] = {(rank < others.size && others[rank] == keys[i]) == bool(is_wanted)};
}

// The lists share no key, so each goes to the sum of its ranks in the two.
template <typename First, typename Second, typename Merged>
__global__ void interleave(First first, Second second, Merged merged) {
  const i64 i = thread_number();
  if (i < first.size) merged[i + rank_among(second, first[i])] = first[i];
  if (i < second.size) merged[i + rank_among(first, second[i])] = second[i];
}

// A matrix's value at each `wanted` key, which is zero where it has no entry.
template <typename Wanted, typename Keys, typename Values, typename Found>
__global__ void look_up(Wanted wanted, Keys keys, Values values, Found found) {
  const i64 i = thread_number();
  if (i >= wanted.size) return;
  const i64 rank = rank_among(keys, wanted[i]);
  const bool is_stored = rank < keys.size && keys[rank] == wanted[i];
  found[i] = is_stored ? values[rank] : typename Found::Element{};
}
