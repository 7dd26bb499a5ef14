// Checked arguments and results of a linear layer over grouped points, for every device.
#pragma once

#include "epilogue.h"

namespace pk {

// A row for each slot of `idx`: the neighbour's offset from its centre, in units, through the first three
// columns of `weight`; plus its row of `projected`, which is the features through the other columns. Index -1
// stands for a point at the origin with no features. P is the positions' type.
template <class T, class P>
struct GroupLinearArgs : Call {
  GroupLinearArgs(const Tensor& xyz_in, const Tensor& centres_in, const Tensor& idx_in, double unit,
                  const OptionalTensor& projected_in, const Tensor& weight_in, const EpilogueTensors& given)
      : Call("group_linear", xyz_in),
        xyz(input<P>("xyz", xyz_in, {kAny, 3})),
        centres(input<P>("centres", centres_in, {kAny, 3})),
        idx(input<int64_t>("idx", idx_in, {centres.size(0), kAny})),
        weight(input<T>("weight", weight_in, {kAny, kAny})),
        points(xyz.size(0)),
        slots(idx.size(1)),
        rows(idx.numel()),
        channels(weight.size(0)),
        unit(static_cast<P>(unit)),
        projected(input<T>("projected", projected_in, {points, channels})),
        epilogue(*this, given, rows, channels) {
    require(weight.size(1) >= 3, op, "weight must have at least 3 columns, got ", weight.size(1));
    require(channels > 0, op, "weight must have at least one row");
    require_rows(rows, op, "the result");
    require_channels(channels, op);
    out = output<T>({rows, channels});
    offsets = output<T>({rows, 3});
  }

  std::tuple<Tensor, Tensor> results() const { return {out.tensor(), offsets.tensor()}; }

  View<const P> xyz;
  View<const P> centres;
  View<const int64_t> idx;
  View<const T> weight;
  int64_t points;
  int64_t slots;
  int64_t rows;
  int64_t channels;
  P unit;
  View<const T> projected;
  EpilogueArgs<T> epilogue;
  View<T> out;
  View<T> offsets;
};

// Subtracting before narrowing keeps the precision of far-away points.
template <class T, class P>
PK_HOST_DEVICE T offset_in_units(const P* xyz, int64_t row, const P* centre, P unit, int axis) {
  return T(acc_t<T>(((row < 0 ? 0 : xyz[3 * row + axis]) - centre[axis]) / unit));
}

}  // namespace pk
