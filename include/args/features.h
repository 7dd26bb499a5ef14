// Checked arguments and results of the ops that move features along indices, for every device.
#pragma once

#include "tensor.h"

namespace pk {

// `queries` rows of `neighbours` indices each, pointing into `points` rows of features.
// Dense: features [B,C,rows] and idx [B,queries,neighbours]. Packed: [rows,C] and [queries,neighbours].
struct IndexedArgs : Call {
  IndexedArgs(const char* op, const Tensor& features, const Tensor& idx_in)
      : Call(op, features), dense(features.dim() == 3) {
    require(dense || features.dim() == 2, op, "features must have 2 or 3 dimensions, got ", features.dim());
    clouds = dense ? features.size(0) : 1;
    channels = features.size(1);
    points = features.size(dense ? 2 : 0);
    idx = input<int64_t>("idx", idx_in, dense ? Shape{clouds, kAny, kAny} : Shape{kAny, kAny});
    const int query_axis = dense ? 1 : 0;
    queries = idx.size(query_axis);
    neighbours = idx.size(query_axis + 1);
  }

  Shape feature_shape(int64_t rows) const {
    return dense ? Shape{clouds, channels, rows} : Shape{rows, channels};
  }
  Shape index_shape() const {
    return dense ? Shape{clouds, queries, neighbours} : Shape{queries, neighbours};
  }

  bool dense;
  int64_t clouds;
  int64_t channels;
  int64_t points;
  int64_t queries;
  int64_t neighbours;
  View<const int64_t> idx;
};

struct GatherArgs : IndexedArgs {
  GatherArgs(const char* op, const Tensor& features_in, const Tensor& idx_in)
      : IndexedArgs(op, features_in, idx_in),
        features(input<void>("features", features_in, feature_shape(points))),
        out(allocate(
            dense ? Shape{clouds, channels, queries, neighbours} : Shape{queries, neighbours, channels},
            features_in.scalar_type())) {}

  View<const void> features;
  View<void> out;
};

template <class T>
struct InterpolateArgs : IndexedArgs {
  InterpolateArgs(const char* op, const Tensor& features_in, const Tensor& idx_in, const Tensor& weight_in)
      : IndexedArgs(op, features_in, idx_in),
        features(input<T>("features", features_in, feature_shape(points))),
        weight(input<acc_t<T>>("weight", weight_in, index_shape())),
        out(output<T>(feature_shape(queries))) {}

  View<const T> features;
  View<const acc_t<T>> weight;
  View<T> out;
};

// The adjoint of interpolation, and with no weights of gathering.
template <class T>
struct SpreadArgs : IndexedArgs {
  SpreadArgs(const char* op, const Tensor& values_in, const Tensor& idx_in, const OptionalTensor& weight_in,
             int64_t size)
      : IndexedArgs(op, values_in, idx_in) {
    points = size;
    require_rows(points, op, "the result");
    values = input<T>("values", values_in, feature_shape(queries));
    weight = input<acc_t<T>>("weight", weight_in, index_shape());
    out = output<T>(feature_shape(points));
  }

  View<const T> values;
  View<const acc_t<T>> weight;
  View<T> out;
};

// The gradient of interpolation's weights: each query's values dotted with each neighbour's features.
template <class T>
struct NeighbourDotArgs : IndexedArgs {
  NeighbourDotArgs(const char* op, const Tensor& features_in, const Tensor& idx_in, const Tensor& values_in)
      : IndexedArgs(op, features_in, idx_in),
        features(input<T>("features", features_in, feature_shape(points))),
        values(input<T>("values", values_in, feature_shape(queries))),
        out(output<acc_t<T>>(index_shape())) {}

  View<const T> features;
  View<const T> values;
  View<acc_t<T>> out;
};

enum class Reduce { kSum, kMean, kMax, kMin };

inline Reduce parse_reduce(const std::string& name) {
  if (name == "sum") {
    return Reduce::kSum;
  }
  if (name == "mean") {
    return Reduce::kMean;
  }
  if (name == "max") {
    return Reduce::kMax;
  }
  require(name == "min", "scatter", "reduce must be sum, mean, max or min, got ", name);
  return Reduce::kMin;
}

template <class T>
struct ScatterArgs : Call {
  ScatterArgs(const Tensor& features_in, const Tensor& index_in, int64_t size, const std::string& reduce_name)
      : Call("scatter", features_in),
        reduce(parse_reduce(reduce_name)),
        features(input<T>("features", features_in, {kAny, kAny})),
        rows(features.size(0)),
        channels(features.size(1)),
        size(size),
        index(input<int64_t>("index", index_in, {rows})) {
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
  View<const int64_t> index;
  View<T> out;
  View<int64_t> arg_or_count;  // what backward needs: each extreme's row (-1 if none), or how many rows met
};

}  // namespace pk
