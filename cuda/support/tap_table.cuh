// A block's copy, in shared memory, of what its tile of outputs reads.
#pragma once

#include "operand.cuh"
#include "plan.cuh"

namespace pk::gpu {

// Which input row each of `Rows` outputs reads, for a window of taps. A table plan needs only one window.
template <int Rows>
class TapTable {
 public:
  static constexpr int kWindow = 32;

  struct Window {
    int first_tap;
    uint32_t taps;  // bit t says that some output has tap first_tap + t; none are set after the last window
  };

  // The whole block loads the tile that starts at position `first`, and gets its first window. `links` are
  // those of thread r's output, r, that have yet to be tabled.
  PK_DEVICE Window start(const Plan& plan, int64_t first, LinkPlan::Output& links) {
    links = {};
    if (plan.tabled) return load(plan.table(), first);
    if (threadIdx.x < Rows) {
      links = plan.output(first + threadIdx.x);
      output_rows_[threadIdx.x] = links.row;
    }
    return advance(plan, links);
  }

  // Where duplicate coordinates give an output one tap twice, the second waits for the next window.
  PK_DEVICE Window advance(const Plan& plan, LinkPlan::Output& links) {
    if (plan.tabled) return {};
    const auto peek = [&] {
      return links.begin < links.end ? plan.link(links.begin) : LinkPlan::Link{INT32_MAX};
    };
    const bool owner = threadIdx.x < Rows;
    LinkPlan::Link next = peek();
    const uint32_t lowest = warp_min(static_cast<uint32_t>(next.tap));
    if (owner && lane() == 0) lowest_tap_[warp_in_block()] = lowest;
    __syncthreads();
    Window window = {INT32_MAX, 0};
    for (int warp = 0; warp < kOwnerWarps; ++warp)
      window.first_tap = min(window.first_tap, lowest_tap_[warp]);
    if (window.first_tap == INT32_MAX) return {};
    if (owner) {
      uint32_t taps = 0;
      for (int t = 0; t < kWindow; ++t) {
        const bool linked = next.tap - window.first_tap == t && links.begin < links.end;
        source_rows_[t][threadIdx.x] = linked ? next.source_row : -1;
        if (!linked) continue;
        taps |= 1u << t;
        ++links.begin;
        next = peek();
      }
      taps = warp_or(taps);
      if (lane() == 0) taps_[warp_in_block()] = taps;
    }
    __syncthreads();
    for (int warp = 0; warp < kOwnerWarps; ++warp) window.taps |= taps_[warp];
    return window;
  }

  PK_DEVICE int32_t source_row(int tap_in_window, int output) const {
    return source_rows_[tap_in_window][output];
  }
  PK_DEVICE int32_t output_row(int output) const { return output_rows_[output]; }

 private:
  static constexpr int kOwnerWarps = Rows / kWarpSize;
  static constexpr int kTapsAtOnce = kProductThreads / Rows;
  static constexpr int kLoadsInFlight = 8;

  PK_DEVICE static uint32_t warp_or(uint32_t bits) {
    return warp_reduce(bits, [](uint32_t a, uint32_t b) { return a | b; });
  }

  // Every warp reads all the masks, which saves a barrier.
  PK_DEVICE Window load(const TablePlan& plan, int64_t first) {
    const int output = threadIdx.x % Rows;
    uint32_t taps = 0;
#pragma unroll
    for (int warp = 0; warp < kOwnerWarps; ++warp) taps |= plan.taps_of(first + warp * kWarpSize + lane());
    if (threadIdx.x < Rows) output_rows_[output] = plan.output_row(first + output);
    taps = warp_or(taps);

    for (int tap = threadIdx.x / Rows; tap < plan.taps; tap += kLoadsInFlight * kTapsAtOnce) {
      int32_t rows[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int own = tap + i * kTapsAtOnce;
        rows[i] = taps >> own & 1 ? plan.source_row(own, first + output) : -1;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        source_rows_[tap + i * kTapsAtOnce][output] = plan.checked(rows[i]);
    }
    __syncthreads();
    return {0, taps};
  }

  int32_t source_rows_[kWindow][Rows], output_rows_[Rows];
  int32_t lowest_tap_[kOwnerWarps];
  uint32_t taps_[kOwnerWarps];
};

}  // namespace pk::gpu
