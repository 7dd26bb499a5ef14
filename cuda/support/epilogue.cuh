// The epilogue of include/epilogue.h, for a thread that keeps to the same few channels of many rows.
#pragma once

#include "args/norm.h"
#include "matrix.cuh"

namespace pk::gpu {

template <class T>
class Epilogue {
 public:
  using S = Sum<T>;

  // A thread's chunk of channels, of which the first `count` exist.
  struct Columns {
    // `terms` has a whole chunk of entries, which the block has worked out once for all its threads.
    PK_DEVICE Columns(int first, int count, const Affine<S>* terms) : first(first), count(count) {
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        affine[i] = terms[i];
      }
    }

    int first;
    int count;
    Affine<S> affine[kPerChunk<T>];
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

  PK_DEVICE ChannelTerms<S> terms() const {
    return {.conv_bias = conv_bias_,
            .mean = mean_,
            .variance = variance_,
            .weight = weight_,
            .bias = bias_,
            .eps = eps_};
  }

  PK_DEVICE bool changes_nothing() const { return !(conv_bias_ || mean_ || residual_.values || relu); }

  PK_DEVICE static S normalised(S value, const Affine<S>& affine) {
    return fma(value - affine.mean, affine.scale, affine.shift);
  }

  // Finishes one row's chunk, whose values are `value_of(i)`.
  template <class ValueOf>
  PK_DEVICE Chunk<T> finish(const Columns& own, int64_t row, const ValueOf& value_of) const {
    Chunk<T> chunk = residual_.values ? residual_.load(row, own.first, own.count) : Chunk<T>{};
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      chunk.at[i] = activated(normalised(value_of(i), own.affine[i]) + S(chunk.at[i]));
    }
    return chunk;
  }

  // Finishes a single value.
  PK_DEVICE T finish(S value, int64_t row, int64_t channel) const {
    const S residual = residual_.values ? S(residual_.values[row * residual_.width + channel]) : 0;
    return activated(normalised(value, terms().at(channel)) + residual);
  }

  const bool relu;

 private:
  PK_DEVICE T activated(S value) const { return T(relu && value < 0 ? 0 : value); }  // NaN stays NaN

  Ptr<const S> conv_bias_;
  Ptr<const S> mean_;
  Ptr<const S> variance_;
  Ptr<const S> weight_;
  Ptr<const S> bias_;
  S eps_;
  Matrix<const T> residual_;
};

}  // namespace pk::gpu
