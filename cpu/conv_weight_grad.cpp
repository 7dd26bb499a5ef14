// The weight gradient of sparse convolution: per tap, the sum over its pairs of input x output gradient.
//
// The outputs are cut into slabs, whose rows stay in cache from one tap to the next. A task takes one tap of
// one slab, copies a batch of its pairs' rows side by side, and adds their outer products in register blocks.
// Slabs depend on the sizes alone and are summed in order, so the threads do not affect the result.
#include "support/convert.h"
#include "support/memory.h"
#include "support/pairs.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kMinSlabRows = 2048;
constexpr int64_t kRowsPerPartialRow = 8;  // the slabs' partial sums take an eighth of the operands' memory
constexpr int64_t kBatchBytes = 32 << 10;  // of copied rows, to fit the L1 cache
constexpr int64_t kMinBatch = 64;          // fewer would not pay for loading and storing the sums
constexpr int64_t kMaxBlockRows = 8;
constexpr int64_t kPairsAhead = 12;  // rows in no order must be asked for a memory latency early

// sums[r][...] += the sum over `count` pairs of inputs[pair][r] * grads[pair][...], for `rows` of one block.
template <int Vectors, class S>
PK_MICRO_KERNEL void add_outer_products(const S* inputs, int64_t input_pitch, const S* grads,
                                        int64_t grad_pitch, int64_t count, S* sums, int64_t sum_pitch,
                                        int64_t rows, int64_t columns) {
  constexpr int kRows = kBlockRows<Vectors>;
  static_assert(kRows <= kMaxBlockRows);
  Vec<S> block[kRows][Vectors] = {};
  for (int64_t pair = 0; pair < count; ++pair, inputs += input_pitch, grads += grad_pitch) {
    Vec<S> grad[Vectors];
    PK_UNROLL for (int v = 0; v < Vectors; ++v) grad[v] = load(grads + v * kLanes<S>);
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec<S> value = splat(inputs[r]);
      PK_UNROLL for (int v = 0; v < Vectors; ++v) block[r][v] = multiply_add(value, grad[v], block[r][v]);
    }
  }
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < Vectors; ++v) {
      S* sum = sums + r * sum_pitch + v * kLanes<S>;
      const int64_t left = columns - v * kLanes<S>;
      if (r < rows) store_narrow(sum, load_wide(sum, left) + block[r][v], left);
    }
  }
}

template <class T>
class WeightGradient {
 public:
  explicit WeightGradient(const WeightGradArgs<T>& args)
      : args_(args),
        channels_(args.channels),
        pairs_(args.op, args.map),
        input_pitch_(pitch_for(channels_.in)),
        grad_pitch_(pitch_for(channels_.out)),
        batch_(max(kMinBatch, kBatchBytes / ((input_pitch_ + grad_pitch_) * int64_t{sizeof(S)}))) {}

  void run() const {
    const int64_t taps = args_.map.taps, outputs = args_.map.outputs, size = args_.out.numel(),
                  tap_size = size / taps;
    const int64_t slab_rows = max(kMinSlabRows, kRowsPerPartialRow * size / (channels_.in + channels_.out));
    const int64_t slabs = max<int64_t>(1, ceil_divide(outputs, slab_rows));
    const Buffer<S> partials((slabs - 1) * size);
    S* out = writable(args_.out);
    parallel_tasks(slabs * taps, [&](int64_t task) {
      const int64_t slab = task / taps, tap = task % taps;
      S* sums = (slab == 0 ? out : &partials[(slab - 1) * size]) + tap * tap_size;
      std::fill_n(sums, tap_size, S{0});
      const Pairs::Range range = pairs_.into(tap, outputs * slab / slabs, outputs * (slab + 1) / slabs);
      channels_.depthwise() ? add_depthwise(range, sums) : add_pairs(range, sums);
    });
    parallel_ranges(size, round_up(grain_for(slabs), 1024), [&](int64_t begin, int64_t end) {
      for (int64_t slab = 1; slab < slabs; ++slab) {
        const S* partial = &partials[(slab - 1) * size];
        for (int64_t at = begin; at < end; ++at) out[at] += partial[at];
      }
    });
  }

