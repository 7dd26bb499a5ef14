// Orders a cloud along a Hilbert curve, so that neighbours in memory are neighbours in space.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>

#include "geometry.h"
#include "memory.h"
#include "parallel.h"
#include "simd.h"
#include "sort.h"

PK_ISA_BEGIN

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
struct Point {
  T at[3];
  IntLike<T> id;
};

template <class T>
struct Box {
  T lo[3] = {kInfinity<T>, kInfinity<T>, kInfinity<T>};
  T hi[3] = {-kInfinity<T>, -kInfinity<T>, -kInfinity<T>};

  static Box around(const Point<T>* begin, const Point<T>* end) {
    Box box;
    for (; begin != end; ++begin) box.include(begin->at, begin->at);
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
  Vec<T> x, y, z;

  PK_INLINE static Points splat(const T* at) {
    return {PK_ISA::splat(at[0]), PK_ISA::splat(at[1]), PK_ISA::splat(at[2])};
  }

  PK_INLINE static Points load(const T* planes, int64_t pitch) {
    return {PK_ISA::load(planes), PK_ISA::load(planes + pitch), PK_ISA::load(planes + 2 * pitch)};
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

// The position of cells along the curve, by Skilling's transform ("Programming the Hilbert curve", 2004).
PK_INLINE Vec<int32_t> hilbert_codes(Vec<int32_t> (&cell)[3], int levels) {
  for (int32_t bit = 1 << (levels - 1); bit > 1; bit >>= 1) {
    PK_UNROLL for (int axis = 0; axis < 3; ++axis) {
      const Vec<int32_t> below = splat(bit - 1), reflect = (cell[axis] & bit) != 0;
      const Vec<int32_t> exchange = (cell[0] ^ cell[axis]) & below & ~reflect;
      cell[0] ^= (below & reflect) | exchange;
      if (axis > 0) cell[axis] ^= exchange;
    }
  }
  Vec<int32_t> code = {};
  PK_UNROLL for (Vec<int32_t> spread : cell) {
    spread = (spread | spread << 16) & 0x030000ff;
    spread = (spread | spread << 8) & 0x0300f00f;
    spread = (spread | spread << 4) & 0x030c30c3;
    code = code << 1 | ((spread | spread << 2) & 0x09249249);
  }
  PK_UNROLL for (int shift = 1; shift < 32; shift *= 2) code ^= code >> shift;  // undoes the Gray code
  return code;
}

// The finite points of a cloud. A code has only 10 bits an axis, so a stretch that shares one is sorted again
// inside its own box: outliers and tight clusters cost another pass, not the order's quality.
// Sorts are stable, so coincident points stay in ascending id.
template <class T>
class Curve {
 public:
  Curve(const T* xyz, int64_t rows) : points_(rows), keys_(rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const T* at = xyz + 3 * row;
      points_[size_] = {{at[0], at[1], at[2]}, static_cast<IntLike<T>>(row)};
      size_ += is_finite(at);
    }
  }

  int64_t size() const { return size_; }
  const Point<T>* points() const { return points_.get(); }

  // Orders the whole cloud, down to stretches of `fine_enough` points.
  void sort(int64_t fine_enough) { refine(0, size_, fine_enough); }

  // For building a tree from the top: cuts a stretch where the curve crosses the coarsest cell wall.
  // `coded` says whether the stretch has codes yet; each half does.
  int64_t split(int64_t begin, int64_t end, bool coded) {
    if (!coded || code(begin) == code(end - 1)) {
      if (!encode_and_sort(begin, end)) return (begin + end) / 2;
    }
    const uint64_t wall = std::bit_floor(keys_[begin] ^ keys_[end - 1]);
    int64_t last_before = begin;
    for (int64_t span = end - begin; span > 1; span -= span / 2) {
      last_before += keys_[last_before + span / 2] & wall ? 0 : span / 2;
    }
    return last_before + 1;
  }

 private:
  uint64_t code(int64_t at) const { return keys_[at] >> 32; }

  void refine(int64_t begin, int64_t end, int64_t fine_enough) {
    if (end - begin <= fine_enough || !encode_and_sort(begin, end)) return;
    for (int64_t first = begin; first + fine_enough < end;) {
      int64_t last = first + 1;
      if (code(first) == code(first + fine_enough)) {
        while (last < end && code(last) == code(first)) ++last;
        refine(first, last, fine_enough);
      }
      first = last;
    }
  }

  // Returns whether the points could be told apart.
  bool encode_and_sort(int64_t begin, int64_t end) {
    Point<T>* points = &points_[begin];
    uint64_t* keys = &keys_[begin];
    const int64_t count = end - begin;
    // A surface fills about 4^levels cells.
    const int levels = std::min(10, static_cast<int>(std::bit_width(uint64_t(count))) / 2 + 1);
    if (!encode(points, count, levels, keys)) return false;

    const Buffer<uint64_t> spare(count);
    const uint64_t* sorted = radix_sort(keys, spare.get(), count, 32, 32 + 3 * levels);
    Buffer<Point<T>> moved(count);
    parallel_ranges(count, grain_for(2), [&](int64_t first, int64_t last) {
      for (int64_t at = first; at < last; ++at)
        moved[at] = points[static_cast<uint32_t>(keys[at] = sorted[at])];
    });
    if (count == size_) {
      points_ = std::move(moved);
    } else {
      std::copy_n(moved.get(), count, points);
    }
    return true;
  }

  static bool encode(const Point<T>* points, int64_t count, int levels, uint64_t* keys) {
    // Positions are halved, so that no difference overflows.
    const Box<T> box = Box<T>::around(points, points + count);
    T side = 0;
    for (int axis = 0; axis < 3; ++axis) side = max(side, box.hi[axis] / 2 - box.lo[axis] / 2);
    const T last_cell = (1 << levels) - 1, scale = (last_cell + 1) / side;
    if (!(0 < scale && scale < kInfinity<T>)) {
      std::fill_n(keys, count, 0);
      return false;
    }
    parallel_ranges(count, grain_for(4), [&](int64_t first, int64_t last) {
      constexpr int kWidth = kLanes<int32_t>;
      for (int64_t base = first; base < last; base += kWidth) {
        const int used = static_cast<int>(min<int64_t>(kWidth, last - base));
        int32_t cells[3][kWidth] = {};
        for (int lane = 0; lane < used; ++lane) {
          for (int axis = 0; axis < 3; ++axis) {
            const T cell = (points[base + lane].at[axis] / 2 - box.lo[axis] / 2) * scale;
            cells[axis][lane] = static_cast<int32_t>(min(cell, last_cell));
          }
        }
        Vec<int32_t> cell[3] = {load(cells[0]), load(cells[1]), load(cells[2])};
        const Vec<int32_t> codes = hilbert_codes(cell, levels);
        for (int lane = 0; lane < used; ++lane)
          keys[base + lane] = uint64_t(codes[lane]) << 32 | (base + lane);
      }
    });
    return true;
  }

  Buffer<Point<T>> points_;
  Buffer<uint64_t> keys_;  // the code, above the point's position before the sort
  int64_t size_ = 0;
};

PK_ISA_END
