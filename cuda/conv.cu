// Sparse convolution as an implicit GEMM. On the reversed map it is the input gradient.
//
// A block owns a tile of 64 outputs, adjacent in the plan, by up to 128 channels. It tables which input row
// each output reads at each tap, then streams those rows and the taps' weights through shared memory,
// skipping every tap that none of its outputs has. Each output is written once, so there are no atomics and
// results repeat. docs/cuda-convolution.md has the figures.
#include "support/plan.cuh"
#include "support/product.cuh"

namespace pk::gpu {
namespace {

constexpr int kTileRows = 64;
constexpr int kWindow = 32;  // taps in the table at a time

// With fewer blocks than this for each multiprocessor, the reduction is split to make more.
constexpr int kBlocksToFill = 2;
constexpr int kMinStepsPerSplit = 8, kMaxSplits = 16;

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
__global__ void pack_weights_kernel(Ptr<const Sum<T>> weight, PackedShape shape, int64_t chunks,
                                    Ptr<Chunk<T>> packed) {
  const int64_t index = thread_number();
  if (index >= chunks) return;
  // Threads run along the columns, which are adjacent in `weight`.
  const int64_t column = index % shape.columns, chunk = index / shape.columns % 4,
                stage = index / shape.columns / 4;
  const int64_t block = stage / shape.depth_steps, matrix = block / shape.column_blocks;
  const int64_t in = (stage % shape.depth_steps * 4 + chunk) * kPerChunk<T>;
  const int64_t out = block % shape.column_blocks * shape.columns + column;
  const int64_t tap = matrix / shape.groups, group = matrix % shape.groups;
  Chunk<T> values = {};
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    if (in + i >= shape.group_in || out >= shape.group_out) continue;
    values.at[i] =
        T(weight[((tap * shape.group_in + in + i) * shape.groups + group) * shape.group_out + out]);
  }
  packed[stage * shape.columns * 4 + Operand<T, 32, true>::place(column, chunk)] = values;
}

// Which input row each of a tile's outputs reads, for a window of taps. A 3x3x3 kernel needs one window.
class TapTable {
 public:
  struct Window {
    int first_tap;
    uint32_t taps;  // bit t says that some output has tap first_tap + t; none are set after the last window
  };

  // The whole block tables its next window. Thread r < 64 passes output r, whose links it consumes.
  // Where duplicate coordinates give an output one tap twice, the second waits for the next window.
  PK_DEVICE Window advance(const Plan& plan, Plan::Output& output) {
    const auto peek = [&] {
      return output.begin < output.end ? plan.link(output.begin) : Plan::Link{INT32_MAX};
    };
    const bool owner = threadIdx.x < kTileRows;
    Plan::Link next = peek();
    const uint32_t lowest = warp_min(static_cast<uint32_t>(next.tap));
    if (owner && lane() == 0) lowest_tap_[warp_in_block()] = lowest;
    __syncthreads();
    const int first_tap = min(lowest_tap_[0], lowest_tap_[1]);
    if (first_tap == INT32_MAX) return {};
    if (owner) {
      uint32_t taps = 0;
      for (int t = 0; t < kWindow; ++t) {
        const bool linked = next.tap - first_tap == t && output.begin < output.end;
        rows_[t][threadIdx.x] = linked ? next.source_row : -1;
        if (linked) taps |= 1u << t, ++output.begin, next = peek();
      }
      taps = warp_reduce(taps, [](uint32_t a, uint32_t b) { return a | b; });
      if (lane() == 0) taps_[warp_in_block()] = taps;
    }
    __syncthreads();
    return {first_tap, taps_[0] | taps_[1]};
  }

  PK_DEVICE int32_t source_row(int tap_in_window, int output) const { return rows_[tap_in_window][output]; }

 private:
  int32_t rows_[kWindow][kTileRows];
  uint32_t lowest_tap_[2], taps_[2];
};

template <class T>
struct Convolution {
  Plan plan;
  PackedShape shape;
  Matrix<const T> features;
  Ptr<const Chunk<T>> weights;
  Ptr<const Sum<T>> bias;
  Matrix<T> out;
  int splits;
  Ptr<Sum<T>> partials;  // [split][row][channel], if there are several splits
};

// Writes a tile's sums, which start at output channel `first` and end by `end`. A thread keeps to one chunk
// of each of its rows.
template <class T, int Pitch>
PK_DEVICE void write_tile(const Convolution<T>& conv, const Sum<T> (&sums)[kTileRows][Pitch], int columns,
                          const int32_t* out_rows, int first, int end, int split) {
  const int across = columns / kPerChunk<T>, column = threadIdx.x % across * kPerChunk<T>;
  const int channel = first + column, count = end - channel;
  if (count <= 0) return;
  Sum<T> bias[kPerChunk<T>];
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i)
    bias[i] = conv.bias && split == 0 && i < count ? conv.bias[channel + i] : 0;

