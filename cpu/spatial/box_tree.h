// A packed R-tree over boxes' bounds. A node has a child in each lane, so one comparison tests them all.
// Unlike a grid, it takes memory in proportion to the boxes whatever their sizes and places.
#pragma once

#include <bit>
#include <vector>

#include "../runtime/simd.h"
#include "box.h"
#include "kd_order.h"

PK_ISA_BEGIN

class BoxTree {
 public:
  template <class T>
  BoxTree(const T* rows, int64_t count, double margin = 0) : boxes_(count) {
    std::vector<float> centres(2 * count);
    parallel_ranges(count, grain_for(kWorkPerBox), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        boxes_[row] = Box::from_row(rows + row * kBoxColumns, margin);
        centres[2 * row] = clamped(boxes_[row].centre.x, -kFarthest, kFarthest);
        centres[2 * row + 1] = clamped(boxes_[row].centre.y, -kFarthest, kFarthest);
      }
    });
    const KdOrder<float> order(centres.data(), count, 2, kFanOut);
    std::vector<Bounds> level(count);
    rows_.resize(count);
    for (int64_t at = 0; at < count; ++at) {
      rows_[at] = order.id(at);
      level[at] = boxes_[rows_[at]].bounds();
    }
    while (level.size() > 1 || (level.size() == 1 && levels_.empty())) {
      level = add_level(level);
    }
  }

  const Box& box(int64_t row) const { return boxes_[row]; }

  // Calls `visit(row)` for each box whose bounds meet `query`, in no useful order.
  template <class Visit>
  void for_each_meeting(const Bounds& query, const Visit& visit) const {
    if (!levels_.empty()) {
      descend(levels_.size() - 1, 0, query, visit);
    }
  }

 private:
  static constexpr int kFanOut = kLanes<float>;
  static constexpr int64_t kWorkPerBox = 64;
  static constexpr double kFarthest = 1e38;  // KdOrder would drop a centre that overflowed float32

  struct Node {
    float low_x[kFanOut];
    float low_y[kFanOut];
    float high_x[kFanOut];
    float high_y[kFanOut];
  };

  // Packs `children` into nodes, and returns the nodes' own bounds.
  PK_OUT_OF_LINE std::vector<Bounds> add_level(const std::vector<Bounds>& children) {
    std::vector<Node>& nodes = levels_.emplace_back(ceil_divide(children.size(), kFanOut));
    std::vector<Bounds> parents(nodes.size());
    for (size_t at = 0; at < nodes.size() * kFanOut; ++at) {
      const Bounds child = at < children.size() ? children[at] : Bounds{};
      Node& node = nodes[at / kFanOut];
      node.low_x[at % kFanOut] = child.low_x;
      node.low_y[at % kFanOut] = child.low_y;
      node.high_x[at % kFanOut] = child.high_x;
      node.high_y[at % kFanOut] = child.high_y;
      // fmin and fmax pass over the NaNs of empty bounds.
      Bounds& parent = parents[at / kFanOut];
      parent = {std::fmin(parent.low_x, child.low_x), std::fmin(parent.low_y, child.low_y),
                std::fmax(parent.high_x, child.high_x), std::fmax(parent.high_y, child.high_y)};
    }
    return parents;
  }

  template <class Visit>
  void descend(int level, int64_t number, const Bounds& query, const Visit& visit) const {
    const Node& node = levels_[level][number];
    uint32_t meeting = bits(load(node.low_x) <= query.high_x) & bits(load(node.high_x) >= query.low_x) &
                       bits(load(node.low_y) <= query.high_y) & bits(load(node.high_y) >= query.low_y);
    for (; meeting != 0; meeting &= meeting - 1) {
      const int64_t child = number * kFanOut + std::countr_zero(meeting);
      if (level == 0) {
        visit(rows_[child]);
      } else {
        descend(level - 1, child, query, visit);
      }
    }
  }

  std::vector<Box> boxes_;
  std::vector<int32_t> rows_;              // of the boxes, in the leaves' order
  std::vector<std::vector<Node>> levels_;  // from the leaves up
};

PK_ISA_END
