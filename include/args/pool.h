// Checked arguments and results of pooling over a kernel map, for every device.
//
// Pooling leaves a trace with a row for each window: the input row of each channel's maximum (-1 if there is
// none), or how many inputs met in the mean. Given its trace, pooling is linear.
#pragma once

#include "host_device.h"
#include "pairs.h"

namespace pk {

// Whether `value` becomes a window's maximum. The first NaN wins, as in torch, and so does the first of
// equals.
template <class Acc>
PK_HOST_DEVICE bool beats(Acc value, Acc best, int32_t best_row) {
  return (best_row < 0) | (!(value <= best) & (best == best));
}

template <class T>
struct PoolArgs : Call {
  PoolArgs(const Tensor& features_in, const MapTensors& map_in, bool maximum)
      : Call("pool", features_in),
        map(*this, map_in),
        features(input<T>("features", features_in, {map.inputs, kAny})),
        channels(features.size(1)),
        out(output<T>({map.outputs, channels})),
        trace(output<int32_t>({map.outputs, maximum ? channels : 1})) {}

  KernelMapView map;
  View<const T> features;
  int64_t channels;
  View<T> out;
  View<int32_t> trace;
};

// Pools other values as a trace says. If `adjoint`, the map is reversed, so its inputs are the windows.
template <class T>
struct PoolByTraceArgs : Call {
  PoolByTraceArgs(const Tensor& values_in, const Tensor& trace_in, const MapTensors& map_in, bool maximum,
                  bool adjoint)
      : Call("pool_by_trace", values_in),
        map(*this, map_in),
        values(input<T>("values", values_in, {map.inputs, kAny})),
        channels(values.size(1)),
        trace(
            input<int32_t>("trace", trace_in, {adjoint ? map.inputs : map.outputs, maximum ? channels : 1})),
        out(output<T>({map.outputs, channels})) {}

  KernelMapView map;
  View<const T> values;
  int64_t channels;
  View<const int32_t> trace;
  View<T> out;
};

}  // namespace pk
