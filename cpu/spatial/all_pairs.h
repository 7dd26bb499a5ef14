// Searches without a tree: a packet of centres, one per lane, meets every point.
#pragma once

#include "../gemm/blocking.h"
#include "../gemm/product.h"
#include "kd_order.h"

PK_ISA_BEGIN

// Offers a collector the points that it is given, at their exact distances from `centres[dims][lanes]`.
template <class T, class Collector>
class ExactRanking {
 public:
  ExactRanking(const T* points, int64_t dims, const T* centres, Collector& collector)
      : points_(points), dims_(dims), centres_(centres), collector_(collector) {}

  PK_INLINE void add(int32_t id) {
    ids_[count_] = id;
    ++count_;
    if (count_ == kChains) {
      flush();
    }
  }

  void flush() {
    if (count_ == 0) {
      return;
    }
    const T* point[kChains];
    for (int chain = 0; chain < kChains; ++chain) {
      point[chain] = points_ + ids_[min(chain, count_ - 1)] * dims_;
    }
    Vec<T> dist2[kChains] = {};
    for (int64_t axis = 0; axis < dims_; ++axis) {
      PK_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        const Vec<T> difference = load(centres_ + axis * kLanes<T>) - point[chain][axis];
        dist2[chain] += difference * difference;
      }
    }
    PK_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      if (chain < count_) {
        collector_.offer(dist2[chain], ids_[chain]);
      }
    }
    count_ = 0;
  }

 private:
  static constexpr int kChains = 4;  // independent sums, to hide the latency of each addition

  const T* points_;
  int64_t dims_;
  const T* centres_;
  Collector& collector_;
  int32_t ids_[kChains];
  int count_ = 0;
};

// Lower bounds on distances, from |x|^2 + |y|^2 - 2 x.y, at one multiply-add an axis in place of three steps.
// Only the points that these cannot rule out are measured exactly, so the result is that of measuring all.
//
// Both sides are first moved to the points' mean, which keeps the norms small. All the roundings, those of
// the exact distance included, then come to less than (4 dims + 16) epsilon times the sum of the two norms.
template <class T>
class ProductFilter {
 public:
  // `ids` are the finite rows of `points`.
  ProductFilter(const T* points, int64_t dims, const std::vector<int32_t>& ids)
      : dims_(dims),
        ids_(ids),
        padded_(round_up(std::ssize(ids), kPanel)),
        mean_(dims),
        panels_(padded_ * dims),
        norms_(padded_) {
    for (const int32_t id : ids) {
      for (int64_t axis = 0; axis < dims; ++axis) {
        mean_[axis] += points[id * dims + axis] / ids.size();
      }
    }
    parallel_ranges(padded_, kPanel * grain_for(kPanel * dims), [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) {
        const T* point = points + ids[min<int64_t>(at, ids.size() - 1)] * dims;
        norms_[at] = move_to_mean(point, 1, &panels_[at / kPanel * kPanel * dims + at % kPanel], kPanel);
      }
    });
  }

  // Calls `keep(id)`, in ascending order, for each point that the collector might want.
  template <class Collector, class Keep>
  void search(const T* centres, const Collector& collector, const Keep& keep) const {
    const Buffer<T> moved(dims_ * kLanes<T>);
    Vec<T> own_norms;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      own_norms[lane] = move_to_mean(centres + lane, kLanes<T>, &moved[lane], kLanes<T>);
    }
    for (int64_t first = 0; first < padded_; first += kPanel) {
      Vec<T> dots[kPanel];
      multiply(moved.get(), &panels_[first * dims_], dims_, dots);
      for (int64_t at = first; at < min<int64_t>(first + kPanel, ids_.size()); ++at) {
        const Vec<T> bound = own_norms + norms_[at] - 2 * dots[at - first];
        if (collector.wants(max(bound, Vec<T>{}), ids_[at])) {  // in this order, NaN becomes 0
          keep(ids_[at]);
        }
      }
    }
  }

 private:
  static constexpr int kPanel = 12;  // points whose sums stay in registers together

  PK_MICRO_KERNEL static void multiply(const T* centres, const T* panel, int64_t dims, Vec<T>* dots) {
    Vec<T> sums[kPanel][1] = {};
    for (int64_t axis = 0; axis < dims; ++axis) {
      add_outer_product<FmaProduct<T>>(panel + axis * kPanel, centres + axis * kLanes<T>, sums);
    }
    PK_UNROLL
    for (int at = 0; at < kPanel; ++at) {
      dots[at] = sums[at][0];
    }
  }

  // Returns the moved point's squared norm, less its share of the margin; or NaN, if products might overflow.
  T move_to_mean(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) const {
    using Limits = std::numeric_limits<T>;
    T norm = 0;
    for (int64_t axis = 0; axis < dims_; ++axis) {
      const T moved = from[axis * from_pitch] - mean_[axis];
      to[axis * to_pitch] = moved;
      norm += moved * moved;
    }
    const T margin = (4 * dims_ + 16) * (Limits::epsilon() * norm + Limits::min());  // min() covers underflow
    return norm < Limits::max() / 8 ? norm - margin : Limits::quiet_NaN();
  }

  int64_t dims_;
  const std::vector<int32_t>& ids_;
  int64_t padded_;
  std::vector<T> mean_;
  Buffer<T> panels_;  // [panel][axis][kPanel]
  Buffer<T> norms_;
};

PK_ISA_END
