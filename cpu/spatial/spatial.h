// Points and their bounding boxes, laid out for vector loads.
#pragma once

#include <limits>

#include "../runtime/simd.h"
#include "geometry.h"

PK_ISA_BEGIN

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
struct Point {
  T at[3];
  IntLike<T> id;
};

template <class T>
PK_INLINE const T* lanes_of(const Point<T>* points) {
  return reinterpret_cast<const T*>(points);
}

// An axis-aligned bounding box.
template <class T>
struct Aabb {
  T lo[3] = {kInfinity<T>, kInfinity<T>, kInfinity<T>};
  T hi[3] = {-kInfinity<T>, -kInfinity<T>, -kInfinity<T>};

  // A point is four lanes, so whole vectors of them need no shuffling. The ids' lanes are dropped at the end.
  static Aabb around(const Point<T>* begin, const Point<T>* end) {
    constexpr int kPoints = 4;
    constexpr int kVectors = 4 * kPoints / kLanes<T>;
    Aabb box;
    if (end - begin >= 2 * kPoints) {
      Vec<T> lo[kVectors];
      Vec<T> hi[kVectors];
      PK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        lo[v] = load(lanes_of(end - kPoints) + v * kLanes<T>);
        hi[v] = lo[v];
      }
      for (; end - begin > kPoints; begin += kPoints) {
        PK_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vec<T> lanes = load(lanes_of(begin) + v * kLanes<T>);
          lo[v] = min(lo[v], lanes);
          hi[v] = max(hi[v], lanes);
        }
      }
      T lows[kPoints][4];
      T highs[kPoints][4];
      std::memcpy(lows, lo, sizeof lo);
      std::memcpy(highs, hi, sizeof hi);
      PK_UNROLL
      for (int point = 0; point < kPoints; ++point) {
        box.include(lows[point], highs[point]);
      }
      return box;
    }
    for (; begin != end; ++begin) {
      box.include(begin->at, begin->at);
    }
    return box;
  }

  void include(const T* other_lo, const T* other_hi) {
    for (int axis = 0; axis < 3; ++axis) {
      lo[axis] = min(lo[axis], other_lo[axis]);
      hi[axis] = max(hi[axis], other_hi[axis]);
    }
  }
};

// One position per lane.
template <class T>
struct Points {
  Vec<T> x;
  Vec<T> y;
  Vec<T> z;

  PK_INLINE static Points splat(const T* at) {
    return {PK_ISA::splat(at[0]), PK_ISA::splat(at[1]), PK_ISA::splat(at[2])};
  }

  PK_INLINE static Points load(const T* planes, int64_t pitch) {
    return {PK_ISA::load(planes), PK_ISA::load(planes + pitch), PK_ISA::load(planes + 2 * pitch)};
  }

  // Transposes a vector's worth of points.
  PK_INLINE static Points load(const Point<T>* points) {
    Vec<T> rows[4];
    PK_UNROLL
    for (int v = 0; v < 4; ++v) {
      rows[v] = PK_ISA::load(lanes_of(points) + v * kLanes<T>);
    }
    const Vec<T> xz[2] = {shuffle<EveryOther<0>>(rows[0], rows[1]), shuffle<EveryOther<0>>(rows[2], rows[3])};
    const Vec<T> yi[2] = {shuffle<EveryOther<1>>(rows[0], rows[1]), shuffle<EveryOther<1>>(rows[2], rows[3])};
    return {shuffle<EveryOther<0>>(xz[0], xz[1]), shuffle<EveryOther<0>>(yi[0], yi[1]),
            shuffle<EveryOther<1>>(xz[0], xz[1])};
  }

  PK_INLINE void store(T* planes, int64_t pitch) const {
    PK_ISA::store(planes, x);
    PK_ISA::store(planes + pitch, y);
    PK_ISA::store(planes + 2 * pitch, z);
  }

  PK_INLINE Vec<T> squared_norm() const { return (x * x + y * y) + z * z; }

  PK_INLINE Vec<T> distance_to(const Points& other) const {
    return Points{x - other.x, y - other.y, z - other.z}.squared_norm();
  }

  // Rounding is monotonic, so this never exceeds the rounded distance to a point inside the box.
  PK_INLINE Vec<T> distance_to(const Points& lo, const Points& hi) const {
    return distance_to({min(max(x, lo.x), hi.x), min(max(y, lo.y), hi.y), min(max(z, lo.z), hi.z)});
  }
};

PK_ISA_END
