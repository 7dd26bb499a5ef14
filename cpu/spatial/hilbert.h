// A cubic grid over some points, and the Hilbert curve through its cells.
#pragma once

#include "spatial.h"

PK_ISA_BEGIN

inline constexpr int kCellsAtOnce = kLanes<int32_t>;

// The position of cells along the curve, by Skilling's transform ("Programming the Hilbert curve", 2004).
PK_INLINE Vec<int32_t> hilbert_codes(Vec<int32_t> (&cell)[3], int levels) {
  for (int32_t bit = 1 << (levels - 1); bit > 1; bit >>= 1) {
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const Vec<int32_t> below = splat(bit - 1);
      const Vec<int32_t> reflect = (cell[axis] & bit) != 0;
      const Vec<int32_t> exchange = (cell[0] ^ cell[axis]) & below & ~reflect;
      cell[0] ^= (below & reflect) | exchange;
      if (axis > 0) {
        cell[axis] ^= exchange;
      }
    }
  }
  Vec<int32_t> code = {};
  PK_UNROLL
  for (Vec<int32_t> spread : cell) {
    spread = (spread | spread << 16) & 0x030000ff;
    spread = (spread | spread << 8) & 0x0300f00f;
    spread = (spread | spread << 4) & 0x030c30c3;
    code = code << 1 | ((spread | spread << 2) & 0x09249249);
  }
  PK_UNROLL
  for (int shift = 1; shift < 32; shift *= 2) {
    code ^= code >> shift;  // undoes the Gray code
  }
  return code;
}

// It has 2^levels cells along the longest side of the points' box.
template <class T>
class Grid {
 public:
  Grid(const Point<T>* points, int64_t count, int levels)
      : box_(Aabb<T>::around(points, points + count)), last_cell_((1 << levels) - 1) {
    // Positions are halved, so that no difference overflows.
    T side = 0;
    for (int axis = 0; axis < 3; ++axis) {
      side = max(side, box_.hi[axis] / 2 - box_.lo[axis] / 2);
    }
    scale_ = (1 << levels) / side;
  }

  bool has_extent() const { return 0 < scale_ && scale_ < kInfinity<T>; }

  // The cells of up to kCellsAtOnce points, axis by axis.
  PK_INLINE void locate(const Point<T>* points, int64_t count, Vec<int32_t> (&cell)[3]) const {
    Point<T> padded[kCellsAtOnce];
    if (count < kCellsAtOnce) [[unlikely]] {
      for (int at = 0; at < kCellsAtOnce; ++at) {
        padded[at] = points[min<int64_t>(at, count - 1)];
      }
      points = padded;
    }
    T planes[3][kCellsAtOnce];
    PK_UNROLL
    for (int at = 0; at < kCellsAtOnce; at += kLanes<T>) {
      Points<T>::load(points + at).store(&planes[0][at], kCellsAtOnce);
    }
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      Vec<T, kCellsAtOnce> along;
      std::memcpy(&along, planes[axis], sizeof along);
      const auto scaled = (along / 2 - box_.lo[axis] / 2) * scale_;
      cell[axis] = min(__builtin_convertvector(scaled, Vec<int32_t>), splat(last_cell_));
    }
  }

 private:
  Aabb<T> box_;
  int32_t last_cell_;
  T scale_;
};

PK_ISA_END
