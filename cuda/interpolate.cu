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

// A running float32 sum of up to this many terms is within 1 part in 10,000 or so.
constexpr int kLongSum = 1 << 13;
constexpr int kOrderedRun = 1 << 10;  // a deterministic sum adds up runs of this many terms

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

  // Calls `body(link, where the point's features start)` for each neighbour that is there.
  template <class Body>
  PK_DEVICE void for_each_neighbour(int64_t cloud, int64_t query, const Body& body) const {
    for (int64_t link = query * neighbours; link < (query + 1) * neighbours; ++link) {
      const int64_t row = checked_index(idx[link], points.rows);
      if (row >= 0) {
        body(link, points.start(cloud, row));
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
  links.for_each_neighbour(cloud, tile.item, [&](int64_t link, int64_t start) {
    sums.add(links.weight_of(link), features + start, links.points.channel_pitch);
  });
  sums.store(out + links.queries.start_of_item(cloud, tile.item), links.queries.channel_pitch);
}

// Follows an atomic addition of `term` to a sum that was `before`. A float32 sum of very many terms drifts,
// since like terms round alike. So a term far below its sum is rounded stochastically, which has no bias: if
// it lost a tenth of the sum's last place, then one time in ten it adds a whole one.
template <class Acc>
PK_DEVICE void undo_rounding_bias(Acc* sum, Acc before, Acc term, uint32_t link) {
  if constexpr (std::is_same_v<Acc, float>) {
    constexpr uint32_t kGoldenRatio = 0x9e3779b9;  // its multiples cover 32 bits evenly
    constexpr uint32_t kExponentBits = 0x7f800000;
    uint32_t dither = link;
    while (fabsf(term) * kLongSum < fabsf(before)) {  // other threads may grow the sum, and so round this too
      const float after = before + term;
      const float lost = term - (after - before);
      const float last_place = bits_as<float>(bits_as<uint32_t>(after) & kExponentBits) * 0x1p-23f;
      dither *= kGoldenRatio;
      if (!(dither * 0x1p-32f * last_place < fabsf(lost))) {  // as also if the sum is not finite
        return;
      }
      term = lost > 0 ? last_place : -last_place;
      before = atomicAdd(sum, term);
    }
  }
}

template <class T>
__global__ void spread_atomic_kernel(ThreadMap thread_map, Links<acc_t<T>> links, Ptr<const T> values,
                                     Ptr<acc_t<T>> totals) {
  using Acc = acc_t<T>;
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t cloud = links.queries.cloud_of(tile.item);
  RowPart<Acc> own = {tile};
  own.add(1, values + links.queries.start_of_item(cloud, tile.item), links.queries.channel_pitch);
  links.for_each_neighbour(cloud, tile.item, [&](int64_t link, int64_t start) {
    const Acc weight = links.weight_of(link);
    const auto total = [&](int64_t c) { return totals + (start + c * links.points.channel_pitch); };
    Acc before[ThreadTile::kChannels];  // all additions come first, so that they are in flight together
    tile.for_each_channel([&](int i, int64_t c) { before[i] = atomicAdd(total(c), weight * own.values[i]); });
    tile.for_each_channel(
        [&](int i, int64_t c) { undo_rounding_bias(total(c), before[i], weight * own.values[i], link); });
  });
}

// A block's sums meet in shared memory, and only then go to `totals`, which start at zero. Unless it is
// told that two blocks a multiprocessor will do, ptxas spills to fit four.
template <class T>
__global__ void __launch_bounds__(kStagingThreads, 2)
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
      Acc* sum = &sums[c * points + row];
      const Acc term = weight * Acc(value[c * queries]);
      undo_rounding_bias(sum, atomicAdd(sum, term), term, link);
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
  const int64_t end = starts[tile.item + 1];
  for (int64_t begin = starts[tile.item]; begin < end; begin += kOrderedRun) {
    RowPart<acc_t<T>> run = {tile};
    for (int64_t at = begin; at < min(end, begin + kOrderedRun); ++at) {
      const int64_t link = positions[at];
      const int64_t start = links.queries.start_of_item(cloud, link / links.neighbours);
      run.add(links.weight_of(link), values + start, links.queries.channel_pitch);
    }
    tile.for_each_channel([&](int i, int64_t) { sums.values[i] += run.values[i]; });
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

// Half values meet in float32.
Tensor spread(Tensor values, Tensor idx, OptionalTensor weight, int64_t size, bool deterministic,
              bool /*low_precision_atomics*/) {
  return dispatch_features("spread", values, [&]<class T>() {
    const SpreadArgs<T> args("spread", values, idx, weight, size);
    const Device device(args);
    const Links<acc_t<T>> links(args, args.weight);
    const auto add_into = [&](const View<acc_t<T>>& totals) {
      device.zero(totals);
      if (const Staging staging(device, args, kStagedValues<acc_t<T>>); staging.pays()) {
        return staging.launch(device, spread_staged_kernel<T>, links, args.values, totals);
      }
      thread_map_of(args, args.queries).launch(device, spread_atomic_kernel<T>, links, args.values, totals);
    };
    if (deterministic) {
      const InvertedIndex inverse(device, args.idx, args.clouds, size);
      thread_map_of(args, size)
          .launch(device, spread_deterministic_kernel<T>, links, inverse.starts, inverse.positions,
                  args.values, args.out);
    } else if constexpr (std::is_same_v<T, acc_t<T>>) {
      add_into(args.out);
    } else {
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
