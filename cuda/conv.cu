// Sparse convolution as an implicit GEMM. On the reversed map it is the input gradient.
//
// A block owns a tile of 64 or 128 outputs, adjacent in the plan, by up to 128 channels. Its main loop
// multiplies the input rows that they read by the taps' packed weights. Each output goes through the epilogue
// and is written once, so there are no atomics and results repeat. This file chooses the tile.
// docs/internals/cuda-convolution.md has the figures.
#include "args/conv.h"
#include "runtime/thread_map.cuh"
#include "sparse/conv_epilogue.cuh"
#include "sparse/conv_mainloop.cuh"

namespace pk::gpu {
namespace {

// With fewer blocks than this for each multiprocessor, the reduction is split to make more.
constexpr int kBlocksToFill = 2;
constexpr int kMinChunksPerSplit = 32;  // along K; fewer would not pay for writing the split's sums
constexpr int kMaxSplits = 16;

template <class Tiling>
union ConvShared {
  MainLoopShared<Tiling> main_loop;
  FinishedRows<Tiling> finished;
};

template <bool Narrow, class Tiling>
__global__ void __launch_bounds__(kMmaThreads, Tiling::kMinBlocks)
    conv_kernel(const Convolution<typename Tiling::Value> conv) {
  static_assert(sizeof(ConvShared<Tiling>) <= Tiling::kSharedBytes);
  if (!Tiling::runs_here()) {
    return;
  }
  auto& shared = dynamic_shared<ConvShared<Tiling>>();
  const int splits = kMaySplit<Tiling> && !Narrow ? conv.split_sums.splits : 1;
  const TileCoord tile(conv.shape, splits, Tiling::kBlockM);
  typename Tiling::Mma mma;
  MainLoop<Tiling, Narrow>(conv, tile, shared.main_loop, mma).run();
  run_epilogue(conv, tile, mma, shared.finished);
}

// Chooses a tile for the work that a convolution has, and runs it.
template <class T, bool TensorCores>
class TiledConvolution {
 public:
  TiledConvolution(const Device& device, const ConvArgs<T>& args, const Convolution<T>& conv)
      : device_(device), args_(args), conv_(conv), multiprocessors_(device.multiprocessors()) {}

  void run() {
    const PackedShape<T>& shape = conv_.shape;
    if (shape.narrow()) {
      return launch<kTileRows, PackedShape<T>::kFewestColumns, kShallow, /*Narrow=*/true>(1);
    }
    if constexpr (TensorCores) {
      if (shape.columns == 128) {
        // A deep tile is the best there is, even split, if it gives every multiprocessor a block.
        const int splits = splits_for(kTallTileRows);
        if (conv_.plan.tabled && shape.depth % kDeep == 0 && args_.map.outputs > kTileRows &&
            splits * tiles(kTallTileRows) >= multiprocessors_) {
          return launch<kTallTileRows, 128, kDeep>(splits);
        }
        return run_shallow<128>();
      }
    }
    shape.columns == 64 ? run_shallow<64>() : run_shallow<32>();
  }

 private:
  template <int Columns>
  void run_shallow() {
    if constexpr (TensorCores) {
      constexpr int kResident = ConvTiling<T, kTallTileRows, Columns, kShallow, true>::kMinBlocks;
      if (conv_.plan.tabled && tiles(kTallTileRows) > kResident * multiprocessors_) {
        return launch<kTallTileRows, Columns, kShallow>(1);
      }
    }
    launch<kTileRows, Columns, kShallow>(splits_for(kTileRows));
  }

  int64_t tiles(int rows) const {
    return ceil_divide(args_.map.outputs, rows) * conv_.shape.groups * conv_.shape.column_blocks;
  }

  int splits_for(int rows) const {
    // An estimate of the taps that an output has. `map.pairs` may be only an upper bound, so it is capped at
    // a third of them, which is about what a surface fills.
    const KernelMapView& map = args_.map;
    const int64_t taps = min(ceil_divide(map.pairs, map.outputs), ceil_divide(map.taps, 3));
    const int64_t worthwhile = taps * conv_.shape.depth / kMinChunksPerSplit;
    return std::clamp<int64_t>(min(kBlocksToFill * multiprocessors_ / tiles(rows), worthwhile), 1,
                               kMaxSplits);
  }

  template <int Rows, int Columns, int Depth, bool Narrow = false>
  void launch(int splits) {
    using Tiles = ConvTiling<T, Rows, Columns, Depth, TensorCores>;
    SplitSums<T>& sums = conv_.split_sums;
    sums.splits = splits;
    sums.chunks_per_group = ceil_divide(conv_.shape.group_out, kPerChunk<T>);
    sums.chunks_per_row = conv_.shape.groups * sums.chunks_per_group;
    sums.plane_size = args_.map.outputs * sums.chunks_per_row;
    using Part = Chunk<acc_t<T>>;
    const auto parts =
        splits > 1 ? device_.scratch<Part>(splits * sums.kPlanes * sums.plane_size) : View<Part>();
    sums.chunks = parts;
    device_.launch_sharing<ConvShared<Tiles>>(conv_kernel<Narrow, Tiles>, tiles(Rows) * splits, kMmaThreads,
                                              conv_);
    if (splits > 1) {
      device_.launch_threads(sum_splits_kernel<T>, sums.plane_size, conv_);
    }
  }

