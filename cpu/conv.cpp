// Sparse convolution: gather, multiply and scatter in one pass. On the reversed map it is the input gradient.
//
// A task owns a tile of outputs, consecutive in key order, and sums them in a buffer that stays in cache. For
// each tap it visits only real pairs: a register-blocked micro-kernel reads their input rows through
// pointers, against weights packed in the order that it consumes them. Every output adds its taps in
// ascending order.
#include "args/conv.h"
#include "gemm/epilogue.h"
#include "gemm/micro_kernel.h"
#include "sparse/pairs.h"

PK_ISA_BEGIN
namespace {

// A tile's sums take this much of the L2 cache, which leaves room for inputs and weights.
constexpr int64_t kTileBytes = 128 << 10;
constexpr int64_t kMinTileRows = 256;  // fewer leave rare taps too few pairs to pay for reading their weights

template <class T, class Product>
class Convolution {
 public:
  explicit Convolution(const ConvArgs<T>& args)
      : args_(args),
        channels_(args.channels),
        runs_(channels_.depthwise() ? 1 : channels_.groups),
        run_length_(channels_.out / runs_),
        run_pitch_(round_up(run_length_, kLanes<Acc>)),
        pitch_(runs_ * run_pitch_),
        pairs_(args.op, args.map, tile_rows()),
        weights_(args.map.taps * runs_, channels_.group_in, run_length_),
        epilogue_(args.epilogue, channels_.out),
        out_(writable(args.out)) {
    const int64_t grain = grain_for(channels_.group_in * pitch_);
    parallel_ranges(args.map.taps, grain, [this](int64_t first, int64_t last) {
      for (int64_t tap = first; tap < last; ++tap) {
        if (args_.low_precision_weight) {
          pack_weights<T>(tap);
        } else {
          pack_weights<Acc>(tap);
        }
      }
    });
  }

  void run() const {
    parallel_tasks(pairs_.tiles(), [this](int64_t tile) { run_tile(tile); });
  }

 private:
  using Operand = typename Product::Operand;
  using Acc = typename Product::Acc;
  using Rows = IndirectRows<T, Product>;

  // Equal tiles, in a number that the threads share evenly.
  int64_t tile_rows() const {
    const int64_t rows = args_.map.outputs;
    const int64_t most = max(kMinTileRows, kTileBytes / (pitch_ * int64_t{sizeof(Acc)}));
    const int64_t threads = rows > kBatchRows ? available_threads() : 1;
    return ceil_divide(rows, round_up(ceil_divide(rows, most), threads));
  }

  template <class Stored>
  void pack_weights(int64_t tap) const {
    const WeightLayout& layout = args_.layout;
    const auto round = [rounded = args_.options.rounded](Vec<Acc> weights) {
      return rounded ? rounded_to<T>(weights) : weights;
    };
    for (int64_t run = 0; run < runs_; ++run) {
      const StoredMatrix<Stored> matrix = {
          .data = static_cast<const Stored*>(args_.weight.cpu_data()) + layout.at(tap, run, 0, 0),
          .row_pitch = layout.in_pitch,
          .column_pitch = channels_.depthwise() ? layout.group_pitch : layout.out_pitch};
      weights_.pack(tap * runs_ + run, matrix, round);
    }
  }

