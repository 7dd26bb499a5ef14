// Reduces rows into groups, without atomics: the index is inverted, and each group walks its own members.
//
// Large groups, as in global pooling, are cut into slices to fill the GPU. A second kernel merges those in
// order.
#include "args/features.h"
#include "support/indices.cuh"
#include "support/sweep.cuh"

namespace pk::gpu {
namespace {

constexpr int kMaxUnslicedGroup = 64;  // rows, on average

template <class S>
struct Partial {
  S value;
  std::conditional_t<sizeof(S) == 4, int32_t, int64_t> row;  // of the extreme; -1 before any member

  // The first NaN wins, as in torch; otherwise the lowest row among equals.
  PK_DEVICE Partial with(const Partial& other, Reduce reduce) const {
    if (reduce == Reduce::kSum || reduce == Reduce::kMean) return {value + other.value, -1};
    if (row < 0 || other.row < 0) return row < 0 ? other : *this;
    const bool nan = value != value, other_nan = other.value != other.value;
    if ((nan && other_nan) || value == other.value) return row < other.row ? *this : other;
    return nan || (reduce == Reduce::kMax ? value > other.value : value < other.value) ? *this : other;
  }
};

template <class T>
struct Scatter {
  using P = Partial<Sum<T>>;

  Reduce reduce;
  int64_t channels;
  int slices;
  Ptr<const int64_t> starts, members;
  Ptr<const T> features;
  Ptr<P> partials;  // [group][slice][channel], if there are several slices
  Ptr<T> out;
  Ptr<int64_t> trace;

  // Folds `read(at, channel)` over a range, for the thread's channels.
  template <class Read>
  PK_DEVICE void fold(const Share& share, Range range, P (&own)[Share::kChannels], const Read& read) const {
    share.for_each_channel([&](int i, int64_t) { own[i] = {0, -1}; });
    for (int64_t at = range.begin; at < range.end; ++at) {
      P next[Share::kChannels];  // all loads come first, so that they are in flight together
      share.for_each_channel([&](int i, int64_t c) { next[i] = read(at, c); });
      share.for_each_channel([&](int i, int64_t) { own[i] = own[i].with(next[i], reduce); });
    }
  }

  PK_DEVICE void finish(const Share& share, int64_t group, const P (&own)[Share::kChannels]) const {
    const bool extreme = reduce == Reduce::kMax || reduce == Reduce::kMin;
    const int64_t count = starts[group + 1] - starts[group];
    if (!extreme && share.first == 0) trace[group] = count;
    share.for_each_channel([&](int i, int64_t c) {
      if (extreme) trace[group * channels + c] = own[i].row;
      out[group * channels + c] =
          T(reduce == Reduce::kMean && count > 0 ? own[i].value / count : own[i].value);
    });
  }
};

// An item is one slice of one group.
template <class T>
__global__ void scatter_kernel(Sweep sweep, Scatter<T> job) {
  using P = Partial<Sum<T>>;
  const Share share = sweep.share();
  if (share.count <= 0) return;
  const int64_t group = share.item / job.slices, slice = share.item % job.slices;
  const int64_t first = job.starts[group], length = ceil_divide(job.starts[group + 1] - first, job.slices);
  const Range members = {first + slice * length, min(first + (slice + 1) * length, job.starts[group + 1])};
  P own[Share::kChannels];
  job.fold(share, members, own, [&](int64_t at, int64_t c) {
    const int32_t row = job.members[at];
    return P{Sum<T>(job.features[row * job.channels + c]), row};
  });
  if (job.slices == 1) return job.finish(share, group, own);
  share.for_each_channel([&](int i, int64_t c) { job.partials[share.item * job.channels + c] = own[i]; });
}

template <class T>
__global__ void merge_slices_kernel(Sweep sweep, Scatter<T> job) {
  const Share share = sweep.share();
  if (share.count <= 0) return;
  Partial<Sum<T>> own[Share::kChannels];
  job.fold(share, {share.item * job.slices, (share.item + 1) * job.slices}, own,
           [&](int64_t slice, int64_t c) { return job.partials[slice * job.channels + c]; });
  job.finish(share, share.item, own);
}

std::tuple<Tensor, Tensor> scatter(Tensor features, Tensor index, int64_t size, std::string reduce) {
  return dispatch_features("scatter", features, [&]<class T>() {
    const ScatterArgs<T> args(features, index, size, reduce);
    const Device device(args);
    const InvertedIndex inverse(device, args.index, 1, size);
    if (args.channels == 0) device.zero(args.trace);  // nothing will be divided by these counts

    // The square root makes the two kernels' loops equally long.
    const int64_t usual = args.rows / max<int64_t>(1, size);
    const int slices = usual > kMaxUnslicedGroup ? static_cast<int>(std::sqrt(usual)) : 1;
    const auto partials = device.scratch<Partial<Sum<T>>>(slices > 1 ? size * slices * args.channels : 0);
    const Scatter<T> job = {args.reduce,   args.channels, slices,   inverse.starts, inverse.positions,
                            args.features, partials,      args.out, args.trace};
    Sweep(size * slices, args.channels, true).launch(device, scatter_kernel<T>, job);
    if (slices > 1) Sweep(size, args.channels, true).launch(device, merge_slices_kernel<T>, job);
    return std::tuple(args.out.tensor(), args.trace.tensor());
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(scatter); }