  for (int row = threadIdx.x / across; row < kTileRows && out_rows[row] >= 0;
       row += kProductThreads / across) {
    const int64_t at = int64_t{out_rows[row]} * conv.out.width + channel;
    const auto write = [&]<class To>(To* to, int written) {
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        if (i < written) to[i] = To(sums[row][column + i] + bias[i]);
      }
    };
    if (conv.splits > 1) {
      write(conv.partials + split * conv.plan.outputs * conv.out.width + at, count);
    } else if (conv.out.chunked) {
      Chunk<T> chunk;
      write(chunk.at, kPerChunk<T>);
      *reinterpret_cast<Chunk<T>*>(conv.out.values + at) = chunk;
    } else {
      write(conv.out.values + at, count);
    }
  }
}

template <class Tiling>
__global__ void __launch_bounds__(kProductThreads, Tiling::kMinBlocks)
    conv_kernel(const Convolution<typename Tiling::Value> conv) {
  using T = typename Tiling::Value;
  using Stage = typename Tiling::Stage;
  constexpr int kColumns = Tiling::kColumns;
  union Buffers {
    Stage stages[Tiling::kStages];
    Sum<T> sums[kTileRows][kColumns + 8];  // the padding spreads a fragment's rows over the banks
  };
  PK_SHARED(buffers, Buffers);
  PK_SHARED(table, TapTable);
  PK_SHARED(out_rows, int32_t[kTileRows]);
  if (!Tiling::runs_here()) return;

  // Blocks that read the same rows are neighbours, so they find them in the L2 cache.
  const PackedShape& shape = conv.shape;
  const uint32_t per_tile = shape.groups * shape.column_blocks, part = blockIdx.x % per_tile;
  const int split = blockIdx.x / per_tile % conv.splits;
  const int64_t tile = blockIdx.x / per_tile / conv.splits;
  const int group = part / shape.column_blocks, first_input = group * shape.group_in;

  Plan::Output output = {};
  if (threadIdx.x < kTileRows) {
    output = conv.plan.output(tile * kTileRows + threadIdx.x);
    out_rows[threadIdx.x] = output.row;
  }

  typename Tiling::Product product;
  const int own_stages = part * shape.depth_steps;
  for (TapTable::Window window; (window = table.advance(conv.plan, output)).taps;) {
    const int steps = __popc(window.taps) * shape.depth_steps;
    const int begin = int64_t{steps} * split / conv.splits, end = int64_t{steps} * (split + 1) / conv.splits;
    int depth = begin % shape.depth_steps;
    for (int skipped = begin / shape.depth_steps; skipped > 0; --skipped) window.taps &= window.taps - 1;
    const auto load = [&](Stage& stage) {
      const int t = lowest_bit(window.taps);
      const int64_t weight_stage = int64_t{window.first_tap + t} * shape.stages_per_tap + own_stages + depth;
      stage.a.gather(conv.features, first_input + depth * kStageDepth<T>, first_input + shape.group_in,
                     [&](int row) { return table.source_row(t, row); });
      stage.b.copy(conv.weights + weight_stage * stage.b.kChunks);
      if (++depth == shape.depth_steps) depth = 0, window.taps &= window.taps - 1;
    };
    run_pipeline(buffers.stages, end - begin, load,
                 [&](const Stage& stage) { product.add(stage.a, stage.b); });
  }

  // The sums pass through shared memory, so that each row is written in whole chunks.
  product.for_each([&](int row, int column, Sum<T> sum) { buffers.sums[row][column] = sum; });
  __syncthreads();
  write_tile(conv, buffers.sums, kColumns, out_rows,
             group * shape.group_out + part % shape.column_blocks * kColumns, (group + 1) * shape.group_out,
             split);
}

