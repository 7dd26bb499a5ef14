// Sparse convolution: gather, multiply and scatter in one pass. On the reversed map it is the input gradient.
//
// A task owns a tile of outputs, consecutive in key order, and sums them in a buffer that stays in cache. For
// each tap it visits only real pairs: a register-blocked micro-kernel reads their input rows through
// pointers, against weights packed in the order that it consumes them. Every output adds its taps in
// ascending order.
#include "args/conv.h"
#include "gemm/blocking.h"
#include "gemm/epilogue.h"
#include "sparse/pairs.h"

PK_ISA_BEGIN
namespace {

// A tile's sums take this much of the L2 cache, which leaves room for inputs and weights.
constexpr int64_t kTileBytes = 128 << 10;
constexpr int64_t kMinTileRows = 256;  // fewer leave rare taps too few pairs to pay for reading their weights
constexpr int kPairsPerBatch = 48;     // a multiple of every kBlockRows, whose inputs fit the L1 cache

// Each pair's input row and row of sums, and one input row of the next batch.
template <class T>
struct BatchRows {
  const acc_t<T>* inputs[kPairsPerBatch];
  acc_t<T>* sums[kPairsPerBatch];
  const T* ahead[kPairsPerBatch];
  int count;
};

// The weights from `k_size` input channels, starting at `channel`, to a block of columns.
template <class Acc>
struct Panel {
  const Acc* weights;
  int64_t channel;
  int64_t k_size;
  int64_t column;
  bool prefetches;  // only the last panel does: any earlier, the next batch's rows could evict this one's
};

// sums[r][column...] += inputs[r][channel...] x panel, for `Rows` pairs from `first`.
template <int Rows, int Vectors, class T, class Acc>
PK_INLINE void multiply_block(const BatchRows<T>& batch, int first, const Panel<Acc>& panel) {
  constexpr int64_t kPerLine = kCacheLine / sizeof(T);
  Vec<Acc> block[Rows][Vectors] = {};
  const Acc* input[Rows];
  PK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    input[r] = batch.inputs[first + r];
  }
  const Acc* next_weights = panel.weights;
  const int64_t end = panel.channel + panel.k_size;
  for (int64_t k = panel.channel; k < end;) {
    int64_t stop = end;
    if (panel.prefetches) {
      stop = min(end, k + kPerLine);
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        prefetch(batch.ahead[first + r] + k);
      }
    }
    for (; k < stop; ++k) {
      Vec<Acc> weights[Vectors];
      PK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        weights[v] = load(next_weights + v * kLanes<Acc>);
      }
      next_weights += Vectors * kLanes<Acc>;
      PK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec<Acc> value = splat(input[r][k]);
        PK_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          block[r][v] = multiply_add(value, weights[v], block[r][v]);
        }
      }
    }
  }
  // Rows are added one after another, since duplicate coordinates can send two to the same sum.
  PK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    Acc* sum = batch.sums[first + r] + panel.column;
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(sum + v * kLanes<Acc>, load(sum + v * kLanes<Acc>) + block[r][v]);
    }
  }
}

template <int Vectors, class T, class Acc>
PK_MICRO_KERNEL void multiply_panel(const BatchRows<T>& batch, const Panel<Acc>& panel) {
  constexpr int kRows = kBlockRows<Vectors>;
  static_assert(kPairsPerBatch % kRows == 0);
  int first = 0;
  for (; batch.count - first > kRows / 2; first += kRows) {
    multiply_block<kRows, Vectors>(batch, first, panel);
  }
  if (first < batch.count) {
    multiply_block<kRows / 2, Vectors>(batch, first, panel);
  }
}

