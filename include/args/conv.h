// Checked arguments and results of sparse convolution, for every device.
#pragma once

#include "epilogue.h"
#include "pairs.h"

namespace pk {

struct Channels {
  Channels(const char* op, int64_t in, int64_t out, int64_t groups) : in(in), out(out), groups(groups) {
    require(groups > 0 && in % groups == 0 && out % groups == 0, op, "groups must divide ", in, " and ", out,
            " channels, got ", groups);
    require_channels(std::max(in, out), op);
    group_in = in / groups;
    group_out = out / groups;
  }

  bool depthwise() const { return group_in == 1 && group_out == 1; }

  int64_t in;
  int64_t out;
  int64_t groups;
  int64_t group_in;
  int64_t group_out;
};

// How a convolution reads its weight, so that no caller need copy it first.
struct WeightOptions {
  bool transposed = false;  // from the output channels to the input channels, as the input gradient does
  bool mirrored = false;    // last tap first, which makes a symmetric map serve as its own reverse
  bool rounded = false;     // to the features' dtype, as autocast does
};

// Where a weight lies in its tensor. Channels count within their group.
struct WeightLayout {
  WeightLayout(const Channels& channels, int64_t taps, WeightOptions options) {
    const int64_t tap_size = channels.group_in * channels.out;
    first = options.mirrored ? (taps - 1) * tap_size : 0;
    tap_pitch = options.mirrored ? -tap_size : tap_size;
    group_pitch = options.transposed ? channels.group_in : channels.group_out;
    in_pitch = options.transposed ? 1 : channels.out;
    out_pitch = options.transposed ? channels.in : 1;
  }

  PK_HOST_DEVICE int64_t at(int64_t tap, int64_t group, int64_t in, int64_t out) const {
    return first + tap * tap_pitch + group * group_pitch + in * in_pitch + out * out_pitch;
  }

  int64_t first;
  int64_t tap_pitch;
  int64_t group_pitch;
  int64_t in_pitch;
  int64_t out_pitch;
};

template <class T>
struct ConvArgs : Call {
  ConvArgs(const Tensor& features_in, const Tensor& weight_in, const OptionalTensor& bias_in,
           const MapTensors& map_in, int64_t groups, WeightOptions options,
           const EpilogueTensors& epilogue_in)
      : Call("sparse_conv", features_in),
        map(*this, map_in),
        features(input<T>("features", features_in, {map.inputs, kAny})),
        weight(input<void>("weight", weight_in, {map.taps, kAny, kAny})),
        low_precision_weight(weight_in.scalar_type() != kDtype<acc_t<T>>),
        options(options),
        channels(channels_for(groups, options.transposed)),
        layout(channels, map.taps, options),
        epilogue(*this, epilogue_in, map.outputs, channels.out, bias_in) {
    require(!low_precision_weight || weight_in.scalar_type() == kDtype<T>, op, "weight must have dtype ",
            kDtype<T>, " or ", kDtype<acc_t<T>>, ", got ", weight_in.scalar_type());
    out = output<T>({map.outputs, channels.out});
  }

  KernelMapView map;
  View<const T> features;
  View<const void> weight;
  bool low_precision_weight;  // whether it holds T rather than acc_t<T>
  WeightOptions options;
  Channels channels;
  WeightLayout layout;
  EpilogueArgs<T> epilogue;
  View<T> out;

 private:
  Channels channels_for(int64_t groups, bool transposed) const {
    require(0 < groups && groups <= kMaxChannels, op, "groups must be 1 to ", kMaxChannels, ", got ", groups);
    // The weight's middle axis counts one group's channels, and its last axis those of all groups.
    const int64_t middle = std::min(weight.size(1), kMaxChannels + 1) * groups;
    const int64_t last = weight.size(2);
    const Channels found(op, transposed ? last : middle, transposed ? middle : last, groups);
    require(features.size(1) == found.in, op, "weight expects ", found.in, " channels, got ",
            features.size(1));
    return found;
  }
};

template <class T>
struct WeightGradArgs : Call {
  WeightGradArgs(const Tensor& features_in, const Tensor& grad_in, const MapTensors& map_in, int64_t groups)
      : Call("sparse_conv_weight_grad", features_in),
        map(*this, map_in),
        features(input<T>("features", features_in, {map.inputs, kAny})),
        grad(input<T>("grad", grad_in, {map.outputs, kAny})),
        channels(op, features.size(1), grad.size(1), groups),
        out(output<acc_t<T>>({map.taps, channels.group_in, channels.out})) {}

  KernelMapView map;
  View<const T> features;
  View<const T> grad;
  Channels channels;
  View<acc_t<T>> out;
};

}  // namespace pk
