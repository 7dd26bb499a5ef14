// Integer division that rounds up or down.
#pragma once

#include <cstdint>

#include "host_device.h"

namespace pk {

PK_HOST_DEVICE constexpr int64_t ceil_divide(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

PK_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_divide(value, step) * step;
}

PK_HOST_DEVICE inline int64_t floor_divide(int64_t value, int64_t positive_divisor) {
  return value / positive_divisor - (value % positive_divisor < 0);
}

}  // namespace pk
