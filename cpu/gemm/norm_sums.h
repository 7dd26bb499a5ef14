// The sums over all rows that a batch norm takes in training, and the means that its gradient needs.
#pragma once

#include <vector>

#include "../runtime/parallel.h"
#include "epilogue.h"

PK_ISA_BEGIN

// Calls `add_slab(slab, first row, end row, sums)`, and totals the `sums`, of which there is one a channel.
// The slabs are added in order, so the threads do not affect the result.
template <class Acc, class AddSlab>
std::vector<Moments> sum_slabs(int64_t rows, int64_t slab_rows, int64_t channels, const AddSlab& add_slab) {
  const int64_t slabs = ceil_divide(rows, slab_rows);
  const int64_t pitch = round_up(channels, kLanes<Acc>);
  std::vector<Moments> sums(slabs * pitch);
  parallel_ranges(rows, slab_rows, [&](int64_t begin, int64_t end) {
    const int64_t slab = begin / slab_rows;
    add_slab(slab, begin, end, sums.data() + slab * pitch);
  });
  for (int64_t slab = 1; slab < slabs; ++slab) {
    for (int64_t c = 0; c < channels; ++c) {
      sums[c].add(sums[slab * pitch + c]);
    }
  }
  return sums;
}

// With g the gradient of a norm's result, and d a row's deviation from the mean, the input's gradient is
//   scale * (g - (mean(g) + d * mean(g * d) / (variance + eps))).
// This gives the part that is subtracted from g.
template <class Acc>
class GradientMeans {
 public:
  // The gradients of the norm's weight and bias hold both sums.
  PK_OUT_OF_LINE GradientMeans(const ChannelTerms<Acc>& terms, int64_t channels, double rows,
                               const Acc* grad_weight, const Acc* grad_bias)
      : offsets_(channels + kLanes<Acc>), slopes_(channels + kLanes<Acc>) {
    for (int64_t c = 0; c < channels; ++c) {
      offsets_[c] = grad_bias[c] / rows;
      slopes_[c] = grad_weight[c] / rows * terms.inverse_deviation(c);
    }
  }

  // Stores those two gradients first, from the `totals` of g and of g * d.
  PK_OUT_OF_LINE static GradientMeans from_totals(const ChannelTerms<Acc>& terms, int64_t channels,
                                                  double rows, const Moments* totals, Acc* grad_weight,
                                                  Acc* grad_bias) {
    for (int64_t c = 0; c < channels; ++c) {
      grad_weight[c] = totals[c].squares * terms.inverse_deviation(c);
      grad_bias[c] = totals[c].sum;
    }
    return GradientMeans(terms, channels, rows, grad_weight, grad_bias);
  }

  PK_INLINE Vec<Acc> at(Vec<Acc> deviation, int64_t channel) const {
    return multiply_add(deviation, load(&slopes_[channel]), load(&offsets_[channel]));
  }

 private:
  std::vector<Acc> offsets_;
  std::vector<Acc> slopes_;
};

PK_ISA_END
