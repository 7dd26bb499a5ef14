// Reads a kernel map's pair lists on the CPU, a tile at a time. A tile is some targets of consecutive ranks.
#pragma once

#include <algorithm>

#include "../runtime/memory.h"
#include "../runtime/parallel.h"
#include "../runtime/simd.h"
#include "args/pairs.h"

PK_ISA_BEGIN

class Pairs {
 public:
  struct Range {
    int64_t begin;
    int64_t end;
  };

  // Some consecutive pairs of one tap.
  struct Batch {
    int64_t tap;
    int64_t first;
    int count;
  };

  // Checks all that the kernels rely on to stay in bounds. While that has a tap's pairs in cache, it also
  // finds where each tile's begin: a search from the tile itself would miss the cache at nearly every step.
  Pairs(const char* op, const KernelMapView& map, int64_t tile_rows)
      : sources_(map.sources.cpu_data()),
        targets_(map.targets.cpu_data()),
        source_rows_(map.source_rows.cpu_data()),
        target_rows_(map.target_rows.cpu_data()),
        starts_(map.tap_starts.cpu_data()),
        outputs_(map.outputs),
        tile_rows_(tile_rows),
        tiles_(max<int64_t>(1, ceil_divide(outputs_, tile_rows))),
        cuts_(map.taps * (tiles_ + 1)) {
    const bool listed =
        starts_[0] == 0 && std::is_sorted(starts_, starts_ + map.taps + 1) && starts_[map.taps] == map.pairs;
    require(listed, op, "the kernel map's tap_starts must ascend from 0 to its number of pairs");
    const bool rows_exist =
        all_below(source_rows_, map.inputs, map.inputs) && all_below(target_rows_, map.outputs, map.outputs);
    require(rows_exist, op, "the kernel map names a row that does not exist");
    parallel_ranges(map.taps, grain_for(map.pairs / map.taps / 8), [&](int64_t first, int64_t last) {
      for (int64_t tap = first; tap < last; ++tap) {
        const int64_t begin = starts_[tap];
        const int64_t count = starts_[tap + 1] - begin;
        require(ascend_below(sources_ + begin, count, map.inputs) &&
                    ascend_below(targets_ + begin, count, map.outputs),
                op, "the kernel map's ranks must ascend and stay in range within each tap");
        int64_t* cuts = &cuts_[tap * (tiles_ + 1)];
        for (int64_t tile = 0; tile <= tiles_; ++tile) {
          cuts[tile] = first_reaching(begin, begin + count, tile * tile_rows);
        }
      }
    });
  }

  int64_t tiles() const { return tiles_; }
  Range ranks_of(int64_t tile) const { return {tile * tile_rows_, min(outputs_, (tile + 1) * tile_rows_)}; }

  // A tap's pairs whose targets are in this tile.
  Range into(int64_t tap, int64_t tile) const {
    const int64_t* cuts = &cuts_[tap * (tiles_ + 1) + tile];
    return {cuts[0], cuts[1]};
  }

  // Calls `body(batch, next)` over these taps' pairs into a tile. Knowing the next batch, it can ask for that
  // one's rows while it multiplies. The last batch is its own next.
  template <class Body>
  PK_INLINE void for_each_batch(Range taps, int64_t tile, int size, const Body& body) const {
    Batch pending = {};
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      if (tap + 1 < taps.end) {
        prefetch_start(into(tap + 1, tile));
      }
      const auto [begin, end] = into(tap, tile);
      for (int64_t first = begin; first < end; first += size) {
        const Batch next = {tap, first, static_cast<int>(min<int64_t>(size, end - first))};
        if (pending.count > 0) {
          body(pending, next);
        }
        pending = next;
      }
    }
    if (pending.count > 0) {
      body(pending, pending);
    }
  }

  int64_t source_row(int64_t pair) const { return source_rows_[sources_[pair]]; }
  int64_t target_rank(int64_t pair) const { return targets_[pair]; }
  int64_t row_of_target(int64_t rank) const { return target_rows_[rank]; }

 private:
  // The hardware takes over on a long run of pairs, but most are too short for it to notice.
  PK_INLINE void prefetch_start(Range pairs) const {
    constexpr int64_t kMostPairs = 192;
    const int64_t count = min(kMostPairs, pairs.end - pairs.begin);
    prefetch_row(sources_ + pairs.begin, count);
    prefetch_row(targets_ + pairs.begin, count);
  }

  int64_t first_reaching(int64_t begin, int64_t end, int64_t rank) const {
    if (begin == end) {
      return end;
    }
    for (int64_t span = end - begin; span > 1; span -= span / 2) {
      begin += targets_[begin + span / 2] < rank ? span / 2 : 0;
    }
    return begin + (targets_[begin] < rank);
  }

  static bool all_below(const int32_t* values, int64_t count, int64_t limit) {
    uint32_t largest = 0;
    for (int64_t at = 0; at < count; ++at) {
      largest = max<uint32_t>(largest, values[at]);
    }
    return count == 0 || largest < limit;
  }

  static bool ascend_below(const int32_t* values, int64_t count, int64_t limit) {
    int32_t falls = 0;
    for (int64_t at = 1; at < count; ++at) {
      falls |= values[at] < values[at - 1];
    }
    return count == 0 || (!falls && values[0] >= 0 && values[count - 1] < limit);
  }

  const int32_t* sources_;
  const int32_t* targets_;
  const int32_t* source_rows_;
  const int32_t* target_rows_;
  const int64_t* starts_;
  int64_t outputs_;
  int64_t tile_rows_;
  int64_t tiles_;
  Buffer<int64_t> cuts_;  // for each tap, the first pair of each tile, and then the end
};

PK_ISA_END
