// Reduces rows into groups, without atomics: the index is inverted, and each group walks its own members.
//
// A crowded group would make that walk long. So the sorted members are first reduced in aligned runs of 32,
// those in runs of 32 again, and so on, wherever a run lies within one group. A group then takes the longest
// runs that fit it, in order.
#include "args/scatter.h"
#include "runtime/indices.cuh"
#include "runtime/thread_map.cuh"
#include "runtime/warp.cuh"

namespace pk::gpu {
namespace {

constexpr int kBitsPerLevel = 5;
constexpr int kRun = 1 << kBitsPerLevel;
constexpr int kMaxTopRuns = 4 * kRun;  // a further level would cost more to launch than it could save

template <class Acc>
struct Partial {
  Acc value;
  std::conditional_t<sizeof(Acc) == 4, int32_t, int64_t> row;  // of the extreme; -1 before any member

  // The first NaN wins, as in torch; otherwise the lowest row among equals.
  PK_DEVICE Partial with(const Partial& other, Reduce reduce) const {
    if (reduce == Reduce::kSum || reduce == Reduce::kMean) {
      return {value + other.value, -1};
    }
    if (row < 0 || other.row < 0) {
      return row < 0 ? other : *this;
    }
    const bool nan = value != value;
    const bool other_nan = other.value != other.value;
    if ((nan && other_nan) || value == other.value) {
      return row < other.row ? *this : other;
    }
    return nan || (reduce == Reduce::kMax ? value > other.value : value < other.value) ? *this : other;
  }
};

template <class T>
struct Scatter {
  using P = Partial<acc_t<T>>;

  Reduce reduce;
  int64_t rows;
  int64_t channels;
  Ptr<const int64_t> index;
  Ptr<const int64_t> starts;
  Ptr<const int64_t> members;
  Ptr<const T> features;
  Ptr<P> partials;  // [run][channel], where level 1's runs come first
  Ptr<T> out;
  Ptr<int64_t> arg_or_count;

  // Level 0's runs are the members themselves.
  PK_HOST_DEVICE int64_t runs(int level) const { return rows >> kBitsPerLevel * level; }

  PK_HOST_DEVICE int64_t first_run(int level) const {
    int64_t first = 0;
    for (int lower = 1; lower < level; ++lower) {
      first += runs(lower);
    }
    return first;
  }

  // Reduces a range of one group's members, by runs of up to level `top`, for the thread's channels.
  PK_DEVICE void fold(const ThreadTile& tile, Range range, int top, P (&own)[ThreadTile::kChannels]) const {
    tile.for_each_channel([&](int i, int64_t) { own[i] = {0, -1}; });
    for (uint32_t at = range.begin; at < range.end;) {
      const int aligned_bits = at > 0 ? lowest_bit(at) : 31;
      const int fitting_bits = 31 - __clz(static_cast<uint32_t>(range.end) - at);
      const int level = min(top, min(aligned_bits, fitting_bits) / kBitsPerLevel);
      P next[ThreadTile::kChannels];  // all loads come first, so that they are in flight together
      if (level == 0) {
        const int32_t row = members[at];
        tile.for_each_channel(
            [&](int i, int64_t c) { next[i] = {acc_t<T>(features[row * channels + c]), row}; });
      } else {
        const int64_t run = first_run(level) + (at >> kBitsPerLevel * level);
        tile.for_each_channel([&](int i, int64_t c) { next[i] = partials[run * channels + c]; });
      }
      tile.for_each_channel([&](int i, int64_t) { own[i] = own[i].with(next[i], reduce); });
      at += 1u << kBitsPerLevel * level;
    }
  }
};

template <class T>
__global__ void scatter_runs_kernel(ThreadMap thread_map, Scatter<T> job, int level) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int bits = kBitsPerLevel * level;
  const Range members = {tile.item << bits, (tile.item + 1) << bits};
  const int64_t group = job.index[job.members[members.begin]];
  if (group < 0 || group != job.index[job.members[members.end - 1]]) {
    return;
  }
  Partial<acc_t<T>> own[ThreadTile::kChannels];
  job.fold(tile, members, level - 1, own);
  const int64_t run = job.first_run(level) + tile.item;
  tile.for_each_channel([&](int i, int64_t c) { job.partials[run * job.channels + c] = own[i]; });
}

template <class T>
__global__ void scatter_kernel(ThreadMap thread_map, Scatter<T> job, int top) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t group = tile.item;
  const Range members = {job.starts[group], job.starts[group + 1]};
  Partial<acc_t<T>> own[ThreadTile::kChannels];
  job.fold(tile, members, top, own);

  const bool extreme = job.reduce == Reduce::kMax || job.reduce == Reduce::kMin;
  const int64_t count = members.size();
  if (!extreme && tile.first == 0) {
    job.arg_or_count[group] = count;
  }
  tile.for_each_channel([&](int i, int64_t c) {
    if (extreme) {
      job.arg_or_count[group * job.channels + c] = own[i].row;
    }
    const bool averaged = job.reduce == Reduce::kMean && count > 0;
    job.out[group * job.channels + c] = T(averaged ? own[i].value / count : own[i].value);
  });
}

std::tuple<Tensor, Tensor> scatter(Tensor features, Tensor index, int64_t size, StringArg reduce) {
  return dispatch_features("scatter", features, [&]<class T>() {
    const ScatterArgs<T> args(features, index, size, reduce);
    const Device device(args);
    const InvertedIndex inverse(device, args.index, 1, size);
    if (args.channels == 0) {
      device.zero(args.arg_or_count);  // nothing will be divided by these counts
    }

    Scatter<T> job = {.reduce = args.reduce,
                      .rows = args.rows,
                      .channels = args.channels,
                      .index = args.index,
                      .starts = inverse.starts,
                      .members = inverse.positions,
                      .features = args.features,
                      .partials = {},
                      .out = args.out,
                      .arg_or_count = args.arg_or_count};
    int top = 0;
    while (job.runs(top) > kMaxTopRuns) {
      ++top;
    }
    const auto partials = device.scratch<Partial<acc_t<T>>>(job.first_run(top + 1) * args.channels);
    job.partials = partials;
    for (int level = 1; level <= top; ++level) {
      ThreadMap(job.runs(level), args.channels, /*channels_adjacent=*/true)
          .launch(device, scatter_runs_kernel<T>, job, level);
    }
    ThreadMap(size, args.channels, /*channels_adjacent=*/true).launch(device, scatter_kernel<T>, job, top);
    return std::tuple(args.out.tensor(), args.arg_or_count.tensor());
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(scatter); }
