// Makes the plan of a small kernel, where no output has a tap twice.
#pragma once

#include "plan.cuh"

namespace pk::gpu {

// The rank of the input that each output reads at each tap, or -1: [tap][the output's rank].
struct NeighbourTable {
  Ptr<const int32_t> ranks;
  Ptr<const int32_t> source_rows;
  Ptr<const int32_t> target_rows;
  Ptr<const int64_t> tap_starts;
  int64_t outputs;
  int taps;
};

// Neither syncs.
View<int32_t> make_table_plan(const Device& device, const NeighbourTable& table);
View<int32_t> make_table_plan(const Device& device, const KernelMapView& map);

}  // namespace pk::gpu
