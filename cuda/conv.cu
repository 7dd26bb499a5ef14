// Sparse convolution as an implicit GEMM. On the reversed map it is the input gradient.
//
// A block owns a tile of 64 outputs, adjacent in the plan, by up to 128 channels. It loads a table of which
// input row each output reads at each tap. Its main loop then streams those rows and the taps' weights
// through shared memory, skipping every tap that none of its outputs has. Each output goes through the
// epilogue and is written once, so there are no atomics and results repeat. docs/cuda-convolution.md has the
// figures.
#include "support/epilogue.cuh"
#include "support/product.cuh"
#include "support/tap_table.cuh"

namespace pk::gpu {
namespace {

constexpr int kTileRows = 64;

// With fewer blocks than this for each multiprocessor, the reduction is split to make more.
constexpr int kBlocksToFill = 2;
constexpr int kMinStepsPerSplit = 8, kMaxSplits = 16;

// A weight tensor as it was given, in either of the two dtypes that it may have.
template <class T>
struct Weights {
  explicit Weights(const ConvArgs<T>& args)
      : wide(args.narrow_weight ? View<const void>() : args.weight),
        narrow(args.weight),
        layout(args.layout),
        rounded(args.rounded) {}

  PK_DEVICE Sum<T> at(int64_t tap, int64_t group, int64_t in, int64_t out) const {
    const int64_t index = layout.at(tap, group, in, out);
    if (!wide) return narrow[index];
    return rounded ? Sum<T>(T(wide[index])) : wide[index];
  }

  Ptr<const Sum<T>> wide;
  Ptr<const T> narrow;
  WeightLayout layout;
  bool rounded;
};

// The weights, padded with zeros and cut into stages: [tap][group][column block][depth step].
struct PackedShape {
  PackedShape(const Call& call, const Channels& channels, int columns, int depth)
      : groups(channels.groups),
        group_in(channels.group_in),
        group_out(channels.group_out),
        columns(columns),
        column_blocks(ceil_divide(group_out, columns)),
        depth_steps(ceil_divide(max(1, group_in), depth)) {
    const int64_t stages = int64_t{groups} * column_blocks * depth_steps;
    require_rows(stages, call.op, "on CUDA, each tap's packed weight");
    stages_per_tap = stages;
  }

  int groups, group_in, group_out, columns, column_blocks, depth_steps, stages_per_tap;
};

template <class T>
__global__ void pack_weights_kernel(Weights<T> weights, PackedShape shape, int64_t chunks,
                                    Ptr<Chunk<T>> packed) {
  const int64_t index = thread_number();
  if (index >= chunks) return;
  // Neighbouring threads read neighbouring weights, whichever way those lie.
  const int64_t stage = index / (4 * shape.columns);
  const int in_stage = index % (4 * shape.columns);
  const bool along_columns = weights.layout.out_pitch == 1;
  const int column = along_columns ? in_stage % shape.columns : in_stage / 4;
  const int chunk = along_columns ? in_stage / shape.columns : in_stage % 4;
  const int64_t block = stage / shape.depth_steps, matrix = block / shape.column_blocks;
  const int64_t in = (stage % shape.depth_steps * 4 + chunk) * kPerChunk<T>;
  const int64_t out = block % shape.column_blocks * shape.columns + column;
  const int64_t tap = matrix / shape.groups, group = matrix % shape.groups;
  Chunk<T> values = {};
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    if (in + i >= shape.group_in || out >= shape.group_out) continue;
    values.at[i] = T(weights.at(tap, group, in + i, out));
  }
  packed[stage * shape.columns * 4 + Operand<T, 32, true>::place(column, chunk)] = values;
}

template <class T>
struct Convolution {
  Plan plan;
  PackedShape shape;
  Matrix<const T> features;
  Ptr<const Chunk<T>> weights;
  Epilogue<T> epilogue;
  Matrix<T> out;
  int splits;
  Ptr<Sum<T>> partials;  // [split][row][channel], if there are several splits
};

// What one block computes.
struct Tile {
  int64_t first_position;
  int group, column_block, split;

