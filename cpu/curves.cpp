// Morton and Hilbert codes of grid coordinates.
#include "args/curves.h"

#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/parallel.h"

PK_ISA_BEGIN
namespace {

Tensor curve_codes(Tensor coords, bool hilbert, int64_t bits) {
  const CurveCodesArgs args(coords, hilbert, bits);
  int64_t* codes = writable(args.out);
  parallel_ranges(args.rows, grain_for(hilbert ? 3 * bits : 3), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t* cell = args.coords.cpu_data() + 3 * row;
      require(args.curve.holds(cell), args.op, "coords must be from 0 to ", (1 << bits) - 1, " for ", bits,
              " bits an axis, got (", cell[0], ", ", cell[1], ", ", cell[2], ") at row ", row);
      codes[row] = args.curve.code(cell);
    }
  });
  return args.out.tensor();
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(curve_codes); }
