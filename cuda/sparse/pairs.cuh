// Reads a kernel map's pair lists on the GPU, tap by tap.
#pragma once

#include "../runtime/sort.cuh"
#include "args/pairs.h"

namespace pk::gpu {

// Ranks and rows are checked as they are read, so no map can lead a kernel out of bounds.
PK_DEVICE int32_t checked_below(int32_t value, uint32_t limit) {
  PK_DEVICE_REQUIRE(static_cast<uint32_t>(value) < limit,
                    "the kernel map names a row or tap that does not exist");
  return value;
}

// The lists may end with spare room, so that whoever made them need not have counted the pairs.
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

  PK_DEVICE int64_t used() const { return pairs_of(taps - 1).end; }

  PK_DEVICE int32_t tap_of(int64_t pair) const {
    const int64_t tap = partition_point(1, taps, [&](int64_t t) { return tap_starts[t] <= pair; }) - 1;
    const Range own = pairs_of(tap);
    PK_DEVICE_REQUIRE(own.begin <= pair && pair < own.end,
                      "the kernel map's tap_starts must cover its pairs");
    return tap;
  }

  PK_DEVICE int32_t source_row(int64_t pair) const {
    return checked_below(source_rows[checked_below(sources[pair], inputs)], inputs);
  }

  PK_DEVICE int32_t target_row(int64_t pair) const {
    return checked_below(target_rows[checked_below(targets[pair], outputs)], outputs);
  }

  Ptr<const int32_t> sources;
  Ptr<const int32_t> targets;
  Ptr<const int32_t> source_rows;
  Ptr<const int32_t> target_rows;
  Ptr<const int64_t> tap_starts;
  int64_t pairs;
  int64_t taps;
  int64_t inputs;
  int64_t outputs;
};

}  // namespace pk::gpu
