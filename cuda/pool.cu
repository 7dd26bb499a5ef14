// Pooling over a kernel map. A thread takes a few channels of one output, and walks what the plan says that
// it reads. The gradient walks the reversed plan, so there are no atomics, and nothing is stored for each
// pair.
#include "args/pool.h"
#include "runtime/thread_map.cuh"
#include "sparse/plan.cuh"

namespace pk::gpu {
namespace {

template <class T>
__global__ void pool_maxima_kernel(ThreadMap thread_map, Plan plan, int64_t channels, Ptr<const T> features,
                                   Ptr<T> out, Ptr<int32_t> trace) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t window = plan.output_row(tile.item);
  acc_t<T> best[ThreadTile::kChannels] = {};
  int32_t rows[ThreadTile::kChannels];
  tile.for_each_channel([&](int i, int64_t) { rows[i] = -1; });
  plan.for_each_input(tile.item, [&](int64_t, int64_t member) {
    tile.for_each_channel([&](int i, int64_t c) {
      const acc_t<T> value = features[member * channels + c];
      if (beats(value, best[i], rows[i])) {
        best[i] = value;
        rows[i] = member;
      }
    });
  });
  tile.for_each_channel([&](int i, int64_t c) {
    out[window * channels + c] = T(best[i]);
    trace[window * channels + c] = rows[i];
  });
}

template <class T>
__global__ void pool_means_kernel(ThreadMap thread_map, Plan plan, int64_t channels, Ptr<const T> features,
                                  Ptr<T> out, Ptr<int32_t> counts) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t window = plan.output_row(tile.item);
  acc_t<T> sums[ThreadTile::kChannels] = {};
  int32_t count = 0;
  plan.for_each_input(tile.item, [&](int64_t, int64_t member) {
    ++count;
    tile.for_each_channel([&](int i, int64_t c) { sums[i] += acc_t<T>(features[member * channels + c]); });
  });
  if (tile.first == 0) {
    counts[window] = count;
  }
  tile.for_each_channel([&](int i, int64_t c) { out[window * channels + c] = T(sums[i] / max(count, 1)); });
}

template <class T>
__global__ void pool_by_trace_kernel(ThreadMap thread_map, Plan plan, int64_t channels, bool maximum,
                                     bool adjoint, Ptr<const T> values, Ptr<const int32_t> trace,
                                     Ptr<T> out) {
  using Acc = acc_t<T>;
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t output = plan.output_row(tile.item);
  Acc sums[ThreadTile::kChannels] = {};
  plan.for_each_input(tile.item, [&](int64_t, int64_t input) {
    const int64_t window = adjoint ? input : output;
    const int32_t member = adjoint ? output : input;
    if (maximum) {
      tile.for_each_channel([&](int i, int64_t c) {
        const Acc value = values[input * channels + c];
        sums[i] += trace[window * channels + c] == member ? value : Acc{0};
      });
    } else {
      const Acc part = Acc{1} / trace[window];
      tile.for_each_channel([&](int i, int64_t c) { sums[i] += part * Acc(values[input * channels + c]); });
    }
  });
  tile.for_each_channel([&](int i, int64_t c) { out[output * channels + c] = T(sums[i]); });
}

// Only the derivatives of these ops read the reversed plan.
std::tuple<Tensor, Tensor> pool(Tensor features, Tensor sources, Tensor targets, Tensor tap_starts,
                                Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                                OptionalTensor /*reversed_plan*/, bool maximum) {
  return dispatch_features("pool", features, [&]<class T>() {
    const PoolArgs<T> args(features, {sources, targets, tap_starts, source_rows, target_rows}, maximum);
    const Device device(args);
    if (args.out.numel() == 0) {
      device.zero(args.trace);  // nothing will be divided by these counts
    } else {
      const auto words = plan_for(device, plan, args.map);
      ThreadMap(args.map.outputs, args.channels, /*channels_adjacent=*/true)
          .launch(device, maximum ? pool_maxima_kernel<T> : pool_means_kernel<T>, Plan(args.map, words),
                  args.channels, args.features, args.out, args.trace);
    }
    return std::tuple(args.out.tensor(), args.trace.tensor());
  });
}

Tensor pool_by_trace(Tensor values, Tensor trace, Tensor sources, Tensor targets, Tensor tap_starts,
                     Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                     OptionalTensor /*reversed_plan*/, bool maximum, bool adjoint) {
  return dispatch_features("pool_by_trace", values, [&]<class T>() {
    const PoolByTraceArgs<T> args(values, trace, {sources, targets, tap_starts, source_rows, target_rows},
                                  maximum, adjoint);
    const Device device(args);
    if (args.out.numel() > 0) {
      const auto words = plan_for(device, plan, args.map);
      ThreadMap(args.map.outputs, args.channels, /*channels_adjacent=*/true)
          .launch(device, pool_by_trace_kernel<T>, Plan(args.map, words), args.channels, maximum, adjoint,
                  args.values, args.trace, args.out);
    }
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(pool);
  PK_CUDA_OP(pool_by_trace);
}
