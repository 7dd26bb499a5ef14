// The epilogue of include/epilogue.h, a vector of channels at a time.
#pragma once

#include "../runtime/convert.h"
#include "../runtime/memory.h"
#include "args/epilogue.h"

PK_ISA_BEGIN

template <class T>
ChannelTerms<acc_t<T>> terms_of(const EpilogueArgs<T>& args) {
  return {.conv_bias = args.conv_bias.cpu_data(),
          .mean = args.mean.cpu_data(),
          .variance = args.variance.cpu_data(),
          .weight = args.weight.cpu_data(),
          .bias = args.bias.cpu_data(),
          .eps = args.eps};
}

// The epilogue's first step, which subtracts each channel's mean, scales, and shifts.
template <class Acc>
class Normaliser {
 public:
  PK_OUT_OF_LINE Normaliser(const ChannelTerms<Acc>& terms, int64_t channels)
      : terms(terms), pitch_(channels + kLanes<Acc>), affine_(3 * pitch_) {
    std::fill_n(affine_.get(), 3 * pitch_, Acc{0});
    for (int64_t c = 0; c < channels; ++c) {
      const Affine<Acc> affine = terms.at(c);
      affine_[c] = affine.mean;
      affine_[pitch_ + c] = affine.scale;
      affine_[2 * pitch_ + c] = affine.shift;
    }
  }

  PK_INLINE Vec<Acc> mean(int64_t channel) const { return load(&affine_[channel]); }
  PK_INLINE Vec<Acc> scale(int64_t channel) const { return load(&affine_[pitch_ + channel]); }

  PK_INLINE Vec<Acc> normalised(Vec<Acc> value, int64_t channel) const {
    return multiply_add(value - mean(channel), scale(channel), load(&affine_[2 * pitch_ + channel]));
  }

  ChannelTerms<Acc> terms;

 private:
  int64_t pitch_;
  Buffer<Acc> affine_;
};

template <class V>
PK_INLINE V rectified(V value) {
  return max(V{}, value);  // in this order, NaN stays NaN
}

template <class T>
class Epilogue : public Normaliser<acc_t<T>> {
 public:
  using Acc = acc_t<T>;

  Epilogue(const EpilogueArgs<T>& args, int64_t channels)
      : Normaliser<Acc>(terms_of(args), channels),
        residual_(args.residual.cpu_data()),
        relu_(args.relu),
        channels_(channels) {}

  // Finishes `count` of a row's values, which start at channel `first`, and stores them in that row of `out`.
  template <class From>
  PK_INLINE void store_row(const From* values, int64_t row, int64_t first, int64_t count, T* out) const {
    store_computed(row, first, count, out, [&](int64_t c) { return load_wide(values + c, count - c); });
  }

  // The same, for values that `values_at(c)` gives a vector at a time.
  template <class ValuesAt>
  PK_INLINE void store_computed(int64_t row, int64_t first, int64_t count, T* out,
                                const ValuesAt& values_at) const {
    const int64_t start = row * channels_ + first;
    for (int64_t c = 0; c < count; c += kLanes<Acc>) {
      Vec<Acc> value = this->normalised(values_at(c), first + c);
      if (residual_) {
        value += load_wide(residual_ + start + c, count - c);
      }
      if (relu_) {
        value = rectified(value);
      }
      store_narrow(out + start + c, value, count - c);
    }
  }

 private:
  const T* residual_;
  bool relu_;
  int64_t channels_;
};

PK_ISA_END
