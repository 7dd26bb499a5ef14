// What a small kernel's outputs read, none of them at one tap twice, and the plans that are made from that.
#pragma once

#include "plan.cuh"

namespace pk::gpu {

// The rank of the input that each output reads at each tap, or -1: [tap][the output's rank].
struct NeighbourTable {
  // Calls `body(tap, input's rank)` for what one output reads, in ascending tap.
  template <class Body>
  PK_DEVICE void for_each_neighbour(int64_t rank, const Body& body) const {
    constexpr int kInFlight = 4;
    const int32_t* cell = ranks + rank;
    for (int first = 0; first < taps; first += kInFlight) {
      int32_t found[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, cell += outputs) {
        found[i] = first + i < taps ? *cell : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (found[i] >= 0) {
          body(first + i, found[i]);
        }
      }
    }
  }

  Ptr<const int32_t> ranks;
  Ptr<const int32_t> source_rows;
  Ptr<const int32_t> target_rows;
  Ptr<const int64_t> tap_starts;
  int64_t outputs;
  int taps;
};

// None of these syncs. A link plan has room for `pairs`, which is at least as many as the table holds.
View<int32_t> make_link_plan(const Device& device, const NeighbourTable& table, int64_t pairs);
View<int32_t> make_table_plan(const Device& device, const NeighbourTable& table);
View<int32_t> make_table_plan(const Device& device, const KernelMapView& map);

}  // namespace pk::gpu
