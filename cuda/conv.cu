// Sparse convolution as an implicit GEMM. On the reversed map it is the input gradient.
//
// A block owns a tile of 64 or 128 outputs, adjacent in the plan, by up to 128 channels. Its main loop
// streams the input rows that they read, and the taps' weights, through shared memory, skipping every tap
// that none of its outputs has. Each output goes through the epilogue and is written once, so there are no
// atomics and results repeat. docs/cuda-convolution.md has the figures.
#include "args/conv.h"
#include "gemm/epilogue.cuh"
#include "gemm/mma.cuh"
#include "gemm/packed_weights.cuh"
#include "runtime/thread_map.cuh"
#include "sparse/tile_rows.cuh"

namespace pk::gpu {
namespace {

// A tall tile reads the weights half as often, and takes fewer instructions a row. It is for tensor cores,
// where there are enough rows to fill the GPU. It has registers only for table plans, and features that move
// in whole chunks.
constexpr int kTileRows = 64;
constexpr int kTallTileRows = TablePlan::kMaxTileRows;

// With fewer blocks than this for each multiprocessor, the reduction is split to make more.
constexpr int kBlocksToFill = 2;
constexpr int kMinStepsPerSplit = 8;
constexpr int kMaxSplits = 16;

template <class T>
struct Convolution {
  Plan plan;
  int64_t outputs;
  PackedShape shape;
  Matrix<const T> features;
  Ptr<const Chunk<T>> weights;
  Epilogue<T> epilogue;
  Matrix<T> out;
  int splits;
  Ptr<acc_t<T>> partials;  // [split][row][channel], if there are several splits
};

// Tall tiles are launched only unsplit and for a table plan, and so need no code for anything else.
template <class Tiling>
PK_DEVICE bool is_tabled(const Plan& plan) {
  return Tiling::kBlockM == kTallTileRows || plan.tabled;
}

template <class Tiling, class T>
PK_DEVICE int splits_of(const Convolution<T>& conv) {
  return Tiling::kBlockM == kTallTileRows ? 1 : conv.splits;
}

// Tile coordinates: which outputs, channels and share of the reduction a block computes.
struct TileCoord {
  uint32_t first_position;
  int group;
  int column_block;
  int split;

  // Blocks that read the same rows are neighbours, so they find them in the L2 cache. The plan ends with the
  // outputs that have most taps, and those go first, so that no long tile is left to run alone.
  PK_DEVICE TileCoord(const PackedShape& shape, int splits, int rows) {
    const uint32_t parts = shape.groups * shape.column_blocks;
    const uint32_t block = gridDim.x - 1 - blockIdx.x;
    first_position = block / parts / splits * rows;
    group = block % parts / shape.column_blocks;
    column_block = block % shape.column_blocks;
    split = block / parts % splits;
  }
};

// The main loop, over this split's share of one run of taps. A step multiplies one stage of one tap.
// `fetch(t, rows)` gets the input rows that this thread gathers at the run's tap t. It is called a tap early,
// which hides the latency of its loads.
template <class Tiling, class Fetch, class T = typename Tiling::Value>
PK_DEVICE void run_main_loop(const Convolution<T>& conv, const TileCoord& tile, TapRun run,
                             const Fetch& fetch, typename Tiling::Stage (&stages)[Tiling::kStages],
                             typename Tiling::Mma& mma) {
  using Stage = typename Tiling::Stage;
  using Rows = decltype(Stage::a);
  const PackedShape& shape = conv.shape;
  int steps = __popc(run.taps) * shape.k_steps;
  int k_step = 0;
  if (splits_of<Tiling>(conv) > 1) {
    const int begin = steps * tile.split / conv.splits;
    steps = steps * (tile.split + 1) / conv.splits - begin;
    k_step = begin % shape.k_steps;
    for (int skipped = begin / shape.k_steps; skipped > 0; --skipped) {
      run.taps &= run.taps - 1;
    }
  }

  if (!run.taps) {
    return;
  }

  int32_t rows[Rows::kPasses];
  int32_t next_rows[Rows::kPasses];
  int next_tap = lowest_bit(run.taps);
  fetch(next_tap, next_rows);
  const int own_stages = (tile.group * shape.column_blocks + tile.column_block) * shape.k_steps;
  const Chunk<T>* weights = nullptr;
  // The highest input row plus one. The gather skips a row that is out of range, so one check after the loop
  // is enough.
  uint32_t highest = 0;
  const auto start_tap = [&] {
    const int64_t tap = run.first_tap + next_tap;
    weights = conv.weights + (tap * shape.stages_per_tap + own_stages) * decltype(Stage::b)::kChunks;
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      rows[pass] = next_rows[pass];
      highest = max(highest, rows[pass] + 1u);
    }
    run.taps &= run.taps - 1;
    // After the last tap, that one is fetched again, which spares a branch.
    next_tap = run.taps ? lowest_bit(run.taps) : next_tap;
    fetch(next_tap, next_rows);
  };
  if (k_step > 0) {
    start_tap();
  }