 private:
  using S = Sum<T>;

  // Blocks read past the last channel. The slack also keeps power-of-two rows off each other's cache sets.
  static int64_t pitch_for(int64_t channels) {
    return round_up(channels + max<int64_t>(kMaxBlockRows, kLanes<S>), kLanes<S>);
  }

  const T* input_row(int64_t pair) const {
    return args_.features.host() + pairs_.source_row(pair) * channels_.in;
  }

  const T* grad_row(int64_t pair) const {
    return args_.grad.host() + pairs_.row_of_target(pairs_.target_rank(pair)) * channels_.out;
  }

  void add_pairs(Pairs::Range range, S* sums) const {
    const int64_t batch = min(batch_, range.end - range.begin), pitch = input_pitch_ + grad_pitch_;
    const Buffer<S> copies(batch * pitch);
    std::fill_n(copies.get(), batch * pitch, S{0});
    S *inputs = copies.get(), *grads = inputs + batch * input_pitch_;
    for (int64_t first = range.begin; first < range.end; first += batch) {
      const int64_t count = min(batch, range.end - first);
      for (int64_t at = 0; at < count; ++at) {
        if (const int64_t ahead = first + at + kPairsAhead; ahead < range.end) {
          prefetch_row(input_row(ahead), channels_.in);
          prefetch_row(grad_row(ahead), channels_.out);
        }
        widen_row(input_row(first + at), channels_.in, inputs + at * input_pitch_);
        widen_row(grad_row(first + at), channels_.out, grads + at * grad_pitch_);
      }
      for (int64_t group = 0; group < channels_.groups; ++group) {
        const int64_t depth = channels_.group_in, width = channels_.group_out;
        for_each_block(ceil_divide(width, kLanes<S>), [&]<int Vectors>(int64_t vector) {
          const int64_t column = group * width + vector * kLanes<S>;
          for (int64_t k = 0; k < depth; k += kBlockRows<Vectors>) {
            add_outer_products<Vectors>(inputs + group * depth + k, input_pitch_, grads + column, grad_pitch_,
                                        count, sums + k * channels_.out + column, channels_.out, depth - k,
                                        width - vector * kLanes<S>);
          }
        });
      }
    }
  }

  void add_depthwise(Pairs::Range range, S* sums) const {
    const int64_t channels = channels_.in;
    for (int64_t pair = range.begin; pair < range.end; ++pair) {
      const T *input = input_row(pair), *grad = grad_row(pair);
      for (int64_t c = 0; c < channels; c += kLanes<S>) {
        const int64_t left = channels - c;
        store_narrow(
            sums + c,
            multiply_add(load_wide(input + c, left), load_wide(grad + c, left), load_wide(sums + c, left)),
            left);
      }
    }
  }

  const WeightGradArgs<T>& args_;
  Channels channels_;
  Pairs pairs_;
  int64_t input_pitch_, grad_pitch_, batch_;
};

Tensor sparse_conv_weight_grad(Tensor features, Tensor grad, Tensor sources, Tensor targets,
                               Tensor tap_starts, Tensor source_rows, Tensor target_rows,
                               OptionalTensor /*plan*/, OptionalTensor /*reversed_plan*/, int64_t groups,
                               bool /*tf32*/) {
  return dispatch_features("sparse_conv_weight_grad", features, [&]<class T>() {
    const WeightGradArgs<T> args(features, grad, {sources, targets, tap_starts, source_rows, target_rows},
                                 groups);
    if (args.out.numel() > 0) WeightGradient<T>(args).run();
    return args.out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(sparse_conv_weight_grad); }
