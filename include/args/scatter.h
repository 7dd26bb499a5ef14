// Checked arguments and results of the reductions into groups, and of gather_csr, for every device.
#pragma once

#include <limits>

#include "tensor.h"

namespace pk {

enum class Reduce { kSum, kMean, kMax, kMin };

inline Reduce parse_reduce(const char* op, const std::string& name) {
  if (name == "sum") {
    return Reduce::kSum;
  }
  if (name == "mean") {
    return Reduce::kMean;
  }
  if (name == "max") {
    return Reduce::kMax;
  }
  require(name == "min", op, "reduce must be sum, mean, max or min, got ", name);
  return Reduce::kMin;
}

// Rows of features, which reduce to `size` groups.
template <class T>
struct ReductionArgs : Call {
  ReductionArgs(const char* op, const Tensor& features_in, int64_t size, const std::string& reduce_name)
      : Call(op, features_in),
        reduce(parse_reduce(op, reduce_name)),
        features(input<T>("features", features_in, {kAny, kAny})),
        rows(features.size(0)),
        channels(features.size(1)),
        size(size) {
    require_rows(rows, op, "features");
    require_rows(size, op, "the result");
    out = output<T>({size, channels});
    arg_or_count = output<int64_t>({size, picks_extreme() ? channels : 1});
  }

  bool picks_extreme() const { return reduce == Reduce::kMax || reduce == Reduce::kMin; }

  Reduce reduce;
  View<const T> features;
  int64_t rows;
  int64_t channels;
  int64_t size;
  View<T> out;
  View<int64_t> arg_or_count;  // what backward needs: each extreme's row (-1 if none), or how many rows met
};

template <class T>
struct ScatterArgs : ReductionArgs<T> {
  ScatterArgs(const Tensor& features_in, const Tensor& index_in, int64_t size, const std::string& reduce_name)
      : ReductionArgs<T>("scatter", features_in, size, reduce_name),
        index(Call::input<int64_t>("index", index_in, {this->rows})) {}

  View<const int64_t> index;
};

// Segment s is the rows from indptr[s] up to indptr[s + 1].
inline int64_t count_segments(const Tensor& indptr) { return std::max<int64_t>(0, indptr.numel() - 1); }

template <class T>
struct SegmentArgs : ReductionArgs<T> {
  SegmentArgs(const Tensor& features_in, const Tensor& indptr_in, const std::string& reduce_name)
      : ReductionArgs<T>("segment_csr", features_in, count_segments(indptr_in), reduce_name),
        indptr(Call::input<int64_t>("indptr", indptr_in, {kAny})),
        limit(this->reduce == Reduce::kMax ? std::numeric_limits<T>::lowest()
                                           : std::numeric_limits<T>::max()) {}

  View<const int64_t> indptr;
  acc_t<T> limit;  // an extreme must beat it, so NaN never wins
};

template <class T>
struct GatherSegmentsArgs : Call {
  GatherSegmentsArgs(const Tensor& values_in, const Tensor& indptr_in, int64_t rows, bool mean,
                     const OptionalTensor& winners_in)
      : Call("gather_csr", values_in),
        indptr(input<int64_t>("indptr", indptr_in, {kAny})),
        segments(count_segments(indptr_in)),
        values(input<T>("values", values_in, {segments, kAny})),
        rows(rows),
        channels(values.size(1)),
        mean(mean && !winners_in),
        winners(input<int64_t>("winners", winners_in, {segments, channels})) {
    require_rows(segments, op, "values");
    require_rows(rows, op, "the result");
    out = output<T>({rows, channels});
  }

  View<const int64_t> indptr;
  int64_t segments;
  View<const T> values;
  int64_t rows;
  int64_t channels;
  bool mean;                    // whether each value is divided among the rows that get it
  View<const int64_t> winners;  // if given, the one row that gets each value
  View<T> out;
};

}  // namespace pk
