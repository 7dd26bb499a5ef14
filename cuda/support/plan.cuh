// Reads a kernel map on the GPU: tap by tap as it comes, or output by output through its plan.
#pragma once

#include "args/conv.h"
#include "sort.cuh"

namespace pk::gpu {

// Ranks and rows are checked as they are read, so no map can lead a kernel out of bounds.
PK_DEVICE int32_t checked_below(int32_t value, int64_t limit) {
  PK_DEVICE_REQUIRE(0 <= value && value < limit, "the kernel map names a row or tap that does not exist");
  return value;
}

struct PairLists {
  explicit PairLists(const KernelMapView& map)
      : sources(map.sources),
        targets(map.targets),
        source_rows(map.source_rows),
        target_rows(map.target_rows),
        tap_starts(map.tap_starts),
        pairs(map.pairs),
        taps(map.taps),
        inputs(map.inputs),
        outputs(map.outputs) {}

  PK_DEVICE Range pairs_of(int64_t tap) const {
    const Range range = {tap_starts[tap], tap_starts[tap + 1]};
    PK_DEVICE_REQUIRE(0 <= range.begin && range.begin <= range.end && range.end <= pairs,
                      "the kernel map's tap_starts must ascend from 0 to its number of pairs");
    return range;
  }

  PK_DEVICE int32_t source_row(int64_t pair) const {
    return checked_below(source_rows[checked_below(sources[pair], inputs)], inputs);
  }

  PK_DEVICE int32_t target_row(int64_t pair) const {
    return checked_below(target_rows[checked_below(targets[pair], outputs)], outputs);
  }

  Ptr<const int32_t> sources, targets, source_rows, target_rows;
  Ptr<const int64_t> tap_starts;
  int64_t pairs, taps, inputs, outputs;
};

// One int32 tensor: an Output for each output row, then a Link for each pair. An output's links are adjacent,
// in ascending tap. Outputs are ordered by which taps they have, so that a tile of them needs few.
struct Plan {
  struct Output {
    int32_t row, begin, end;
  };
  struct Link {
    int32_t tap, source_row;
  };

  static int64_t words_for(const KernelMapView& map) { return 3 * map.outputs + 2 * map.pairs; }

  // Unused positions past the last give row -1 and no links.
  PK_DEVICE Output output(int64_t position) const {
    if (position >= outputs) return {-1, 0, 0};
    const int32_t* at = words + 3 * position;
    return {checked_below(at[0], outputs), checked_below(at[1], pairs + 1), checked_below(at[2], pairs + 1)};
  }

  PK_DEVICE Link link(int64_t index) const {
    const int32_t* at = words + 3 * outputs + 2 * index;
    return {checked_below(at[0], taps), checked_below(at[1], inputs)};
  }

  Ptr<const int32_t> words;
  int64_t pairs, taps, inputs, outputs;
};

// Never syncs.
View<const int32_t> make_plan(const Device& device, const KernelMapView& map);

}  // namespace pk::gpu
