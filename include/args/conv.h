// Checked arguments and results of sparse convolution, for every device.
#pragma once

#include <array>

#include "tensor.h"

namespace pk {

using MapTensors = std::array<Tensor, 5>;

// A kernel map. Tap t owns pairs tap_starts[t] to tap_starts[t + 1]. A pair holds two ranks, that is,
// positions among the sorted sites, and both ascend within a tap. `*_rows` turn ranks into feature rows.
struct KernelMapView {
  KernelMapView(const Call& call, const MapTensors& map) {
    sources = call.input<int32_t>("sources", map[0], {kAny});
    pairs = sources.size(0);
    targets = call.input<int32_t>("targets", map[1], {pairs});
    tap_starts = call.input<int64_t>("tap_starts", map[2], {kAny});
    source_rows = call.input<int32_t>("source_rows", map[3], {kAny});
    target_rows = call.input<int32_t>("target_rows", map[4], {kAny});
    taps = tap_starts.size(0) - 1;
    inputs = source_rows.size(0);
    outputs = target_rows.size(0);
    require(taps > 0, call.op, "a kernel map needs at least one tap");
    require_rows(inputs, call.op, "the input");
    require_rows(outputs, call.op, "the output");
  }

  View<const int32_t> sources, targets, source_rows, target_rows;
  View<const int64_t> tap_starts;
  int64_t pairs, taps, inputs, outputs;
};

inline constexpr int64_t kMaxChannels = 1 << 24;  // so that GPU kernels can count them in 32 bits

struct Channels {
  Channels(const char* op, int64_t in, int64_t out, int64_t groups) : in(in), out(out), groups(groups) {
    require(groups > 0 && in % groups == 0 && out % groups == 0, op, "groups must divide ", in, " and ", out,
            " channels, got ", groups);
    require(std::max(in, out) <= kMaxChannels, op, "there must be at most ", kMaxChannels, " channels, got ",
            std::max(in, out));
    group_in = in / groups;
    group_out = out / groups;
  }

  bool depthwise() const { return group_in == 1 && group_out == 1; }

  int64_t in, out, groups, group_in, group_out;
};

template <class T>
struct ConvArgs : Call {
  ConvArgs(const Tensor& features_in, const Tensor& weight_in, const OptionalTensor& bias_in,
           const MapTensors& map_in, int64_t groups)
      : Call("sparse_conv", features_in),
        map(*this, map_in),
        features(input<T>("features", features_in, {map.inputs, kAny})),
        weight(input<Sum<T>>("weight", weight_in, {map.taps, kAny, kAny})),
        channels(op, features.size(1), weight.size(2), groups),
        bias(input<Sum<T>>("bias", bias_in, {channels.out})) {
    require(weight.size(1) == channels.group_in, op, "weight expects ", weight.size(1),
            " channels a group, got ", channels.group_in);
    out = output<T>({map.outputs, channels.out});
  }

  KernelMapView map;
  View<const T> features;
  View<const Sum<T>> weight;
  Channels channels;
  View<const Sum<T>> bias;
  View<T> out;
};

template <class T>
struct WeightGradArgs : Call {
  WeightGradArgs(const Tensor& features_in, const Tensor& grad_in, const MapTensors& map_in, int64_t groups)
      : Call("sparse_conv_weight_grad", features_in),
        map(*this, map_in),
        features(input<T>("features", features_in, {map.inputs, kAny})),
        grad(input<T>("grad", grad_in, {map.outputs, kAny})),
        channels(op, features.size(1), grad.size(1), groups),
        out(output<Sum<T>>({map.taps, channels.group_in, channels.out})) {}

  KernelMapView map;
  View<const T> features, grad;
  Channels channels;
  View<Sum<T>> out;
};

}  // namespace pk