  const int first_input = tile.group * shape.group_in;
  const auto load = [&](Stage& stage) {
    if (k_step == 0) {
      start_tap();
    }
    Matrix<const T> features = conv.features;
    features.chunked |= Tiling::kBlockM == kTallTileRows;
    stage.a.gather(features, conv.plan.table.inputs, first_input + k_step * kBlockK<T>,
                   first_input + shape.group_in, [&](int pass) { return rows[pass]; });
    stage.b.copy(weights + k_step * stage.b.kChunks);
    k_step = k_step + 1 == shape.k_steps ? 0 : k_step + 1;
  };
  run_pipeline(stages, steps, load, [&](const Stage& stage) { mma.add(stage.a, stage.b); });
  checked_below(highest, conv.plan.table.inputs + 1);
}

template <int Count, class ValueOf>
PK_DEVICE void fill(int32_t (&values)[Count], const ValueOf& value_of) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    values[i] = value_of(i);
  }
}

// A table plan holds each output's input row at each tap, and all its taps fit one run.
template <class Tiling, class T = typename Tiling::Value>
PK_DEVICE void main_loop_over_table(const Convolution<T>& conv, const TileCoord& tile,
                                    typename Tiling::Stage (&stages)[Tiling::kStages],
                                    typename Tiling::Mma& mma) {
  using Rows = decltype(Tiling::Stage::a);
  const TablePlan& plan = conv.plan.table;
  const auto fetch = [&](int tap, int32_t (&rows)[Rows::kPasses]) {
    const uint32_t first = tile.first_position + Rows::gathered_row(0);
    if (plan.identity) {
      return fill(rows, [&](int pass) { return plan.own_row(first + pass * Rows::kRowsPerPass); });
    }
    const int32_t* own = plan.source_rows(tap) + first;
    fill(rows, [&](int pass) { return own[pass * Rows::kRowsPerPass]; });
  };
  const TapRun run = taps_of_tile<Tiling::kBlockM>(plan, tile.first_position);
  run_main_loop<Tiling>(conv, tile, run, fetch, stages, mma);
}

// A link plan is turned into such a table in shared memory, one run of taps at a time.
template <class Tiling, class T = typename Tiling::Value>
PK_DEVICE void main_loop_over_links(const Convolution<T>& conv, const TileCoord& tile,
                                    LinkTable<kTileRows>& table,
                                    typename Tiling::Stage (&stages)[Tiling::kStages],
                                    typename Tiling::Mma& mma) {
  using Rows = decltype(Tiling::Stage::a);
  const LinkPlan& plan = conv.plan.links;
  auto links = threadIdx.x < kTileRows ? plan.output(tile.first_position + threadIdx.x) : LinkPlan::Output{};
  const auto fetch = [&](int tap, int32_t (&rows)[Rows::kPasses]) {
    fill(rows, [&](int pass) { return table.source_row(tap, Rows::gathered_row(pass)); });
  };
  for (TapRun run = table.advance(plan, links); run.taps; run = table.advance(plan, links)) {
    run_main_loop<Tiling>(conv, tile, run, fetch, stages, mma);
  }
}

// The sums pass through shared memory, those of four warps at a time, so that rows are written in chunks.
template <class Tiling, class Acc = acc_t<typename Tiling::Value>>
struct FinishedRows {
  static constexpr int kRows = Tiling::kBlockM * kMmaThreads / Tiling::kThreads;

