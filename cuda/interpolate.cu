// Interpolation and its two adjoints, in both layouts. A thread takes one row and a few channels.
//
// Spreading, which is also the gradient of gathering, adds with atomics: in shared memory, where a dense
// cloud's channels fit there. If the sums must be deterministic it inverts the indices instead, and each
// output row walks its own contributions.
#include "args/interpolate.h"
#include "runtime/feature_layout.cuh"
#include "runtime/indices.cuh"
#include "runtime/staging.cuh"
#include "runtime/thread_map.cuh"
#include "runtime/warp.cuh"

namespace pk::gpu {
namespace {

// Which points each query touches, and how strongly.
template <class Acc>
struct Links {
  Links(const IndexedArgs& args, Ptr<const Acc> weight)
      : idx(args.idx),
        weight(weight),
        neighbours(args.neighbours),
        points(args.dense, args.points, args.channels),
        queries(args.dense, args.queries, args.channels) {}

  PK_DEVICE Acc weight_of(int64_t link) const { return weight ? weight[link] : 1; }

  // Calls `body(where the point's features start, weight)` for each neighbour that is there.
  template <class Body>
  PK_DEVICE void for_each_neighbour(int64_t cloud, int64_t query, const Body& body) const {
    for (int64_t link = query * neighbours; link < (query + 1) * neighbours; ++link) {
      const int64_t row = checked_index(idx[link], points.rows);
      if (row >= 0) {
        body(points.start(cloud, row), weight_of(link));
      }
    }
  }

  Ptr<const int64_t> idx;
  Ptr<const Acc> weight;
  int64_t neighbours;
  FeatureLayout points;
  FeatureLayout queries;
};

// A thread's channels of one row.
template <class Acc>
struct RowPart {
  const ThreadTile& tile;
  Acc values[ThreadTile::kChannels] = {};

  template <class T>
  PK_DEVICE void add(Acc weight, const T* row, int64_t pitch) {
    tile.for_each_channel([&](int i, int64_t c) { values[i] = fma(weight, Acc(row[c * pitch]), values[i]); });
  }

  template <class T>
  PK_DEVICE void store(T* row, int64_t pitch) const {
    tile.for_each_channel([&](int i, int64_t c) { row[c * pitch] = T(values[i]); });
  }
};

template <class T>
__global__ void interpolate_kernel(ThreadMap thread_map, Links<acc_t<T>> links, Ptr<const T> features,
                                   Ptr<T> out) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t cloud = links.queries.cloud_of(tile.item);
  RowPart<acc_t<T>> sums = {tile};
  links.for_each_neighbour(cloud, tile.item, [&](int64_t start, acc_t<T> weight) {
    sums.add(weight, features + start, links.points.channel_pitch);
  });
  sums.store(out + links.queries.start_of_item(cloud, tile.item), links.queries.channel_pitch);
}

template <class T, class Total>
__global__ void spread_atomic_kernel(ThreadMap thread_map, Links<acc_t<T>> links, Ptr<const T> values,
                                     Ptr<Total> totals, int64_t count) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t cloud = links.queries.cloud_of(tile.item);
  RowPart<acc_t<T>> own = {tile};
  own.add(1, values + links.queries.start_of_item(cloud, tile.item), links.queries.channel_pitch);
  links.for_each_neighbour(cloud, tile.item, [&](int64_t start, acc_t<T> weight) {
    tile.for_each_channel([&](int i, int64_t c) {
      atomic_add<Total>(totals, start + c * links.points.channel_pitch, count, Total(weight * own.values[i]));
    });
  });
}

// A block's sums meet in shared memory, and only then go to `totals`, which start at zero.
template <class T>
__global__ void __launch_bounds__(kStagingThreads)
    spread_staged_kernel(Staging staging, Links<acc_t<T>> links, Ptr<const T> values, Ptr<acc_t<T>> totals) {
  using Acc = acc_t<T>;
  PK_SHARED(sums, Acc[kStagedValues<Acc>]);
  const Staging::Block block = staging.block();
  const int points = staging.points;
  for (int at = threadIdx.x; at < block.channels * points; at += kStagingThreads) {
    sums[at] = 0;
  }
  __syncthreads();
  const int64_t queries = links.queries.rows;
  for (int64_t slot = block.slots.begin + threadIdx.x; slot < block.slots.end; slot += kStagingThreads) {
    const int64_t link = block.cloud * staging.slots + slot;
    const int row = checked_index(links.idx[link], points);
    const T* value =
        values + block.plane * queries + (links.neighbours == 1 ? slot : slot / links.neighbours);
    const Acc weight = links.weight_of(link);
#pragma unroll 1
    for (int c = 0; row >= 0 && c < block.channels; ++c) {
      atomicAdd(&sums[c * points + row], weight * Acc(value[c * queries]));
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < block.channels * points; at += kStagingThreads) {
    atomicAdd(totals + block.plane * points + at, sums[at]);
  }
}

template <class T>
__global__ void narrow_kernel(Ptr<const float> totals, int64_t count, Ptr<T> out) {
  const int64_t at = thread_number();
  if (at < count) {
    out[at] = T(totals[at]);
  }
}

template <class T>
__global__ void spread_deterministic_kernel(ThreadMap thread_map, Links<acc_t<T>> links,
                                            Ptr<const int64_t> starts, Ptr<const int64_t> positions,
                                            Ptr<const T> values, Ptr<T> out) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t cloud = links.points.cloud_of(tile.item);
  RowPart<acc_t<T>> sums = {tile};
  const int64_t begin = starts[tile.item];
  const int64_t end = starts[tile.item + 1];
  for (int64_t at = begin; at < end; ++at) {
    const int64_t link = positions[at];
    const int64_t start = links.queries.start_of_item(cloud, link / links.neighbours);
    sums.add(links.weight_of(link), values + start, links.queries.channel_pitch);
  }
  sums.store(out + links.points.start_of_item(cloud, tile.item), links.points.channel_pitch);
}

