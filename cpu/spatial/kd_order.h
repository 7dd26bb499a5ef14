// Orders points of any dimension by halving them, again and again, across their widest axis.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "../runtime/memory.h"
#include "../runtime/parallel.h"
#include "spatial.h"

PK_ISA_BEGIN

template <class T>
PK_OUT_OF_LINE std::vector<int32_t> finite_rows(const T* points, int64_t rows, int64_t dims) {
  std::vector<int32_t> finite;
  finite.reserve(rows);
  for (int32_t row = 0; row < rows; ++row) {
    if (is_finite(points + row * dims, dims)) {
      finite.push_back(row);
    }
  }
  return finite;
}

// The finite points of a cloud. Cuts fall on multiples of `run`, so each such run of points is compact.
template <class T>
class KdOrder {
 public:
  PK_OUT_OF_LINE KdOrder(const T* points, int64_t rows, int64_t dims, int64_t run)
      : points_(points), dims_(dims), run_(run) {
    for (const int32_t row : finite_rows(points, rows, dims)) {
      entries_.emplace_back(0, row);
    }
    // The first cuts go a level at a time, until each thread has several stretches to finish alone.
    std::vector<int64_t> cuts = {0, size()};
    while (std::ssize(cuts) <= 4 * available_threads() && cuts[1] > kPointsPerTask) {
      std::vector<int64_t> finer(2 * cuts.size() - 1, size());
      parallel_tasks(cuts.size() - 1, [&](int64_t at) {
        finer[2 * at] = cuts[at];
        finer[2 * at + 1] = halve(cuts[at], cuts[at + 1]);
      });
      cuts = std::move(finer);
    }
    parallel_tasks(cuts.size() - 1, [&](int64_t at) { refine(cuts[at], cuts[at + 1]); });
  }

  int64_t size() const { return entries_.size(); }
  int32_t id(int64_t position) const { return entries_[position].second; }
  const T* point(int64_t position) const { return points_ + id(position) * dims_; }

  // Where a stretch that is longer than a run was cut.
  int64_t middle(int64_t begin, int64_t end) const {
    return begin + ceil_divide(end - begin, run_) / 2 * run_;
  }

 private:
  static constexpr int64_t kPointsPerTask = 2048;
  static constexpr int64_t kSamples = 32;  // of a stretch's points, to find its widest axis

  void refine(int64_t begin, int64_t end) {
    if (end - begin > run_) {
      const int64_t cut = halve(begin, end);
      refine(begin, cut);
      refine(cut, end);
    }
  }

  // Equal coordinates go by id, so that coincident points stay in ascending order.
  int64_t halve(int64_t begin, int64_t end) {
    const int64_t axis = widest_axis(begin, end);
    for (int64_t at = begin; at < end; ++at) {
      entries_[at].first = point(at)[axis];
    }
    const int64_t cut = middle(begin, end);
    std::nth_element(entries_.begin() + begin, entries_.begin() + cut, entries_.begin() + end);
    return cut;
  }

  int64_t widest_axis(int64_t begin, int64_t end) const {
    const int64_t step = ceil_divide(end - begin, kSamples);
    int64_t widest = 0;
    T greatest = 0;
    for (int64_t axis = 0; axis < dims_; ++axis) {
      T lo = kInfinity<T>;
      T hi = -kInfinity<T>;
      for (int64_t at = begin; at < end; at += step) {
        lo = min(lo, point(at)[axis]);
        hi = max(hi, point(at)[axis]);
      }
      if (hi - lo > greatest) {
        greatest = hi - lo;
        widest = axis;
      }
    }
    return widest;
  }

  const T* points_;
  int64_t dims_;
  int64_t run_;
  std::vector<std::pair<T, int32_t>> entries_;  // the coordinate that a point was last cut by, and its id
};

PK_ISA_END
