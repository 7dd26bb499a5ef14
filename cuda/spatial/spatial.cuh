// Points, boxes, and the key by which sampling and searching rank them.
#pragma once

#include "../runtime/warp.cuh"

namespace pk::gpu {

inline constexpr uint32_t kNoRow = UINT32_MAX;

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// Orders by `major`, then by row. Distances are never negative, so their bits sort as they do.
template <class T>
struct alignas(2 * sizeof(T)) Key {
  Bits<T> row;
  Bits<T> major;

  PK_DEVICE static Key none() { return {kNoRow, ~Bits<T>{0}}; }
  PK_DEVICE bool exists() const { return row != kNoRow; }

  PK_DEVICE bool operator<(const Key& other) const {
    if constexpr (sizeof(T) == 4) {
      return (uint64_t{major} << 32 | row) < (uint64_t{other.major} << 32 | other.row);
    } else {
      return major < other.major || (major == other.major && row < other.row);
    }
  }
};

template <class T>
PK_DEVICE Key<T> warp_min(Key<T> key) {
  const Bits<T> major = warp_min(key.major);
  return {warp_min(key.major == major ? static_cast<uint32_t>(key.row) : kNoRow), major};
}

// A non-finite point is stored as NaN, which joins no box and passes no test of distance.
template <class T>
struct alignas(16) Point {
  T at[3];
  Bits<T> row;
};

// An axis-aligned bounding box.
template <class T>
struct Aabb {
  T lo[3];
  T hi[3];

  PK_DEVICE static Aabb empty() {
    constexpr T kFar = kInfinity<T>;
    return {{kFar, kFar, kFar}, {-kFar, -kFar, -kFar}};
  }

  PK_DEVICE Aabb with(const T* other_lo, const T* other_hi) const {
    Aabb joined;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      joined.lo[axis] = fmin(lo[axis], other_lo[axis]);
      joined.hi[axis] = fmax(hi[axis], other_hi[axis]);
    }
    return joined;
  }

  PK_DEVICE Aabb across_warp() const {
    return warp_reduce(*this, [](const Aabb& a, const Aabb& b) { return a.with(b.lo, b.hi); });
  }

  // Rounding is monotonic, so this never exceeds the rounded distance to a point inside.
  PK_DEVICE T squared_distance_to(const T* point) const {
    T nearest[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      nearest[axis] = fmin(fmax(point[axis], lo[axis]), hi[axis]);
    }
    return squared_distance(point, nearest);
  }
};

}  // namespace pk::gpu
