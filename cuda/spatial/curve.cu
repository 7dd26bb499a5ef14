// One sort orders all clouds: a key holds its cloud's first row above its position on the curve.
//
// A cloud's grid is placed by the medians of a sample rather than by its bounding box, so an outlier does not
// squeeze everything else into one cell.
#include <bit>

#include "curve.cuh"
#include "curve_codes.h"

namespace pk::gpu {
namespace {

// Half the grid's width, in median distances from its middle. A LiDAR sweep spans about ten.
constexpr int kHalfWidth = 16;

// The cube that a cloud's grid covers.
template <class T>
struct Frame {
  T middle[3];
  T half_width;
};

// The median of the lanes' values that are not NaN, or NaN if there are none.
template <class T>
PK_DEVICE T warp_median(T value) {
  int rank = 0;
  for (int other = 0; other < kWarpSize; ++other) {
    const T rival = from_lane(value, other);
    rank += rival < value || (rival == value && other < lane());
  }
  const int count = __popc(ballot(value == value));
  return from_lane(value, lowest_bit(ballot(value == value && rank == count / 2)));
}

// The host does not know how many clouds there are, so frames are stored in one slot for every 32 rows, with
// a warp for each. A cloud uses the slot of its first row. Clouds of up to 32 rows need no order and no
// frame, and a longer one covers the last row of its slot, so no two compete for a slot.
template <class T>
__global__ void frame_kernel(Ptr<const T> xyz, int dims, RaggedBatch clouds, Ptr<Frame<T>> frames) {
  const int64_t slot = warp_number();
  const int64_t last_row = slot * kWarpSize + kWarpSize - 1;
  if (last_row >= clouds.rows) {
    return;
  }
  const Range cloud = clouds.rows_of(clouds.id_of(last_row));
  if (cloud.begin / kWarpSize != slot || cloud.size() <= kWarpSize) {
    return;
  }

  // Each lane samples one point. Golden-ratio steps keep the samples from lining up with a scanner's rings.
  const T* sample = xyz + dims * (cloud.begin + (cloud.size() * (lane() * 0x9e3779b9u) >> 32));
  const bool usable = is_finite(sample);
  Frame<T> frame;
  T distance = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    frame.middle[axis] = warp_median(usable ? sample[axis] : kNaN<T>);
    distance = fmax(distance, fabs(sample[axis] - frame.middle[axis]));
  }
  frame.half_width = kHalfWidth * warp_median(usable && distance > 0 ? distance : kNaN<T>);
  if (lane() == 0) {
    frames[slot] = frame;
  }
}

template <class T>
__global__ void curve_key_kernel(Ptr<const T> xyz, int dims, RaggedBatch clouds, Ptr<const Frame<T>> frames,
                                 int levels, Ptr<int64_t> keys) {
  const int64_t row = thread_number();
  if (row >= clouds.rows) {
    return;
  }
  const Range cloud = clouds.rows_of(clouds.id_of(row));
  const int64_t slot = cloud.begin / kWarpSize;
  uint64_t code = 0;
  if (cloud.size() > kWarpSize) {
    const Frame<T> frame = frames[slot];
    const T half = 1 << (levels - 1);
    const T scale = half / frame.half_width;
    uint32_t cell[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {  // points beyond the grid join its edge, and NaN its corner
      cell[axis] =
          fmin(fmax((xyz[dims * row + axis] - frame.middle[axis]) * scale + half, T{0}), 2 * half - 1);
    }
    code = hilbert_code(cell, levels);
  }
  keys[row] = slot << 3 * levels | code;
}

template <class T>
__global__ void arrange_kernel(Ptr<const T> xyz, int dims, Ptr<const int64_t> order, int64_t rows,
                               Ptr<Point<T>> points) {
  const int64_t at = thread_number();
  if (at >= rows) {
    return;
  }
  const int64_t row = order[at];
  const T* own = xyz + dims * row;
  Point<T> point = {{own[0], own[1], own[2]}, static_cast<Bits<T>>(row)};
  if (!is_finite(own, dims)) {
    point = {{kNaN<T>, kNaN<T>, kNaN<T>}, kNoRow};
  }
  points[at] = point;
}

}  // namespace

template <class T>
View<Point<T>> sort_along_curve(const Device& device, Ptr<const T> xyz, int dims, const RaggedBatch& clouds) {
  const int64_t rows = clouds.rows;
  const int64_t slots = ceil_divide(rows, kWarpSize);
  const int levels = (63 - static_cast<int>(std::bit_width(static_cast<uint64_t>(slots)))) / 3;
  const auto frames = device.scratch<Frame<T>>(slots);
  const auto keys = device.call.output<int64_t>({rows});
  device.launch_threads(frame_kernel<T>, rows, xyz, dims, clouds, frames);
  device.launch_threads(curve_key_kernel<T>, rows, xyz, dims, clouds, frames, levels, keys);
  const auto order = sort<int64_t>(device, keys.tensor()).origins;
  const auto points = device.scratch<Point<T>>(rows);
  device.launch_threads(arrange_kernel<T>, rows, xyz, dims, order, rows, points);
  return points;
}

template View<Point<float>> sort_along_curve(const Device&, Ptr<const float>, int, const RaggedBatch&);
template View<Point<double>> sort_along_curve(const Device&, Ptr<const double>, int, const RaggedBatch&);

}  // namespace pk::gpu
