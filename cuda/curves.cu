// Morton and Hilbert codes of grid coordinates, a thread to a row.
#include "args/curves.h"
#include "runtime/device.cuh"

namespace pk::gpu {
namespace {

__global__ void curve_codes_kernel(Ptr<const int64_t> coords, int64_t rows, GridCurve curve,
                                   Ptr<int64_t> codes) {
  const int64_t row = thread_number();
  if (row < rows) {
    PK_DEVICE_REQUIRE(curve.holds(coords + 3 * row), "coords must be from 0 to 2^bits - 1");
    codes[row] = curve.code(coords + 3 * row);
  }
}

Tensor curve_codes(Tensor coords, bool hilbert, int64_t bits) {
  const CurveCodesArgs args(coords, hilbert, bits);
  Device(args).launch_threads(curve_codes_kernel, args.rows, args.coords, args.rows, args.curve, args.out);
  return args.out.tensor();
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(curve_codes); }
