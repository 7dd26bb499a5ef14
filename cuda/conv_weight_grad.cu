// The weight gradient of sparse convolution: per tap, the sum over its pairs of input x output gradient.
//
// The pairs are the K axis of a matrix product, so there is no padding to multiply. A long tap's pairs are
// cut into slabs, with a block for each tile of each slab. A tap's first slab writes the result itself, and a
// second kernel adds any others to it in order, so results repeat bit for bit.
#include "args/conv.h"
#include "gemm/tiling.cuh"
#include "sparse/pairs.cuh"

namespace pk::gpu {
namespace {

constexpr int kSlabBlocksToFill = 4;  // for each multiprocessor, or half as many of the widest tile

constexpr int kMinSlab = 256;       // pairs; fewer would not pay for writing the slab's sums
constexpr int kSlabAlignment = 32;  // pairs, so that a slab of any dtype takes whole steps
constexpr int kTabledPairs = 512;
constexpr int64_t kMaxAddingBlocks =
    32;  // for each tap, since most of a wide layer's taps have nothing to add

// Each tap is cut evenly into slabs of at most length() pairs. Its first slab has the tap's own number. Its
// others are the extra slabs, which are numbered from (its first pair) / length() on. That needs no running
// sum, and the host need not know how many pairs there are. Some numbers go unused.
struct PairSlabs {
  struct Slab {
    Range pairs;
    int64_t number;
    bool extra;

    PK_DEVICE bool unused() const { return extra && pairs.size() <= 0; }
  };

  PairSlabs(const KernelMapView& map, int64_t wanted)
      : map(map), extras(min(wanted - 1, map.pairs / kMinSlab)) {}

  int64_t count() const { return extras + map.taps; }

  // The extra slabs go first, since none of them is short.
  PK_DEVICE Slab at(int64_t index) const {
    const bool extra = index < extras;
    const int64_t longest = length();
    const int64_t end = (index + 1) * longest;
    const auto starts_by_then = [&](int64_t tap) { return map.tap_starts[tap] < end; };
    const int64_t tap = extra ? partition_point(1, map.taps, starts_by_then) - 1 : index - extras;
    const Range all = map.pairs_of(tap);
    const int64_t slabs = max<int64_t>(1, ceil_divide(all.size(), longest));
    const int64_t even = round_up(ceil_divide(all.size(), slabs), kSlabAlignment);
    const int64_t begin = extra ? all.begin + (index - all.begin / longest + 1) * even : all.begin;
    return {.pairs = {max(begin, all.begin), min(begin + even, all.end)},
            .number = extra ? index : tap,
            .extra = extra};
  }

  PK_DEVICE Range extras_of(int64_t tap) const {
    const Range pairs = map.pairs_of(tap);
    PK_DEVICE_REQUIRE(pairs.end <= map.used(), "the kernel map's tap_starts must ascend");
    const int64_t longest = length();
    if (pairs.size() <= longest) {
      return {};
    }
    const int64_t first = pairs.begin / longest;
    return {first, first + (pairs.size() - 1) / longest};
  }

  PairLists map;
  uint32_t extras;

 private:
  PK_DEVICE int64_t length() const { return (map.used() / (int64_t{extras + 1} * kMinSlab) + 1) * kMinSlab; }
};

template <class Acc>
struct SlabSums {
  // Where a slab's sums go: [input channel of a group][output channel].
  PK_DEVICE Acc* of(const PairSlabs::Slab& slab) const {
    return (slab.extra ? extras : out) + slab.number * tap_size;
  }

