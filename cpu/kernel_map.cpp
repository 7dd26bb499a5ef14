// Kernel maps by merging sorted keys.
//
// Scaling and shifting keep sites in order, so for a fixed offset one cursor moves forward through the fine
// sites as the coarse ones advance. Taps that are consecutive in z share a cursor: a 3x3x3 kernel needs nine.
// A symmetric kernel over one set needs five, since each pair also gives its mirror image.
#include <atomic>
#include <numeric>

#include "args/kernel_map.h"
#include "runtime/parallel.h"
#include "runtime/simd.h"
#include "sparse/site_order.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kSitesPerTask = 2048;  // their keys stay in the L1 cache from one column to the next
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
  int32_t tap;
};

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
    parallel_ranges(fine_count_, grain_for(2), [this](int64_t begin, int64_t end) {
      const SiteBox box = box_;
      for (int64_t rank = begin; rank < end; ++rank) {
        keys_[rank] = box.key(args_.fine.cpu_data()[rank]);
      }
    });
    std::fill_n(&keys_[fine_count_], kLookAhead, INT64_MAX);
    bool sorted = true;
    for (int64_t rank = 0; rank < fine_count_; ++rank) {
      sorted &= keys_[rank] <= keys_[rank + 1];
      fine_repeats_ |= keys_[rank] == keys_[rank + 1];
    }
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

  template <class Add>
  void find(int64_t begin, int64_t end, const std::vector<Column>& columns, const Add& add) const {
    for (const Column& column : columns) {
      // First the few sites that have any neighbour in this column, without a branch; then those neighbours.
      Probe probes[kSitesPerTask];
      const int64_t count = probe(begin, end, column, probes);
      for (const Probe* found = probes; found != probes + count; ++found) {
        for (int32_t fine = found->fine; keys_[fine] <= found->last_key; fine = next_to_pair(fine)) {
          add(Hit{fine, found->coarse, column.first + static_cast<int32_t>(keys_[fine] - found->foot_key)});
        }
      }
    }
  }

 private:
  struct Probe {
    int32_t coarse;
    int32_t fine;
    int64_t foot_key;
    int64_t last_key;
  };

  // Of equal source sites only the first is read. Padding makes long runs of them, so it bisects past those.
  PK_INLINE int32_t next_to_pair(int32_t fine) const {
    const int64_t* keys = keys_.get();
    if (fine_repeats_ && !args_.transposed && keys[fine + 1] == keys[fine]) [[unlikely]] {
      return std::upper_bound(keys + fine, keys + fine_count_, keys[fine]) - keys;
    }
    return fine + 1;
  }

  int64_t probe(int64_t begin, int64_t end, const Column& column, Probe* probes) const {
    const SiteBox box = box_;
    const Stride stride = args_.stride;
    const Site* coarse = args_.coarse.cpu_data();
    const int64_t* keys = keys_.get();
    const int64_t* cursor = nullptr;
    int64_t count = 0;
    for (int64_t rank = begin; rank < end; ++rank) {
      const Site& site = coarse[rank];
      if (args_.transposed && rank > 0 && site == coarse[rank - 1]) {
        continue;
      }
      const int64_t x = site.at[1] * stride.at[0] + column.offset[0];
      const int64_t y = site.at[2] * stride.at[1] + column.offset[1];
      const int64_t foot = site.at[3] * stride.at[2] + column.offset[2];
      const int64_t low = max<int64_t>(foot, box.lo.at[3]);
      const int64_t high = min<int64_t>(foot + column.height - 1, box.hi.at[3]);
      if (!(int{box.spans(0, site.at[0])} & box.spans(1, x) & box.spans(2, y) & (low <= high))) {
        continue;
      }

      const int64_t key = box.key(site.at[0], x, y, low);
      if (!cursor) {
        cursor = std::lower_bound(keys, keys + fine_count_, key);
      }
      cursor = advance(cursor, key);
      // The slot is always written, and kept only if the column holds a site.
      probes[count] = {.coarse = int32_t(rank),
                       .fine = int32_t(cursor - keys),
                       .foot_key = key - (low - foot),
                       .last_key = key + (high - low)};
      count += *cursor <= key + (high - low);
    }
    return count;
  }

  // Moves the cursor to the first key that is not below `key`.
  PK_INLINE static const int64_t* advance(const int64_t* cursor, int64_t key) {
    while (cursor[kLookAhead - 1] < key) {
      cursor += kLookAhead;
    }
    uint32_t below = 0;
    PK_UNROLL
    for (int at = 0; at < kLookAhead; at += kLanes<int64_t>) {
      below |= bits(load(cursor + at) < key) << at;
    }
    return cursor + __builtin_ctz(~below);
  }

  const KernelMapArgs& args_;
  int64_t fine_count_;
  SiteBox box_;
  Buffer<int64_t> keys_;  // of the fine sites, then keys that stop any cursor
  bool fine_repeats_ = false;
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
  std::vector<std::optional<std::vector<Hit>>> kept(tasks);
  std::vector<int64_t> cursors(tasks * searched);  // each task's hits per tap, then where they go
  std::atomic<int64_t> total = 0;
  parallel_ranges(coarse_count, kSitesPerTask, [&](int64_t begin, int64_t end) {
    const int64_t task = begin / kSitesPerTask;
    int64_t* counts = cursors.data() + task * searched;
    if (total + (end - begin) * searched <= kKeptHits) {
      std::vector<Hit>& hits = kept[task].emplace();
      hits.reserve(4 * (end - begin));
      merger.find(begin, end, columns, [&](const Hit& hit) { hits.push_back(hit); });
      for (const Hit& hit : hits) {
        ++counts[hit.tap];
      }
    } else {
      merger.find(begin, end, columns, [=](const Hit& hit) { ++counts[hit.tap]; });
    }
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
    const auto write = [&](const Hit& hit) {
      int64_t& cursor = cursors[task * searched + hit.tap];
      const int64_t at = cursor;
      ++cursor;
      to_fine[at] = hit.fine;
      to_coarse[at] = hit.coarse;
    };
    if (!kept[task]) {
      return merger.find(begin, end, columns, write);
    }
    for (const Hit& hit : *kept[task]) {
      write(hit);
    }
  });
  parallel_tasks(taps - searched, [&](int64_t tap) {
    std::copy(to_fine + starts[tap], to_fine + starts[tap + 1], to_coarse + starts[taps - 1 - tap]);
    std::copy(to_coarse + starts[tap], to_coarse + starts[tap + 1], to_fine + starts[taps - 1 - tap]);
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
