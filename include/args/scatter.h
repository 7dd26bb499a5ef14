// Checked arguments and results of scatter, for every device.
#pragma once

#include "tensor.h"

namespace pk {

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
  View<const int64_t> index;
  View<T> out;
  View<int64_t> arg_or_count;  // what backward needs: each extreme's row (-1 if none), or how many rows met
};

}  // namespace pk
