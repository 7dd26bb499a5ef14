// The one traversal behind every search of a tree, and the tree for three dimensions.
//
// A packet of nearby centres, one per lane, walks a tree together: the lanes share every branch and every
// load.
#pragma once

#include <vector>

#include "curve.h"

PK_ISA_BEGIN

struct TreeLinks {
  static constexpr int32_t kInner = -1;

  int32_t lowest_id;  // settles ties, and lets searches for the lowest ids skip whole subtrees
  int32_t first;      // of the two children, or of a leaf's points
  int32_t points;     // kInner above the leaves
};

// Offers the collector every point under `node` that it might want. See collectors.h.
template <class Tree, class Collector>
void traverse(const Tree& tree, const typename Tree::Node& node, const typename Tree::Packet& centres,
              Collector& collector) {
  if (node.points != TreeLinks::kInner) {
    return tree.offer(node, centres, collector);
  }
  const auto* children = tree.nodes() + node.first;
  using Distances = decltype(tree.distance_to(node, centres));
  const Distances distance[2] = {tree.distance_to(children[0], centres),
                                 tree.distance_to(children[1], centres)};
  // The more promising child goes first, to tighten the bound on the other.
  int lead = children[0].lowest_id > children[1].lowest_id ? 1 : -1;
  if constexpr (Collector::kNearestFirst) {
    lead +=
        2 * (std::popcount(bits(distance[1] < distance[0])) - std::popcount(bits(distance[0] < distance[1])));
  }
  for (const int side : {int{lead > 0}, int{lead < 0}}) {
    if (collector.wants(distance[side], children[side].lowest_id)) {
      traverse(tree, children[side], centres, collector);
    }
  }
}

// Nodes are stretches of a Hilbert curve cut at cell walls, so siblings never overlap.
template <class T>
class KdTree {
 public:
  using Packet = Points<T>;

  struct Node : TreeLinks {
    Aabb<T> box;
  };

  KdTree(const T* xyz, int64_t rows) : curve_(xyz, rows) {
    nodes_.reserve(curve_.size() / (kLeafSize / 4) + 1);
    nodes_.resize(1);
    build(0, 0, curve_.size());
  }

  const Curve<T>& curve() const { return curve_; }
  const Node* nodes() const { return nodes_.data(); }

  PK_INLINE Vec<T> distance_to(const Node& node, const Packet& centres) const {
    return centres.distance_to(Points<T>::splat(node.box.lo), Points<T>::splat(node.box.hi));
  }

  template <class Collector>
  PK_INLINE void offer(const Node& leaf, const Packet& centres, Collector& collector) const {
    const Points<T> lanes = centres;
    const Point<T>* begin = curve_.points() + leaf.first;
    const Point<T>* end = begin + leaf.points;
    for (const Point<T>* point = begin; point != end; ++point) {
      collector.offer(lanes.distance_to(Points<T>::splat(point->at)), point->id);
    }
  }

 private:
  static constexpr int kLeafSize = 32;

  void build(int64_t index, int64_t begin, int64_t end) {
    Node node;
    if (end - begin <= kLeafSize) {
      const Point<T>* points = curve_.points();
      node = {{.lowest_id = INT32_MAX, .first = int32_t(begin), .points = int32_t(end - begin)},
              Aabb<T>::around(points + begin, points + end)};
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
      const int32_t lowest_id = min(left.lowest_id, right.lowest_id);
      node = {{.lowest_id = lowest_id, .first = int32_t(first), .points = TreeLinks::kInner}, left.box};
      node.box.include(right.box.lo, right.box.hi);
    }
    nodes_[index] = node;
  }

  Curve<T> curve_;
  std::vector<Node> nodes_;
};

PK_ISA_END
