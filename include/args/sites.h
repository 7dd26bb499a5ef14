// Checked arguments of the ops that make and relate voxel sites, for every device.
#pragma once

#include "site.h"
#include "tensor.h"

namespace pk {

inline View<const Site> input_sites(const Call& call, const char* name, const Tensor& coords) {
  const auto checked = call.input<int32_t>(name, coords, {kAny, 4});
  require_rows(checked.size(0), call.op, name);
  return View<const Site>(checked.tensor());
}

inline View<Site> output_sites(const Call& call, int64_t rows) {
  return View<Site>(call.allocate({rows, 4}, ScalarType::Int));
}

// A box that the caller already knows, as its lowest site and then its highest. One that does not hold the
// sites spoils their order, and nothing else.
inline std::optional<SiteBox> input_box(const char* op, const std::vector<int64_t>& corners) {
  if (corners.empty()) {
    return std::nullopt;
  }
  require(corners.size() == 8, op, "box must have 8 values, got ", corners.size());
  SiteBox box;
  for (int column = 0; column < 4; ++column) {
    box.lo.at[column] = corners[column];
    box.hi.at[column] = corners[4 + column];
    require(box.lo.at[column] == corners[column] && box.hi.at[column] == corners[4 + column], op,
            "box must fit int32");
  }
  return box;
}

template <class T>
struct PerAxis {
  PerAxis(const char* op, const char* name, const std::vector<T>& values) {
    require(values.size() == 3, op, name, " must have 3 values, got ", values.size());
    std::copy_n(values.begin(), 3, at);
  }

  T at[3];
};

struct Stride : PerAxis<int64_t> {
  Stride(const char* op, const std::vector<int64_t>& values) : PerAxis(op, "stride", values) {
    for (int64_t step : at) {
      require(1 <= step && step <= INT32_MAX, op, "stride must be 1 to 2^31 - 1, got ", step);
    }
  }
};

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

// Takes each site to floor((site * up + offset) / down), once per offset; if `exact`, only where that
// divides.
struct Reach {
  Stride up;
  Stride down;
  bool exact;

  // Returns whether there is such a site; `overflow` is set if it does not fit int32.
  PK_HOST_DEVICE bool apply(const Site& from, const int32_t* offset, Site& to, bool& overflow) const {
    bool divides = true;
    bool fits = true;
    to.at[0] = from.at[0];
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t moved = from.at[axis + 1] * up.at[axis] + offset[axis];
      const int64_t step = down.at[axis];
      const int64_t cell = step == 1 ? moved : step == 2 ? moved >> 1 : floor_divide(moved, step);
      to.at[axis + 1] = static_cast<int32_t>(cell);
      divides &= cell * step == moved;
      fits &= cell == to.at[axis + 1];
    }
    const bool exists = divides || !exact;
    overflow |= exists && !fits;
    return exists;
  }
};

struct ReachArgs : Call {
  ReachArgs(const Tensor& coords, const Tensor& offsets_in, const std::vector<int64_t>& up,
            const std::vector<int64_t>& down, bool exact)
      : Call("sparse convolution", coords),
        sites(input_sites(*this, "coords", coords)),
        offsets(input<int32_t>("offsets", offsets_in, {kAny, 3})),
        rows(sites.size(0)),
        taps(offsets.size(0)),
        reach{{op, up}, {op, down}, exact} {
    require_rows(taps, op, "offsets");
    require_rows(rows * taps, op, "the output");
  }

  [[noreturn]] void fail_overflow() const { fail(op, "an output coordinate is beyond int32"); }

  View<const Site> sites;
  View<const int32_t> offsets;
  int64_t rows;
  int64_t taps;
  Reach reach;
};

inline void require_pairs(int64_t pairs) {
  require(pairs <= kMaxPairs, "kernel_map", "the map would hold at least ", pairs,
          " pairs, over the limit of ", kMaxPairs, "; use a smaller kernel, or fewer voxels");
}

// Pairs each coarse site with the fine sites at coarse * stride + offset. Both lists are sorted.
// Features flow from fine to coarse, or back if `transposed`; of equal source sites only the first is read.
struct KernelMapArgs : Call {
  KernelMapArgs(const Tensor& fine_in, const Tensor& coarse_in, const Tensor& offsets_in,
                const std::vector<int64_t>& stride, bool transposed)
      : Call("kernel_map", fine_in),
        fine(input_sites(*this, "fine", fine_in)),
        coarse(input_sites(*this, "coarse", coarse_in)),
        offsets(input<int32_t>("offsets", offsets_in, {kAny, 3})),
        taps(offsets.size(0)),
        stride(op, stride),
        transposed(transposed) {
    require_rows(taps, op, "offsets");
  }

  View<const Site> fine;
  View<const Site> coarse;
  View<const int32_t> offsets;
  int64_t taps;
  Stride stride;
  bool transposed;
};

// A small kernel. Along each axis, its tap i has offset dilation * i - padding.
struct Window {
  static constexpr int kMaxTaps = 31;  // so that a mask of them is a positive int32

  Window(const char* op, const std::vector<int64_t>& size_in, const std::vector<int64_t>& stride_in,
         const std::vector<int64_t>& padding_in, const std::vector<int64_t>& dilation_in)
      : size(op, "size", size_in),
        padding(op, "padding", padding_in),
        dilation(op, "dilation", dilation_in),
        stride(op, stride_in) {
    for (int axis = 0; axis < 3; ++axis) {
      const auto within = [&](const PerAxis<int64_t>& values, int64_t low, int64_t high) {
        return low <= values.at[axis] && values.at[axis] <= high;
      };
      require(within(size, 1, kMaxTaps / taps), op, "size must give 1 to ", kMaxTaps, " taps");
      require(within(dilation, 1, INT32_MAX) && within(padding, -INT32_MAX, INT32_MAX) &&
                  offset(axis, size.at[axis] - 1) <= INT32_MAX,
              op, "dilation must be positive, and the offsets must fit int32");
      taps *= size.at[axis];
    }
  }

  PK_HOST_DEVICE int64_t offset(int axis, int64_t i) const {
    return dilation.at[axis] * i - padding.at[axis];
  }

  PerAxis<int64_t> size;
  PerAxis<int64_t> padding;
  PerAxis<int64_t> dilation;
  Stride stride;
  int taps = 1;
};

using PlannedMap = std::tuple<Tensor, Tensor, Tensor, Tensor>;  // sources, targets, tap_starts and plan

// As KernelMapArgs, from fine to coarse. The rows are for the plan.
struct WindowMapArgs : Call {
  WindowMapArgs(const Tensor& fine_in, const Tensor& fine_rows_in, const Tensor& coarse_in,
                const Tensor& coarse_rows_in, const Window& window)
      : Call("kernel_map", fine_in),
        fine(input_sites(*this, "fine", fine_in)),
        coarse(input_sites(*this, "coarse", coarse_in)),
        fine_rows(input<int32_t>("fine_rows", fine_rows_in, {fine.size(0)})),
        coarse_rows(input<int32_t>("coarse_rows", coarse_rows_in, {coarse.size(0)})),
        window(window) {}

  View<const Site> fine;
  View<const Site> coarse;
  View<const int32_t> fine_rows;
  View<const int32_t> coarse_rows;
  Window window;
};

}  // namespace pk
