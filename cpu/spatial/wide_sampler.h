// Exact farthest point sampling in any dimension.
//
// Points lie in k-d order, in leaves that each record their box and their farthest point. A pick measures its
// distance to every box, a vector at a time, and updates only the leaves that it could change.
#pragma once

#include "kd_order.h"

PK_ISA_BEGIN

template <class T>
class WideSampler {
 public:
  WideSampler(const T* points, int64_t rows, int64_t dims)
      : order_(points, rows, dims, kLeafSize),
        dims_(dims),
        leaves_(ceil_divide(order_.size(), kLeafSize)),
        pitch_(round_up(leaves_, kLanes<T>)),
        planes_(leaves_ * dims * kLeafSize),
        distances_(leaves_ * kLeafSize, kSpent),
        lo_(dims * pitch_, kInfinity<T>),
        hi_(dims * pitch_, -kInfinity<T>),
        largest_(pitch_, kSpent),
        farthest_(leaves_) {
    for (int64_t at = 0; at < order_.size(); ++at) {
      const int64_t leaf = at / kLeafSize;
      for (int64_t axis = 0; axis < dims; ++axis) {
        const T value = order_.point(at)[axis];
        planes_[(leaf * dims + axis) * kLeafSize + at % kLeafSize] = value;
        lo_[axis * pitch_ + leaf] = min(lo_[axis * pitch_ + leaf], value);
        hi_[axis * pitch_ + leaf] = max(hi_[axis * pitch_ + leaf], value);
      }
      distances_[at] = kInfinity<T>;
    }
    for (int64_t leaf = 0; leaf < leaves_; ++leaf) {
      find_farthest(leaf);
    }
  }

  // Writes up to `count` ids and returns how many. A non-finite `start` gives way to the first finite point.
  int64_t sample(int64_t start, int64_t count, int64_t* ids) {
    count = min(count, order_.size());
    for (int64_t pick = 0; pick < count; ++pick) {
      const int64_t position = pick == 0 ? position_of(start) : farthest();
      ids[pick] = order_.id(position);
      distances_[position] = kSpent;
      find_farthest(position / kLeafSize);
      update(order_.point(position));
    }
    return count;
  }

 private:
  static constexpr int kLeafSize = 64;
  static constexpr T kSpent = -1;  // the distance of a picked point, and of padding

  int64_t position_of(int64_t start) const {
    for (int64_t at = 0; at < order_.size(); ++at) {
      if (order_.id(at) == start) {
        return at;
      }
    }
    return farthest();  // all distances tie, so this is the lowest id
  }

  // Among the largest of `count` distances, the position with the lowest id; or -1 if all are spent.
  template <class PositionOf>
  PK_INLINE int64_t winner(const T* distances, int64_t count, const PositionOf& position_of) const {
    Vec<T> largest = {};
    for (int64_t at = 0; at < count; at += kLanes<T>) {
      largest = max(largest, load(distances + at));
    }
    largest = max_of_lanes(largest);
    int64_t best = -1;
    for (int64_t at = 0; at < count; at += kLanes<T>) {
      for (uint32_t tied = bits(load(distances + at) == largest); tied; tied &= tied - 1) {
        const int64_t rival = position_of(at + std::countr_zero(tied));
        if (best < 0 || order_.id(rival) < order_.id(best)) {
          best = rival;
        }
      }
    }
    return best;
  }

  int64_t farthest() const {
    return winner(largest_.data(), pitch_, [&](int64_t leaf) { return farthest_[leaf]; });
  }

  void find_farthest(int64_t leaf) {
    const int64_t first = leaf * kLeafSize;
    farthest_[leaf] = winner(&distances_[first], kLeafSize, [&](int64_t at) { return first + at; });
    largest_[leaf] = farthest_[leaf] < 0 ? kSpent : distances_[farthest_[leaf]];
  }

  void update(const T* pick) {
    for (int64_t first = 0; first < leaves_; first += kLanes<T>) {
      Vec<T> gap = {};
      for (int64_t axis = 0; axis < dims_; ++axis) {
        const Vec<T> own = splat(pick[axis]);
        const int64_t at = axis * pitch_ + first;
        const Vec<T> step = own - min(max(own, load(&lo_[at])), load(&hi_[at]));
        gap += step * step;
      }
      for (uint32_t stale = bits(gap < load(&largest_[first])); stale; stale &= stale - 1) {
        update_leaf(first + std::countr_zero(stale), pick);
      }
    }
  }

  void update_leaf(int64_t leaf, const T* pick) {
    constexpr int kVectors = kLeafSize / kLanes<T>;
    Vec<T> dist2[kVectors] = {};
    for (int64_t axis = 0; axis < dims_; ++axis) {
      const T* plane = &planes_[(leaf * dims_ + axis) * kLeafSize];
      PK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> step = load(plane + v * kLanes<T>) - pick[axis];
        dist2[v] += step * step;
      }
    }
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* distances = &distances_[leaf * kLeafSize + v * kLanes<T>];
      store(distances, min(load(distances), dist2[v]));
    }
    find_farthest(leaf);
  }

  KdOrder<T> order_;
  int64_t dims_;
  int64_t leaves_;
  int64_t pitch_;
  std::vector<T> planes_;     // [leaf][axis][kLeafSize]
  std::vector<T> distances_;  // of each point from the picks so far
  std::vector<T> lo_;         // [axis][leaf], as is `hi_`
  std::vector<T> hi_;
  std::vector<T> largest_;  // each leaf's greatest distance, and where that point is
  std::vector<int64_t> farthest_;
};

PK_ISA_END
