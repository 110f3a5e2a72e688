// The rule of `linspace` for integers, which no double would hold. It follows `sources.cuh`.
#pragma once

// start + (end - start) * index / gaps, rounded towards zero. The span is given as `step` whole
// gaps and `left` over, which is not negative.
template <typename To, typename Numbers, typename Form>
struct Spaced : ByElements<Word<sizeof(To)>> {
  Numbers start_step_left_gaps;
  Form index;

  INLINE auto element(const typename Form::Position& position) const {
    const auto [start, step, left, gaps] = start_step_left_gaps.items;
    const u64 steps = index(position);
    const auto spare = static_cast<unsigned __int128>(left) * steps;
    const u64 carried = spare >> 64 ? u64(spare / u64(gaps)) : u64(spare) / u64(gaps);
    const i64 below = u64(start) + u64(step) * steps + carried;
    const bool is_between = u64(spare) != carried * u64(gaps);
    return bit_cast<Word<sizeof(To)>>(To(below + (To(below) < 0 && is_between)));
  }
};
