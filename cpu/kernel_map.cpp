// Kernel maps by merging sorted keys.
//
// Scaling and shifting keep sites in order, so for a fixed offset one cursor moves forward through the fine
// sites as the coarse ones advance. Taps that are consecutive in z share a cursor: a 3x3x3 kernel needs nine.
// A symmetric kernel over one set needs five, since each pair also gives its mirror image.
// The cursor serves a vector of coarse sites at a time, and no branch asks whether a site has a neighbour.
#include <atomic>
#include <bit>
#include <numeric>
#include <span>

#include "args/kernel_map.h"
#include "runtime/parallel.h"
#include "runtime/simd.h"
#include "sparse/site_order.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kSitesPerTask = 1024;  // their keys stay in cache from one column to the next
constexpr int kLookAhead = 8;            // keys that a cursor passes without a branch
constexpr int64_t kKeptHits = 1 << 25;   // beyond these, hits are counted now and found again later

// Taps `first` to `first + height`, whose offsets climb from `offset` one step in z at a time.
struct Column {
  int32_t first;
  int32_t height;
  int64_t offset[3];
};

struct Hit {
  int32_t fine;
  int32_t coarse;
};

using Hits = std::span<const Hit>;

std::vector<Column> columns_of(const int32_t* offsets, int64_t taps) {
  std::vector<Column> columns;
  for (int32_t tap = 0; tap < taps; ++tap, offsets += 3) {
    if (tap > 0 && offsets[0] == offsets[-3] && offsets[1] == offsets[-2] &&
        offsets[2] == int64_t{offsets[-1]} + 1) {
      ++columns.back().height;
    } else {
      columns.push_back({tap, 1, {offsets[0], offsets[1], offsets[2]}});
    }
  }
  return columns;
}

class Merger {
 public:
  explicit Merger(const KernelMapArgs& args)
      : args_(args),
        fine_count_(args.fine.size(0)),
        box_(bounding_box(args.fine.cpu_data(), fine_count_)),
        keys_(fine_count_ + kLookAhead) {
    box_.validate(args.op);
    std::atomic<bool> sorted = true;
    parallel_ranges(fine_count_, grain_for(4), [&](int64_t begin, int64_t end) {
      const SiteBox box = box_;
      const Site* sites = args.fine.cpu_data();
      int64_t previous = begin > 0 ? box.key(sites[begin - 1]) : -1;
      int64_t least_step = 1;
      for (int64_t rank = begin; rank < end; ++rank) {
        const int64_t key = box.key(sites[rank]);
        keys_[rank] = key;
        least_step = min(least_step, key - previous);
        previous = key;
      }
      if (least_step == 0) {
        fine_repeats_ = true;
      } else if (least_step < 0) {
        sorted = false;
      }
    });
    std::fill_n(&keys_[fine_count_], kLookAhead, INT64_MAX);
    require(sorted, args.op, "the fine sites must be sorted");
  }

  // Whether tap `taps - 1 - t` holds the pairs of tap t, swapped.
  bool mirrored() const {
    const int32_t* offsets = args_.offsets.cpu_data();
    bool symmetric = args_.fine.cpu_data() == args_.coarse.cpu_data() &&
                     fine_count_ == args_.coarse.size(0) && !fine_repeats_;
    for (int axis = 0; axis < 3; ++axis) {
      symmetric &= args_.stride.at[axis] == 1;
      for (int64_t tap = 0; tap < args_.taps; ++tap) {
        symmetric &= int64_t{offsets[3 * tap + axis]} + offsets[3 * (args_.taps - 1 - tap) + axis] == 0;
      }
    }
    return symmetric;
  }

  // Calls `add(tap, hits)`, with each tap's hits in order.
  template <class Add>
  void find(int64_t begin, int64_t end, const std::vector<Column>& columns, const Add& add) const {
    Anchors anchors;
    place(begin, end, anchors);
    for (const Column& column : columns) {
      // First the sites that have any neighbour in this column; then those neighbours, from the foot up.
      Probe probes[kSitesPerTask];
      const std::span found(probes, probe(begin, end, anchors, column, probes));
      for (int32_t step = 0; step < column.height; ++step) {
        climb(found, step, [&](Hits hits) { add(column.first + step, hits); });
      }
    }
  }

 private:
  // Where a task's coarse sites lie among the fine ones. Outside their box a key means nothing by itself, but
  // adding an offset's still gives that of a cell inside.
  struct Anchors {
    int64_t at[3][kSitesPerTask];
    int64_t key[kSitesPerTask];
  };

  struct Probe {
    Hit next;
    int64_t foot_key;
    int64_t last_key;
  };