  alignas(16) Acc sums[kRows][Tiling::kBlockN + 8];  // the padding spreads a fragment's rows over the banks
  Affine<Acc> affine[Tiling::kBlockN];
};

// A thread keeps to one chunk of each of its rows. A split's sums stay raw, for sum_splits_kernel to finish.
template <class Tiling, class T = typename Tiling::Value>
PK_DEVICE void write_rows(const Convolution<T>& conv, const TileCoord& tile, uint32_t first_position,
                          const FinishedRows<Tiling>& finished) {
  constexpr int kChunksPerRow = Tiling::kBlockN / kPerChunk<T>;
  const int column = threadIdx.x % kChunksPerRow * kPerChunk<T>;
  const int in_group = tile.column_block * Tiling::kBlockN + column;
  const int channel = tile.group * conv.shape.group_out + in_group;
  const int count = conv.shape.group_out - in_group;
  if (count <= 0) {
    return;
  }
  const auto for_each_row = [&](const auto& write) {
    for (int row = threadIdx.x / kChunksPerRow; row < finished.kRows;
         row += Tiling::kThreads / kChunksPerRow) {
      const Plan& plan = conv.plan;
      const uint32_t position = first_position + row;
      const int32_t out_row =
          is_tabled<Tiling>(plan) ? plan.table.output_row(position) : plan.links.output(position).row;
      if (out_row < 0) {
        return;
      }
      write(out_row, *reinterpret_cast<const Pack<acc_t<T>, kPerChunk<T>>*>(&finished.sums[row][column]));
    }
  };
  if (splits_of<Tiling>(conv) > 1) {
    return for_each_row([&](int64_t row, const auto sums) {
      acc_t<T>* partial = conv.partials + (tile.split * conv.outputs + row) * conv.out.width + channel;
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        if (i < count) {
          partial[i] = sums.at[i];
        }
      }
    });
  }
  if (conv.epilogue.changes_nothing()) {
    return for_each_row([&](int64_t row, const auto sums) {
      Chunk<T> chunk;
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        chunk.at[i] = T(sums.at[i]);
      }
      conv.out.store(row, channel, count, chunk);
    });
  }
  const typename Epilogue<T>::Columns columns(channel, count, finished.affine + column);
  for_each_row([&](int64_t row, const auto sums) {
    conv.out.store(row, channel, count,
                   conv.epilogue.finish(columns, row, [&](int i) { return sums.at[i]; }));
  });
}

// The epilogue: moves the tile's sums from registers to shared memory, and from there to their output rows.
template <class Tiling, class T = typename Tiling::Value>
PK_DEVICE void run_epilogue(const Convolution<T>& conv, const TileCoord& tile,
                            const typename Tiling::Mma& mma, FinishedRows<Tiling>& finished) {
  if (!conv.epilogue.changes_nothing() && threadIdx.x < Tiling::kBlockN) {
    const int in_group =
        min<int>(tile.column_block * Tiling::kBlockN + threadIdx.x, conv.shape.group_out - 1);
    finished.affine[threadIdx.x] = conv.epilogue.terms().at(tile.group * conv.shape.group_out + in_group);
  }
#pragma unroll 1
  for (int part = 0; part < Tiling::kThreads / kMmaThreads; ++part) {
    if (part > 0) {
      __syncthreads();
    }
    if (threadIdx.x / kMmaThreads == part) {
      mma.for_each([&](int row, int column, acc_t<T> sum) {
        finished.sums[row - part * finished.kRows][column] = sum;
      });
    }
    __syncthreads();
    write_rows(conv, tile, tile.first_position + part * finished.kRows, finished);
  }
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kMinBlocks)
    conv_kernel(const Convolution<typename Tiling::Value> conv) {
  union Buffers {
    typename Tiling::Stage stages[Tiling::kStages];
    FinishedRows<Tiling> finished;
  };
  PK_SHARED(buffers, Buffers);
  if (!Tiling::runs_here()) {
    return;
  }

  const TileCoord tile(conv.shape, splits_of<Tiling>(conv), Tiling::kBlockM);
  typename Tiling::Mma mma;
  if (is_tabled<Tiling>(conv.plan)) {
    main_loop_over_table<Tiling>(conv, tile, buffers.stages, mma);
  } else if constexpr (Tiling::kBlockM == kTileRows) {
    PK_SHARED(table, LinkTable<kTileRows>);
    main_loop_over_links<Tiling>(conv, tile, table, buffers.stages, mma);
  }
  run_epilogue(conv, tile, mma, buffers.finished);
}

