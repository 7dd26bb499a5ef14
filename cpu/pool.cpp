// Pooling over a kernel map. A task owns a block of outputs, which stays in cache while it walks their pairs
// tap by tap. Nothing is shared between tasks, and nothing is stored for each pair.
#include "args/pool.h"

#include "runtime/convert.h"
#include "sparse/pairs.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kBlockValues = 1 << 14;
constexpr int64_t kMinBlockRows = 64;  // each block pays a binary search a tap

// Gives each output a row of zeros in the wide type, which is rounded into `out` at the end. Calls
// `start(output row)`, `add(its values, output row, input's values, input row)` for each of its pairs in
// ascending tap, and `finish(its values, output row)`.
template <class T, class Start, class Add, class Finish>
void reduce_pairs(const char* op, const KernelMapView& map, const View<const T>& inputs, const View<T>& out,
                  const Start& start, const Add& add, const Finish& finish) {
  using Acc = acc_t<T>;
  const int64_t channels = out.size(1);
  const int64_t pitch = round_up(channels, kLanes<Acc>);
  const Pairs pairs(op, map, max(kMinBlockRows, kBlockValues / max<int64_t>(pitch, 1)));
  T* results = writable(out);
  parallel_tasks(pairs.tiles(), [&](int64_t tile) {
    const auto [first, last] = pairs.ranks_of(tile);
    const Buffer<Acc> block((last - first) * pitch);
    const Buffer<Acc> input(pitch);
    std::fill_n(block.get(), (last - first) * pitch, Acc{0});
    for (int64_t rank = first; rank < last; ++rank) {
      start(pairs.row_of_target(rank));
    }
    for (int64_t tap = 0; tap < map.taps; ++tap) {
      const auto [begin, end] = pairs.into(tap, tile);
      for (int64_t pair = begin; pair < end; ++pair) {
        const int64_t rank = pairs.target_rank(pair);
        const int64_t source = pairs.source_row(pair);
        widen_row(inputs.cpu_data() + source * channels, channels, input.get());
        add(block.get() + (rank - first) * pitch, pairs.row_of_target(rank), input.get(), source);
      }
    }
    for (int64_t rank = first; rank < last; ++rank) {
      const int64_t row = pairs.row_of_target(rank);
      Acc* own = block.get() + (rank - first) * pitch;
      finish(own, row);
      narrow_row(own, channels, results + row * channels);
    }
  });
}

constexpr auto kNothing = [](auto...) {};

template <class T, class Acc = acc_t<T>>
void pool_maxima(const PoolArgs<T>& args) {
  const int64_t channels = args.channels;
  int32_t* trace = writable(args.trace);
  const auto start = [=](int64_t window) { std::fill_n(trace + window * channels, channels, -1); };
  const auto add = [=](Acc* best, int64_t window, const Acc* values, int32_t member) {
    int32_t* rows = trace + window * channels;
    for (int64_t c = 0; c < channels; ++c) {
      const bool wins = beats(values[c], best[c], rows[c]);
      best[c] = wins ? values[c] : best[c];
      rows[c] = wins ? member : rows[c];
    }
  };
  reduce_pairs(args.op, args.map, args.features, args.out, start, add, kNothing);
}

template <class T, class Acc = acc_t<T>>
void pool_means(const PoolArgs<T>& args) {
  const int64_t channels = args.channels;
  int32_t* counts = writable(args.trace);
  const auto start = [=](int64_t window) { counts[window] = 0; };
  const auto add = [=](Acc* sums, int64_t window, const Acc* values, int64_t) {
    ++counts[window];
    for (int64_t c = 0; c < channels; ++c) {
      sums[c] += values[c];
    }
  };
  const auto finish = [=](Acc* sums, int64_t window) {
    const Acc count = max(counts[window], 1);
    for (int64_t c = 0; c < channels; ++c) {
      sums[c] /= count;
    }
  };
  reduce_pairs(args.op, args.map, args.features, args.out, start, add, finish);
}

std::tuple<Tensor, Tensor> pool(Tensor features, Tensor sources, Tensor targets, Tensor tap_starts,
                                Tensor source_rows, Tensor target_rows, OptionalTensor /*plan*/,
                                OptionalTensor /*reversed_plan*/, bool maximum) {
  return dispatch_features("pool", features, [&]<class T>() {
    const PoolArgs<T> args(features, {sources, targets, tap_starts, source_rows, target_rows}, maximum);
    if (maximum) {
      pool_maxima(args);
    } else {
      pool_means(args);
    }
    return std::tuple(args.out.tensor(), args.trace.tensor());
  });
}

Tensor pool_by_trace(Tensor values, Tensor trace, Tensor sources, Tensor targets, Tensor tap_starts,
                     Tensor source_rows, Tensor target_rows, OptionalTensor /*plan*/,
                     OptionalTensor /*reversed_plan*/, bool maximum, bool adjoint) {
  return dispatch_features("pool_by_trace", values, [&]<class T>() {
    using Acc = acc_t<T>;
    const PoolByTraceArgs<T> args(values, trace, {sources, targets, tap_starts, source_rows, target_rows},
                                  maximum, adjoint);
    const int64_t channels = args.channels;
    const int32_t* traced = args.trace.cpu_data();
    const auto add = [=](Acc* sums, int64_t output, const Acc* given, int64_t input) {
      const int64_t window = adjoint ? input : output;
      const int32_t member = adjoint ? output : input;
      if (maximum) {
        const int32_t* rows = traced + window * channels;
        for (int64_t c = 0; c < channels; ++c) {
          const Acc value = given[c];
          sums[c] += rows[c] == member ? value : Acc{0};
        }
      } else {
        const Acc share = Acc{1} / traced[window];
        for (int64_t c = 0; c < channels; ++c) {
          sums[c] += share * given[c];
        }
      }
    };
    reduce_pairs(args.op, args.map, args.values, args.out, kNothing, add, kNothing);
    return args.out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(pool);
  PK_CPU_OP(pool_by_trace);
}
