// Reads a kernel map on the GPU: tap by tap as it comes, or output by output through its plan.
#pragma once

#include "args/conv.h"
#include "sort.cuh"
#include "warp.cuh"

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

  Ptr<const int32_t> sources, targets, source_rows, target_rows;
  Ptr<const int64_t> tap_starts;
  int64_t pairs, taps, inputs, outputs;
};

// A plan orders the outputs by which taps they have, so that a tile of them needs few, and says what each
// reads. It is one int32 tensor, in one of two forms.

// For any map. An Output for each position, then a Link for each pair. An output's links are adjacent, in
// ascending tap.
struct LinkPlan {
  struct Output {
    int32_t row, begin, end;
  };
  struct Link {
    int32_t tap, source_row;
  };

  static Shape shape_for(const KernelMapView& map) { return {3 * map.outputs + 2 * map.pairs}; }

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

// For a small kernel, where no output has a tap twice. Each position is a column, which holds its output row,
// the mask of its taps, and then its input row at each tap, or -1. A block can load its share all at once.
struct TablePlan {
  static constexpr int kMaxTaps = 31, kHeaderRows = 2;

  static Shape shape_for(const KernelMapView& map) { return {kHeaderRows + map.taps, map.outputs}; }

  // Unused positions past the last give row -1 and no taps.
  PK_DEVICE int32_t output_row(int64_t position) const {
    return position < outputs ? checked_below(words[position], outputs) : -1;
  }

  PK_DEVICE uint32_t taps_of(int64_t position) const {
    return position < outputs ? checked_below(words[outputs + position], int64_t{1} << taps) : 0;
  }

  PK_DEVICE int32_t source_row(int tap, int64_t position) const {
    return position < outputs ? words[(kHeaderRows + tap) * outputs + position] : -1;
  }

  // For what source_row gave. It is apart, so that many loads can be in flight before the first is checked.
  PK_DEVICE int32_t checked(int32_t row) const { return row == -1 ? row : checked_below(row, inputs); }

  Ptr<const int32_t> words;
  int64_t taps, inputs, outputs;
};

struct Plan : LinkPlan {
  Plan(const KernelMapView& map, const View<const int32_t>& words)
      : LinkPlan{words, map.pairs, map.taps, map.inputs, map.outputs}, tabled(words.tensor().dim() == 2) {}

  PK_DEVICE TablePlan table() const { return {words, taps, inputs, outputs}; }

  // Calls `body(tap, input row)` for what one position reads, in ascending tap, and returns its output row.
  template <class Body>
  PK_DEVICE int32_t for_each_input(int64_t position, const Body& body) const {
    if (tabled) {
      for (uint32_t left = table().taps_of(position); left; left &= left - 1) {
        body(lowest_bit(left), checked_below(table().source_row(lowest_bit(left), position), inputs));
      }
      return table().output_row(position);
    }
    const Output own = output(position);
    for (int index = own.begin; index < own.end; ++index) {
      const Link next = link(index);
      body(next.tap, next.source_row);
    }
    return own.row;
  }

  bool tabled;
};

// Never syncs. `one_per_tap` promises that no output has a tap twice.
View<const int32_t> make_plan(const Device& device, const KernelMapView& map, bool one_per_tap);

// Checks that a plan from make_plan has the shape that `map` gives it.
View<const int32_t> input_plan(const Call& call, const Tensor& plan, const KernelMapView& map);

}  // namespace pk::gpu
