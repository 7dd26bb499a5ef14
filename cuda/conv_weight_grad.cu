// The weight gradient of sparse convolution: per tap, the sum over its pairs of input x output gradient.
//
// The pairs are the K axis of a matrix product, so there is no padding to multiply. They are cut into slabs,
// with a block for each tile of each slab. A second kernel adds each tap's slabs in order, so results
// repeat bit for bit.
#include "args/conv.h"
#include "gemm/mma.cuh"
#include "sparse/pairs.cuh"

namespace pk::gpu {
namespace {

constexpr int kSlabBlocksToFill = 4;  // for each multiprocessor
constexpr int kMinSlab = 256;         // pairs; fewer would not pay for writing the slab's sums
constexpr int kTabledPairs = 512;

// A slab ends at each multiple of length() and at the end of each tap, so pair p of tap t is in slab
// t + p / length(). That needs no running sum, and the host need not know how many pairs there are. Some
// slabs are empty.
struct PairSlabs {
  PairLists map;
  uint32_t wanted;

  int64_t count() const { return min<int64_t>(wanted, map.pairs / kMinSlab) + map.taps; }
  PK_DEVICE int64_t length() const { return (map.used() / (int64_t{wanted} * kMinSlab) + 1) * kMinSlab; }

  PK_DEVICE Range pairs_of(int64_t slab) const {
    const int64_t step = length();
    const auto starts_by_then = [&](int64_t tap) { return map.tap_starts[tap] < (slab - tap + 1) * step; };
    const int64_t tap = partition_point(1, map.taps, starts_by_then) - 1;
    const Range all = map.pairs_of(tap);
    return {max(all.begin, (slab - tap) * step), min(all.end, (slab - tap + 1) * step)};
  }

