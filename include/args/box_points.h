// Checked arguments and results of the ops that find points in boxes, for every device.
#pragma once

#include "box.h"
#include "tensor.h"

namespace pk {

inline constexpr int64_t kMaxCellsPerAxis = 1 << 20;  // so that a cell's number fits in 64 bits

template <class T>
struct PointsInBoxesArgs : Call {
  PointsInBoxesArgs(const Tensor& points_in, const Tensor& boxes_in, const OptionalTensor& batch_points_in,
                    const OptionalTensor& batch_boxes_in)
      : Call("points_in_boxes", points_in),
        points(input<T>("points", points_in, {kAny, 3})),
        boxes(input<T>("boxes", boxes_in, {kAny, kBoxColumns})),
        batch_points(input<int64_t>("batch_points", batch_points_in, {points.size(0)})),
        batch_boxes(input<int64_t>("batch_boxes", batch_boxes_in, {boxes.size(0)})),
        out(output<int64_t>({points.size(0)})) {
    require_rows(boxes.size(0), op, "boxes");
    require(bool(batch_points) == bool(batch_boxes), op,
            "give both batch_points and batch_boxes, or neither");
  }

  View<const T> points;
  View<const T> boxes;
  View<const int64_t> batch_points;
  View<const int64_t> batch_boxes;
  View<int64_t> out;
};

template <class T>
struct BoxMembersArgs : Call {
  BoxMembersArgs(const Tensor& points_in, const Tensor& boxes_in, const std::vector<int64_t>& cells)
      : Call("box_members", points_in),
        points(input<T>("points", points_in, {kAny, kAny, 3})),
        boxes(input<T>("boxes", boxes_in, {points.size(0), kAny, kBoxColumns})),
        points_each(points.size(1)),
        boxes_each(boxes.size(1)),
        all_boxes(boxes.size(0) * boxes_each),
        counts(output<int64_t>({all_boxes})) {
    require(cells.size() == 3, op, "grid must have 3 entries, got ", cells.size());
    for (const int64_t count : cells) {
      require(1 <= count && count <= kMaxCellsPerAxis, op, "grid must have 1 to ", kMaxCellsPerAxis,
              " cells along each axis, got ", count);
    }
    grid = {cells[0], cells[1], cells[2]};
  }

  // The members' rows and their cells.
  std::pair<View<int64_t>, View<int64_t>> output_members(int64_t members) const {
    require(members <= kMaxPairs, op, "the boxes must hold at most ", kMaxPairs, " points in all, got ",
            members);
    return {output<int64_t>({members}), output<int64_t>({members})};
  }

  View<const T> points;
  View<const T> boxes;
  int64_t points_each;
  int64_t boxes_each;
  int64_t all_boxes;
  View<int64_t> counts;
  BoxGrid grid;
};

}  // namespace pk
