// Exact farthest point sampling in three dimensions.
//
// Points lie in curve order, in leaves of 64, under a tree with a few vectors of children to a node. Each
// child records its box and its farthest point: the one at the greatest distance from all picks, the lowest
// id among equals. A pick can only change children whose box is nearer to it than that distance, so it visits
// those alone. Even then a leaf's points are left unread until a pick changes its farthest one; the others
// wait in a list.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <vector>

#include "../runtime/memory.h"
#include "../runtime/parallel.h"
#include "spatial.h"

PK_ISA_BEGIN

template <class T>
inline constexpr T kSpent = -1;  // the distance of a picked point, and of padding

template <class T>
class Sampler {
 public:
  // Of a whole curve, from which nothing has been picked.
  Sampler(const Point<T>* points, int64_t size) : points_(points), size_(size) { build(); }

  // Of the points at some positions on a curve, all of whose points have these distances from earlier picks.
  Sampler(const Point<T>* points, std::span<const int32_t> positions, const T* distances)
      : points_(points), size_(positions.size()), positions_(positions.data()), distances_(distances) {
    build();
  }

  // Writes the positions of `count` picks, the first of which is `start`.
  void sample(int64_t start, int64_t count, int64_t* picks) {
    picks_.reserve(count);
    pick_from(start, 0, count, picks);
  }

  // Goes on from the earlier picks, until no point is as far from them all as `least`. Returns how many more.
  int64_t sample_down_to(T least, int64_t count, int64_t* picks) {
    return pick_from(farthest_of(levels_.back()[0]).position, least, count, picks);
  }

 private:
  static constexpr int kLeafSize = 64;
  // Each level costs a chain of dependent steps, so a wide node is cheaper than two narrow ones.
  static constexpr int kFanOut = std::min(16, 4 * kLanes<T>);
  using Position = IntLike<T>;

  struct Leaf {
    T planes[3][kLeafSize];
    T distance[kLeafSize];
  };

  struct Node {
    T lo[3][kFanOut];
    T hi[3][kFanOut];
    T distance[kFanOut];
    Position farthest[kFanOut];
    T farthest_at[3][kFanOut];  // kept for leaves only

    static Node empty() {
      Node node = {};
      std::fill_n(node.distance, kFanOut, kSpent<T>);
      return node;
    }
  };

  // The picks that a leaf's distances do not reflect yet.
  struct Waiting {
    static constexpr int kCapacity = 7;
    int32_t count;
    int32_t picks[kCapacity];
  };

  struct Farthest {
    Vec<T> distance;  // in every lane
    Position position;
  };

  int64_t on_curve(int64_t position) const { return positions_ ? positions_[position] : position; }
  int64_t id(int64_t position) const { return points_[on_curve(position)].id; }

  void build() {
    const int64_t leaf_count = ceil_divide(size_, kLeafSize);
    leaves_ = Buffer<Leaf>(leaf_count);
    waiting_.resize(leaf_count);
    for (int64_t children = leaf_count; levels_.empty() || children > 1;) {
      children = ceil_divide(children, kFanOut);
      levels_.emplace_back(children);
      std::fill_n(levels_.back().get(), children, Node::empty());
    }
    const int64_t grain = kFanOut * grain_for(2 * kFanOut * kLeafSize);  // so that tasks share no node
    parallel_ranges(leaf_count, grain, [this](int64_t begin, int64_t end) {
      for (int64_t leaf = begin; leaf < end; ++leaf) {
        add_leaf(leaf);
      }
    });
    int64_t children = ceil_divide(leaf_count, kFanOut);
    for (int64_t level = 1; children > 1; ++level) {
      for (int64_t child = 0; child < children; ++child) {
        add_node(level, child);
      }
      children = ceil_divide(children, kFanOut);
    }
  }

  int64_t pick_from(int64_t position, T least, int64_t count, int64_t* picks) {
    for (int64_t pick = 0; pick < count; ++pick) {
      const auto& planes = leaves_[position / kLeafSize].planes;  // in cache, unlike the curve
      const int at = position % kLeafSize;
      picks_.push_back({planes[0][at], planes[1][at], planes[2][at]});
      picks[pick] = on_curve(position);
      picked_ = position;
      pick_ = Points<T>::splat(picks_.back().data());
      const Farthest next = update_node(levels_.size() - 1, 0);
      if (next.distance[0] < least) {
        break;
      }
      position = next.position;
    }
    return picks_.size();
  }