  PK_DEVICE Range slabs_of(int64_t tap) const {
    const Range pairs = map.pairs_of(tap);
    PK_DEVICE_REQUIRE(pairs.end <= map.used(), "the kernel map's tap_starts must ascend");
    if (pairs.size() == 0) {
      return {};
    }
    const int64_t step = length();
    return {tap + pairs.begin / step, tap + (pairs.end - 1) / step + 1};
  }
};

template <class T>
struct WeightGradient {
  PairSlabs slabs;
  Channels channels;
  Matrix<const T> features;
  Matrix<const T> grad;
  Ptr<acc_t<T>> partials;  // [slab][input channel of a group][output channel]
};

template <class Tiling>
__global__ void __launch_bounds__(kMmaThreads, Tiling::kMinBlocks)
    weight_grad_kernel(const WeightGradient<typename Tiling::Value> job, uint32_t tiles_m, uint32_t tiles_n) {
  using T = typename Tiling::Value;
  using Stage = typename Tiling::Stage;
  PK_SHARED(stages, Stage[Tiling::kStages]);
  PK_SHARED(rows, int32_t[2][kTabledPairs]);  // of the features, and of the gradient
  if (!Tiling::runs_here()) {
    return;
  }

  const Channels& channels = job.channels;
  const uint32_t groups = channels.groups;
  const uint32_t matrix = blockIdx.x / tiles_n / tiles_m;
  const int64_t slab = matrix / groups;
  const int64_t group = matrix % groups;
  const int64_t first_in = blockIdx.x / tiles_n % tiles_m * Tiling::kBlockM;
  const int64_t first_out = blockIdx.x % tiles_n * Tiling::kBlockN;
  const int64_t input_base = group * channels.group_in;
  const int64_t grad_base = group * channels.group_out;
  const Range pairs = job.slabs.pairs_of(slab);
  if (pairs.size() <= 0) {
    return;
  }

  typename Tiling::Mma mma;
  for (int64_t first = pairs.begin; first < pairs.end; first += kTabledPairs) {
    // Two dependent loads lead to each row. Here they are all in flight at once, rather than in the
    // pipeline's way.
    const int count = min<int64_t>(kTabledPairs, pairs.end - first);
    for (int at = threadIdx.x; at < kTabledPairs; at += kMmaThreads) {
      rows[0][at] = at < count ? job.slabs.map.source_row(first + at) : -1;
      rows[1][at] = at < count ? job.slabs.map.target_row(first + at) : -1;
    }
    __syncthreads();
    int next = 0;
    const auto load = [&](Stage& stage) {
      stage.a.gather(job.features, job.slabs.map.inputs, input_base + first_in,
                     input_base + channels.group_in,
                     [&](int pass) { return rows[0][next + stage.a.gathered_row(pass)]; });
      stage.b.gather(job.grad, job.slabs.map.outputs, grad_base + first_out, grad_base + channels.group_out,
                     [&](int pass) { return rows[1][next + stage.b.gathered_row(pass)]; });
      next += kBlockK<T>;
    };
    run_pipeline(stages, ceil_divide(count, kBlockK<T>), load,
                 [&](const Stage& stage) { mma.add(stage.a, stage.b); });
  }

  acc_t<T>* corner =
      job.partials + (slab * channels.group_in + first_in) * channels.out + grad_base + first_out;
  mma.for_each([&](int row, int column, acc_t<T> sum) {
    if (first_in + row < channels.group_in && first_out + column < channels.group_out) {
      corner[row * channels.out + column] = sum;
    }
  });
}

// A block takes 32 channels of one slab, whose pairs its warps take in turn.
template <class T>
__global__ void __launch_bounds__(kBlockSize, 1)
    depthwise_weight_grad_kernel(const WeightGradient<T> job, uint32_t tiles_n) {
  constexpr int kWarps = kBlockSize / kWarpSize;
  PK_SHARED(sums, acc_t<T>[kWarps][kWarpSize]);
  const int64_t channels = job.channels.out;
  const int64_t slab = blockIdx.x / tiles_n;
  const int64_t channel = int64_t{blockIdx.x % tiles_n} * kWarpSize + lane();
  const Range pairs = job.slabs.pairs_of(slab);
  acc_t<T> sum = 0;
  for (int64_t pair = pairs.begin + warp_in_block(); pair < pairs.end && channel < channels; pair += kWarps) {
    const acc_t<T> input = job.features.values[job.slabs.map.source_row(pair) * channels + channel];
    sum = fma(input, acc_t<T>(job.grad.values[job.slabs.map.target_row(pair) * channels + channel]), sum);
  }
  sums[warp_in_block()][lane()] = sum;
  __syncthreads();
  if (warp_in_block() > 0 || channel >= channels) {
    return;
  }
  for (int warp = 1; warp < kWarps; ++warp) {
    sum += sums[warp][lane()];
  }
  job.partials[slab * channels + channel] = sum;
}

template <class Acc>
__global__ void sum_slabs_kernel(PairSlabs slabs, Ptr<const Acc> partials, int64_t tap_size, Ptr<Acc> out) {
  const int64_t at = thread_number();
  const int64_t tap = at / tap_size;
  if (tap >= slabs.map.taps) {
    return;
  }
  const Range own = slabs.slabs_of(tap);
  Acc sum = 0;
  for (int64_t slab = own.begin; slab < own.end; ++slab) {
    sum += partials[(slab - tap) * tap_size + at];
  }
  out[at] = sum;
}

// `launch(job, blocks)` runs a kernel that takes `blocks_per_slab` blocks to sum one slab.
template <class T, class Launch>
void sum_in_slabs(const Device& device, const WeightGradArgs<T>& args, int64_t blocks_per_slab,
                  const Launch& launch) {
  const Channels& channels = args.channels;
  const int64_t wanted = ceil_divide(kSlabBlocksToFill * device.multiprocessors(), blocks_per_slab);
  const PairSlabs slabs = {PairLists(args.map), static_cast<uint32_t>(wanted)};
  const int64_t tap_size = channels.group_in * channels.out;
  const auto partials = device.scratch<acc_t<T>>(slabs.count() * tap_size);
  const WeightGradient<T> job = {.slabs = slabs,
                                 .channels = channels,
                                 .features = {args.features, channels.in, channels.group_in},
                                 .grad = {args.grad, channels.out, channels.group_out},
                                 .partials = partials};
  launch(job, slabs.count() * blocks_per_slab);
  device.launch_threads(sum_slabs_kernel<acc_t<T>>, args.out.numel(), slabs, partials, tap_size, args.out);
}

template <class T, int Side, bool TensorCores>
void sum_in_tiles(const Device& device, const WeightGradArgs<T>& args) {
  const int64_t tiles_m = ceil_divide(args.channels.group_in, Side);
  const int64_t tiles_n = ceil_divide(args.channels.group_out, Side);
  sum_in_slabs(device, args, args.channels.groups * tiles_m * tiles_n, [&](const auto& job, int64_t blocks) {
    device.launch(weight_grad_kernel<Tiling<T, Side, Side, /*KMajor=*/false, TensorCores>>, blocks,
                  kMmaThreads, job, tiles_m, tiles_n);
  });
}

template <class T>
void sum_gradient(const Device& device, const WeightGradArgs<T>& args, bool tf32) {
  const Channels& channels = args.channels;
  if (channels.depthwise()) {
    const int64_t tiles_n = ceil_divide(channels.out, kWarpSize);
    return sum_in_slabs(device, args, tiles_n, [&](const auto& job, int64_t blocks) {
      device.launch(depthwise_weight_grad_kernel<T>, blocks, kBlockSize, job, tiles_n);
    });
  }
  choose_cores<T>(device, sum_slabs_kernel<acc_t<T>>, tf32, [&]<bool TensorCores>() {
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