  const Device& device_;
  const ConvArgs<T>& args_;
  Convolution<T> conv_;
  int64_t multiprocessors_;
};

// Lets a training step read its weights once. The forward call packs them for the input gradient too, and
// hands that over. Nothing outlives the step, since no later call could tell that the weights had changed.
struct Handover {
  OptionalTensor given;  // the weights, packed for this call by another
  bool wanted = false;   // whether to pack them for this call's transpose
  OptionalTensor made;
};

template <class T>
View<const Chunk<T>> packed_weights(const Device& device, const ConvArgs<T>& args,
                                    const PackedShape<T>& shape, bool tensor_cores, Handover& handover) {
  const int64_t taps = args.map.taps;
  if (handover.given) {
    const auto given =
        args.template input<T>("packed", handover.given, {taps * shape.tap_chunks, kPerChunk<T>});
    // A hook on saved tensors may have moved them to any address.
    if (Ptr<const T>(given).aligned_to(sizeof(Chunk<T>))) {
      return View<const Chunk<T>>(given.tensor());
    }
  }
  const auto allocate = [&](const PackedShape<T>& of) {
    return args.allocate({taps * of.tap_chunks, kPerChunk<T>}, kDtype<T>);
  };
  const View<Chunk<T>> packed(allocate(shape));
  PackedWeights<T> transposed = {};
  if (handover.wanted) {
    transposed.shape = {taps, shape.groups, shape.group_out, shape.group_in, tensor_cores};
    handover.made = allocate(transposed.shape);
    transposed.chunks = View<Chunk<T>>(*handover.made);
  }
  pack_weights<T>(device, args, /*tf32=*/tensor_cores, {shape, packed}, transposed);
  return View<const Chunk<T>>(packed.tensor());
}

template <class T, bool TensorCores>
void convolve_in_tiles(const Device& device, const ConvArgs<T>& args, const Plan& plan, Handover& handover) {
  const Channels& channels = args.channels;
  const int64_t taps = args.map.taps;
  const PackedShape<T> shape(taps, channels.groups, channels.group_in, channels.group_out, TensorCores);
  const auto packed = packed_weights(device, args, shape, TensorCores, handover);
  const ChunkedRows<T> features(device, args.features, channels.groups);
  const bool mirrored = args.options.mirrored;
  const Convolution<T> conv = {.plan = plan,
                               .features = features,
                               .shape = shape,
                               .weights = packed,
                               .first_tap = mirrored ? (taps - 1) * shape.tap_chunks : 0,
                               .tap_pitch = mirrored ? -shape.tap_chunks : shape.tap_chunks,
                               .epilogue = {args.epilogue, channels.out, channels.group_out},
                               .out = {args.out, channels.out, channels.group_out}};
  TiledConvolution<T, TensorCores>(device, args, conv).run();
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
      sums[i] = fma(acc_t<T>(features[source_row * channels + c]),
                    weights.at(weights.layout.at(tap, c, 0, 0)), sums[i]);
    });
  });
  tile.for_each_channel(
      [&](int i, int64_t c) { out[row * channels + c] = epilogue.finish(sums[i], row, c); });
}

template <class T>
void launch_convolution(const Device& device, const ConvArgs<T>& args, const Plan& plan, bool tf32,
                        Handover& handover) {
  const Channels& channels = args.channels;
  if (channels.depthwise()) {
    return ThreadMap(args.map.outputs, channels.out, /*channels_adjacent=*/true)
        .launch(device, depthwise_conv_kernel<T>, plan, channels.out, args.features,
                Weights<T>(args, args.layout), Epilogue<T>(args.epilogue, channels.out, 1), args.out);
  }
  choose_cores<T>(device, pack_weights_kernel<T>, tf32, [&]<bool TensorCores>() {
    convolve_in_tiles<T, TensorCores>(device, args, plan, handover);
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

std::tuple<Tensor, OptionalTensor> convolve(Tensor features, Tensor weight, OptionalTensor bias,
                                            Tensor sources, Tensor targets, Tensor tap_starts,
                                            Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                                            int64_t groups, bool tf32, bool transposed, bool mirrored,
                                            bool rounded, OptionalTensor packed, bool pack_transposed,
                                            OptionalTensor mean, OptionalTensor variance,
                                            OptionalTensor norm_weight, OptionalTensor norm_bias, double eps,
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
    Handover handover = {.given = packed, .wanted = pack_transposed};
    if (args.out.numel() > 0) {
      const auto words = plan_for(device, plan, args.map);
      launch_convolution(device, args, Plan(args.map, words), tf32, handover);
    }
    return std::tuple(args.out.tensor(), handover.made);
  });
}

// The op that traced programs call. Only its derivative reads the reversed plan.
Tensor sparse_conv(Tensor features, Tensor weight, OptionalTensor bias, Tensor sources, Tensor targets,
                   Tensor tap_starts, Tensor source_rows, Tensor target_rows, OptionalTensor plan,
                   OptionalTensor /*reversed_plan*/, int64_t groups, bool tf32) {
  return std::get<0>(convolve(features, weight, bias, sources, targets, tap_starts, source_rows, target_rows,
                              plan, groups, tf32, /*transposed=*/false, /*mirrored=*/false, /*rounded=*/false,
                              /*packed=*/{}, /*pack_transposed=*/false, /*mean=*/{},
                              /*variance=*/{}, /*norm_weight=*/{}, /*norm_bias=*/{}, /*eps=*/0,
                              /*residual=*/{},
                              /*relu=*/false));
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(plan_conv);
  PK_CUDA_OP(convolve);
  PK_CUDA_OP(sparse_conv);
}