  void set_child(int64_t level, int64_t index, const Aabb<T>& box, const Farthest& farthest) {
    Node& node = levels_[level][index / kFanOut];
    const int child = index % kFanOut;
    for (int axis = 0; axis < 3; ++axis) {
      node.lo[axis][child] = box.lo[axis];
      node.hi[axis][child] = box.hi[axis];
      node.farthest_at[axis][child] = points_[on_curve(farthest.position)].at[axis];
    }
    node.distance[child] = farthest.distance[0];
    node.farthest[child] = farthest.position;
  }

  void add_leaf(int64_t index) {
    const int64_t first = index * kLeafSize;
    const int64_t count = min<int64_t>(kLeafSize, size_ - first);
    Leaf& leaf = leaves_[index];
    std::fill_n(leaf.distance, kLeafSize, kInfinity<T>);
    const Point<T>* points = points_ + first;
    Point<T> gathered[kLeafSize];
    if (positions_ || count < kLeafSize) {
      for (int at = 0; at < kLeafSize; ++at) {
        const int64_t from = on_curve(first + min<int64_t>(at, count - 1));
        gathered[at] = points_[from];
        leaf.distance[at] = distances_ ? distances_[from] : kInfinity<T>;
      }
      std::fill(leaf.distance + count, leaf.distance + kLeafSize, kSpent<T>);
      points = gathered;
    }
    Vec<T> largest = splat(kSpent<T>);
    PK_UNROLL
    for (int at = 0; at < kLeafSize; at += kLanes<T>) {
      Points<T>::load(points + at).store(&leaf.planes[0][at], kLeafSize);
      largest = max(largest, load(leaf.distance + at));
    }
    largest = max_of_lanes(largest);
    int64_t lowest = INT64_MAX;  // id * kLeafSize + position in the leaf. At first, all of them are tied.
    for (int at = 0; at < kLeafSize; ++at) {
      const int64_t own = int64_t{points[at].id} * kLeafSize + at;
      lowest = min(lowest, !distances_ || leaf.distance[at] == largest[0] ? own : INT64_MAX);
    }
    set_child(0, index, Aabb<T>::around(points, points + kLeafSize),
              {largest, Position(first + lowest % kLeafSize)});
  }

  void add_node(int64_t level, int64_t index) {
    const Node& node = levels_[level - 1][index];
    Aabb<T> box;
    for (int child = 0; child < kFanOut && node.distance[child] != kSpent<T>; ++child) {
      const T lo[3] = {node.lo[0][child], node.lo[1][child], node.lo[2][child]};
      const T hi[3] = {node.hi[0][child], node.hi[1][child], node.hi[2][child]};
      box.include(lo, hi);
    }
    set_child(level, index, box, farthest_of(node));
  }

  // The position of the lowest id among the candidates whose bits are set in `tied`: nearly always just one.
  template <class PositionOf>
  PK_INLINE Position lowest_id(uint64_t tied, Vec<T> distance, const PositionOf& candidate) const {
    Position best = candidate(std::countr_zero(tied));
    for (tied &= tied - 1; tied && distance[0] != kSpent<T>; tied &= tied - 1) [[unlikely]] {
      const Position rival = candidate(std::countr_zero(tied));
      if (id(rival) < id(best)) {
        best = rival;
      }
    }
    return best;
  }