template <class T>
__global__ void sum_splits_kernel(const Convolution<T> conv) {
  const int64_t at = thread_number();
  const int64_t size = conv.outputs * conv.out.width;
  if (at >= size) {
    return;
  }
  acc_t<T> sum = 0;
  for (int split = 0; split < conv.splits; ++split) {
    sum += conv.partials[split * size + at];
  }
  conv.out.values[at] = conv.epilogue.finish(sum, at / conv.out.width, at % conv.out.width);
}

template <class T, int Rows, int Columns, bool TensorCores>
void convolve_in_tiles(const Device& device, const ConvArgs<T>& args, const Plan& plan) {
  using Tiles = Tiling<T, Rows, Columns, /*KMajor=*/true, TensorCores>;
  const Channels& channels = args.channels;
  const KernelMapView& map = args.map;
  const PackedShape shape(args, channels, Columns, kBlockK<T>);
  const int64_t chunks = map.taps * shape.stages_per_tap * Columns * kChunksPerStage;
  const auto packed = device.scratch<Chunk<T>>(chunks);
  device.launch_threads(pack_weights_kernel<T>, chunks, Weights<T>(args), shape, chunks, packed);

  const int64_t blocks = ceil_divide(map.outputs, Rows) * shape.groups * shape.column_blocks;
  // An estimate of the steps that an output takes. `map.pairs` may be only an upper bound, so it is capped at
  // a third of the taps, which is about what a surface fills.
  const int64_t steps = min(ceil_divide(map.pairs, map.outputs), ceil_divide(map.taps, 3)) * shape.k_steps;
  const int splits = std::clamp<int64_t>(
      min(kBlocksToFill * device.multiprocessors() / blocks, steps / kMinStepsPerSplit), 1, kMaxSplits);
  const auto partials = splits > 1 ? device.scratch<acc_t<T>>(splits * args.out.numel()) : View<acc_t<T>>();
  const Convolution<T> conv = {.plan = plan,
                               .outputs = map.outputs,
                               .shape = shape,
                               .features = {args.features, channels.in, channels.group_in},
                               .weights = packed,
                               .epilogue = {args.epilogue, channels.out, channels.group_out},
                               .out = {args.out, channels.out, channels.group_out},
                               .splits = splits,
                               .partials = partials};
  device.launch(conv_kernel<Tiles>, blocks * splits, Tiles::kThreads, conv);
  if (splits > 1) {
    device.launch_threads(sum_splits_kernel<T>, args.out.numel(), conv);
  }
}

// With one channel to a group there is no product to speak of: each thread sums a few channels of one output.
template <class T>
__global__ void depthwise_conv_kernel(ThreadMap thread_map, Plan plan, int64_t channels,
                                      Ptr<const T> features, Weights<T> weights, Epilogue<T> epilogue,
                                      Ptr<T> out) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  acc_t<T> sums[ThreadTile::kChannels] = {};
  const int64_t row = plan.output_row(tile.item);
  plan.for_each_input(tile.item, [&](int64_t tap, int64_t source_row) {
    tile.for_each_channel([&](int i, int64_t c) {
      sums[i] = fma(acc_t<T>(features[source_row * channels + c]), weights.at(tap, c, 0, 0), sums[i]);
    });
  });
  tile.for_each_channel(
      [&](int i, int64_t c) { out[row * channels + c] = epilogue.finish(sums[i], row, c); });
}