template <class T>
__global__ void sum_splits_kernel(Ptr<const Sum<T>> partials, int splits, int64_t size, Ptr<T> out) {
  const int64_t at = thread_number();
  if (at >= size) return;
  Sum<T> sum = 0;
  for (int split = 0; split < splits; ++split) sum += partials[split * size + at];
  out[at] = T(sum);
}

template <class T, int Columns, bool TensorCores>
void convolve_in_tiles(const Device& device, const ConvArgs<T>& args, const Plan& plan) {
  const Channels& channels = args.channels;
  const PackedShape shape(args, channels, Columns, kStageDepth<T>);
  const int64_t chunks = plan.taps * shape.stages_per_tap * Columns * 4;
  const auto packed = device.scratch<Chunk<T>>(chunks);
  device.launch_threads(pack_weights_kernel<T>, chunks, args.weight, shape, chunks, packed);

  const int64_t blocks = ceil_divide(plan.outputs, kTileRows) * shape.groups * shape.column_blocks;
  const int64_t steps = ceil_divide(plan.pairs, plan.outputs) * shape.depth_steps;  // of an average output
  const int splits = std::clamp<int64_t>(
      min(kBlocksToFill * device.multiprocessors() / blocks, steps / kMinStepsPerSplit), 1, kMaxSplits);
  const auto partials = splits > 1 ? device.scratch<Sum<T>>(splits * args.out.numel()) : View<Sum<T>>();
  const Convolution<T> conv = {plan,   shape,     {args.features, channels.in, channels.group_in},
                               packed, args.bias, {args.out, channels.out, channels.group_out},
                               splits, partials};
  device.launch(conv_kernel<Tiling<T, kTileRows, Columns, true, TensorCores>>, blocks * splits,
                kProductThreads, conv);
  if (splits > 1) {
    device.launch_threads(sum_splits_kernel<T>, args.out.numel(), partials, splits, args.out.numel(),
                          args.out);
  }
}

// With one channel to a group there is no product to speak of: each thread sums a few channels of one output.
template <class T>
__global__ void depthwise_conv_kernel(Sweep sweep, Plan plan, int64_t channels, Ptr<const T> features,
                                      Ptr<const Sum<T>> weight, Ptr<const Sum<T>> bias, Ptr<T> out) {
  const Share share = sweep.share();
  if (share.count <= 0) return;
  const Plan::Output output = plan.output(share.item);
  Sum<T> sums[Share::kChannels] = {};
  if (bias) share.for_each_channel([&](int i, int64_t c) { sums[i] = bias[c]; });
  for (int index = output.begin; index < output.end; ++index) {
    const Plan::Link link = plan.link(index);
    share.for_each_channel([&](int i, int64_t c) {
      sums[i] =
          fma(Sum<T>(features[link.source_row * channels + c]), weight[link.tap * channels + c], sums[i]);
    });
  }
  share.for_each_channel([&](int i, int64_t c) { out[output.row * channels + c] = T(sums[i]); });
}

template <class T>
void convolve(const Device& device, const ConvArgs<T>& args, const Plan& plan, bool tf32) {
  const Channels& channels = args.channels;
  if (channels.depthwise()) {
    return Sweep(plan.outputs, channels.out, true)
        .launch(device, depthwise_conv_kernel<T>, plan, channels.out, args.features, args.weight, args.bias,
                args.out);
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

Tensor plan_conv(Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows) {
  const Call call("plan_conv", sources);
  const KernelMapView map(call, {sources, targets, tap_starts, source_rows, target_rows});
  return make_plan(Device(call), map).tensor();
}

Tensor sparse_conv(Tensor features, Tensor weight, OptionalTensor bias, Tensor sources, Tensor targets,
                   Tensor tap_starts, Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                   OptionalTensor /*reversed_plan*/, int64_t groups, bool tf32) {
  return dispatch_features("sparse_conv", features, [&]<class T>() {
    const ConvArgs<T> args(features, weight, bias, {sources, targets, tap_starts, source_rows, target_rows},
                           groups);
    const KernelMapView& map = args.map;
    const Device device(args);
    if (args.out.numel() > 0) {
      const auto words =
          plan ? args.template input<int32_t>("plan", plan, {Plan::words_for(map)}) : make_plan(device, map);
      convolve(device, args, {words, map.pairs, map.taps, map.inputs, map.outputs}, tf32);
    }
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(plan_conv);
  PK_CUDA_OP(sparse_conv);
}
