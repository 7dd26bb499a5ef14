// Puts points in a rough Hilbert order, for those who need only that runs of them be compact.
//
// One counting pass deals a stretch into a small grid over its own box, whose cells are laid out along the
// curve. Each crowded cell is then dealt again, while it is in cache. The passes are stable, so coincident
// points stay in ascending id.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "../runtime/parallel.h"
#include "../runtime/sort.h"
#include "hilbert.h"

PK_ISA_BEGIN

template <class T>
class CellSort {
 public:
  // `spare` and `cells` are scratch, as long as `points`. Up to `fine_enough` points may share a cell.
  CellSort(Point<T>* points, Point<T>* spare, int32_t* cells, int64_t fine_enough)
      : points_(points), spare_(spare), cells_(cells), fine_enough_(fine_enough) {}

  // Sorts a stretch that lies in `from`, which is either array, and leaves it in `points`.
  void sort(int64_t begin, int64_t end, const Point<T>* from) const {
    const int64_t count = end - begin;
    const bool large = count > kCachedPoints;
    const int levels =
        large ? kLevelsIfLarge : std::clamp((bit_width(count * kCellsPerPoint) - 1) / 3, 1, kMaxLevels);
    if (count <= fine_enough_) {
      return keep(begin, end, from);
    }
    const Grid<T> grid(from + begin, count, levels);
    if (!grid.has_extent()) {
      return keep(begin, end, from);
    }

    // Each thread counts, then places, its own part of a large stretch.
    const int64_t part_size = ceil_divide(count, large ? available_threads() : 1);
    const int64_t cell_count = 1 << 3 * levels;
    std::vector<int32_t> cursors(ceil_divide(count, part_size) * cell_count);
    parallel_ranges(count, part_size, [&](int64_t first, int64_t last) {
      find_cells(grid, levels, from + begin + first, last - first, cells_ + begin + first);
      int32_t* sizes = &cursors[first / part_size * cell_count];
      for_each_run(begin + first, begin + last,
                   [=](int64_t, int32_t cell, int length) { sizes[cell] += length; });
    });
    std::vector<std::pair<int32_t, int32_t>> crowded;
    int32_t placed = begin;
    for (const uint16_t cell : cells_along_curve(levels)) {
      const int32_t first = placed;
      placed += std::exchange(cursors[cell], placed);
      for (size_t at = cell + cell_count; large && at < cursors.size(); at += cell_count) {
        placed += std::exchange(cursors[at], placed);
      }
      if (placed - first > fine_enough_) {
        crowded.emplace_back(first, placed);
      }
    }
    Point<T>* to = from == points_ ? spare_ : points_;
    parallel_ranges(count, part_size, [&](int64_t first, int64_t last) {
      int32_t* places = &cursors[first / part_size * cell_count];
      for_each_run(begin + first, begin + last, [=](int64_t at, int32_t cell, int length) {
        const int32_t place = places[cell];
        places[cell] = place + length;
        std::memcpy(to + place, from + at, length * sizeof(Point<T>));
      });
    });

    int64_t kept = begin;
    for (const auto& [first, last] : crowded) {
      keep(kept, first, to);
      kept = last;
    }
    keep(kept, end, to);
    const int64_t grain = grain_for(4 * count / (1 + crowded.size()));
    parallel_ranges(crowded.size(), grain, [&](int64_t first, int64_t last) {
      for (int64_t at = first; at < last; ++at) {
        sort(crowded[at].first, crowded[at].second, to);
      }
    });
  }

 private:
  static constexpr int kMaxLevels = 5;      // more cursors than these would not stay in cache
  static constexpr int kCellsPerPoint = 2;  // at most; a surface leaves most of them empty
  // More points than these are dealt into few cells, so that the place where each is filling stays in cache.
  static constexpr int64_t kCachedPoints = 1 << 18;
  static constexpr int kLevelsIfLarge = 3;

  // Cell (x, y, z) of a grid has the number (x * side + y) * side + z.
  static const std::vector<uint16_t>& cells_along_curve(int levels) {
    static const auto tables = [] {
      std::array<std::vector<uint16_t>, kMaxLevels + 1> made;
      for (int bits = 1; bits <= kMaxLevels; ++bits) {
        made[bits].resize(1 << 3 * bits);
        const int32_t mask = (1 << bits) - 1;
        for (int32_t cell = 0; cell < 1 << 3 * bits; ++cell) {
          Vec<int32_t> along[3] = {splat(cell >> 2 * bits), splat(cell >> bits & mask), splat(cell & mask)};
          made[bits][hilbert_codes(along, bits)[0]] = cell;
        }
      }
      return made;
    }();
    return tables[levels];
  }

  static void find_cells(const Grid<T> grid, int levels, const Point<T>* points, int64_t count,
                         int32_t* cells) {
    for (int64_t first = 0; first < count; first += kCellsAtOnce) {
      const int64_t lanes = min<int64_t>(kCellsAtOnce, count - first);
      Vec<int32_t> along[3];
      grid.locate(points + first, lanes, along);
      const Vec<int32_t> numbers = (along[0] << levels | along[1]) << levels | along[2];
      if (lanes == kCellsAtOnce) {
        store(cells + first, numbers);
      } else {
        std::memcpy(cells + first, &numbers, lanes * sizeof(int32_t));
      }
    }
  }

  // Calls `visit(first, cell, length)`. Scans stay in one cell for long, and a point at a time, each would
  // wait for the last one's cursor.
  template <class Visit>
  PK_INLINE void for_each_run(int64_t begin, int64_t end, const Visit& visit) const {
    const int32_t* cells = cells_;
    int64_t at = begin;
    for (; at + kCellsAtOnce <= end; at += kCellsAtOnce) {
      if (bits(load(cells + at) != cells[at]) == 0) {
        visit(at, cells[at], kCellsAtOnce);
        continue;
      }
      PK_UNROLL
      for (int lane = 0; lane < kCellsAtOnce; ++lane) {
        visit(at + lane, cells[at + lane], 1);
      }
    }
    for (; at < end; ++at) {
      visit(at, cells[at], 1);
    }
  }

  void keep(int64_t begin, int64_t end, const Point<T>* from) const {
    if (from != points_) {
      std::copy(from + begin, from + end, points_ + begin);
    }
  }

  Point<T>* points_;
  Point<T>* spare_;
  int32_t* cells_;
  int64_t fine_enough_;
};

PK_ISA_END
