// A site that compares in two steps and loads in one. It needs no bounding box, and so no sync.
#pragma once

#include "../runtime/device.cuh"
#include "site.h"

namespace pk::gpu {

struct alignas(16) WideKey {
  int64_t batch_and_x;
  int64_t y_and_z;

  PK_DEVICE static WideKey of(int32_t batch, int32_t x, int32_t y, int32_t z) {
    return {joined(batch, x), joined(y, z)};
  }

  PK_DEVICE static WideKey of(const Site& site) { return of(site.at[0], site.at[1], site.at[2], site.at[3]); }

  PK_DEVICE bool operator==(const WideKey& other) const {
    return (batch_and_x == other.batch_and_x) & (y_and_z == other.y_and_z);
  }

  PK_DEVICE bool operator<(const WideKey& other) const {
    return (batch_and_x < other.batch_and_x) |
           ((batch_and_x == other.batch_and_x) & (y_and_z < other.y_and_z));
  }

 private:
  PK_DEVICE static int64_t joined(int32_t high, int32_t low) {
    return int64_t{high} << 32 | (static_cast<uint32_t>(low) ^ 0x80000000);
  }
};

}  // namespace pk::gpu
