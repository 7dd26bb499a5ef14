// Orders a cloud along a Hilbert curve, so that neighbours in memory are neighbours in space.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>

#include "../runtime/memory.h"
#include "../runtime/parallel.h"
#include "../runtime/sort.h"
#include "cell_sort.h"

PK_ISA_BEGIN

// The finite points of a cloud, to be ordered by either `sort` or `split`. In both, a crowded cell is sorted
// again inside its own box: outliers and tight clusters cost another pass, not the order's quality.
// Sorts are stable, so coincident points stay in ascending id.
template <class T>
class Curve {
 public:
  Curve(const T* xyz, int64_t rows)
      : storage_(rows), scratch_(rows * (sizeof(Point<T>) + 2 * sizeof(uint64_t))), points_(storage_.get()) {
    moved_ = reinterpret_cast<Point<T>*>(scratch_.get());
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
  void sort(int64_t fine_enough) {
    CellSort<T>(points_, moved_, reinterpret_cast<int32_t*>(keys_), fine_enough).sort(0, size_, points_);
    scratch_ = {};
  }

  // For building a tree from the top: cuts a stretch where the curve crosses the coarsest cell wall.
  // `coded` says whether the stretch is already encoded and sorted. Afterwards both halves are.
  int64_t split(int64_t begin, int64_t end, bool coded) {
    if (!coded || code(begin) == code(end - 1)) {
      if (!encode_and_sort(begin, end)) {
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
  uint64_t code(int64_t at) const { return keys_[at] >> 32; }

  // Returns whether the points could be told apart.
  bool encode_and_sort(int64_t begin, int64_t end) {
    Point<T>* points = &points_[begin];
    uint64_t* keys = &keys_[begin];
    const int64_t count = end - begin;
    // A surface fills about 4^levels cells, and four points to a cell will do.
    const int levels = std::min(10, static_cast<int>(std::bit_width(uint64_t(count / 4))) / 2 + 1);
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
    const Grid<T> grid(points, count, levels);
    if (!grid.has_extent()) {
      std::fill_n(keys, count, 0);
      return false;
    }
    parallel_ranges(count, grain_for(4), [&](int64_t first, int64_t last) {
      for (int64_t base = first; base < last; base += kCellsAtOnce) {
        const int64_t lanes = min<int64_t>(kCellsAtOnce, last - base);
        Vec<int32_t> cell[3];
        grid.locate(points + base, lanes, cell);
        const Vec<int32_t> codes = hilbert_codes(cell, levels);
        const Vec<int32_t> positions = lane_numbers<int32_t>() + int32_t(base);
        const Vec<int32_t> halves[2] = {shuffle<Alternate<0>>(positions, codes),
                                        shuffle<Alternate<1>>(positions, codes)};
        if (lanes == kCellsAtOnce) {
          std::memcpy(keys + base, halves, sizeof halves);
        } else {
          std::memcpy(keys + base, halves, lanes * sizeof(uint64_t));
        }
      }
    });
    return true;
  }

  Buffer<Point<T>> storage_;
  // In one allocation: glibc then keeps it for the next call, rather than faulting it in again.
  Buffer<std::byte> scratch_;
  Point<T>* points_;
  Point<T>* moved_;
  uint64_t* keys_;  // high half: the code; low half: the point's position before the sort
  uint64_t* spare_keys_;
  int64_t size_;
};

PK_ISA_END
