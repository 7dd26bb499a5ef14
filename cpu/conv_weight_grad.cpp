// The weight gradient of sparse convolution: per tap, the sum over its pairs of input x output gradient.
//
// The outputs are cut into slabs, whose rows stay in cache from one tap to the next. A task takes some taps
// of one slab, and adds the outer products of a batch of pairs at a time, in register blocks. Slabs depend on
// the sizes alone and are summed in order, so the threads do not affect the result.
#include "args/conv.h"
#include "gemm/outer_products.h"
#include "sparse/pairs.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kMinSlabRows = 2048;
constexpr int64_t kRowsPerPartialRow = 8;  // the slabs' partial sums take an eighth of the operands' memory
constexpr int64_t kBatchBytes = 32 << 10;  // of rows, to fit the L1 cache
constexpr int64_t kMinBatch = 64;          // fewer would not pay for loading and storing the sums
constexpr int64_t kTasksPerThread = 16;    // enough to share out evenly
constexpr int64_t kMaxBlocksInPlace = 16;  // more register blocks than this repay copying the rows they read

// What CopiedRows does, for rows that are read where they lie.
template <class T>
class RowsInPlace {
 public:
  struct Cursor {
    const T* const* row;
    int64_t channel;

    PK_INLINE const T* next() { return *row++ + channel; }
  };

  RowsInPlace(int64_t batch, int64_t /*channels*/) : rows_(batch) {}

  PK_INLINE void put(int slot, const T* row) const { rows_[slot] = row; }
  Cursor from(int64_t channel) const { return {rows_.get(), channel}; }

 private:
  Buffer<const T*> rows_;
};

template <class T, class Product>
class WeightGradient {
 public:
  explicit WeightGradient(const WeightGradArgs<T>& args)
      : args_(args),
        channels_(args.channels),
        pairs_(args.op, args.map, slab_rows()),
        batch_(Product::kDepth * max(kMinBatch, kBatchBytes / ((channels_.in + channels_.out +
                                                                2 * kLanes<Acc>)*int64_t{sizeof(Acc)}))) {}

  void run() const {
    const int64_t taps = args_.map.taps;
    const int64_t size = args_.out.numel();
    const int64_t tap_size = size / taps;
    const int64_t slabs = pairs_.tiles();
    const Buffer<Acc> partials((slabs - 1) * size);
    Acc* out = writable(args_.out);
    const int64_t parts = min(taps, ceil_divide(kTasksPerThread * available_threads(), slabs));
    parallel_tasks(slabs * parts, [&](int64_t task) {
      const int64_t slab = task / parts;
      const int64_t part = task % parts;
      const Pairs::Range own_taps = {taps * part / parts, taps * (part + 1) / parts};
      Acc* sums = slab == 0 ? out : &partials[(slab - 1) * size];
      std::fill(sums + own_taps.begin * tap_size, sums + own_taps.end * tap_size, Acc{0});
      if constexpr (std::is_same_v<T, Acc>) {
        if (reads_in_place()) {
          return add_pairs<RowsInPlace<T>>(own_taps, slab, sums);
        }
      }
      add_pairs<CopiedRows<Product>>(own_taps, slab, sums);
    });
    add_partials(partials.get(), slabs - 1, size, out);
  }

 private:
  using Acc = acc_t<T>;

  int64_t slab_rows() const {
    const int64_t rows = max<int64_t>(1, args_.map.outputs);
    const int64_t most =
        max(kMinSlabRows, kRowsPerPartialRow * args_.out.numel() / (channels_.in + channels_.out));
    return ceil_divide(rows, ceil_divide(rows, most));
  }

  const T* input_row(int64_t pair) const {
    return args_.features.cpu_data() + pairs_.source_row(pair) * channels_.in;
  }

  const T* grad_row(int64_t pair) const {
    return args_.grad.cpu_data() + pairs_.row_of_target(pairs_.target_rank(pair)) * channels_.out;
  }

  // Only rows of whole blocks can be, since a block reads past a ragged end.
  bool reads_in_place() const {
    constexpr int64_t kWhole = std::max<int64_t>(kMaxBlockRows, kLanes<Acc>);
    constexpr int64_t kBlockSize = kBlockRows<kMaxBlockVectors> * kMaxBlockVectors * kLanes<Acc>;
    return channels_.group_in % kWhole == 0 && channels_.group_out % kWhole == 0 &&
           channels_.group_in * channels_.group_out <= kMaxBlocksInPlace * kBlockSize;
  }