  Ptr<Acc> out;
  Ptr<Acc> extras;
  int64_t tap_size;
};

template <class T>
struct WeightGradient {
  PairSlabs slabs;
  Channels channels;
  typename ChunkedRows<T>::Source features;
  typename ChunkedRows<T>::Source grad;
  SlabSums<acc_t<T>> sums;
};

template <class T, int Side, bool TensorCores>
using GradientTiling = Tiling<T, Side, Side, kShallow, /*Weights=*/false, TensorCores>;

template <class Tiling>
struct GradientShared {
  typename Tiling::Stages stages;
  int32_t feature_rows[kTabledPairs];
  int32_t grad_rows[kTabledPairs];
};

template <class Tiling>
__global__ void __launch_bounds__(kMmaThreads, Tiling::kMinBlocks)
    weight_grad_kernel(const WeightGradient<typename Tiling::Value> job, uint32_t tiles_m, uint32_t tiles_n) {
  using T = typename Tiling::Value;
  using Stage = typename Tiling::Stage;
  using Operand = typename Tiling::A;  // and B too, since the tile is square
  using Shared = GradientShared<Tiling>;
  static_assert(sizeof(Shared) <= Tiling::kSharedBytes);
  if (!Tiling::runs_here()) {
    return;
  }

  const Channels& channels = job.channels;
  const PairLists& map = job.slabs.map;
  const uint32_t groups = channels.groups;
  const uint32_t matrix = blockIdx.x / tiles_n / tiles_m;
  const PairSlabs::Slab slab = job.slabs.at(matrix / groups);
  if (slab.unused()) {
    return;
  }
  const int group_in = channels.group_in;
  const int group_out = channels.group_out;
  const int first_in = blockIdx.x / tiles_n % tiles_m * Tiling::kBlockM;
  const int first_out = blockIdx.x % tiles_n * Tiling::kBlockN;
  const int group = matrix % groups;
  const int input_chunk = first_in / kPerChunk<T> + Operand::gathered_chunk();
  const int grad_chunk = first_out / kPerChunk<T> + Operand::gathered_chunk();

  Shared& shared = dynamic_shared<Shared>();
  typename Tiling::Mma mma;
  for (int64_t first = slab.pairs.begin; first < slab.pairs.end; first += kTabledPairs) {
    // Two dependent loads lead to each row. Here they are all in flight at once, rather than in the
    // pipeline's way.
    const int count = min<int64_t>(kTabledPairs, slab.pairs.end - first);
    for (int at = threadIdx.x; at < kTabledPairs; at += kMmaThreads) {
      shared.feature_rows[at] = at < count ? map.source_row(first + at) : -1;
      shared.grad_rows[at] = at < count ? map.target_row(first + at) : -1;
    }
    __syncthreads();
    int next = 0;
    const auto load = [&](Stage& stage) {
      int32_t feature_rows[Operand::kPasses];
      int32_t grad_rows[Operand::kPasses];
#pragma unroll
      for (int pass = 0; pass < Operand::kPasses; ++pass) {
        feature_rows[pass] = shared.feature_rows[next + Operand::gathered_row(pass)];
        grad_rows[pass] = shared.grad_rows[next + Operand::gathered_row(pass)];
      }
      stage.a.gather(job.features, group, input_chunk, feature_rows);
      stage.b.gather(job.grad, group, grad_chunk, grad_rows);
      next += Tiling::kBlockK;
    };
    run_pipeline(shared.stages, (count + Tiling::kBlockK - 1) / Tiling::kBlockK, load,
                 [&](const Stage& stage) { mma.add(stage.a, stage.b); });
  }

  acc_t<T>* corner = job.sums.of(slab) + first_in * channels.out + (group * group_out + first_out);
  const auto store_sums = [&](bool whole_tile) {
    mma.for_each([&](int row, int column, const auto& sums) {
      const int count = first_in + row < group_in ? group_out - first_out - column : 0;
      store_pack(corner + row * channels.out + column, count, whole_tile, sums);
    });
  };
  // The usual tile lies wholly within an aligned matrix, and so stores vectors with no checks.
  if (first_in + Tiling::kBlockM <= group_in && first_out + Tiling::kBlockN <= group_out &&
      group_out % kPerChunk<acc_t<T>> == 0) {
    return store_sums(true);
  }
  store_sums(false);
}

// A block takes 32 channels of one slab, whose pairs its warps take in turn.
template <class T>
__global__ void __launch_bounds__(kBlockSize, 1)
    depthwise_weight_grad_kernel(PairSlabs slabs, int64_t channels, Ptr<const T> features, Ptr<const T> grad,
                                 SlabSums<acc_t<T>> out, uint32_t tiles_n) {
  constexpr int kWarps = kBlockSize / kWarpSize;
  PK_SHARED(sums, acc_t<T>[kWarps][kWarpSize]);
  const int64_t channel = int64_t{blockIdx.x % tiles_n} * kWarpSize + lane();
  const PairSlabs::Slab slab = slabs.at(blockIdx.x / tiles_n);
  const Range pairs = slab.pairs;
  acc_t<T> sum = 0;
  for (int64_t pair = pairs.begin + warp_in_block(); pair < pairs.end && channel < channels; pair += kWarps) {
    const acc_t<T> input = features[slabs.map.source_row(pair) * channels + channel];
    sum = fma(input, acc_t<T>(grad[slabs.map.target_row(pair) * channels + channel]), sum);
  }
  sums[warp_in_block()][lane()] = sum;
  __syncthreads();
  if (warp_in_block() > 0 || channel >= channels) {
    return;
  }
  for (int warp = 1; warp < kWarps; ++warp) {
    sum += sums[warp][lane()];
  }
  out.of(slab)[channel] = sum;
}

// Each tap has the same number of blocks, whose threads take its chunks of sums in turn.
template <class Acc>
__global__ void add_slabs_kernel(PairSlabs slabs, SlabSums<Acc> sums, uint32_t blocks_per_tap) {
  constexpr int kCount = kPerChunk<Acc>;
  const int64_t tap = blockIdx.x / blocks_per_tap;
  const Range extras = slabs.extras_of(tap);
  if (extras.size() == 0) {
    return;
  }
  const auto add_up = [&](int64_t at, bool whole) {
    const int count = min<int64_t>(kCount, sums.tap_size - at);
    Acc* result = sums.out + tap * sums.tap_size + at;
    Chunk<Acc> total = load_pack<kCount>(result, count, whole);
#pragma unroll 8
    for (int64_t slab = extras.begin; slab < extras.end; ++slab) {
      const Chunk<Acc> part = load_pack<kCount, Acc>(sums.extras + slab * sums.tap_size + at, count, whole);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        total.at[i] += part.at[i];
      }
    }
    store_pack(result, count, whole, total);
  };
  const int64_t first = (blockIdx.x % blocks_per_tap * kBlockSize + threadIdx.x) * kCount;
  for (int64_t at = first; at < sums.tap_size; at += blocks_per_tap * kBlockSize * kCount) {
    sums.tap_size % kCount == 0 ? add_up(at, true) : add_up(at, false);
  }
}

// `launch(slabs, sums, blocks)` runs a kernel that takes `blocks_per_slab` blocks to sum one slab.
template <class T, class Launch>
void sum_in_slabs(const Device& device, const WeightGradArgs<T>& args, int64_t blocks_per_slab,
                  int blocks_to_fill, const Launch& launch) {
  using Acc = acc_t<T>;
  const PairSlabs slabs(args.map, ceil_divide(blocks_to_fill * device.multiprocessors(), blocks_per_slab));
  const int64_t tap_size = args.channels.group_in * args.channels.out;
  const auto extras = slabs.extras > 0 ? device.scratch<Acc>(slabs.extras * tap_size) : View<Acc>();
  const SlabSums<Acc> sums = {.out = args.out, .extras = extras, .tap_size = tap_size};
  launch(slabs, sums, slabs.count() * blocks_per_slab);
  if (slabs.extras > 0) {
    const int64_t blocks_per_tap = min(ceil_divide(tap_size, kBlockSize * kPerChunk<Acc>), kMaxAddingBlocks);
    device.launch(add_slabs_kernel<Acc>, args.map.taps * blocks_per_tap, kBlockSize, slabs, sums,
                  blocks_per_tap);
  }
}

template <class T, int Side, bool TensorCores>
void sum_in_tiles(const Device& device, const WeightGradArgs<T>& args) {
  using Tiles = GradientTiling<T, Side, TensorCores>;
  const Channels& channels = args.channels;
  const ChunkedRows<T> features(device, args.features, channels.groups);
  const ChunkedRows<T> grad(device, args.grad, channels.groups);
  const int64_t tiles_m = ceil_divide(channels.group_in, Side);
  const int64_t tiles_n = ceil_divide(channels.group_out, Side);
  const auto launch = [&](const PairSlabs& slabs, const SlabSums<acc_t<T>>& sums, int64_t blocks) {
    const WeightGradient<T> job = {
        .slabs = slabs, .channels = channels, .features = features, .grad = grad, .sums = sums};
    device.launch_sharing<GradientShared<Tiles>>(weight_grad_kernel<Tiles>, blocks, kMmaThreads, job, tiles_m,
                                                 tiles_n);
  };
  const int blocks_to_fill = Side > 64 ? kSlabBlocksToFill / 2 : kSlabBlocksToFill;
  sum_in_slabs(device, args, channels.groups * tiles_m * tiles_n, blocks_to_fill, launch);
}

template <class T>
void sum_gradient(const Device& device, const WeightGradArgs<T>& args, bool tf32) {
  const Channels& channels = args.channels;
  if (channels.depthwise()) {
    const int64_t tiles_n = ceil_divide(channels.out, kWarpSize);
    const auto launch = [&](const PairSlabs& slabs, const SlabSums<acc_t<T>>& sums, int64_t blocks) {
      device.launch(depthwise_weight_grad_kernel<T>, blocks, kBlockSize, slabs, channels.out, args.features,
                    args.grad, sums, tiles_n);
    };
    return sum_in_slabs(device, args, tiles_n, kSlabBlocksToFill, launch);
  }
  choose_cores<T>(device, add_slabs_kernel<acc_t<T>>, tf32, [&]<bool TensorCores>() {
    if constexpr (TensorCores) {
      // The widest tile reads each row half as often. It is taken where it multiplies no more padding.
      const auto suits = [](int64_t channels) { return round_up(channels, 128) == round_up(channels, 64); };
      if (suits(channels.group_in) && suits(channels.group_out)) {
        return sum_in_tiles<T, 128, true>(device, args);
      }
    }
    if (min(channels.group_in, channels.group_out) > 32) {
      return sum_in_tiles<T, 64, TensorCores>(device, args);
    }
    sum_in_tiles<T, 32, TensorCores>(device, args);
  });
}

Tensor sparse_conv_weight_grad(Tensor features, Tensor grad, Tensor sources, Tensor targets,
                               Tensor tap_starts, Tensor source_rows, Tensor target_rows,
                               OptionalTensor /*plan*/, OptionalTensor /*reversed_plan*/, int64_t groups,
                               bool tf32) {
  return dispatch_features("sparse_conv_weight_grad", features, [&]<class T>() {
    const WeightGradArgs<T> args(features, grad, {sources, targets, tap_starts, source_rows, target_rows},
                                 groups);
    const Device device(args);
    if (args.out.numel() > 0) {
      sum_gradient(device, args, tf32);
    }
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(sparse_conv_weight_grad); }
