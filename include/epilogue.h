// What is done to a finished value, once, just before it is stored: by a convolution, or by a norm alone.
//
//   out = relu((value - mean) * scale + shift + residual)
//
// A convolution's bias, and a batch norm's statistics and parameters, all fold into those three numbers.
#pragma once

#include <cmath>
#include <cstdint>

#include "host_device.h"

namespace pk {

template <class Acc>
struct Affine {
  Acc mean;
  Acc scale;
  Acc shift;
};

// Each points to one value per channel, or is null.
template <class Acc>
struct ChannelTerms {
  const Acc* conv_bias;
  const Acc* mean;
  const Acc* variance;
  const Acc* weight;
  const Acc* bias;
  Acc eps;

  PK_HOST_DEVICE Acc inverse_deviation(int64_t channel) const { return 1 / sqrt(variance[channel] + eps); }

  PK_HOST_DEVICE Affine<Acc> at(int64_t channel) const {
    const Acc offset = conv_bias ? conv_bias[channel] : 0;
    if (!mean) {
      return {0, 1, offset};
    }
    return normalising(channel, mean[channel] - offset, variance[channel]);
  }

  // As at(), with the given statistics. For equal ones both give the same bits, which backward relies on.
  PK_HOST_DEVICE Affine<Acc> normalising(int64_t channel, Acc by_mean, Acc by_variance) const {
    const Acc scale = 1 / sqrt(by_variance + eps) * (weight ? weight[channel] : 1);
    return {by_mean, scale, bias ? bias[channel] : 0};
  }
};

struct MeanVariance {
  double mean;
  double variance;  // biased
};

// Sums over a channel's rows: of deviations from some centre, and of their squares.
struct Moments {
  double sum;
  double squares;

  PK_HOST_DEVICE void add(const Moments& other) {
    sum += other.sum;
    squares += other.squares;
  }

  // The moments of the same `rows` rows, about a centre that is `distance` lower.
  PK_HOST_DEVICE Moments recentred(double distance, double rows) const {
    return {sum + rows * distance, squares + distance * (2 * sum + rows * distance)};
  }

  PK_HOST_DEVICE MeanVariance mean_variance(double centre, double rows) const {
    const double offset = sum / rows;
    const double variance = (squares - sum * offset) / rows;
    return {centre + offset, variance < 0 ? 0 : variance};  // rounding can make it negative; NaN stays
  }
};

// `num_batches_tracked` may hold anything, so it wraps as torch's does. A signed overflow would be undefined.
PK_HOST_DEVICE inline int64_t next_batch_count(int64_t count) { return static_cast<uint64_t>(count) + 1; }

// Where a batch's statistics go. The running ones may be null.
template <class Acc>
struct Statistics {
  Acc* mean;
  Acc* variance;
  Acc* running_mean;
  Acc* running_variance;
  double momentum;

  PK_HOST_DEVICE void record(int64_t channel, MeanVariance found, double rows) const {
    mean[channel] = found.mean;
    variance[channel] = found.variance;
    if (!running_mean) {
      return;
    }
    const double unbiased = found.variance * rows / (rows - 1);
    running_mean[channel] = (1 - momentum) * running_mean[channel] + momentum * found.mean;
    running_variance[channel] = (1 - momentum) * running_variance[channel] + momentum * unbiased;
  }
};

}  // namespace pk
