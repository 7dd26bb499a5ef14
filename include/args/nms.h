// Checked arguments and results of non-maximum suppression, for every device.
#pragma once

#include "intersection.h"
#include "tensor.h"

namespace pk {

// Each scene's boxes come best first.
template <class T>
struct NmsArgs : Call {
  NmsArgs(const Tensor& boxes_in, const OptionalTensor& batch_in, double threshold)
      : Call("nms", boxes_in),
        boxes(input<T>("boxes", boxes_in, {kAny, kBoxColumns})),
        rows(boxes.size(0)),
        batch(input<int64_t>("batch", batch_in, {rows})),
        threshold(threshold),
        keep(output<bool>({rows})) {
    require_rows(rows, op, "boxes");
    require(threshold >= 0, op, "threshold must be at least 0, got ", threshold);
  }

  View<const T> boxes;
  int64_t rows;
  View<const int64_t> batch;
  T threshold;
  View<bool> keep;
};

// Of two boxes whose bounds meet. It compares in T, and so agrees with `iou_bev(...) > threshold`.
template <class T>
PK_HOST_DEVICE bool suppresses(const Box& better, const Box& worse, T threshold) {
  return static_cast<T>(overlap(better, worse, Measure::kIouBev)) > threshold;
}

}  // namespace pk
