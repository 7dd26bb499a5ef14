// The arithmetic that every device must round alike.
#pragma once

#include <cmath>
#include <cstdint>

#include "host_device.h"

namespace pk {

// The build turns contraction off on both devices, so each step is rounded.
template <class T>
PK_HOST_DEVICE inline T squared_distance(const T* a, const T* b) {
  const T dx = a[0] - b[0];
  const T dy = a[1] - b[1];
  const T dz = a[2] - b[2];
  return (dx * dx + dy * dy) + dz * dz;
}

// In any dimension, axis after axis. `sum` is that of any axes that came before.
template <class T>
PK_HOST_DEVICE inline T squared_distance(const T* a, const T* b, int64_t dims, T sum = 0) {
  for (int64_t axis = 0; axis < dims; ++axis) {
    const T step = a[axis] - b[axis];
    sum += step * step;
  }
  return sum;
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
