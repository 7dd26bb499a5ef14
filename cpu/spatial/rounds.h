// Exact farthest point sampling of a cloud that outgrows the cache, in rounds.
//
// A round's candidates are the points that are farthest from the picks so far. They are sampled alone, for as
// long as the winner is as far as the least of them was: distances only shrink, so no other point could have
// won. All threads then apply that round's picks to the whole cloud, in one pass along the curve.
#pragma once

#include <cmath>
#include <numeric>

#include "sampler.h"

PK_ISA_BEGIN

template <class T>
class RoundSampler {
 public:
  RoundSampler(const Point<T>* points, int64_t size)
      : points_(points), size_(size), distances_(round_up(size, kLeafSize)) {
    levels_.emplace_back(ceil_divide(size, kLeafSize));
    while (std::ssize(levels_.back()) > kMaxTasks) {
      levels_.emplace_back(ceil_divide(levels_.back().size(), kFanOut));
      task_size_ *= kFanOut;
    }
    parallel_tasks(tasks(), [this](int64_t task) { build(levels_.size() - 1, task); });
  }

  // As Sampler::sample.
  void sample(int64_t start, int64_t count, int64_t* picks) {
    picks[0] = start;
    for (int64_t applied = 0, made = 1; made < count;) {
      PickList fresh(made - applied);
      for (; applied < made; ++applied) {
        fresh.add(points_[picks[applied]].at);
        distances_[picks[applied]] = kSpent<T>;
      }
      parallel_tasks(tasks(), [&](int64_t task) { update(levels_.size() - 1, task, fresh); });

      const T least = max(least_candidate_distance(), floor_of_round());
      const std::vector<int32_t> candidates = positions_from(least);
      Sampler<T> sampler(points_, candidates, distances_.get());
      made += sampler.sample_down_to(least, count - made, picks + made);
    }
  }

 private:
  static constexpr int kLeafSize = 64;
  static constexpr int kFanOut = 16;
  static constexpr int64_t kMaxTasks = 256;  // each of them looks at all of a round's picks
  // In a solid, a round then makes about as many picks as all those before it.
  static constexpr int kPointsPerCandidate = 20;

  // A stretch of the curve. A pick can only change it from nearer than its greatest distance.
  struct Node {
    Aabb<T> box;
    T distance = kInfinity<T>;
  };

  class PickList {
   public:
    explicit PickList(int64_t capacity) : planes_(3 * round_up(capacity, kLanes<T>)) {}

    int64_t size() const { return size_; }

    PK_INLINE void add(const T* at) {
      const int lane = size_ % kLanes<T>;
      T* planes = &planes_[3 * (size_ - lane)];
      if (lane == 0) {
        std::fill_n(planes, 3 * kLanes<T>, kInfinity<T>);  // padding is near nothing
      }
      for (int axis = 0; axis < 3; ++axis) {
        planes[axis * kLanes<T> + lane] = at[axis];
      }
      ++size_;
    }

    template <class Visit>
    PK_INLINE void for_each_near(const Node& node, const Visit& visit) const {
      const auto lo = Points<T>::splat(node.box.lo);
      const auto hi = Points<T>::splat(node.box.hi);
      for (int64_t first = 0; first < size_; first += kLanes<T>) {
        const T* planes = &planes_[3 * first];
        uint32_t lanes = bits(Points<T>::load(planes, kLanes<T>).distance_to(lo, hi) < node.distance);
        for (; lanes; lanes &= lanes - 1) {
          const T* x = planes + std::countr_zero(lanes);
          const T at[3] = {x[0], x[kLanes<T>], x[2 * kLanes<T>]};
          visit(at);
        }
      }
    }

   private:
    Buffer<T> planes_;  // a vector of x, one of y, one of z, and so on
    int64_t size_ = 0;
  };

  int64_t tasks() const { return levels_.back().size(); }

  int64_t end_of_children(int64_t level, int64_t index) const {
    return min<int64_t>((index + 1) * kFanOut, levels_[level - 1].size());
  }

  void build(int64_t level, int64_t index) {
    Aabb<T>& box = levels_[level][index].box;
    if (level == 0) {
      const int64_t first = index * kLeafSize;
      const int64_t count = min<int64_t>(kLeafSize, size_ - first);
      box = Aabb<T>::around(points_ + first, points_ + first + count);
      std::fill_n(&distances_[first], count, kInfinity<T>);
      std::fill_n(&distances_[first + count], kLeafSize - count, kSpent<T>);
      return;
    }
    for (int64_t child = index * kFanOut; child < end_of_children(level, index); ++child) {
      build(level - 1, child);
      box.include(levels_[level - 1][child].box.lo, levels_[level - 1][child].box.hi);
    }
  }

