// The arithmetic that every device must round alike.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define PK_HOST_DEVICE __host__ __device__
#else
#define PK_HOST_DEVICE
#endif

namespace pk {

PK_HOST_DEVICE constexpr int64_t ceil_divide(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

PK_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_divide(value, step) * step;
}

// The build turns contraction off on both devices, so each step is rounded.
template <class T>
PK_HOST_DEVICE inline T squared_distance(const T* a, const T* b) {
  const T dx = a[0] - b[0];
  const T dy = a[1] - b[1];
  const T dz = a[2] - b[2];
  return (dx * dx + dy * dy) + dz * dz;
}

template <class T>
PK_HOST_DEVICE inline bool is_finite(const T* point, int64_t dims = 3) {
  T poison = 0;  // x - x is zero unless x is infinite or NaN
  for (int64_t axis = 0; axis < dims; ++axis) {
    poison += point[axis] - point[axis];
  }
  return poison == 0;
}

}  // namespace pk
