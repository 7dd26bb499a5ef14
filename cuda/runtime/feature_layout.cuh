// Where a row of features lies, in either layout.
#pragma once

#include "device.cuh"

namespace pk::gpu {

// Addresses dense [B,C,rows] or packed [rows,C] features.
struct FeatureLayout {
  FeatureLayout(bool dense, int64_t rows, int64_t channels)
      : rows(rows),
        cloud_pitch(rows * channels),
        row_pitch(dense ? 1 : channels),
        channel_pitch(dense ? rows : 1),
        dense(dense) {}

  // Items are the rows of all clouds, one cloud after another.
  PK_DEVICE int64_t cloud_of(int64_t item) const { return dense ? item / rows : 0; }
  PK_DEVICE int64_t start(int64_t cloud, int64_t row) const { return cloud * cloud_pitch + row * row_pitch; }
  PK_DEVICE int64_t start_of_item(int64_t cloud, int64_t item) const {
    return start(cloud, item - cloud * rows);
  }

  int64_t rows;
  int64_t cloud_pitch;
  int64_t row_pitch;
  int64_t channel_pitch;
  bool dense;
};

}  // namespace pk::gpu
