// Checked arguments of the ops that sort and derive voxel sites, for every device.
#pragma once

#include "rounding.h"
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
// sites spoils their order, and nothing else. It is optional, not empty: AOTInductor turns [] into None.
using Corners = std::optional<std::vector<int64_t>>;

inline std::optional<SiteBox> input_box(const char* op, const Corners& given) {
  if (!given) {
    return std::nullopt;
  }
  const std::vector<int64_t>& corners = *given;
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

}  // namespace pk
