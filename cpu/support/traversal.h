// The tree behind every neighbour search, and its one traversal.
//
// Nodes are stretches of a Hilbert curve cut at cell walls, so siblings never overlap. A packet of nearby
// centres, one per lane, walks the tree together: the lanes share every branch and every load.
#pragma once

#include <vector>

#include "curve.h"

PK_ISA_BEGIN

template <class T>
class KdTree {
 public:
  KdTree(const T* xyz, int64_t rows) : curve_(xyz, rows) {
    nodes_.reserve(curve_.size() / (kLeafSize / 4) + 1);
    nodes_.resize(1);
    build(0, 0, curve_.size());
  }

  const Curve<T>& curve() const { return curve_; }

  // Offers the collector every point that it might want. See collectors.h.
  template <class Collector>
  void search(const Points<T>& centres, Collector& collector) const {
    visit(nodes_[0], centres, collector);
  }

 private:
  static constexpr int kLeafSize = 16;

  struct Node {
    Aabb<T> box;
    int32_t lowest_id;  // settles ties, and lets searches for the lowest ids skip whole subtrees
    int32_t first;      // of the two children, or of a leaf's points
    int32_t points;     // kInner above the leaves
  };
  static constexpr int32_t kInner = -1;

  void build(int64_t index, int64_t begin, int64_t end) {
    Node node;
    if (end - begin <= kLeafSize) {
      const Point<T>* points = curve_.points();
      node = {.box = Aabb<T>::around(points + begin, points + end),
              .lowest_id = INT32_MAX,
              .first = int32_t(begin),
              .points = int32_t(end - begin)};
      for (int64_t at = begin; at < end; ++at) {
        node.lowest_id = min<int32_t>(node.lowest_id, points[at].id);
      }
    } else {
      const int64_t middle = curve_.split(begin, end, /*coded=*/index > 0);
      const int64_t first = nodes_.size();
      nodes_.resize(first + 2);
      build(first, begin, middle);
      build(first + 1, middle, end);
      const Node& left = nodes_[first];
      const Node& right = nodes_[first + 1];
      node = {.box = left.box,
              .lowest_id = min(left.lowest_id, right.lowest_id),
              .first = int32_t(first),
              .points = kInner};
      node.box.include(right.box.lo, right.box.hi);
    }
    nodes_[index] = node;
  }

  template <class Collector>
  void visit(const Node& node, const Points<T>& centres, Collector& collector) const {
    if (node.points != kInner) {
      const Points<T> lanes = centres;
      const Point<T>* begin = curve_.points() + node.first;
      const Point<T>* end = begin + node.points;
      for (const Point<T>* point = begin; point != end; ++point) {
        collector.offer(lanes.distance_to(Points<T>::splat(point->at)), point->id);
      }
      return;
    }
    const Node* children = &nodes_[node.first];
    Vec<T> distance[2];
    for (int side = 0; side < 2; ++side) {
      const Aabb<T>& box = children[side].box;
      distance[side] = centres.distance_to(Points<T>::splat(box.lo), Points<T>::splat(box.hi));
    }
    // The more promising child goes first, to tighten the bound on the other.
    int lead = children[0].lowest_id > children[1].lowest_id ? 1 : -1;
    if constexpr (Collector::kNearestFirst) {
      lead += 2 * (std::popcount(bits(distance[1] < distance[0])) -
                   std::popcount(bits(distance[0] < distance[1])));
    }
    for (const int side : {int{lead > 0}, int{lead < 0}}) {
      if (collector.wants(distance[side], children[side].lowest_id)) {
        visit(children[side], centres, collector);
      }
    }
  }

  Curve<T> curve_;
  std::vector<Node> nodes_;
};

PK_ISA_END
