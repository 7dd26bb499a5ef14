// Checked arguments of the epilogue, which convolution and batch normalisation share.
#pragma once

#include "../epilogue.h"
#include "tensor.h"

namespace pk {

// The epilogue's arguments, as the ops take them. `Epilogue` in points_kernels/ops/norm.py has the same
// fields.
struct EpilogueTensors {
  OptionalTensor mean;
  OptionalTensor variance;
  OptionalTensor weight;
  OptionalTensor bias;
  double eps = 0;
  OptionalTensor residual;
  bool relu = false;
};

template <class T>
struct EpilogueArgs {
  using Acc = acc_t<T>;

  EpilogueArgs(const Call& call, const EpilogueTensors& given, int64_t rows, int64_t channels,
               const OptionalTensor& conv_bias_in = std::nullopt)
      : conv_bias(call.input<Acc>("bias", conv_bias_in, {channels})),
        mean(call.input<Acc>("mean", given.mean, {channels})),
        variance(call.input<Acc>("variance", given.variance, {channels})),
        weight(call.input<Acc>("the norm's weight", given.weight, {channels})),
        bias(call.input<Acc>("the norm's bias", given.bias, {channels})),
        residual(call.input<T>("residual", given.residual, {rows, channels})),
        eps(given.eps),
        relu(given.relu) {
    require(bool(mean) == bool(variance), call.op, "a norm needs both its mean and its variance");
  }

  View<const Acc> conv_bias;
  View<const Acc> mean;
  View<const Acc> variance;
  View<const Acc> weight;
  View<const Acc> bias;
  View<const T> residual;
  Acc eps;
  bool relu;
};

}  // namespace pk