  void update(int64_t level, int64_t index, const PickList& picks) {
    if (level == 0) {
      return update_leaf(index, picks);
    }
    Node& node = levels_[level][index];
    PickList nearby(picks.size());
    picks.for_each_near(node, [&](const T* at) { nearby.add(at); });
    if (nearby.size() == 0) {
      return;
    }
    node.distance = kSpent<T>;
    for (int64_t child = index * kFanOut; child < end_of_children(level, index); ++child) {
      update(level - 1, child, nearby);
      node.distance = max(node.distance, levels_[level - 1][child].distance);
    }
  }

  void update_leaf(int64_t index, const PickList& picks) {
    constexpr int kVectors = kLeafSize / kLanes<T>;
    const int64_t first = index * kLeafSize;
    const Point<T>* from = points_ + first;
    Point<T> padded[kLeafSize];
    if (size_ - first < kLeafSize) {
      std::fill(std::copy(from, points_ + size_, padded), std::end(padded), *from);
      from = padded;
    }
    Points<T> points[kVectors];
    Vec<T> distance[kVectors];
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      points[v] = Points<T>::load(from + v * kLanes<T>);
      distance[v] = load(&distances_[first + v * kLanes<T>]);
    }
    Node& leaf = levels_[0][index];
    picks.for_each_near(leaf, [&](const T* at) {
      const auto pick = Points<T>::splat(at);
      PK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        distance[v] = min(distance[v], pick.distance_to(points[v]));
      }
    });
    Vec<T> largest = splat(kSpent<T>);
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(&distances_[first + v * kLanes<T>], distance[v]);
      largest = max(largest, distance[v]);
    }
    leaf.distance = max_of_lanes(largest)[0];
  }

  // Estimated from a sample. Any point's distance would give the same picks, if in more rounds.
  T least_candidate_distance() const {
    constexpr int64_t kSamples = 512;
    T sample[kSamples];
    for (int64_t at = 0; at < kSamples; ++at) {
      sample[at] = distances_[at * size_ / kSamples];
    }
    T* cut = std::end(sample) - kSamples / kPointsPerCandidate;
    std::nth_element(sample, cut, std::end(sample));
    return max(*cut, T{0});
  }

  // Picks are applied as far out as the distances from before their round. If a round took those down without
  // limit, as in a sparse halo around a dense core, each of its picks would visit every leaf of the halo.
  T floor_of_round() const {
    constexpr T kMaxShrinkage = 256;  // of a squared distance
    const T greatest = std::ranges::max(levels_.back(), {}, &Node::distance).distance;
    return std::isnormal(greatest) ? greatest / kMaxShrinkage : 0;  // threads may differ on denormals
  }

  // Of the points that are at least this far from every pick.
  std::vector<int32_t> positions_from(T least) const {
    const auto for_each_leaf = [&](int64_t task, const auto& visit) {
      const int64_t end = min(size_, (task + 1) * task_size_);
      for (int64_t first = task * task_size_; first < end; first += kLeafSize) {
        if (levels_[0][first / kLeafSize].distance < least) {
          continue;
        }
        uint64_t chosen = 0;
        PK_UNROLL
        for (int at = 0; at < kLeafSize; at += kLanes<T>) {
          chosen |= uint64_t{bits(load(&distances_[first + at]) >= least)} << at;
        }
        visit(first, chosen);
      }
    };
    std::vector<int64_t> starts(tasks() + 1);
    parallel_tasks(tasks(), [&](int64_t task) {
      int64_t count = 0;
      for_each_leaf(task, [&](int64_t, uint64_t chosen) { count += std::popcount(chosen); });
      starts[task + 1] = count;
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int32_t> positions(starts.back());
    parallel_tasks(tasks(), [&](int64_t task) {
      int32_t* to = positions.data() + starts[task];
      for_each_leaf(task, [&](int64_t first, uint64_t chosen) {
        for (; chosen; chosen &= chosen - 1, ++to) {
          *to = first + std::countr_zero(chosen);
        }
      });
    });
    return positions;
  }

  const Point<T>* points_;
  int64_t size_;
  Buffer<T> distances_;
  std::vector<std::vector<Node>> levels_;  // the leaves first. A task takes one node of the last.
  int64_t task_size_ = kLeafSize;
};

PK_ISA_END