template <class T>
class Convolution {
 public:
  explicit Convolution(const ConvArgs<T>& args)
      : args_(args),
        channels_(args.channels),
        pairs_(args.op, args.map),
        runs_(channels_.depthwise() ? 1 : channels_.groups),
        run_length_(channels_.out / runs_),
        run_pitch_(round_up(run_length_, kLanes<Acc>)),
        pitch_(runs_ * run_pitch_),
        panels_(args.map.taps * channels_.group_in * pitch_),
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
    // Equal tiles, in a number that the threads share evenly.
    const int64_t rows = args_.map.outputs;
    const int64_t threads = available_threads();
    const int64_t most = max(kMinTileRows, kTileBytes / (pitch_ * int64_t{sizeof(Acc)}));
    const int64_t tile =
        ceil_divide(rows, round_up(ceil_divide(rows, most), rows > kPairsPerBatch ? threads : 1));
    parallel_ranges(rows, tile, [this](int64_t first, int64_t last) { run_tile(first, last); });
  }

 private:
  using Acc = acc_t<T>;

  Acc* panel(int64_t tap, int64_t column) const {
    return &panels_[(tap * pitch_ + column) * channels_.group_in];
  }

  // A panel holds one block of columns for every input channel in turn.
  template <class Stored>
  void pack_weights(int64_t tap) const {
    const WeightLayout& layout = args_.layout;
    const int64_t k_size = channels_.group_in;
    const int64_t column_pitch = channels_.depthwise() ? layout.group_pitch : layout.out_pitch;
    for (int64_t run = 0; run < runs_; ++run) {
      const Stored* matrix = static_cast<const Stored*>(args_.weight.cpu_data()) + layout.at(tap, run, 0, 0);
      for_each_block(run_pitch_ / kLanes<Acc>, [&]<int Vectors>(int64_t vector) {
        Acc* to = panel(tap, run * run_pitch_ + vector * kLanes<Acc>);
        for (int v = 0; v < Vectors; ++v) {
          const int64_t column = (vector + v) * kLanes<Acc>;
          const auto put = [&](int64_t k, Vec<Acc> weights) {
            store(to + (k * Vectors + v) * kLanes<Acc>, args_.rounded ? rounded_to<T>(weights) : weights);
          };
          if (column_pitch == 1) {
            for (int64_t k = 0; k < k_size; ++k) {
              put(k, load_wide(matrix + k * layout.in_pitch + column, run_length_ - column));
            }
          } else {
            transpose_columns(matrix + column * column_pitch, column_pitch, run_length_ - column, put);
          }
        }
      });
    }
  }

  // Calls `put(k, a vector of columns)` for each input channel, where each column is a row in memory.
  template <class Stored, class Put>
  PK_INLINE void transpose_columns(const Stored* columns, int64_t pitch, int64_t count,
                                   const Put& put) const {
    const int64_t k_size = channels_.group_in;
    for (int64_t first = 0; first < k_size; first += kLanes<Acc>) {
      Vec<Acc> square[kLanes<Acc>] = {};
      for (int lane = 0; lane < min<int64_t>(kLanes<Acc>, count); ++lane) {
        square[lane] = load_wide(columns + lane * pitch + first, k_size - first);
      }
      transpose(square);
      for (int k = 0; k < min<int64_t>(kLanes<Acc>, k_size - first); ++k) {
        put(first + k, square[k]);
      }
    }
  }

  void run_tile(int64_t first, int64_t last) const {
    const int64_t rows = last - first;
    const Buffer<Acc> sums((rows + 1) * pitch_);  // the extra row takes what padding computes
    std::fill_n(sums.get(), (rows + 1) * pitch_, Acc{0});
    const Buffer<Acc> widened(std::is_same_v<T, Acc> ? 0
                                                     : kPairsPerBatch * round_up(channels_.in, kLanes<Acc>));
    const auto sums_of = [&](int64_t pair) { return &sums[(pairs_.target_rank(pair) - first) * pitch_]; };
    // Each batch prefetches a few output rows, so that all are in cache by the end. Narrow rows share their
    // cache lines, and are not worth prefetching.
    const int64_t rows_per_batch = channels_.out < kLanes<Acc>
                                       ? 0
                                       : ceil_divide(kPairsPerBatch * args_.map.outputs, args_.map.pairs + 1);
    int64_t unfetched = first;
    const auto add_batch = [&](Pairs::Batch batch, Pairs::Batch next) {
      for (const int64_t end = min(last, unfetched + rows_per_batch); unfetched < end; ++unfetched) {
        prefetch_row(out_ + pairs_.row_of_target(unfetched) * channels_.out, channels_.out);
      }
      if (channels_.depthwise()) {
        return scale_rows(batch, sums_of);
      }
      BatchRows<T> own;
      own.count = batch.count;
      for (int at = 0; at < batch.count; ++at) {
        own.inputs[at] = widened_row(batch.first + at, widened.get(), at);
        own.sums[at] = sums_of(batch.first + at);
        own.ahead[at] = input_row(next.first + min(at, next.count - 1));
      }
      for (int at = batch.count; at < min(kPairsPerBatch, batch.count + kMaxBlockRows); ++at) {
        own.inputs[at] = own.inputs[0];
        own.sums[at] = &sums[rows * pitch_];
        own.ahead[at] = own.ahead[0];
      }
      multiply_batch(batch.tap, own);
    };
    pairs_.for_each_batch({0, args_.map.taps}, {first, last}, kPairsPerBatch, add_batch);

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

  // The row itself, or a widened copy of it.
  PK_INLINE const Acc* widened_row(int64_t pair, Acc* widened, int slot) const {
    const T* row = input_row(pair);
    if constexpr (std::is_same_v<T, Acc>) {
      return row;
    } else {
      Acc* copy = widened + slot * round_up(channels_.in, kLanes<Acc>);
      widen_row(row, channels_.in, copy);
      return copy;
    }
  }

  void multiply_batch(int64_t tap, const BatchRows<T>& batch) const {
    const int64_t k_size = channels_.group_in;
    const int64_t vectors = run_pitch_ / kLanes<Acc>;
    for (int64_t group = 0; group < channels_.groups; ++group) {
      for_each_block(vectors, [&]<int Vectors>(int64_t vector) {
        const int64_t column = group * run_pitch_ + vector * kLanes<Acc>;
        multiply_panel<Vectors>(batch, Panel<Acc>{.weights = panel(tap, column),
                                                  .channel = group * k_size,
                                                  .k_size = k_size,
                                                  .column = column,
                                                  .prefetches = vector + Vectors == vectors});
      });
    }
  }

  template <class SumsOf>
  PK_INLINE void scale_rows(Pairs::Batch batch, const SumsOf& sums_of) const {
    const int64_t channels = channels_.in;
    const int64_t end = batch.first + batch.count;
    const Acc* weight = panel(batch.tap, 0);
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
        store(sum + c, multiply_add(load_wide(row + c, channels - c), load(weight + c), load(sum + c)));
      }
    }
  }

  const ConvArgs<T>& args_;
  Channels channels_;
  Pairs pairs_;
  // A row of sums is made of runs of channels, each padded to whole vectors: one per group, or one if
  // depthwise.
  int64_t runs_;
  int64_t run_length_;
  int64_t run_pitch_;
  int64_t pitch_;
  Buffer<Acc> panels_;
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

Tensor convolve(Tensor features, Tensor weight, OptionalTensor bias, Tensor sources, Tensor targets,
                Tensor tap_starts, Tensor source_rows, Tensor target_rows, OptionalTensor /*plan*/,
                int64_t groups, bool /*tf32*/, bool transposed, bool mirrored, bool rounded,
                OptionalTensor mean, OptionalTensor variance, OptionalTensor norm_weight,
                OptionalTensor norm_bias, double eps, OptionalTensor residual, bool relu) {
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
      Convolution<T>(args).run();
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
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(plan_conv);
  PK_CPU_OP(convolve);
  PK_CPU_OP(sparse_conv);
}