  void place(int64_t begin, int64_t end, Anchors& anchors) const {
    constexpr int64_t kNowhere = INT64_MAX;  // an x that no offset brings into the box
    const SiteBox box = box_;
    const Stride stride = args_.stride;
    const Site* coarse = args_.coarse.cpu_data();
    for (int64_t at = 0; at < round_up(end - begin, kLanes<int64_t>); ++at) {
      const int64_t rank = min(begin + at, end - 1);
      const Site site = coarse[rank];
      const int64_t x = site.at[1] * stride.at[0];
      const int64_t y = site.at[2] * stride.at[1];
      const int64_t z = site.at[3] * stride.at[2];
      const bool unread = args_.transposed && rank > 0 && site == coarse[rank - 1];
      anchors.at[0][at] = begin + at < end && !unread && box.spans(0, site.at[0]) ? x : kNowhere;
      anchors.at[1][at] = y;
      anchors.at[2][at] = z;
      anchors.key[at] = box.key(site.at[0], x, y, z);
    }
  }

  int64_t probe(int64_t begin, int64_t end, const Anchors& anchors, const Column& column,
                Probe* probes) const {
    using Keys = Vec<int64_t>;
    int64_t lo[3];  // the box of the anchors whose foot is in the fine sites' box
    int64_t hi[3];
    for (int axis = 0; axis < 3; ++axis) {
      lo[axis] = box_.lo.at[1 + axis] - column.offset[axis];
      hi[axis] = box_.hi.at[1 + axis] - column.offset[axis];
    }
    const int64_t offset_key = -box_.key(box_.lo.at[0], lo[0], lo[1], lo[2]);
    const Keys top_tap = splat<int64_t>(column.height - 1);
    const int64_t* keys = keys_.get();
    const int64_t* cursor = nullptr;
    int64_t count = 0;
    for (int64_t first = 0; first < end - begin; first += kLanes<int64_t>) {
      const Keys x = load(anchors.at[0] + first);
      const Keys y = load(anchors.at[1] + first);
      const Keys z = load(anchors.at[2] + first);
      const Keys low = max(lo[2] - z, Keys{});  // the taps of the column that lie in the box
      const Keys high = min(hi[2] - z, top_tap);
      const Keys inside = (lo[0] <= x) & (x <= hi[0]) & (lo[1] <= y) & (y <= hi[1]) & (low <= high);
      if (!bits(inside)) {
        continue;
      }
      const Keys foot_keys = load(anchors.key + first) + offset_key;
      const Keys first_keys = (foot_keys + low) | ~inside;  // -1 is below every key
      const Keys last_keys = (foot_keys + high) | ~inside;
      if (!cursor) {
        cursor =
            std::lower_bound(keys, keys + fine_count_, int64_t{first_keys[std::countr_zero(bits(inside))]});
      }
      const Keys ranks = advance(cursor, first_keys);
      PK_UNROLL
      for (int lane = 0; lane < kLanes<int64_t>; ++lane) {
        // The slot is always written, and kept only if the column holds a site.
        probes[count] = {.next = {.fine = int32_t(ranks[lane]), .coarse = int32_t(begin + first + lane)},
                         .foot_key = foot_keys[lane],
                         .last_key = last_keys[lane]};
        count += keys[ranks[lane]] <= last_keys[lane];
      }
    }
    return count;
  }

  // The rank of the first key that is not below each of those wanted. The cursor stops short of the highest.
  PK_INLINE Vec<int64_t> advance(const int64_t*& cursor, Vec<int64_t> wanted) const {
    Vec<int64_t> ranks = splat<int64_t>(cursor - keys_.get());
    for (;; cursor += kLookAhead) {
      PK_UNROLL
      for (int at = 0; at < kLookAhead; ++at) {
        ranks -= cursor[at] < wanted;  // true is -1
      }
      if (!bits(cursor[kLookAhead - 1] < wanted)) {
        return ranks;
      }
    }
  }

  // Moves each probe past the fine sites that are `step` above its foot, and calls `add(those hits)`.
  template <class Add>
  PK_INLINE void climb(std::span<Probe> probes, int64_t step, const Add& add) const {
    const int64_t* keys = keys_.get();
    const auto is_hit = [=](const Probe& probe) {
      const int64_t key = keys[probe.next.fine];
      return (key == probe.foot_key + step) & (key <= probe.last_key);
    };
    Hit hits[kSitesPerTask];
    size_t count = 0;
    if (!fine_repeats_) {
      for (Probe& probe : probes) {
        const bool hit = is_hit(probe);
        hits[count] = probe.next;
        count += hit;
        probe.next.fine += hit;
      }
      return add(Hits(hits, count));
    }
    for (Probe& probe : probes) {
      for (; is_hit(probe); probe.next.fine = next_to_pair(probe.next.fine)) {
        if (count == kSitesPerTask) {
          add(Hits(hits, count));
          count = 0;
        }
        hits[count] = probe.next;
        ++count;
      }
    }
    add(Hits(hits, count));
  }

  // Of equal source sites only the first is read. Padding makes long runs of them, so it bisects past those.
  PK_INLINE int32_t next_to_pair(int32_t fine) const {
    const int64_t* keys = keys_.get();
    if (!args_.transposed && keys[fine + 1] == keys[fine]) [[unlikely]] {
      return std::upper_bound(keys + fine, keys + fine_count_, keys[fine]) - keys;
    }
    return fine + 1;
  }

