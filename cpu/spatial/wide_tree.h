// The search tree for four to eight dimensions. traversal.h walks it.
#pragma once

#include "kd_order.h"
#include "traversal.h"

PK_ISA_BEGIN

// With more axes than this, boxes rule out too few points to pay for themselves.
inline constexpr int kMaxTreeDims = 8;

template <class T>
class WideTree {
 public:
  // A centre in each lane.
  struct Packet {
    Vec<T> along[kMaxTreeDims];
  };

  struct Node : TreeLinks {
    T lo[kMaxTreeDims];
    T hi[kMaxTreeDims];
  };

  // Its order also makes good packets, for a cloud that is searched from its own points.
  WideTree(const T* points, int64_t rows, int dims)
      : order_(points, rows, dims, kLanes<T>), dims_(dims), points_(order_.size() * dims) {
    nodes_.reserve(order_.size() / (kLeafSize / 4) + 1);
    nodes_.resize(1);
    build(0, 0, order_.size());
  }

  const KdOrder<T>& order() const { return order_; }
  const Node* nodes() const { return nodes_.data(); }

  // Rounding is monotonic, so this never exceeds the rounded distance to a point inside the box.
  PK_INLINE Vec<T> distance_to(const Node& node, const Packet& centres) const {
    return sum_of_squares([&](int axis) {
      const Vec<T> own = centres.along[axis];
      return own - min(max(own, splat(node.lo[axis])), splat(node.hi[axis]));
    });
  }

  template <class Collector>
  PK_INLINE void offer(const Node& leaf, const Packet& centres, Collector& collector) const {
    for (int64_t at = leaf.first; at < leaf.first + leaf.points; ++at) {
      const T* point = &points_[at * dims_];
      collector.offer(sum_of_squares([&](int axis) { return centres.along[axis] - point[axis]; }),
                      order_.id(at));
    }
  }

 private:
  static constexpr int kMinDims = 4;
  static constexpr int kLeafSize = 16;
  static_assert(kLeafSize >= kLanes<T>, "a leaf holds whole runs of the order");

  template <class Difference>
  PK_INLINE Vec<T> sum_of_squares(const Difference& difference) const {
    const Vec<T> first = difference(0);
    Vec<T> sum = first * first;
    PK_UNROLL
    for (int axis = 1; axis < kMaxTreeDims; ++axis) {
      if (axis >= kMinDims && axis >= dims_) {
        break;
      }
      const Vec<T> step = difference(axis);
      sum += step * step;
    }
    return sum;
  }

  void build(int64_t index, int64_t begin, int64_t end) {
    Node node;
    node.lowest_id = INT32_MAX;
    std::fill_n(node.lo, kMaxTreeDims, kInfinity<T>);
    std::fill_n(node.hi, kMaxTreeDims, -kInfinity<T>);
    const auto include = [&](const T* lo, const T* hi, int32_t id) {
      node.lowest_id = min(node.lowest_id, id);
      for (int axis = 0; axis < dims_; ++axis) {
        node.lo[axis] = min(node.lo[axis], lo[axis]);
        node.hi[axis] = max(node.hi[axis], hi[axis]);
      }
    };
    if (end - begin <= kLeafSize) {
      node.first = begin;
      node.points = end - begin;
      for (int64_t at = begin; at < end; ++at) {
        std::copy_n(order_.point(at), dims_, &points_[at * dims_]);
        include(order_.point(at), order_.point(at), order_.id(at));
      }
    } else {
      node.first = nodes_.size();
      node.points = TreeLinks::kInner;
      nodes_.resize(node.first + 2);
      build(node.first, begin, order_.middle(begin, end));
      build(node.first + 1, order_.middle(begin, end), end);
      for (const int child : {node.first, node.first + 1}) {
        include(nodes_[child].lo, nodes_[child].hi, nodes_[child].lowest_id);
      }
    }
    nodes_[index] = node;
  }

  KdOrder<T> order_;
  int dims_;
  Buffer<T> points_;  // in that order
  std::vector<Node> nodes_;
};

PK_ISA_END
