// Orders a cloud along a Hilbert curve, so that neighbours in memory are neighbours in space.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "memory.h"
#include "parallel.h"
#include "sort.h"
#include "spatial.h"

PK_ISA_BEGIN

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

// The finite points of a cloud. A code has only 10 bits an axis, so a stretch that shares one is sorted again
// inside its own box: outliers and tight clusters cost another pass, not the order's quality.
// Sorts are stable, so coincident points stay in ascending id.
template <class T>
class Curve {
 public:
  // One allocation holds everything: glibc then keeps it for the next call, rather than faulting it in again.
  Curve(const T* xyz, int64_t rows) : storage_(rows * (2 * sizeof(Point<T>) + 2 * sizeof(uint64_t))) {
    points_ = reinterpret_cast<Point<T>*>(storage_.get());
    moved_ = points_ + rows;
    keys_ = reinterpret_cast<uint64_t*>(moved_ + rows);
    spare_keys_ = keys_ + rows;
    std::atomic<bool> all_finite = true;
    parallel_ranges(rows, grain_for(2), [&, points = points_](int64_t begin, int64_t end) {
      bool finite = true;
      for (int64_t row = begin; row < end; ++row) {
        const T* at = xyz + 3 * row;
        points[row] = {{at[0], at[1], at[2]}, static_cast<IntLike<T>>(row)};
        finite &= is_finite(at);
      }
      if (!finite) {
        all_finite = false;
      }
    });
    size_ = all_finite ? rows : 0;
    for (int64_t row = size_; row < rows; ++row) {
      if (is_finite(points_[row].at)) {
        points_[size_] = points_[row];
        ++size_;
      }
    }
  }

  int64_t size() const { return size_; }
  const Point<T>* points() const { return points_; }

  // Orders the whole cloud, down to stretches of `fine_enough` points.
  void sort(int64_t fine_enough) { refine(0, size_, fine_enough); }

  // For building a tree from the top: cuts a stretch where the curve crosses the coarsest cell wall.
  // `coded` says whether the stretch is already encoded and sorted. Afterwards both halves are.
  int64_t split(int64_t begin, int64_t end, bool coded) {
    if (!coded || code(begin) == code(end - 1)) {
      if (!encode_and_sort(begin, end, /*per_cell=*/1)) {
        return (begin + end) / 2;
      }
    }
    const uint64_t wall = std::bit_floor(keys_[begin] ^ keys_[end - 1]);
    int64_t last_before = begin;
    for (int64_t span = end - begin; span > 1; span -= span / 2) {
      last_before += keys_[last_before + span / 2] & wall ? 0 : span / 2;
    }
    return last_before + 1;
  }

 private:
  static constexpr int kCodesAtOnce = kLanes<int32_t>;

  uint64_t code(int64_t at) const { return keys_[at] >> 32; }

  void refine(int64_t begin, int64_t end, int64_t fine_enough) {
    if (end - begin <= fine_enough || !encode_and_sort(begin, end, /*per_cell=*/fine_enough / 2)) {
      return;
    }
    std::vector<std::pair<int64_t, int64_t>> crowded;
    for (int64_t first = begin; first + fine_enough < end;) {
      // A run of equal codes that is too long either holds both `first` and `last`, or starts after the last
      // change of code between them.
      int64_t last = first + fine_enough;
      if (code(first) == code(last)) {
        while (last < end && code(last) == code(first)) {
          ++last;
        }
        crowded.emplace_back(first, last);
      } else {
        while (code(last - 1) == code(last)) {
          --last;
        }
      }
      first = last;
    }
    const int64_t grain = grain_for(4 * (end - begin) / (1 + crowded.size()));
    parallel_ranges(crowded.size(), grain, [&](int64_t first, int64_t last) {
      for (int64_t at = first; at < last; ++at) {
        refine(crowded[at].first, crowded[at].second, fine_enough);
      }
    });
  }

  // Cuts cells of about `per_cell` points. Returns whether the points could be told apart.
  bool encode_and_sort(int64_t begin, int64_t end, int64_t per_cell) {
    Point<T>* points = &points_[begin];
    uint64_t* keys = &keys_[begin];
    const int64_t count = end - begin;
    // A surface fills about 4^levels cells.
    const int levels = std::min(10, static_cast<int>(std::bit_width(uint64_t(count / per_cell))) / 2 + 1);
    if (!encode(points, count, levels, keys)) {
      return false;
    }

    const uint64_t* sorted = radix_sort(keys, spare_keys_ + begin, count, 32, 32 + 3 * levels);
    parallel_ranges(count, grain_for(2), [=, moved = moved_ + begin](int64_t first, int64_t last) {
      for (int64_t at = first; at < last; ++at) {
        const uint64_t key = sorted[at];
        keys[at] = key;
        moved[at] = points[static_cast<uint32_t>(key)];
      }
    });
    if (count == size_) {
      std::swap(points_, moved_);
    } else {
      std::copy_n(moved_ + begin, count, points);
    }
    return true;
  }

  static bool encode(const Point<T>* points, int64_t count, int levels, uint64_t* keys) {
    // Positions are halved, so that no difference overflows.
    const Aabb<T> box = Aabb<T>::around(points, points + count);
    T side = 0;
    for (int axis = 0; axis < 3; ++axis) {
      side = max(side, box.hi[axis] / 2 - box.lo[axis] / 2);
    }
    const T scale = (1 << levels) / side;
    if (!(0 < scale && scale < kInfinity<T>)) {
      std::fill_n(keys, count, 0);
      return false;
    }
    parallel_ranges(count, grain_for(4), [&](int64_t first, int64_t last) {
      for (int64_t base = first; base < last; base += kCodesAtOnce) {
        if (base + kCodesAtOnce <= last) {
          encode_vector(points + base, base, box.lo, scale, levels, keys + base);
          continue;
        }
        Point<T> padded[kCodesAtOnce];
        uint64_t padded_keys[kCodesAtOnce];
        for (int at = 0; at < kCodesAtOnce; ++at) {
          padded[at] = points[min(base + at, last - 1)];
        }
        encode_vector(padded, base, box.lo, scale, levels, padded_keys);
        std::copy_n(padded_keys, last - base, keys + base);
      }
    });
    return true;
  }

  PK_INLINE static void encode_vector(const Point<T>* points, int64_t position, const T* lo, T scale,
                                      int levels, uint64_t* keys) {
    T planes[3][kCodesAtOnce];
    PK_UNROLL
    for (int at = 0; at < kCodesAtOnce; at += kLanes<T>) {
      Points<T>::load(points + at).store(&planes[0][at], kCodesAtOnce);
    }
    Vec<int32_t> cell[3];
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      Vec<T, kCodesAtOnce> along;
      std::memcpy(&along, planes[axis], sizeof along);
      cell[axis] = min(__builtin_convertvector((along / 2 - lo[axis] / 2) * scale, Vec<int32_t>),
                       splat<int32_t>((1 << levels) - 1));
    }
    const Vec<int32_t> codes = hilbert_codes(cell, levels);
    const Vec<int32_t> positions = lane_numbers<int32_t>() + int32_t(position);
    store(keys, Vec<uint64_t>(shuffle<Alternate<0>>(positions, codes)));
    store(keys + kCodesAtOnce / 2, Vec<uint64_t>(shuffle<Alternate<1>>(positions, codes)));
  }

  Buffer<std::byte> storage_;
  Point<T>* points_;
  Point<T>* moved_;
  uint64_t* keys_;  // high half: the code; low half: the point's position before the sort
  uint64_t* spare_keys_;
  int64_t size_;
};

PK_ISA_END
