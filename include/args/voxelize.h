// Checked arguments of voxelisation, for every device.
#pragma once

#include "geometry.h"
#include "sites.h"

namespace pk {

struct VoxelGrid {
  PerAxis<double> size;
  PerAxis<double> origin;

  PK_HOST_DEVICE static double cell(double position, double origin, double size) {
    return floor((position - origin) / size);
  }

  PK_HOST_DEVICE double cell(double position, int axis) const {
    return cell(position, origin.at[axis], size.at[axis]);
  }

  PK_HOST_DEVICE static bool fits(double cell) { return (INT32_MIN <= cell) & (cell <= INT32_MAX); }
};

template <class T>
struct VoxelizeArgs : Call {
  VoxelizeArgs(const Tensor& points_in, const OptionalTensor& batch_in, const std::vector<double>& size,
               const std::vector<double>& origin)
      : Call("voxelize", points_in),
        points(input<T>("points", points_in, {kAny, 3})),
        rows(points.size(0)),
        batch(input<int64_t>("batch", batch_in, {rows})),
        grid{{op, "voxel_size", size}, {op, "origin", origin}} {
    require_rows(rows, op, "points");
  }

  [[noreturn]] void fail_out_of_range(int64_t row) const {
    fail(op, "the cell of points[", row,
         "] is beyond int32; pass an origin near the points, or a larger voxel_size");
  }

  View<const T> points;
  int64_t rows;
  View<const int64_t> batch;
  VoxelGrid grid;
};

}  // namespace pk
