// A kernel map's lists of pairs, as convolution and pooling take them.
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

  View<const int32_t> sources;
  View<const int32_t> targets;
  View<const int32_t> source_rows;
  View<const int32_t> target_rows;
  View<const int64_t> tap_starts;
  int64_t pairs;
  int64_t taps;
  int64_t inputs;
  int64_t outputs;
};

}  // namespace pk
