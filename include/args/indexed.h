// The arguments that gathering and interpolation share.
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

}  // namespace pk
