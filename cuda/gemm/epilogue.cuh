// The epilogue of include/epilogue.h, for a thread that keeps to the same few channels of many rows.
#pragma once

#include "../runtime/matrix.cuh"
#include "args/epilogue.h"

namespace pk::gpu {

template <class T>
class Epilogue {
 public:
  using Acc = acc_t<T>;

  // A thread's chunk of channels, of which the first `count` exist.
  struct Columns {
    // `terms` has a whole chunk of entries, which the block has worked out once for all its threads.
    PK_DEVICE Columns(int first, int count, const Affine<Acc>* terms) : first(first), count(count) {
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        affine[i] = terms[i];
      }
    }

    int first;
    int count;
    Affine<Acc> affine[kPerChunk<T>];
  };

  Epilogue(const EpilogueArgs<T>& args, int64_t channels, int64_t group_width)
      : relu(args.relu),
        conv_bias_(args.conv_bias),
        mean_(args.mean),
        variance_(args.variance),
        weight_(args.weight),
        bias_(args.bias),
        eps_(args.eps),
        residual_(args.residual, channels, group_width) {}

  PK_DEVICE ChannelTerms<Acc> terms() const {
    return {.conv_bias = conv_bias_,
            .mean = mean_,
            .variance = variance_,
            .weight = weight_,
            .bias = bias_,
            .eps = eps_};
  }

  PK_DEVICE bool changes_nothing() const { return !(conv_bias_ || mean_ || residual_.values || relu); }

  PK_DEVICE static Acc normalised(Acc value, const Affine<Acc>& affine) {
    return fma(value - affine.mean, affine.scale, affine.shift);
  }

  // Finishes one row's chunk, whose values are `value_of(i)`.
  template <class ValueOf>
  PK_DEVICE Chunk<T> finish(const Columns& own, int64_t row, const ValueOf& value_of) const {
    Chunk<T> chunk = residual_.values ? residual_.load(row, own.first, own.count) : Chunk<T>{};
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      chunk.at[i] = activated(normalised(value_of(i), own.affine[i]) + Acc(chunk.at[i]));
    }
    return chunk;
  }

  // Finishes a single value.
  PK_DEVICE T finish(Acc value, int64_t row, int64_t channel) const {
    const Acc residual = residual_.values ? Acc(residual_.values[row * residual_.width + channel]) : 0;
    return activated(normalised(value, terms().at(channel)) + residual);
  }

  const bool relu;

 private:
  PK_DEVICE T activated(Acc value) const { return T(relu && value < 0 ? 0 : value); }  // NaN stays NaN

  Ptr<const Acc> conv_bias_;
  Ptr<const Acc> mean_;
  Ptr<const Acc> variance_;
  Ptr<const Acc> weight_;
  Ptr<const Acc> bias_;
  Acc eps_;
  Matrix<const T> residual_;
};

}  // namespace pk::gpu