template <class T, int Columns, bool TensorCores>
void convolve_in_columns(const Device& device, const ConvArgs<T>& args, const Plan& plan) {
  if constexpr (TensorCores) {
    const Channels& channels = args.channels;
    const int64_t column_blocks = channels.groups * ceil_divide(channels.group_out, Columns);
    constexpr int kResident = Tiling<T, kTallTileRows, Columns, true, true>::kMinBlocks;
    static_assert(kResident >= kBlocksToFill, "a tall tile is never split");
    const bool fills =
        args.map.outputs / kTallTileRows * column_blocks >= kResident * device.multiprocessors();
    if (fills && plan.tabled && Matrix<const T>(args.features, channels.in, channels.group_in).chunked) {
      return convolve_in_tiles<T, kTallTileRows, Columns, true>(device, args, plan);
    }
  }
  convolve_in_tiles<T, kTileRows, Columns, TensorCores>(device, args, plan);
}

template <class T>
void launch_convolution(const Device& device, const ConvArgs<T>& args, const Plan& plan, bool tf32) {
  const Channels& channels = args.channels;
  if (channels.depthwise()) {
    return ThreadMap(args.map.outputs, channels.out, /*channels_adjacent=*/true)
        .launch(device, depthwise_conv_kernel<T>, plan, channels.out, args.features, Weights<T>(args),
                Epilogue<T>(args.epilogue, channels.out, 1), args.out);
  }
  choose_cores<T>(device, pack_weights_kernel<T>, tf32, [&]<bool TensorCores>() {
    // Wider tiles read each input row fewer times; FMA has no registers to spare for the widest.
    if constexpr (TensorCores) {
      if (channels.group_out > 64) {
        return convolve_in_columns<T, 128, true>(device, args, plan);
      }
    }
    if (channels.group_out > 32) {
      return convolve_in_columns<T, 64, TensorCores>(device, args, plan);
    }
    convolve_in_columns<T, 32, TensorCores>(device, args, plan);
  });
}

Tensor plan_conv(Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows,
                 bool one_per_tap, bool identity) {
  const Call call("plan_conv", sources);
  const KernelMapView map(call, {sources, targets, tap_starts, source_rows, target_rows});
  if (identity) {
    return call.allocate({0}, ScalarType::Int);
  }
  return make_plan(Device(call), map, one_per_tap).tensor();
}

Tensor convolve(Tensor features, Tensor weight, OptionalTensor bias, Tensor sources, Tensor targets,
                Tensor tap_starts, Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                int64_t groups, bool tf32, bool transposed, bool mirrored, bool rounded, OptionalTensor mean,
                OptionalTensor variance, OptionalTensor norm_weight, OptionalTensor norm_bias, double eps,
                OptionalTensor residual, bool relu) {
  return dispatch_features("sparse_conv", features, [&]<class T>() {
    const MapTensors map = {sources, targets, tap_starts, source_rows, target_rows};
    const WeightOptions options = {.transposed = transposed, .mirrored = mirrored, .rounded = rounded};
    const EpilogueTensors epilogue = {.mean = mean,
                                      .variance = variance,
                                      .weight = norm_weight,
                                      .bias = norm_bias,
                                      .eps = eps,
                                      .residual = residual,
                                      .relu = relu};
    const ConvArgs<T> args(features, weight, bias, map, groups, options, epilogue);
    const Device device(args);
    if (args.out.numel() > 0) {
      const auto words = plan_for(device, plan, args.map);
      launch_convolution(device, args, Plan(args.map, words), tf32);
    }
    return args.out.tensor();
  });
}

// The op that traced programs call. Only its derivative reads the reversed plan.
Tensor sparse_conv(Tensor features, Tensor weight, OptionalTensor bias, Tensor sources, Tensor targets,
                   Tensor tap_starts, Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                   OptionalTensor /*reversed_plan*/, int64_t groups, bool tf32) {
  return convolve(features, weight, bias, sources, targets, tap_starts, source_rows, target_rows, plan,
                  groups, tf32, /*transposed=*/false, /*mirrored=*/false, /*rounded=*/false, /*mean=*/{},
                  /*variance=*/{}, /*norm_weight=*/{}, /*norm_bias=*/{}, /*eps=*/0, /*residual=*/{},
                  /*relu=*/false);
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(plan_conv);
  PK_CUDA_OP(convolve);
  PK_CUDA_OP(sparse_conv);
}
