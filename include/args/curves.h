// Checked arguments and results of curve_codes, for every device.
#pragma once

#include "curve_codes.h"
#include "tensor.h"

namespace pk {

struct CurveCodesArgs : Call {
  CurveCodesArgs(const Tensor& coords_in, bool hilbert, int64_t bits)
      : Call("curve_codes", coords_in),
        coords(input<int64_t>("coords", coords_in, {kAny, 3})),
        rows(coords.size(0)),
        curve{hilbert, static_cast<int>(bits)},
        out(output<int64_t>({rows})) {
    require(1 <= bits && bits <= kMaxCurveLevels, op, "bits must be from 1 to ", kMaxCurveLevels, ", got ",
            bits);
  }

  View<const int64_t> coords;
  int64_t rows;
  GridCurve curve;
  View<int64_t> out;
};

}  // namespace pk
