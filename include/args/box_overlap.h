// Checked arguments and results of the overlap of boxes and of its gradient, for every device.
#pragma once

#include "intersection.h"
#include "tensor.h"

namespace pk {

inline Measure parse_measure(const char* op, const std::string& name) {
  if (name == "area") {
    return Measure::kArea;
  }
  if (name == "iou_bev") {
    return Measure::kIouBev;
  }
  require(name == "iou_3d", op, "measure must be area, iou_bev or iou_3d, got ", name);
  return Measure::kIou3d;
}

// Each box of `a` is paired with each of its scene's in `b`. Row-by-row pairs are scenes of one box.
template <class T>
struct BoxPairs : Call {
  BoxPairs(const char* op, const Tensor& a_in, const Tensor& b_in, const std::string& measure_name)
      : Call(op, a_in),
        measure(parse_measure(op, measure_name)),
        a(input<T>("a", a_in, {kAny, kAny, kBoxColumns})),
        scenes(a.size(0)),
        rows(a.size(1)),
        b(input<T>("b", b_in, {scenes, kAny, kBoxColumns})),
        columns(b.size(1)) {
    require_rows(rows, op, "a");
    require_rows(columns, op, "b");
  }

  Measure measure;
  View<const T> a;
  int64_t scenes;
  int64_t rows;
  View<const T> b;
  int64_t columns;
};

template <class T>
struct BoxOverlapArgs : BoxPairs<T> {
  BoxOverlapArgs(const Tensor& a_in, const Tensor& b_in, const std::string& measure_name)
      : BoxPairs<T>("box_overlap", a_in, b_in, measure_name),
        out(this->template output<T>({this->scenes, this->rows, this->columns})) {}

  View<T> out;
};

template <class T>
struct BoxOverlapGradArgs : BoxPairs<T> {
  BoxOverlapGradArgs(const Tensor& grad_in, const Tensor& a_in, const Tensor& b_in,
                     const std::string& measure_name)
      : BoxPairs<T>("box_overlap_grad", a_in, b_in, measure_name),
        grad(this->template input<T>("grad", grad_in, {this->scenes, this->rows, this->columns})),
        grad_a(this->template output<T>({this->scenes, this->rows, kBoxColumns})) {}

  View<const T> grad;
  View<T> grad_a;
};

}  // namespace pk