  void run_tile(int64_t tile) const {
    const int64_t first = pairs_.ranks_of(tile).begin;
    const int64_t last = pairs_.ranks_of(tile).end;
    const int64_t rows = last - first;
    const Buffer<Acc> sums((rows + 1) * pitch_);  // the extra row takes what padding computes
    std::fill_n(sums.get(), (rows + 1) * pitch_, Acc{0});
    const int64_t widened_pitch = sizeof(T) == sizeof(Operand) ? 0 : round_up(channels_.in, kLanes<Acc>);
    const Buffer<Acc> widened(kBatchRows * widened_pitch);
    const auto sums_of = [&](int64_t pair) { return &sums[(pairs_.target_rank(pair) - first) * pitch_]; };
    // Each batch prefetches a few output rows, so that all are in cache by the end. Narrow rows share their
    // cache lines, and are not worth prefetching.
    const int64_t rows_per_batch =
        channels_.out < kLanes<Acc> ? 0 : ceil_divide(kBatchRows * args_.map.outputs, args_.map.pairs + 1);
    int64_t unfetched = first;
    const auto add_batch = [&](Pairs::Batch batch, Pairs::Batch next) {
      for (const int64_t end = min(last, unfetched + rows_per_batch); unfetched < end; ++unfetched) {
        prefetch_row(out_ + pairs_.row_of_target(unfetched) * channels_.out, channels_.out);
      }
      if constexpr (Product::kDepth == 1) {
        if (channels_.depthwise()) {
          return scale_rows(batch, sums_of);
        }
      }
      Rows own;
      own.count = batch.count;
      for (int at = 0; at < batch.count; ++at) {
        own.inputs[at] = operand_row(batch.first + at, &widened[at * widened_pitch]);
        own.sums[at] = sums_of(batch.first + at);
        own.ahead[at] = input_row(next.first + min(at, next.count - 1));
      }
      own.pad(&sums[rows * pitch_]);
      multiply_batch(batch.tap, own);
    };
    pairs_.for_each_batch({0, args_.map.taps}, tile, kBatchRows, add_batch);

    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t run = 0; run < runs_; ++run) {
        epilogue_.store_row(&sums[row * pitch_ + run * run_pitch_], pairs_.row_of_target(first + row),
                            run * run_length_, run_length_, out_);
      }
    }
  }

  const T* input_row(int64_t pair) const {
    return args_.features.cpu_data() + pairs_.source_row(pair) * channels_.in;
  }

  // The row itself if the product can read it, and otherwise a widened copy.
  PK_INLINE const Operand* operand_row(int64_t pair, Acc* copy) const {
    if constexpr (sizeof(T) == sizeof(Operand)) {
      return reinterpret_cast<const Operand*>(input_row(pair));
    } else {
      widen_row(input_row(pair), channels_.in, copy);
      return copy;
    }
  }

  void multiply_batch(int64_t tap, const Rows& batch) const {
    for (int64_t group = 0; group < runs_; ++group) {
      multiply_rows(batch, group * channels_.group_in, weights_, tap * runs_ + group, group * run_pitch_);
    }
  }

  template <class SumsOf>
  PK_INLINE void scale_rows(Pairs::Batch batch, const SumsOf& sums_of) const {
    const int64_t channels = channels_.in;
    const int64_t end = batch.first + batch.count;
    const Operand* weight = weights_.panel(batch.tap, 0);
    if (channels == 1) {  // as when neighbours are counted, or a mask is dilated
      for (int64_t pair = batch.first; pair < end; ++pair) {
        *sums_of(pair) += Acc(args_.features.cpu_data()[pairs_.source_row(pair)]) * weight[0];
      }
      return;
    }
    for (int64_t pair = batch.first; pair < end; ++pair) {
      const T* row = input_row(pair);
      Acc* sum = sums_of(pair);
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        store(sum + c, multiply_add(load_wide(row + c, channels - c), load_wide(weight + c), load(sum + c)));
      }
    }
  }

  const ConvArgs<T>& args_;
  Channels channels_;
  // A row of sums is made of runs of channels, each padded to whole vectors: one per group, or one if
  // depthwise.
  int64_t runs_;
  int64_t run_length_;
  int64_t run_pitch_;
  int64_t pitch_;
  Pairs pairs_;
  PackedWeights<Product> weights_;  // a matrix for each tap and run
  Epilogue<T> epilogue_;
  T* out_;
};

// This kernel walks the pair lists as they are, so its plan is empty.
Tensor plan_conv(Tensor sources, Tensor targets, Tensor tap_starts, Tensor source_rows, Tensor target_rows,
                 bool /*one_per_tap*/, bool /*identity*/) {
  const Call call("plan_conv", sources);
  const KernelMapView checked(call, {sources, targets, tap_starts, source_rows, target_rows});
  return call.allocate({0}, ScalarType::Int);
}

// Packing is a small part of a CPU's work, so it takes no packed weights and hands none over.
std::tuple<Tensor, OptionalTensor> convolve(Tensor features, Tensor weight, OptionalTensor bias,
                                            Tensor sources, Tensor targets, Tensor tap_starts,
                                            Tensor source_rows, Tensor target_rows, OptionalTensor /*plan*/,
                                            int64_t groups, bool /*tf32*/, bool transposed, bool mirrored,
                                            bool rounded, OptionalTensor /*packed*/, bool /*pack_transposed*/,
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
    if (args.out.numel() > 0) {
      // They need weights of T, and read the rows where they lie, two channels at a time.
      const bool allows_dot_products =
          (rounded || args.low_precision_weight) && args.channels.group_in % 2 == 0;
      dispatch_product<T>(allows_dot_products, [&]<class Product>() { Convolution<T, Product>(args).run(); });
    }
    return std::tuple(args.out.tensor(), OptionalTensor());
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
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(plan_conv);
  PK_CPU_OP(convolve);
  PK_CPU_OP(sparse_conv);
}