  template <class Operand>
  void add_pairs(Pairs::Range taps, int64_t slab, Acc* sums) const {
    const Operand inputs(batch_, channels_.in);
    const Operand grads(batch_, channels_.out);
    const Buffer<const char*> ahead(2 * batch_);  // the next batch's input rows, and then its gradient rows
    pairs_.for_each_batch(taps, slab, batch_, [&](Pairs::Batch batch, Pairs::Batch next) {
      Acc* own = sums + batch.tap * channels_.group_in * channels_.out;
      if (channels_.depthwise()) {
        return add_depthwise(batch, own);
      }
      for (int at = 0; at < batch.count; ++at) {
        inputs.put(at, input_row(batch.first + at));
        grads.put(at, grad_row(batch.first + at));
      }
      for (int at = 0; at < round_up(batch.count, Product::kDepth); ++at) {
        const int64_t later = next.first + min(at, next.count - 1);
        ahead[at] = reinterpret_cast<const char*>(input_row(later));
        ahead[batch_ + at] = reinterpret_cast<const char*>(grad_row(later));
      }
      add_batch(inputs, grads, batch.count, ahead.get(), own);
    });
  }

  template <class Operand>
  void add_batch(const Operand& inputs, const Operand& grads, int64_t count, const char* const* ahead,
                 Acc* sums) const {
    const int64_t k_size = channels_.group_in;
    const int64_t width = channels_.group_out;
    const int64_t input_bytes = round_up(channels_.in * sizeof(T), kCacheLine);
    const int64_t pair_bytes = input_bytes + channels_.out * sizeof(T);
    int64_t fetched = 0;  // each block prefetches one more cache line of the next batch's rows
    for (int64_t group = 0; group < channels_.groups; ++group) {
      for_each_block(ceil_divide(width, kLanes<Acc>), [&]<int Vectors>(int64_t vector) {
        const int64_t column = group * width + vector * kLanes<Acc>;
        for (int64_t k = 0; k < k_size; fetched += kCacheLine) {
          const bool of_inputs = fetched < input_bytes;
          const char* const* rows_ahead = of_inputs ? ahead : ahead + batch_;
          const OuterOperands<typename Operand::Cursor> operands = {
              .inputs = inputs.from(group * k_size + k),
              .grads = grads.from(column),
              .count = count,
              .ahead = fetched < pair_bytes ? rows_ahead : nullptr,
              .ahead_offset = of_inputs ? fetched : fetched - input_bytes};
          k += add_next_block<Product, Vectors>(operands, sums + k * channels_.out + column, channels_.out,
                                                k_size - k, width - vector * kLanes<Acc>);
        }
      });
    }
  }

  void add_depthwise(Pairs::Batch batch, Acc* sums) const {
    const int64_t channels = channels_.in;
    for (int64_t pair = batch.first; pair < batch.first + batch.count; ++pair) {
      const T* input = input_row(pair);
      const T* grad = grad_row(pair);
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        const int64_t left = channels - c;
        const Vec<Acc> sum =
            multiply_add(load_wide(input + c, left), load_wide(grad + c, left), load_wide(sums + c, left));
        store_narrow(sums + c, sum, left);
      }
    }
  }

  const WeightGradArgs<T>& args_;
  Channels channels_;
  Pairs pairs_;
  int64_t batch_;
};

Tensor sparse_conv_weight_grad(Tensor features, Tensor grad, Tensor sources, Tensor targets,
                               Tensor tap_starts, Tensor source_rows, Tensor target_rows,
                               OptionalTensor /*plan*/, OptionalTensor /*reversed_plan*/, int64_t groups,
                               bool /*tf32*/) {
  return dispatch_features("sparse_conv_weight_grad", features, [&]<class T>() {
    const WeightGradArgs<T> args(features, grad, {sources, targets, tap_starts, source_rows, target_rows},
                                 groups);
    if (args.out.numel() > 0) {
      // Its inner dimension is the pairs, which the copies pad to an even number.
      dispatch_product<T>(true, [&]<class Product>() { WeightGradient<T, Product>(args).run(); });
    }
    return args.out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(sparse_conv_weight_grad); }