  // Blocks that read the same rows are neighbours, so they find them in the L2 cache. The plan ends with the
  // outputs that have most taps, and those go first, so that no long tile is left to run alone.
  PK_DEVICE Tile(const PackedShape& shape, int splits, int rows) {
    const uint32_t parts = shape.groups * shape.column_blocks;
    const uint32_t block = gridDim.x - 1 - blockIdx.x;
    first_position = int64_t{block / parts / splits} * rows;
    group = block % parts / shape.column_blocks;
    column_block = block % shape.column_blocks;
    split = block / parts % splits;
  }
};

// Adds this split's share of one window's products. A step is one stage of one tap.
template <class Tiling, class Table, class T = typename Tiling::Value>
PK_DEVICE void run_main_loop(const Convolution<T>& conv, const Tile& tile, const Table& table,
                             typename Table::Window window, typename Tiling::Stage (&stages)[Tiling::kStages],
                             typename Tiling::Product& product) {
  using Stage = typename Tiling::Stage;
  const PackedShape& shape = conv.shape;
  const int first_input = tile.group * shape.group_in;
  const int own_stages = (tile.group * shape.column_blocks + tile.column_block) * shape.depth_steps;
  const int steps = __popc(window.taps) * shape.depth_steps;
  const int begin = steps * tile.split / conv.splits, end = steps * (tile.split + 1) / conv.splits;

  int depth = begin % shape.depth_steps;
  for (int skipped = begin / shape.depth_steps; skipped > 0; --skipped) window.taps &= window.taps - 1;
  const auto load = [&](Stage& stage) {
    const int t = lowest_bit(window.taps);
    const int64_t weight_stage = int64_t{window.first_tap + t} * shape.stages_per_tap + own_stages + depth;
    stage.a.gather(conv.features, first_input + depth * kStageDepth<T>, first_input + shape.group_in,
                   [&](int row) { return table.source_row(t, row); });
    stage.b.copy(conv.weights + weight_stage * stage.b.kChunks);
    if (++depth < shape.depth_steps) return;
    depth = 0;
    window.taps &= window.taps - 1;
  };
  run_pipeline(stages, end - begin, load, [&](const Stage& stage) { product.add(stage.a, stage.b); });
}

// A thread keeps to one chunk of each of its rows. A split's sums stay raw, for sum_splits_kernel to finish.
template <class Tiling, class Table, class Sums, class T = typename Tiling::Value>
PK_DEVICE void write_tile(const Convolution<T>& conv, const Tile& tile, const Table& table,
                          const Sums& sums) {
  constexpr int kAcross = Tiling::kColumns / kPerChunk<T>;
  const int column = threadIdx.x % kAcross * kPerChunk<T>;
  const int in_group = tile.column_block * Tiling::kColumns + column;
  const int channel = tile.group * conv.shape.group_out + in_group, count = conv.shape.group_out - in_group;
  if (count <= 0) return;
  const auto columns = conv.epilogue.columns(channel, count);
  for (int row = threadIdx.x / kAcross; row < Tiling::kRows; row += kProductThreads / kAcross) {
    const int64_t out_row = table.output_row(row);
    if (out_row < 0) return;
    const auto sum_of = [&](int i) { return sums[row][column + i]; };
    if (conv.splits == 1) {
      conv.out.store(out_row, channel, count, conv.epilogue.finish(columns, out_row, sum_of));
      continue;
    }
    Sum<T>* partial = conv.partials + (tile.split * conv.plan.outputs + out_row) * conv.out.width + channel;
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      if (i < count) partial[i] = sum_of(i);
    }
  }
}

template <class Tiling>
__global__ void __launch_bounds__(kProductThreads, Tiling::kMinBlocks)
    conv_kernel(const Convolution<typename Tiling::Value> conv) {
  using T = typename Tiling::Value;
  union Buffers {
    typename Tiling::Stage stages[Tiling::kStages];
    Sum<T> sums[Tiling::kRows][Tiling::kColumns + 8];  // the padding spreads a fragment's rows over the banks
  };
  PK_SHARED(buffers, Buffers);
  PK_SHARED(table, TapTable<Tiling::kRows>);
  if (!Tiling::runs_here()) return;

  const Tile tile(conv.shape, conv.splits, Tiling::kRows);
  typename Tiling::Product product;
  LinkPlan::Output links;
  for (auto window = table.start(conv.plan, tile.first_position, links); window.taps;
       window = table.advance(conv.plan, links)) {
    run_main_loop<Tiling>(conv, tile, table, window, buffers.stages, product);
  }

  // The sums pass through shared memory, so that each row is written in whole chunks.
  product.for_each([&](int row, int column, Sum<T> sum) { buffers.sums[row][column] = sum; });
  __syncthreads();
  write_tile<Tiling>(conv, tile, table, buffers.sums);
}

template <class T>
__global__ void sum_splits_kernel(const Convolution<T> conv) {
  const int64_t at = thread_number(), size = conv.plan.outputs * conv.out.width;
  if (at >= size) return;
  Sum<T> sum = 0;
  for (int split = 0; split < conv.splits; ++split) sum += conv.partials[split * size + at];
  conv.out.values[at] = conv.epilogue.finish(sum, at / conv.out.width, at % conv.out.width);
}

