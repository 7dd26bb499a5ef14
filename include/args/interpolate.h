// Checked arguments and results of interpolation and its two adjoints, for every device.
#pragma once

#include "indexed.h"

namespace pk {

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

}  // namespace pk