  const KernelMapArgs& args_;
  int64_t fine_count_;
  SiteBox box_;
  Buffer<int64_t> keys_;  // of the fine sites, then keys that stop any cursor
  std::atomic<bool> fine_repeats_ = false;
};

// The pairs' fine ranks, their coarse ranks, and where each tap's pairs start.
std::tuple<Tensor, Tensor, Tensor> kernel_map(Tensor fine, Tensor coarse, Tensor offsets,
                                              std::vector<int64_t> stride, bool transposed) {
  const KernelMapArgs args(fine, coarse, offsets, stride, transposed);
  const Merger merger(args);
  const int64_t taps = args.taps;
  const int64_t searched = merger.mirrored() ? (taps + 1) / 2 : taps;
  const std::vector<Column> columns = columns_of(args.offsets.cpu_data(), searched);

  const int64_t coarse_count = args.coarse.size(0);
  const int64_t tasks = ceil_divide(coarse_count, kSitesPerTask);
  using HitsOfTap = std::pair<int32_t, std::vector<Hit>>;
  std::vector<std::optional<std::vector<HitsOfTap>>> kept(tasks);
  std::vector<int64_t> cursors(tasks * searched);  // each task's hits per tap, then where they go
  std::atomic<int64_t> total = 0;
  parallel_ranges(coarse_count, kSitesPerTask, [&](int64_t begin, int64_t end) {
    const int64_t task = begin / kSitesPerTask;
    int64_t* counts = cursors.data() + task * searched;
    if (total + (end - begin) * searched <= kKeptHits) {
      kept[task].emplace();
    }
    merger.find(begin, end, columns, [&](int32_t tap, Hits hits) {
      counts[tap] += hits.size();
      if (kept[task] && !hits.empty()) {
        kept[task]->emplace_back(tap, std::vector(hits.begin(), hits.end()));
      }
    });
    const int64_t mirror_images = std::accumulate(counts, counts + taps - searched, int64_t{0});
    const int64_t found = std::accumulate(counts, counts + searched, mirror_images);
    require_pairs(total.fetch_add(found) + found);
  });

  const auto tap_starts = args.output<int64_t>({taps + 1});
  int64_t* starts = tap_starts.cpu_data();
  starts[0] = 0;
  int64_t pairs = 0;
  for (int64_t tap = 0; tap < taps; ++tap) {
    if (tap < searched) {
      for (int64_t task = 0; task < tasks; ++task) {
        int64_t& cursor = cursors[task * searched + tap];
        const int64_t hits = cursor;
        cursor = pairs;
        pairs += hits;
      }
    } else {
      pairs += starts[taps - tap] - starts[taps - tap - 1];
    }
    starts[tap + 1] = pairs;
  }

  const auto fine_ranks = args.output<int32_t>({pairs});
  const auto coarse_ranks = args.output<int32_t>({pairs});
  int32_t* to_fine = writable(fine_ranks);
  int32_t* to_coarse = writable(coarse_ranks);
  parallel_ranges(coarse_count, kSitesPerTask, [&](int64_t begin, int64_t end) {
    const int64_t task = begin / kSitesPerTask;
    const auto write_at = [=](int64_t first, Hits hits, int32_t* firsts, int32_t* seconds) {
      for (size_t at = 0; at < hits.size(); ++at) {
        firsts[first + at] = hits[at].fine;
        seconds[first + at] = hits[at].coarse;
      }
    };
    const auto write = [&](int32_t tap, Hits hits) {
      int64_t& cursor = cursors[task * searched + tap];
      write_at(cursor, hits, to_fine, to_coarse);
      if (tap < taps - searched) {
        write_at(starts[taps - 1 - tap] + (cursor - starts[tap]), hits, to_coarse, to_fine);
      }
      cursor += hits.size();
    };
    if (!kept[task]) {
      return merger.find(begin, end, columns, write);
    }
    for (const auto& [tap, hits] : *kept[task]) {
      write(tap, hits);
    }
  });
  return {fine_ranks.tensor(), coarse_ranks.tensor(), tap_starts.tensor()};
}

// The CPU's convolution walks the pairs as they are, so its plan is empty.
PlannedMap window_map(Tensor fine, Tensor fine_rows, Tensor coarse, Tensor coarse_rows,
                      std::vector<int64_t> size, std::vector<int64_t> stride, std::vector<int64_t> padding,
                      std::vector<int64_t> dilation) {
  const Window window("kernel_map", size, stride, padding, dilation);
  const WindowMapArgs args(fine, fine_rows, coarse, coarse_rows);
  const auto offsets = args.output<int32_t>({window.taps, 3});
  for (int tap = 0; tap < window.taps; ++tap) {
    int rest = tap;
    for (int axis = 2; axis >= 0; --axis) {
      offsets.cpu_data()[3 * tap + axis] = window.offset(axis, rest % size[axis]);
      rest /= size[axis];
    }
  }
  const auto [sources, targets, tap_starts] =
      kernel_map(fine, coarse, offsets.tensor(), stride, /*transposed=*/false);
  return {sources, targets, tap_starts, args.output<int32_t>({0}).tensor()};
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(kernel_map);
  PK_CPU_OP(window_map);
}
