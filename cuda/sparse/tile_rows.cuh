// Which input rows a block's tile of outputs reads, tap by tap.
#pragma once

#include "plan.cuh"

namespace pk::gpu {

// A run of up to 32 taps. Bit t says that some output of the tile has tap first_tap + t.
struct TapRun {
  int first_tap;
  uint32_t taps;  // none are set after the last run
};

PK_DEVICE uint32_t warp_or(uint32_t bits) {
  return warp_reduce(bits, [](uint32_t a, uint32_t b) { return a | b; });
}

// All the taps of a table plan's tile. Every warp reads all its masks, which saves a barrier.
template <int Rows>
PK_DEVICE TapRun taps_of_tile(const TablePlan& plan, uint32_t first) {
  if (plan.identity) {
    return {0, 1};
  }
  uint32_t taps = 0;
#pragma unroll
  for (int row = 0; row < Rows; row += kWarpSize) {
    taps |= (plan.masks() + first + lane())[row];
  }
  return {0, warp_or(checked_below(taps, 1u << plan.taps))};
}

// For a link plan: a table in shared memory of the input row that each output reads, one run at a time.
template <int Rows>
class LinkTable {
 public:
  // The whole block fills the table for the next run of taps. Thread r owns the tile's output r, and `links`
  // are those of its links that no run has taken yet. Where duplicate coordinates give an output one tap
  // twice, the second link waits for the next run.
  PK_DEVICE TapRun advance(const LinkPlan& plan, LinkPlan::Output& links) {
    const auto peek = [&] {
      return links.begin < links.end ? plan.link(links.begin) : LinkPlan::Link{INT32_MAX};
    };
    const bool owner = threadIdx.x < Rows;
    LinkPlan::Link next = peek();
    const uint32_t lowest = warp_min(static_cast<uint32_t>(next.tap));
    if (owner && lane() == 0) {
      lowest_tap_[warp_in_block()] = lowest;
    }
    __syncthreads();
    TapRun run = {INT32_MAX, 0};
    for (int warp = 0; warp < kOwnerWarps; ++warp) {
      run.first_tap = min(run.first_tap, lowest_tap_[warp]);
    }
    if (run.first_tap == INT32_MAX) {
      return {};
    }
    if (owner) {
#pragma unroll
      for (int t = 0; t < kRunLength; ++t) {
        source_rows_[t][threadIdx.x] = -1;
      }
      uint32_t taps = 0;
      int last = -1;
      while (links.begin < links.end) {
        const int t = next.tap - run.first_tap;
        if (t <= last || t >= kRunLength) {
          break;
        }
        source_rows_[t][threadIdx.x] = next.source_row;
        taps |= 1u << t;
        last = t;
        ++links.begin;
        next = peek();
      }
      taps = warp_or(taps);
      if (lane() == 0) {
        taps_[warp_in_block()] = taps;
      }
    }
    __syncthreads();
    for (int warp = 0; warp < kOwnerWarps; ++warp) {
      run.taps |= taps_[warp];
    }
    return run;
  }

  PK_DEVICE int32_t source_row(int tap_in_run, int output) const { return source_rows_[tap_in_run][output]; }

 private:
  static constexpr int kRunLength = 32;
  static constexpr int kOwnerWarps = Rows / kWarpSize;

  int32_t source_rows_[kRunLength][Rows + 8];  // the padding puts adjacent taps in different banks
  int32_t lowest_tap_[kOwnerWarps];
  uint32_t taps_[kOwnerWarps];
};

}  // namespace pk::gpu
