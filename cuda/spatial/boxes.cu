#include "boxes.cuh"

namespace pk::gpu {
namespace {

template <class T>
__global__ void prepare_boxes_kernel(Ptr<const T> rows, int64_t count, double margin, Ptr<Box> boxes,
                                     Ptr<Bounds> bounds) {
  const int64_t row = thread_number();
  if (row >= count) {
    return;
  }
  const Box box = Box::from_row<T>(rows + row * kBoxColumns, margin);
  boxes[row] = box;
  bounds[row] = box.bounds();
}

}  // namespace

template <class T>
PreparedBoxes::PreparedBoxes(const Device& device, const View<const T>& rows, double margin) {
  const int64_t count = rows.numel() / kBoxColumns;
  boxes = device.scratch<Box>(count);
  bounds = device.scratch<Bounds>(count);
  device.launch_threads(prepare_boxes_kernel<T>, count, rows, count, margin, boxes, bounds);
}

template PreparedBoxes::PreparedBoxes(const Device&, const View<const float>&, double);
template PreparedBoxes::PreparedBoxes(const Device&, const View<const double>&, double);

}  // namespace pk::gpu
