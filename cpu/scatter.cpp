// Reduces rows into groups. Each output row walks its own members in ascending order, so nothing is shared.
// gather_csr goes the other way, and is the gradient of segment_csr.
#include "args/scatter.h"
#include "runtime/convert.h"
#include "runtime/indices.h"

PK_ISA_BEGIN
namespace {

constexpr size_t kRowsPerBlock = 1024;  // one running float32 sum of a million rows can be off by a percent

// The members of a segment. Those of a group of scatter are a span of rows.
struct Segment {
  int64_t begin;
  int64_t end;

  size_t size() const { return end - begin; }
  int64_t operator[](size_t member) const { return begin + member; }
};

void check_pointers(const char* op, const View<const int64_t>& indptr, int64_t rows) {
  int64_t before = 0;
  for (const int64_t pointer : std::span(indptr.cpu_data(), indptr.numel())) {
    require(before <= pointer && pointer <= rows, op, "indptr must ascend within 0 to ", rows, ", got ",
            pointer, " after ", before);
    before = pointer;
  }
}

template <class T, class Members>
void add_members(const ReductionArgs<T>& args, Members members, T* out, int64_t* count) {
  using Acc = acc_t<T>;
  const int64_t channels = args.channels;
  const T* features = args.features.cpu_data();
  const Acc divisor = args.reduce == Reduce::kMean && members.size() > 0 ? members.size() : 1;
  for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
    Vec<Acc> sum = {};
    for (size_t first = 0; first < members.size(); first += kRowsPerBlock) {
      Vec<Acc> block = {};
      const size_t end = min(first + kRowsPerBlock, members.size());
      for (size_t member = first; member < end; ++member) {
        block += load_wide(features + members[member] * channels + c, channels - c);
      }
      sum += block;
    }
    store_narrow(out + c, sum / divisor, channels - c);
  }
  *count = members.size();
}

// The first NaN wins, as in torch; otherwise the lowest row among equals.
template <class T>
void pick_extremes(const ScatterArgs<T>& args, std::span<const int64_t> members, T* out, int64_t* rows) {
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

// The lowest row among equals, of those that beat the limit.
template <class T>
void pick_extremes(const SegmentArgs<T>& args, Segment segment, T* out, int64_t* rows) {
  using Acc = acc_t<T>;
  using Row = IntLike<Acc>;
  const int64_t channels = args.channels;
  const T* features = args.features.cpu_data();
  const bool largest = args.reduce == Reduce::kMax;
  for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
    Vec<Acc> best = splat(args.limit);
    Vec<Row> best_row = splat(Row{-1});
    for (int64_t row = segment.begin; row < segment.end; ++row) {
      const Vec<Acc> value = load_wide(features + row * channels + c, channels - c);
      const auto wins = largest ? value > best : value < best;
      best = wins ? value : best;
      best_row = wins ? splat(static_cast<Row>(row)) : best_row;
    }
    store_narrow(out + c, best_row >= 0 ? best : Vec<Acc>{}, channels - c);
    for (int lane = 0; lane < min<int64_t>(kLanes<Acc>, channels - c); ++lane) {
      rows[c + lane] = best_row[lane];
    }
  }
}

template <class Args, class MembersOf>
std::tuple<Tensor, Tensor> reduce_groups(const Args& args, const MembersOf& members_of) {
  auto* out = writable(args.out);
  int64_t* arg_or_count = writable(args.arg_or_count);
  const int64_t grain = grain_for(args.channels * (1 + args.rows / (1 + args.size)));
  parallel_ranges(args.size, grain, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      const int64_t first = group * args.channels;
      if (args.picks_extreme()) {
        pick_extremes(args, members_of(group), out + first, arg_or_count + first);
      } else {
        add_members(args, members_of(group), out + first, arg_or_count + group);
      }
    }
  });
  return {args.out.tensor(), args.arg_or_count.tensor()};
}

std::tuple<Tensor, Tensor> scatter(Tensor features, Tensor index, int64_t size, StringArg reduce) {
  return dispatch_features("scatter", features, [&]<class T>() {
    const ScatterArgs<T> args(features, index, size, reduce);
    check_indices(args.op, "index", args.index.cpu_data(), args.rows, size);
    const InvertedIndex members(args.index.cpu_data(), args.rows, size);
    return reduce_groups(args, [&](int64_t group) { return members[group]; });
  });
}

std::tuple<Tensor, Tensor> segment_csr(Tensor features, Tensor indptr, StringArg reduce) {
  return dispatch_features("segment_csr", features, [&]<class T>() {
    const SegmentArgs<T> args(features, indptr, reduce);
    check_pointers(args.op, args.indptr, args.rows);
    const int64_t* pointers = args.indptr.cpu_data();
    return reduce_groups(args,
                         [=](int64_t segment) { return Segment{pointers[segment], pointers[segment + 1]}; });
  });
}

// Fills some rows of one segment, which are zero already if there are winners.
template <class T>
void fill_segment(const GatherSegmentsArgs<T>& args, int64_t segment, Segment rows, T* out) {
  using Acc = acc_t<T>;
  const int64_t channels = args.channels;
  const int64_t* pointers = args.indptr.cpu_data();
  const T* values = args.values.cpu_data() + segment * channels;
  const Acc count = args.mean ? pointers[segment + 1] - pointers[segment] : 1;
  if (args.winners) {
    const int64_t* winners = args.winners.cpu_data() + segment * channels;
    for (int64_t c = 0; c < channels; ++c) {
      if (rows.begin <= winners[c] && winners[c] < rows.end) {
        out[winners[c] * channels + c] = values[c];
      }
    }
    return;
  }
  for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
    const Vec<Acc> share = load_wide(values + c, channels - c) / count;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      store_narrow(out + row * channels + c, share, channels - c);
    }
  }
}

// A task takes consecutive rows, however they fall into segments.
Tensor gather_csr(Tensor values, Tensor indptr, int64_t rows, bool mean, OptionalTensor winners) {
  return dispatch_features("gather_csr", values, [&]<class T>() {
    const GatherSegmentsArgs<T> args(values, indptr, rows, mean, winners);
    check_pointers(args.op, args.indptr, rows);
    const int64_t* pointers = args.indptr.cpu_data();
    T* out = writable(args.out);
    parallel_ranges(rows, grain_for(args.channels), [&](int64_t begin, int64_t end) {
      const bool all_written =
          !args.winners && args.segments > 0 && pointers[0] <= begin && end <= pointers[args.segments];
      if (!all_written) {
        std::fill(out + begin * args.channels, out + end * args.channels, T(0));
      }
      const int64_t next = std::upper_bound(pointers, pointers + args.segments, begin) - pointers;
      for (int64_t segment = max<int64_t>(0, next - 1); segment < args.segments && pointers[segment] < end;
           ++segment) {
        const Segment part = {max(begin, pointers[segment]), min(end, pointers[segment + 1])};
        if (part.begin < part.end) {
          fill_segment(args, segment, part, out);
        }
      }
    });
    return args.out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(scatter);
  PK_CPU_OP(segment_csr);
  PK_CPU_OP(gather_csr);
}
