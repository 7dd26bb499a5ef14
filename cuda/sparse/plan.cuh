// Reads a kernel map on the GPU output by output, through its plan.
//
// A plan orders the outputs by which taps they have, so that a tile of them needs few, and says what each
// reads. It is one int32 tensor, whose length tells which form it has.
#pragma once

#include "../runtime/warp.cuh"
#include "pairs.cuh"

namespace pk::gpu {

// A mask's position in the Gray code sequence. Outputs are sorted by it, so neighbours differ in few taps.
PK_DEVICE uint32_t gray_index(uint32_t mask) {
#pragma unroll
  for (int shift = 1; shift < 32; shift *= 2) {
    mask ^= mask >> shift;
  }
  return mask;
}

// The whole warp gives each of up to 31 taps its bit in such a mask. Rare taps take the high bits, since a
// tile that has one pays for it in all its rows.
PK_DEVICE int bit_of_lanes_tap(const int64_t* tap_starts, int taps) {
  const uint32_t own = lane() < taps ? uint64_t(tap_starts[lane() + 1]) - uint64_t(tap_starts[lane()]) : 0;
  int commoner = 0;
  for (int other = 0; other < taps; ++other) {
    const uint32_t size = from_lane(own, other);
    commoner += size > own || (size == own && other < lane());
  }
  return commoner;
}

// For a small kernel, where no output has a tap twice. Each position is a column, which holds its output row,
// the mask of its taps, and then its input row at each tap, or -1. Columns with row -1 and no taps pad it to
// whole tiles. With no words at all, it is the identity: one tap, at which each output reads its own row.
struct TablePlan {
  static constexpr int kMaxTaps = 31;
  static constexpr int kHeaderRows = 2;
  static constexpr int kMaxTileRows = 128;

  PK_HOST_DEVICE static int64_t columns_for(int64_t outputs) { return round_up(outputs, kMaxTileRows); }
  static int64_t length_for(int64_t taps, int64_t outputs) {
    return (kHeaderRows + taps) * columns_for(outputs);
  }

  TablePlan(const KernelMapView& map, const View<const int32_t>& words)
      : words(words),
        taps(map.taps),
        inputs(map.inputs),
        outputs(map.outputs),
        columns(columns_for(map.outputs)),
        identity(words.numel() == 0) {}

  PK_DEVICE int32_t own_row(uint32_t position) const {
    return position < outputs ? static_cast<int32_t>(position) : -1;
  }

  PK_DEVICE int32_t output_row(uint32_t position) const {
    return identity ? own_row(position) : checked_below(words[position] + 1u, outputs + 1) - 1;
  }

  // These are unchecked, so that a caller can have many loads in flight. It must check the values afterwards.
  PK_DEVICE const int32_t* masks() const { return words + columns; }
  PK_DEVICE const int32_t* source_rows(uint32_t tap) const {
    return words + uint64_t{columns} * (kHeaderRows + tap);
  }

  Ptr<const int32_t> words;
  uint32_t taps;
  uint32_t inputs;
  uint32_t outputs;
  uint32_t columns;
  bool identity;
};

// For any map. An Output for each position, then a Link for each pair. An output's links are adjacent, in
// ascending tap.
struct LinkPlan {
  struct Output {
    int32_t row;
    int32_t begin;
    int32_t end;
  };
  struct Link {
    int32_t tap;
    int32_t source_row;
  };

  LinkPlan(const KernelMapView& map, Ptr<const int32_t> words)
      : words(words), pairs(map.pairs), taps(map.taps), inputs(map.inputs), outputs(map.outputs) {}

  // A plan's length tells its form, so a link plan that would be as long as a table takes one more word.
  static int64_t length_for(int64_t taps, int64_t outputs, int64_t pairs) {
    const int64_t length = 3 * outputs + 2 * pairs;
    return length + (length == TablePlan::length_for(taps, outputs));
  }

  static int64_t length_for(const KernelMapView& map) { return length_for(map.taps, map.outputs, map.pairs); }

  // Unused positions past the last give row -1 and no links.
  PK_DEVICE Output output(int64_t position) const {
    if (position >= outputs) {
      return {-1, 0, 0};
    }
    const int32_t* at = words + 3 * position;
    return {checked_below(at[0], outputs), checked_below(at[1], pairs + 1), checked_below(at[2], pairs + 1)};
  }

  PK_DEVICE Link link(int64_t index) const {
    const int32_t* at = words + 3 * outputs + 2 * index;
    return {checked_below(at[0], taps), checked_below(at[1], inputs)};
  }

  Ptr<const int32_t> words;
  int64_t pairs;
  int64_t taps;
  int64_t inputs;
  int64_t outputs;
};

struct Plan {
  Plan(const KernelMapView& map, const View<const int32_t>& words)
      : links(map, words), table(map, words), tabled(words.numel() != LinkPlan::length_for(map)) {}

  PK_DEVICE int32_t output_row(uint32_t position) const {
    return checked_below(tabled ? table.output_row(position) : links.output(position).row, table.outputs);
  }

  // Calls `body(tap, input row)` for what one position reads, in ascending tap.
  template <class Body>
  PK_DEVICE void for_each_input(uint32_t position, const Body& body) const {
    if (table.identity) {
      return body(0, position);
    }
    if (tabled) {
      for (uint32_t left = checked_below(table.masks()[position], 1u << table.taps); left; left &= left - 1) {
        body(lowest_bit(left), checked_below(table.source_rows(lowest_bit(left))[position], table.inputs));
      }
      return;
    }
    const LinkPlan::Output own = links.output(position);
    for (int index = own.begin; index < own.end; ++index) {
      const LinkPlan::Link next = links.link(index);
      body(next.tap, next.source_row);
    }
  }

  LinkPlan links;
  TablePlan table;
  bool tabled;
};

// Never syncs. `one_per_tap` promises that no output has a tap twice.
View<const int32_t> make_plan(const Device& device, const KernelMapView& map, bool one_per_tap);

// The caller's plan, which must have a length that `map` gives it, or else a new one.
View<const int32_t> plan_for(const Device& device, const OptionalTensor& plan, const KernelMapView& map);

}  // namespace pk::gpu
