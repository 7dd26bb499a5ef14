// Checked arguments and results of thinning neighbour lists to evenly spaced ranks, for every device.
#pragma once

#include "host_device.h"
#include "tensor.h"

namespace pk {

// The rank that `slot` takes among `count` neighbours. The step is a float32, as it is in pointops.
PK_HOST_DEVICE inline int64_t spaced_rank(int64_t slot, int64_t count, int64_t slots) {
  if (count <= slots) {
    return slot;
  }
  const float step = static_cast<float>(count) / static_cast<float>(slots);
  const int64_t rank = static_cast<int64_t>(static_cast<float>(slot) * step);
  return rank < count ? rank : count - 1;
}

struct SpacedNeighboursArgs : Call {
  SpacedNeighboursArgs(const Tensor& offsets_in, const Tensor& idx_in, const Tensor& dist2_in, int64_t slots)
      : Call("spaced_neighbours", offsets_in),
        offsets(input<int64_t>("offsets", offsets_in, {kAny})),
        idx(input<int64_t>("idx", idx_in, {kAny})),
        dist2(input<float>("dist2", dist2_in, {idx.size(0)})),
        lists(offsets.size(0) - 1),
        entries(idx.size(0)),
        slots(slots) {
    require(lists >= 0, op, "offsets must have at least one entry");
    require_rows(entries, op, "idx");
    require(1 <= slots && slots <= kMaxRows, op, "nsample must be from 1 to ", kMaxRows, ", got ", slots);
    kept_idx = output<int64_t>({lists, slots});
    kept_dist2 = output<float>({lists, slots});
  }

  View<const int64_t> offsets;
  View<const int64_t> idx;
  View<const float> dist2;
  int64_t lists;
  int64_t entries;
  int64_t slots;
  View<int64_t> kept_idx;
  View<float> kept_dist2;
};

}  // namespace pk
