// Checked arguments and results of the ball query through a table of voxels, for every device.
#pragma once

#include "geometry.h"
#include "tensor.h"

namespace pk {

// Some consecutive cells along one axis.
struct CellRun {
  int32_t first;
  int32_t count;
};

// One axis of the table, and how far along it a query looks.
struct TableAxis {
  int32_t size;
  int32_t reach;

  // The cells on the grid that are within reach of `cell`, which may be anywhere.
  PK_HOST_DEVICE CellRun around(int64_t cell) const {
    if (cell < -reach || cell >= int64_t{size} + reach) {
      return {0, 0};
    }
    const int32_t first = cell > reach ? cell - reach : 0;
    const int32_t end = cell + reach < size ? cell + reach + 1 : size;
    return {first, end - first};
  }
};

struct TableShape {
  int64_t scenes;
  TableAxis z;
  TableAxis y;
  TableAxis x;

  PK_HOST_DEVICE int64_t offset(int64_t scene, int32_t at_z, int32_t at_y, int32_t at_x) const {
    return ((scene * z.size + at_z) * y.size + at_y) * x.size + at_x;
  }
};

// A point that is not finite is in no ball, even an infinite one.
template <class T>
PK_HOST_DEVICE bool within_ball(const T* centre, const T* point, T radius2) {
  return squared_distance(centre, point) <= radius2 && is_finite(point) && is_finite(centre);
}

template <class T>
struct VoxelQueryArgs : Call {
  VoxelQueryArgs(const Tensor& xyz_in, const Tensor& centres_in, const Tensor& cells_in,
                 const Tensor& table_in, const std::vector<int64_t>& reach, double radius, int64_t slots)
      : Call("voxel_query", xyz_in),
        xyz(input<T>("xyz", xyz_in, {kAny, 3})),
        centres(input<T>("centres", centres_in, {kAny, 3})),
        cells(input<int64_t>("cells", cells_in, {centres.size(0), 4})),
        table(input<int32_t>("table", table_in, {kAny, kAny, kAny, kAny})),
        radius2(static_cast<T>(radius) * static_cast<T>(radius)),
        slots(slots) {
    require(reach.size() == 3, op, "reach must have 3 entries, got ", reach.size());
    require(1 <= slots && slots <= kMaxRows, op, "nsample must be from 1 to ", kMaxRows, ", got ", slots);
    int64_t volume = 1;
    const auto axis = [&](int at) {
      require(0 <= reach[at] && reach[at] <= kMaxRows, op, "reach must be from 0 to ", kMaxRows, ", got ",
              reach[at]);
      const int64_t size = table.size(at + 1);
      require(size <= kMaxRows / volume, op, "table must have at most ", kMaxRows, " cells for each scene");
      volume *= std::max<int64_t>(size, 1);
      return TableAxis{static_cast<int32_t>(size), static_cast<int32_t>(reach[at])};
    };
    shape = {table.size(0), axis(0), axis(1), axis(2)};
    out = output<int64_t>({centres.size(0), slots});
  }

  View<const T> xyz;
  View<const T> centres;
  View<const int64_t> cells;
  View<const int32_t> table;
  T radius2;
  int64_t slots;
  TableShape shape;
  View<int64_t> out;
};

}  // namespace pk
