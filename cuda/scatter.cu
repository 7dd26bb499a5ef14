// Reduces rows into groups, without atomics: the index is inverted, and each group walks its own members.
//
// A block's threads are [group][slice][channel]. Large groups, as in global pooling, are cut into many
// slices, which then merge in a fixed order.
#include "args/features.h"
#include "support/indices.cuh"
#include "support/sweep.cuh"

namespace pk {
namespace {

constexpr int kThreadBits = 9, kThreads = 1 << kThreadBits;
constexpr int kMembersPerSlice = 16;  // or more, on average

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

struct Grouping {
  Ptr<const int64_t> starts, members;
  int64_t groups, channels;
  int lane_bits, slice_bits;
  uint32_t channel_blocks;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(Grouping shape, Reduce reduce, Ptr<const T> features, Ptr<T> out, Ptr<int64_t> trace) {
  using P = Partial<Sum<T>>;
  const int lanes = 1 << shape.lane_bits, slices = 1 << shape.slice_bits;
  const int slice = threadIdx.x >> shape.lane_bits & (slices - 1);
  const int64_t channel = int64_t{blockIdx.x % shape.channel_blocks} * lanes + (threadIdx.x & (lanes - 1));
  const int64_t group = (int64_t{blockIdx.x / shape.channel_blocks} * kThreads + threadIdx.x) >>
                        (shape.lane_bits + shape.slice_bits);
  const Range members = group < shape.groups ? Range{shape.starts[group], shape.starts[group + 1]} : Range{};

  P own = {0, -1};
#pragma unroll 4
  for (int64_t at = members.begin + slice; at < members.end && channel < shape.channels; at += slices) {
    const int32_t row = shape.members[at];
    own = own.with({Sum<T>(features[row * shape.channels + channel]), row}, reduce);
  }
  PK_SHARED(partials, P[kThreads]);
  for (int half = slices / 2; half > 0; half /= 2) {
    if (half <= slice && slice < 2 * half) partials[threadIdx.x] = own;
    __syncthreads();
    if (slice < half) own = own.with(partials[threadIdx.x + half * lanes], reduce);
  }

  if (slice > 0 || group >= shape.groups) return;
  const bool extreme = reduce == Reduce::kMax || reduce == Reduce::kMin;
  if (!extreme && channel == 0) trace[group] = members.size();
  if (channel >= shape.channels) return;
  if (extreme) trace[group * shape.channels + channel] = own.row;
  if (reduce == Reduce::kMean && members.size() > 0) own.value /= members.size();
  out[group * shape.channels + channel] = T(own.value);
}

std::tuple<Tensor, Tensor> scatter(Tensor features, Tensor index, int64_t size, std::string reduce) {
  return dispatch_features("scatter", features, [&]<class T>() {
    const ScatterArgs<T> args(features, index, size, reduce);
    const Device device(args);
    const InvertedIndex inverse(device, args.index, 1, size);
    const int lane_bits = lane_bits_for(args.channels);
    const uint64_t spare_slices = args.rows / max<int64_t>(1, size) / (2 * kMembersPerSlice);
    const int slice_bits = min<int>(kThreadBits - lane_bits, std::bit_width(spare_slices));
    const uint32_t channel_blocks = max<int64_t>(1, ceil_divide(args.channels, 1 << lane_bits));
    device.launch(
        scatter_kernel<T>, ceil_divide(size << (lane_bits + slice_bits), kThreads) * channel_blocks, kThreads,
        {inverse.starts, inverse.positions, size, args.channels, lane_bits, slice_bits, channel_blocks},
        args.reduce, args.features, args.out, args.trace);
    return std::tuple(args.out.tensor(), args.trace.tensor());
  });
}

}  // namespace
}  // namespace pk

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(scatter); }