// 2^lane_bits lanes share the channels of each link.
template <class T>
__global__ void neighbour_dot_kernel(Links<acc_t<T>> links, int64_t count, int64_t channels, int lane_bits,
                                     Ptr<const T> features, Ptr<const T> values, Ptr<acc_t<T>> out) {
  using Acc = acc_t<T>;
  const int width = 1 << lane_bits;
  const int first = threadIdx.x & (width - 1);
  const int64_t link = thread_number() >> lane_bits;
  const int64_t row = link < count ? checked_index(links.idx[link], links.points.rows) : -1;
  Acc dot = 0;
  if (row >= 0) {
    const int64_t query = link / links.neighbours;
    const int64_t cloud = links.queries.cloud_of(query);
    const T* feature = features + links.points.start(cloud, row);
    const T* value = values + links.queries.start_of_item(cloud, query);
    for (int64_t c = first; c < channels; c += width) {
      dot =
          fma(Acc(feature[c * links.points.channel_pitch]), Acc(value[c * links.queries.channel_pitch]), dot);
    }
  }
  dot = warp_sum(dot, width);
  if (link < count && first == 0) {
    out[link] = dot;
  }
}

ThreadMap thread_map_of(const IndexedArgs& args, int64_t rows) {
  return {args.clouds * rows, args.channels, !args.dense};
}

Tensor interpolate(Tensor features, Tensor idx, Tensor weight) {
  return dispatch_features("three_interpolate", features, [&]<class T>() {
    const InterpolateArgs<T> args("three_interpolate", features, idx, weight);
    const Links<acc_t<T>> links(args, args.weight);
    thread_map_of(args, args.queries)
        .launch(Device(args), interpolate_kernel<T>, links, args.features, args.out);
    return args.out.tensor();
  });
}

// Half values meet in float32, unless `low_precision_atomics` says that few will meet.
Tensor spread(Tensor values, Tensor idx, OptionalTensor weight, int64_t size, bool deterministic,
              bool low_precision_atomics) {
  return dispatch_features("spread", values, [&]<class T>() {
    const SpreadArgs<T> args("spread", values, idx, weight, size);
    const Device device(args);
    const Links<acc_t<T>> links(args, args.weight);
    const auto add_into = [&]<class Total>(const View<Total>& totals) {
      device.zero(totals);
      if constexpr (std::is_same_v<Total, acc_t<T>>) {
        if (const Staging staging(device, args, kStagedValues<Total>); staging.pays()) {
          return staging.launch(device, spread_staged_kernel<T>, links, args.values, totals);
        }
      }
      thread_map_of(args, args.queries)
          .launch(device, spread_atomic_kernel<T, Total>, links, args.values, totals, totals.numel());
    };
    if (deterministic) {
      const InvertedIndex inverse(device, args.idx, args.clouds, size);
      thread_map_of(args, size)
          .launch(device, spread_deterministic_kernel<T>, links, inverse.starts, inverse.positions,
                  args.values, args.out);
    } else if (low_precision_atomics || std::is_same_v<T, acc_t<T>>) {
      add_into(args.out);
    } else if constexpr (!std::is_same_v<T, acc_t<T>>) {
      const auto totals = device.scratch<float>(args.out.numel());
      add_into(totals);
      device.launch_threads(narrow_kernel<T>, totals.numel(), totals, totals.numel(), args.out);
    }
    return args.out.tensor();
  });
}

Tensor neighbour_dot(Tensor features, Tensor idx, Tensor values) {
  return dispatch_features("neighbour_dot", features, [&]<class T>() {
    const NeighbourDotArgs<T> args("neighbour_dot", features, idx, values);
    const int lane_bits = args.dense ? 0 : lane_bits_for(args.channels);
    Device(args).launch_threads(neighbour_dot_kernel<T>, args.idx.numel() << lane_bits, {args, {}},
                                args.idx.numel(), args.channels, lane_bits, args.features, args.values,
                                args.out);
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(interpolate);
  PK_CUDA_OP(spread);
  PK_CUDA_OP(neighbour_dot);
}