template <class T, int Columns, bool TensorCores>
void convolve_in_tiles(const Device& device, const ConvArgs<T>& args, const Plan& plan) {
  const Channels& channels = args.channels;
  const PackedShape shape(args, channels, Columns, kStageDepth<T>);
  const int64_t chunks = plan.taps * shape.stages_per_tap * Columns * 4;
  const auto packed = device.scratch<Chunk<T>>(chunks);
  device.launch_threads(pack_weights_kernel<T>, chunks, Weights<T>(args), shape, chunks, packed);

  const int64_t blocks = ceil_divide(plan.outputs, kTileRows) * shape.groups * shape.column_blocks;
  const int64_t steps = ceil_divide(plan.pairs, plan.outputs) * shape.depth_steps;  // of an average output
  const int splits = std::clamp<int64_t>(
      min(kBlocksToFill * device.multiprocessors() / blocks, steps / kMinStepsPerSplit), 1, kMaxSplits);
  const auto partials = splits > 1 ? device.scratch<Sum<T>>(splits * args.out.numel()) : View<Sum<T>>();
  const Convolution<T> conv = {.plan = plan,
                               .shape = shape,
                               .features = {args.features, channels.in, channels.group_in},
                               .weights = packed,
                               .epilogue = {args.epilogue, channels.out, channels.group_out},
                               .out = {args.out, channels.out, channels.group_out},
                               .splits = splits,
                               .partials = partials};
  device.launch(conv_kernel<Tiling<T, kTileRows, Columns, true, TensorCores>>, blocks * splits,
                kProductThreads, conv);
  if (splits > 1) device.launch_threads(sum_splits_kernel<T>, args.out.numel(), conv);
}

// With one channel to a group there is no product to speak of: each thread sums a few channels of one output.
template <class T>
__global__ void depthwise_conv_kernel(Sweep sweep, Plan plan, int64_t channels, Ptr<const T> features,
                                      Weights<T> weights, Epilogue<T> epilogue, Ptr<T> out) {
  const Share share = sweep.share();
  if (share.count <= 0) return;
  Sum<T> sums[Share::kChannels] = {};
  const int64_t row = plan.for_each_input(share.item, [&](int64_t tap, int64_t source_row) {
    share.for_each_channel([&](int i, int64_t c) {
      sums[i] = fma(Sum<T>(features[source_row * channels + c]), weights.at(tap, c, 0, 0), sums[i]);
    });
  });
  share.for_each_channel(
      [&](int i, int64_t c) { out[row * channels + c] = epilogue.finish(sums[i], row, c); });
}

template <class T>
void launch_convolution(const Device& device, const ConvArgs<T>& args, const Plan& plan, bool tf32) {
  const Channels& channels = args.channels;
  if (channels.depthwise()) {
    return Sweep(plan.outputs, channels.out, true)
        .launch(device, depthwise_conv_kernel<T>, plan, channels.out, args.features, Weights<T>(args),
                Epilogue<T>(args.epilogue, channels.out, 1), args.out);
  }
  choose_cores<T>(device, pack_weights_kernel<T>, tf32, [&]<bool TensorCores>() {
    // Wider tiles read each input row fewer times; FMA has no registers to spare for the widest.
    if constexpr (TensorCores) {
      if (channels.group_out > 64) return convolve_in_tiles<T, 128, true>(device, args, plan);
    }
    if (channels.group_out > 32) return convolve_in_tiles<T, 64, TensorCores>(device, args, plan);
    convolve_in_tiles<T, 32, TensorCores>(device, args, plan);
  });
}

Tensor plan_conv(Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows,
                 bool one_per_tap) {
  const Call call("plan_conv", sources);
  const KernelMapView map(call, {sources, targets, tap_starts, source_rows, target_rows});
  return make_plan(Device(call), map, one_per_tap).tensor();
}

Tensor convolve(Tensor features, Tensor weight, OptionalTensor bias, Tensor sources, Tensor targets,
                Tensor tap_starts, Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                int64_t groups, bool tf32, bool transposed, bool mirrored, bool rounded, OptionalTensor mean,
                OptionalTensor variance, OptionalTensor norm_weight, OptionalTensor norm_bias, double eps,
                OptionalTensor residual, bool relu) {
  return dispatch_features("sparse_conv", features, [&]<class T>() {
    const ConvArgs<T> args(features, weight, bias, {sources, targets, tap_starts, source_rows, target_rows},
                           groups, {transposed, mirrored, rounded},
                           {mean, variance, norm_weight, norm_bias, eps, residual, relu});
    const KernelMapView& map = args.map;
    const Device device(args);
    if (args.out.numel() > 0) {
      const auto words = plan ? input_plan(args, *plan, map) : make_plan(device, map, /*one_per_tap=*/false);
      launch_convolution(device, args, Plan(map, words), tf32);
    }
    return args.out.tensor();
  });
}

// The op that traced programs call. Only its derivative reads the reversed plan.
Tensor sparse_conv(Tensor features, Tensor weight, OptionalTensor bias, Tensor sources, Tensor targets,
                   Tensor tap_starts, Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                   OptionalTensor /*reversed_plan*/, int64_t groups, bool tf32) {
  return convolve(features, weight, bias, sources, targets, tap_starts, source_rows, target_rows, plan,
                  groups, tf32, false, false, false, {}, {}, {}, {}, 0, {}, false);
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(plan_conv);
  PK_CUDA_OP(convolve);
  PK_CUDA_OP(sparse_conv);
}
