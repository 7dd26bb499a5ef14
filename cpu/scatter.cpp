// Reduces rows into groups. Each output row walks its own members in ascending order, so nothing is shared.
#include "args/scatter.h"
#include "runtime/convert.h"
#include "runtime/indices.h"

PK_ISA_BEGIN
namespace {

using Members = std::span<const int64_t>;

constexpr size_t kRowsPerBlock = 1024;  // one running float32 sum of a million rows can be off by a percent

template <class T>
void add_members(const ScatterArgs<T>& args, Members members, T* out, int64_t* count) {
  using Acc = acc_t<T>;
  const int64_t channels = args.channels;
  const T* features = args.features.cpu_data();
  const Acc divisor = args.reduce == Reduce::kMean && !members.empty() ? members.size() : 1;
  for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
    Vec<Acc> sum = {};
    for (size_t first = 0; first < members.size(); first += kRowsPerBlock) {
      Vec<Acc> block = {};
      for (const int64_t row : members.subspan(first, min(kRowsPerBlock, members.size() - first))) {
        block += load_wide(features + row * channels + c, channels - c);
      }
      sum += block;
    }
    store_narrow(out + c, sum / divisor, channels - c);
  }
  *count = members.size();
}

// The first NaN wins, as in torch; otherwise the lowest row among equals.
template <class T>
void pick_extremes(const ScatterArgs<T>& args, Members members, T* out, int64_t* rows) {
  using Acc = acc_t<T>;
  using Row = IntLike<Acc>;
  const int64_t channels = args.channels;
  const T* features = args.features.cpu_data();
  const bool largest = args.reduce == Reduce::kMax;
  for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
    Vec<Acc> best = {};
    Vec<Row> best_row = splat(Row{-1});
    for (const int64_t row : members) {
      const Vec<Acc> value = load_wide(features + row * channels + c, channels - c);
      const auto no_better = largest ? value <= best : value >= best;
      const auto stays = (best_row >= 0) & (no_better | (best != best));
      best = stays ? best : value;
      best_row = stays ? best_row : splat(static_cast<Row>(row));
    }
    store_narrow(out + c, best, channels - c);
    for (int lane = 0; lane < min<int64_t>(kLanes<Acc>, channels - c); ++lane) {
      rows[c + lane] = best_row[lane];
    }
  }
}

std::tuple<Tensor, Tensor> scatter(Tensor features, Tensor index, int64_t size, StringArg reduce) {
  return dispatch_features("scatter", features, [&]<class T>() {
    const ScatterArgs<T> args(features, index, size, reduce);
    check_indices(args.op, "index", args.index.cpu_data(), args.rows, size);
    const InvertedIndex members(args.index.cpu_data(), args.rows, size);
    T* out = writable(args.out);
    int64_t* arg_or_count = writable(args.arg_or_count);
    const int64_t grain = grain_for(args.channels * (1 + args.rows / (1 + size)));
    parallel_ranges(size, grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (args.picks_extreme()) {
          pick_extremes(args, members[row], out + row * args.channels, arg_or_count + row * args.channels);
        } else {
          add_members(args, members[row], out + row * args.channels, arg_or_count + row);
        }
      }
    });
    return std::tuple(args.out.tensor(), args.arg_or_count.tensor());
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(scatter); }