  PK_INLINE Farthest update_leaf(int64_t index) {
    constexpr int kVectors = kLeafSize / kLanes<T>;
    Leaf& leaf = leaves_[index];
    const auto picked_at = splat<Position>(picked_ - index * kLeafSize);
    Vec<T> distance[kVectors];
    Vec<T> largest = splat(kSpent<T>);
    const auto apply = [&](const Points<T>& pick) {
      PK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        distance[v] =
            min(distance[v], pick.distance_to(Points<T>::load(&leaf.planes[0][v * kLanes<T>], kLeafSize)));
      }
    };
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = v * kLanes<T>;
      distance[v] = lane_numbers<Position>() + at == picked_at ? splat(kSpent<T>) : load(leaf.distance + at);
    }
    apply(pick_);
    Waiting& waiting = waiting_[index];
    while (waiting.count > 0) {
      --waiting.count;
      apply(Points<T>::splat(picks_[waiting.picks[waiting.count]].data()));
    }
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(leaf.distance + v * kLanes<T>, distance[v]);
      largest = max(largest, distance[v]);
    }
    largest = max_of_lanes(largest);
    uint64_t tied = 0;
    PK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      tied |= uint64_t{bits(distance[v] == largest)} << (v * kLanes<T>);
    }
    return {largest, lowest_id(tied, largest, [=](int at) { return index * kLeafSize + at; })};
  }

  // Adds the latest pick to the waiting list of each leaf in the mask. Returns the leaves that had room.
  PK_INLINE uint32_t put_off(int64_t first_leaf, uint32_t leaves) {
    for (uint32_t left = leaves; left; left &= left - 1) {
      Waiting& waiting = waiting_[first_leaf + std::countr_zero(left)];
      if (waiting.count < Waiting::kCapacity) [[likely]] {
        waiting.picks[waiting.count] = picks_.size() - 1;
        ++waiting.count;
      } else {
        leaves &= ~(left & -left);
      }
    }
    return leaves;
  }

  // Bit i is set where `test` holds for child i. It takes the first child of each vector of them.
  template <class Test>
  PK_INLINE static uint32_t children_where(const Test& test) {
    uint32_t set = 0;
    PK_UNROLL
    for (int at = 0; at < kFanOut; at += kLanes<T>) {
      set |= bits(test(at)) << at;
    }
    return set;
  }

  // The children of a node that the latest pick must visit now.
  PK_INLINE uint32_t stale_children(int64_t level, int64_t index) {
    const Node& node = levels_[level][index];
    const uint32_t in_reach = children_where([&](int at) {
      const auto lo = Points<T>::load(&node.lo[0][at], kFanOut);
      const auto hi = Points<T>::load(&node.hi[0][at], kFanOut);
      return pick_.distance_to(lo, hi) < load(node.distance + at);
    });
    // The child that holds the pick must retire it, even if all its distances are already zero.
    constexpr int kLeafBits = std::countr_zero(unsigned{kLeafSize});
    constexpr int kLevelBits = std::countr_zero(unsigned{kFanOut});
    const uint64_t holder = (picked_ >> (kLeafBits + level * kLevelBits)) - index * kFanOut;
    const uint32_t holding = uint32_t{holder < kFanOut} << holder % kFanOut;
    if (level > 0) {
      return in_reach | holding;
    }
    const uint32_t changed = children_where([&](int at) {
      return pick_.distance_to(Points<T>::load(&node.farthest_at[0][at], kFanOut)) < load(node.distance + at);
    });
    return (in_reach | holding) & ~put_off(index * kFanOut, in_reach & ~(changed | holding));
  }

  Farthest update_node(int64_t level, int64_t index) {
    Node& node = levels_[level][index];
    for (uint32_t stale = stale_children(level, index); stale; stale &= stale - 1) {
      const int child = std::countr_zero(stale);
      const int64_t below = index * kFanOut + child;
      const Farthest farthest = level == 0 ? update_leaf(below) : update_node(level - 1, below);
      // A whole vector is stored, since a vector load cannot be forwarded from a scalar store.
      const int lane = child % kLanes<T>;
      T* distances = node.distance + (child - lane);
      store(distances, lane_numbers<Position>() == lane ? farthest.distance : load(distances));
      node.farthest[child] = farthest.position;
      for (int axis = 0; level == 0 && axis < 3; ++axis) {
        node.farthest_at[axis][child] = leaves_[below].planes[axis][farthest.position % kLeafSize];
      }
    }
    return farthest_of(node);
  }

  PK_INLINE Farthest farthest_of(const Node& node) const {
    Vec<T> largest = load(node.distance);
    PK_UNROLL
    for (int at = kLanes<T>; at < kFanOut; at += kLanes<T>) {
      largest = max(largest, load(node.distance + at));
    }
    largest = max_of_lanes(largest);
    const uint32_t tied = children_where([&](int at) { return load(node.distance + at) == largest; });
    return {largest, lowest_id(tied, largest, [&](int child) { return node.farthest[child]; })};
  }

  const Point<T>* points_;
  int64_t size_;
  const int32_t* positions_ = nullptr;
  const T* distances_ = nullptr;
  Buffer<Leaf> leaves_;
  std::vector<Buffer<Node>> levels_;  // the leaves' parents first, the root last
  std::vector<Waiting> waiting_;
  std::vector<std::array<T, 3>> picks_;
  Points<T> pick_;
  int64_t picked_;
};

PK_ISA_END
