// Checked arguments of the ops that build kernel maps, for every device.
#pragma once

#include "sites.h"

namespace pk {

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
  static constexpr int kMaxTaps = 125;  // so that a table of taps by outputs is of tolerable size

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
                const Tensor& coarse_rows_in)
      : Call("kernel_map", fine_in),
        fine(input_sites(*this, "fine", fine_in)),
        coarse(input_sites(*this, "coarse", coarse_in)),
        fine_rows(input<int32_t>("fine_rows", fine_rows_in, {fine.size(0)})),
        coarse_rows(input<int32_t>("coarse_rows", coarse_rows_in, {coarse.size(0)})) {}

  View<const Site> fine;
  View<const Site> coarse;
  View<const int32_t> fine_rows;
  View<const int32_t> coarse_rows;
};

}  // namespace pk
