// Reduces rows into groups, without atomics: the index is inverted, and each group walks its own members.
//
// A crowded group would make that walk long. So the sorted members are first reduced in aligned runs of 32,
// those in runs of 32 again, and so on, wherever a run lies within one group. A group then takes the longest
// runs that fit it, in order.
#include "args/features.h"
#include "support/indices.cuh"
#include "support/sweep.cuh"
#include "support/warp.cuh"

namespace pk::gpu {
namespace {

constexpr int kBitsPerLevel = 5;
constexpr int kRun = 1 << kBitsPerLevel;
constexpr int kMaxTopRuns = 4 * kRun;  // a further level would cost more to launch than it could save

template <class S>
struct Partial {
  S value;
  std::conditional_t<sizeof(S) == 4, int32_t, int64_t> row;  // of the extreme; -1 before any member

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
  using P = Partial<Sum<T>>;

  Reduce reduce;
  int64_t rows;
  int64_t channels;
  Ptr<const int64_t> index;
  Ptr<const int64_t> starts;
  Ptr<const int64_t> members;
  Ptr<const T> features;
  Ptr<P> partials;  // [run][channel], where level 1's runs come first
  Ptr<T> out;
  Ptr<int64_t> trace;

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
  PK_DEVICE void fold(const Share& share, Range range, int top, P (&own)[Share::kChannels]) const {
    share.for_each_channel([&](int i, int64_t) { own[i] = {0, -1}; });
    for (uint32_t at = range.begin; at < range.end;) {
      const int aligned_bits = at > 0 ? lowest_bit(at) : 31;
      const int fitting_bits = 31 - __clz(static_cast<uint32_t>(range.end) - at);
      const int level = min(top, min(aligned_bits, fitting_bits) / kBitsPerLevel);
      P next[Share::kChannels];  // all loads come first, so that they are in flight together
      if (level == 0) {
        const int32_t row = members[at];
        share.for_each_channel(
            [&](int i, int64_t c) { next[i] = {Sum<T>(features[row * channels + c]), row}; });
      } else {
        const int64_t run = first_run(level) + (at >> kBitsPerLevel * level);
        share.for_each_channel([&](int i, int64_t c) { next[i] = partials[run * channels + c]; });
      }
      share.for_each_channel([&](int i, int64_t) { own[i] = own[i].with(next[i], reduce); });
      at += 1u << kBitsPerLevel * level;
    }
  }
};

template <class T>
__global__ void scatter_runs_kernel(Sweep sweep, Scatter<T> job, int level) {
  const Share share = sweep.share();
  if (share.count <= 0) {
    return;
  }
  const int bits = kBitsPerLevel * level;
  const Range members = {share.item << bits, (share.item + 1) << bits};
  const int64_t group = job.index[job.members[members.begin]];
  if (group < 0 || group != job.index[job.members[members.end - 1]]) {
    return;
  }
  Partial<Sum<T>> own[Share::kChannels];
  job.fold(share, members, level - 1, own);
  const int64_t run = job.first_run(level) + share.item;
  share.for_each_channel([&](int i, int64_t c) { job.partials[run * job.channels + c] = own[i]; });
}

template <class T>
__global__ void scatter_kernel(Sweep sweep, Scatter<T> job, int top) {
  const Share share = sweep.share();
  if (share.count <= 0) {
    return;
  }
  const int64_t group = share.item;
  const Range members = {job.starts[group], job.starts[group + 1]};
  Partial<Sum<T>> own[Share::kChannels];
  job.fold(share, members, top, own);

  const bool extreme = job.reduce == Reduce::kMax || job.reduce == Reduce::kMin;
  const int64_t count = members.size();
  if (!extreme && share.first == 0) {
    job.trace[group] = count;
  }
  share.for_each_channel([&](int i, int64_t c) {
    if (extreme) {
      job.trace[group * job.channels + c] = own[i].row;
    }
    const bool averaged = job.reduce == Reduce::kMean && count > 0;
    job.out[group * job.channels + c] = T(averaged ? own[i].value / count : own[i].value);
  });
}

std::tuple<Tensor, Tensor> scatter(Tensor features, Tensor index, int64_t size, std::string reduce) {
  return dispatch_features("scatter", features, [&]<class T>() {
    const ScatterArgs<T> args(features, index, size, reduce);
    const Device device(args);
    const InvertedIndex inverse(device, args.index, 1, size);
    if (args.channels == 0) {
      device.zero(args.trace);  // nothing will be divided by these counts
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
                      .trace = args.trace};
    int top = 0;
    while (job.runs(top) > kMaxTopRuns) {
      ++top;
    }
    const auto partials = device.scratch<Partial<Sum<T>>>(job.first_run(top + 1) * args.channels);
    job.partials = partials;
    for (int level = 1; level <= top; ++level) {
      Sweep(job.runs(level), args.channels, /*channels_adjacent=*/true)
          .launch(device, scatter_runs_kernel<T>, job, level);
    }
    Sweep(size, args.channels, /*channels_adjacent=*/true).launch(device, scatter_kernel<T>, job, top);
    return std::tuple(args.out.tensor(), args.trace.tensor());
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(scatter); }
