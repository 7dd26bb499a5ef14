// Checked arguments and results of normal estimation, for every device.
#pragma once

#include "plane_fit.h"
#include "tensor.h"

namespace pk {

template <class T>
struct NormalsArgs : Call {
  NormalsArgs(const Tensor& xyz_in, const Tensor& idx_in)
      : Call("estimate_normals", xyz_in),
        xyz(input<T>("xyz", xyz_in, {kAny, 3})),
        idx(input<int64_t>("idx", idx_in, {kAny, kAny})),
        centres(idx.size(0)),
        slots(idx.size(1)),
        out(output<T>({centres, 3})) {}

  View<const T> xyz;
  View<const int64_t> idx;
  int64_t centres;
  int64_t slots;
  View<T> out;
};

}  // namespace pk
