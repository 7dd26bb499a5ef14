// Checked arguments of the sampling ops, for every device.
#pragma once

#include "geometry.h"
#include "tensor.h"

namespace pk {

// 0.07 * 100 comes out a hair above 7, which must not count as one more pick. sampling.py does the same.
PK_HOST_DEVICE inline int64_t picks_at_ratio(double ratio, int64_t points) {
  constexpr double kLessRounding = 1 - 0x1p-50;
  return static_cast<int64_t>(ceil(ratio * static_cast<double>(points) * kLessRounding));
}

// Dense clouds come without `offsets`; packed cloud c holds rows offsets[c] to offsets[c + 1].
// Each cloud gets `npoint` picks. Packed clouds may instead have a `ratio`, or `pick_offsets`, which say
// where each one's picks lie in the result.
template <class T>
struct SamplingArgs : Call {
  SamplingArgs(const Tensor& xyz_in, const OptionalTensor& offsets_in, const Tensor& start_in, int64_t npoint,
               std::optional<double> ratio, const OptionalTensor& pick_offsets_in)
      : Call("furthest_point_sample", xyz_in),
        xyz(input<T>("xyz", xyz_in, offsets_in ? Shape{kAny, kAny} : Shape{kAny, kAny, kAny})),
        start(input<int64_t>("start", start_in, {offsets_in ? kAny : xyz.size(0)})),
        offsets(input<int64_t>("offsets", offsets_in, {start.size(0) + 1})),
        pick_offsets(input<int64_t>("pick_offsets", pick_offsets_in, {start.size(0) + 1})),
        clouds(start.size(0)),
        rows(xyz.size(offsets ? 0 : 1)),
        dims(xyz.size(offsets ? 1 : 2)),
        npoint(npoint),
        ratio(ratio) {
    require(dims > 0, op, "xyz must have at least one coordinate");
    require_rows(rows, op, "xyz");
    require_rows(npoint, op, "each sample");
    if (ratio) {
      require(0 < *ratio && *ratio <= 1, op, "ratio must be above 0 and at most 1, got ", *ratio);
      require(bool(offsets), op, "ratio is for packed clouds");
    }
    require(!pick_offsets || (offsets && !ratio), op,
            "pick_offsets are for packed clouds, in place of a ratio");
  }

  void require_enough(int64_t cloud, int64_t points, int64_t picks) const {
    require(points == 0 || picks <= points, op, "npoint must be at most the ", points, " points of cloud ",
            cloud, ", got ", picks);
  }

  View<const T> xyz;
  View<const int64_t> start;
  View<const int64_t> offsets;
  View<const int64_t> pick_offsets;
  int64_t clouds;
  int64_t rows;
  int64_t dims;
  int64_t npoint;
  std::optional<double> ratio;
};

}  // namespace pk
