// The overlap of boxes, a thread to each pair. For the gradient a group of lanes takes each row and sums over
// its columns, so there are no atomics and the sums keep one order.
#include <bit>

#include "args/box_overlap.h"
#include "runtime/warp.cuh"
#include "spatial/boxes.cuh"

namespace pk::gpu {
namespace {

struct PairGrid {
  BoxTable a;
  BoxTable b;
  int64_t all_rows;  // of `a`, through all scenes
  int64_t rows;
  int64_t columns;
  Measure measure;

  // The first box of `b` in the scene of this row of `a`.
  PK_DEVICE int64_t first_partner(int64_t row) const { return row / rows * columns; }
};

template <class T>
__global__ void box_overlap_kernel(PairGrid pairs, Ptr<T> out) {
  const int64_t pair = thread_number();
  if (pair >= pairs.all_rows * pairs.columns) {
    return;
  }
  const int64_t row = pair / pairs.columns;
  const int64_t other = pairs.first_partner(row) + pair % pairs.columns;
  const bool near = pairs.a.bounds[row].meets(pairs.b.bounds[other]);
  out[pair] = near ? overlap(pairs.a.boxes[row], pairs.b.boxes[other], pairs.measure) : 0;
}

// `width` lanes, a power of two, share a row.
template <class T>
__global__ void box_overlap_grad_kernel(PairGrid pairs, int width, Ptr<const T> grad, Ptr<T> grad_a) {
  const int64_t row = thread_number() / width;
  const int first_column = lane() % width;
  BoxSlopes sum;
  if (row < pairs.all_rows) {
    const Bounds bounds = pairs.a.bounds[row];
    const int64_t first = pairs.first_partner(row);
    for (int64_t column = first_column; column < pairs.columns; column += width) {
      const T weight = grad[row * pairs.columns + column];
      if (weight != 0 && bounds.meets(pairs.b.bounds[first + column])) {
        sum.add(overlap_slopes(pairs.a.boxes[row], pairs.b.boxes[first + column], pairs.measure), weight);
      }
    }
  }
#pragma unroll
  for (int column = 0; column < kBoxColumns; ++column) {
    const double total = warp_sum(sum.by[column], width);
    if (row < pairs.all_rows && first_column == 0) {
      grad_a[row * kBoxColumns + column] = total;
    }
  }
}

template <class T>
PairGrid pair_up(const BoxPairs<T>& args, const PreparedBoxes& a, const PreparedBoxes& b) {
  return {a.table(), b.table(), args.scenes * args.rows, args.rows, args.columns, args.measure};
}

Tensor box_overlap(Tensor a, Tensor b, StringArg measure) {
  return dispatch_positions("box_overlap", a, [&]<class T>() {
    const BoxOverlapArgs<T> args(a, b, measure);
    const Device device(args);
    const PreparedBoxes own(device, args.a);
    const PreparedBoxes others(device, args.b);
    device.launch_threads(box_overlap_kernel<T>, args.out.numel(), pair_up(args, own, others), args.out);
    return args.out.tensor();
  });
}

Tensor box_overlap_grad(Tensor grad, Tensor a, Tensor b, StringArg measure) {
  return dispatch_positions("box_overlap_grad", a, [&]<class T>() {
    const BoxOverlapGradArgs<T> args(grad, a, b, measure);
    const Device device(args);
    const PreparedBoxes own(device, args.a);
    const PreparedBoxes others(device, args.b);
    const PairGrid pairs = pair_up(args, own, others);
    const int width = std::bit_ceil<uint32_t>(min<int64_t>(args.columns, kWarpSize));
    device.launch_threads(box_overlap_grad_kernel<T>, pairs.all_rows * width, pairs, width, args.grad,
                          args.grad_a);
    return args.grad_a.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(box_overlap);
  PK_CUDA_OP(box_overlap_grad);
}
