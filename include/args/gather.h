// Checked arguments and results of gathering, for every device.
#pragma once

#include "indexed.h"

namespace pk {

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

}  // namespace pk
