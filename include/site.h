// Voxel sites, their bounding boxes and the keys that order them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "check.h"
#include "host_device.h"

namespace pk {

// One row of a coordinate tensor: batch, x, y, z.
struct Site {
  int32_t at[4];

  PK_HOST_DEVICE bool operator==(const Site& other) const {
    const int32_t differing_bits =
        (at[0] ^ other.at[0]) | (at[1] ^ other.at[1]) | (at[2] ^ other.at[2]) | (at[3] ^ other.at[3]);
    return differing_bits == 0;
  }
};

struct SiteBox {
  Site lo = {{INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX}};
  Site hi = {{INT32_MIN, INT32_MIN, INT32_MIN, INT32_MIN}};

  static SiteBox around(const std::vector<SiteBox>& parts) {
    SiteBox whole;
    for (const SiteBox& part : parts) {
      if (part.extent(0) == 0) {
        continue;
      }
      whole.include(part.lo);
      whole.include(part.hi);
    }
    return whole;
  }

  PK_HOST_DEVICE void include(const Site& site) {
    for (int column = 0; column < 4; ++column) {
      lo.at[column] = site.at[column] < lo.at[column] ? site.at[column] : lo.at[column];
      hi.at[column] = site.at[column] > hi.at[column] ? site.at[column] : hi.at[column];
    }
  }

  PK_HOST_DEVICE int64_t extent(int column) const {
    return lo.at[column] > hi.at[column] ? 0 : int64_t{hi.at[column]} - lo.at[column] + 1;
  }

  PK_HOST_DEVICE bool spans(int column, int64_t value) const {
    return (lo.at[column] <= value) & (value <= hi.at[column]);
  }

  // Numbers the box's cells in (batch, x, y, z) order. Outside the box the result wraps and means nothing.
  PK_HOST_DEVICE uint64_t key(int64_t batch, int64_t x, int64_t y, int64_t z) const {
    uint64_t cell = batch - lo.at[0];
    cell = cell * extent(1) + (x - lo.at[1]);
    cell = cell * extent(2) + (y - lo.at[2]);
    return cell * extent(3) + (z - lo.at[3]);
  }

  PK_HOST_DEVICE uint64_t key(const Site& site) const {
    return key(site.at[0], site.at[1], site.at[2], site.at[3]);
  }

  // Refuses what a sparse tensor cannot hold.
  void validate(const char* op) const {
    require(lo.at[0] >= 0, op, "coords must have batch ids of at least 0, got ", lo.at[0]);
    int64_t room = (int64_t{1} << 62) - 1;  // divided by each extent, since their product could overflow
    for (int column = 0; column < 4; ++column) {
      room /= std::max<int64_t>(1, extent(column));
    }
    require(room > 0, op, "coords must fit a box of under 2^62 cells, got ", extent(0), " x ", extent(1),
            " x ", extent(2), " x ", extent(3));
  }
};

}  // namespace pk
