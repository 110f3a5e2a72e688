// Sharing out a count among categories, by their weights. A row's categories are dealt out to
// groups of at most 16, as cards are, so that neighbouring threads read neighbouring weights. The
// groups are the categories of the level above. Weights are added on the way up, and on the way
// down each group's count is shared among its members by binomial draws.
#include "counts.cuh"
#include "domains.cuh"
#include "rows.cuh"

// A thread takes one group.
template <typename Across>
struct Groups {
  using Offset = typename Across::Offset;

  Across across;
  Offset width, per_row;

  INLINE u64 number() const { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
  INLINE bool has_one() const { return number() < u64(across.count) * per_row; }
  INLINE auto row() const { return across.unravel(number() / per_row); }
  INLINE Offset own() const { return number() % per_row; }

  // Of the members that come before `end`.
  template <typename Row>
  INLINE double total(const Row& weights, Offset end) const {
    double sum = 0;
    for (Offset column = own(); column < end; column += per_row) {
      sum += convert<double>(weights.read({column}));
    }
    return sum;
  }

  template <typename Row>
  INLINE double checked_total(const Row& weights, const Bounds& fault) const {
    double sum = 0;
    for (Offset column = own(); column < width; column += per_row) {
      sum += checked<Domain::not_negative>(convert<double>(weights.read({column})), fault);
    }
    return sum;
  }
};

template <typename Across, typename Out, typename Weights>
__global__ void __launch_bounds__(256)
    total_groups(Groups<Across> groups, Out out, Weights weights, Bounds bad_weight) {
  if (!groups.has_one()) return;
  const auto row = groups.row();
  *out.row(row).address({groups.own()}) = groups.checked_total(weights.row(row), bad_weight);
}

// `out` is contiguous, so an element's offset there is the number of its stream.
template <typename Across, typename Out, typename Weights, typename Totals>
__global__ void __launch_bounds__(256)
    share_groups(Groups<Across> groups, Out out, Weights all_weights, Bounds bad_weight,
                 Totals counts, Seed seed, Bounds bad_sum, Bounds bad_count) {
  if (!groups.has_one()) return;
  const auto row = groups.row();
  const auto first = groups.own();
  const auto weights = all_weights.row(row);
  double left = convert<double>(counts.row(row).read({first}));
  if (groups.per_row == 1) {
    const double total = groups.checked_total(weights, bad_weight);
    const bool is_count = left >= 0 && left < 0x1p53 && left == Math<>::floor(left);
    if (!is_count) bad_count.report(bit_cast<i64>(left));
    if (!(checked<Domain::positive>(total, bad_sum) > 0 && is_count)) left = 0;
  }

  // From the last member down, so that the weight of the others is a sum and not a difference.
  const Stream stream = seed.open();
#pragma unroll 1
  for (int member = (groups.width - 1 - first) / groups.per_row; member >= 0; --member) {
    const auto column = first + member * groups.per_row;
    i64* place = out.row(row).address({column});
    const double own = convert<double>(weights.read({column}));
    const double others = groups.total(weights, column), rarer = Math<>::minimum(own, others);
    const double drawn =
        left > 0 && rarer > 0
            ? Counts<double>::binomial(stream.other(place - out.data), left, rarer / (own + others))
            : 0;
    const double share = own > others ? left - drawn : drawn;
    *place = share;
    left -= share;
  }
}
