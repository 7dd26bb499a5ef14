// The kernel map and the plan of a small kernel, from one search. Its pairs are those of kernel_map.cu.
//
// A thread takes a coarse site through one plane of the kernel. Those taps ascend as the sites do, so it
// bisects for the first and gallops on to the others. What it finds goes into a table of taps by outputs,
// from which come both the lists of pairs and the plan.
#include "args/kernel_map.h"
#include "sparse/neighbour_table.cuh"
#include "sparse/wide_key.cuh"

namespace pk::gpu {
namespace {

// Up to this many, the lists get room for every pair that might exist, which spares a sync. That wastes at
// most 128 MB. A larger map takes so long that a sync does not matter. A link plan would waste as
// much again, so its pairs are always counted.
constexpr int64_t kMaxPairsUncounted = 1 << 24;

constexpr int kSearchBlocks = 4;  // to a multiprocessor, at least; left to choose, ptxas spills to fit more

struct alignas(16) AlignedSite : Site {};

// Moves forward through sorted sites.
class Cursor {
 public:
  // Stands at the first site that is not before `key`.
  PK_DEVICE Cursor(const AlignedSite* sites, uint32_t count, const WideKey& key)
      : sites_(sites), count_(count) {
    bisect(key, count_);
  }

  // The first rank that holds `key`, or -1. Keys must come in ascending order.
  PK_DEVICE int32_t find(const WideKey& key) {
    if (here_ < key) {
      // Within a column of taps, the next site is nearly always far enough.
      ++at_;
      arrive();
      if (here_ < key) {
        gallop(key);
      }
    }
    return here_ == key && at_ < count_ ? static_cast<int32_t>(at_) : -1;
  }

 private:
  PK_DEVICE WideKey key_at(uint32_t rank) const {
    const AlignedSite site = sites_[rank];
    return WideKey::of(site);
  }

  // Past the last site, no key is after the cursor's.
  PK_DEVICE void arrive() { here_ = at_ < count_ ? key_at(at_) : WideKey{INT64_MAX, INT64_MAX}; }

  PK_DEVICE void gallop(const WideKey& key) {
    ++at_;
    uint32_t end = at_ + 1;
    for (uint32_t step = 4; end < count_ && key_at(end) < key; step *= 2) {
      at_ = end + 1;
      end += step;
    }
    bisect(key, min(end, count_));
  }

  PK_DEVICE void bisect(const WideKey& key, uint32_t end) {
    while (at_ < end) {
      const uint32_t middle = (at_ + end) / 2;
      if (key_at(middle) < key) {
        at_ = middle + 1;
      } else {
        end = middle;
      }
    }
    arrive();
  }

  const AlignedSite* sites_;
  uint32_t count_;
  uint32_t at_ = 0;
  WideKey here_;
};

// Which part of the table each thread fills. A stretch is a warp's coarse sites, and pairs are counted as
// [tap][stretch].
struct Grid {
  int64_t outputs;
  int64_t stretches;
  uint32_t blocks_per_plane;
  int taps;
  int taps_per_plane;

  PK_DEVICE int plane() const { return blockIdx.x / blocks_per_plane; }
  PK_DEVICE int64_t rank() const { return int64_t{blockIdx.x % blocks_per_plane} * kBlockSize + threadIdx.x; }
  PK_DEVICE int64_t first_tap() const { return plane() * taps_per_plane; }
};

__global__ void __launch_bounds__(kBlockSize, kSearchBlocks)
    search_window_kernel(Grid grid, Window window, Ptr<const AlignedSite> fine, uint32_t fine_count,
                         Ptr<const AlignedSite> coarse, Ptr<int32_t> table, Ptr<int64_t> counts) {
  const int64_t rank = grid.rank();
  if (rank / kWarpSize >= grid.stretches) {
    return;
  }
  const bool exists = rank < grid.outputs;
  const AlignedSite site = coarse[exists ? rank : 0];
  const auto first_along = [&](int axis) {
    return site.at[axis + 1] * window.stride.at[axis] + window.offset(axis, 0);
  };
  const auto fits = [](int64_t value) { return value == static_cast<int32_t>(value); };
  const int64_t x = first_along(0) + grid.plane() * window.dilation.at[0];
  const bool plane_exists = exists && fits(x);
  const int64_t first_z = first_along(2);
  int64_t y = first_along(1);
  // If the first tap lies outside int32, the cursor starts before the whole plane.
  const bool starts_inside = fits(y) && fits(first_z);
  Cursor cursor(
      fine, fine_count,
      WideKey::of(site.at[0], x, starts_inside ? y : INT32_MIN, starts_inside ? first_z : INT32_MIN));
  int32_t* found = table + grid.first_tap() * grid.outputs + rank;
  int64_t* count = counts + grid.first_tap() * grid.stretches + rank / kWarpSize;
  for (int j = window.size.at[1]; j > 0; --j, y += window.dilation.at[1]) {
    const bool column_exists = plane_exists && fits(y);
    int64_t z = first_z;
#pragma unroll 1
    for (int k = window.size.at[2]; k > 0;
         --k, z += window.dilation.at[2], found += grid.outputs, count += grid.stretches) {
      const int32_t hit = column_exists && fits(z) ? cursor.find(WideKey::of(site.at[0], x, y, z)) : -1;
      if (exists) {
        *found = hit;
      }
      const int hits = __popc(ballot(hit >= 0));
      if (lane() == 0) {
        *count = hits;
      }
    }
  }
}

__global__ void __launch_bounds__(kBlockSize)
    list_pairs_kernel(Grid grid, Ptr<const int32_t> table, Ptr<const int64_t> ends, Ptr<int32_t> sources,
                      Ptr<int32_t> targets, Ptr<int64_t> tap_starts) {
  if (blockIdx.x == 0 && threadIdx.x <= grid.taps) {
    tap_starts[threadIdx.x] = threadIdx.x > 0 ? ends[threadIdx.x * grid.stretches - 1] : 0;
  }
  const int64_t rank = grid.rank();
  if (rank / kWarpSize >= grid.stretches) {
    return;
  }
  const int32_t* found = table + grid.first_tap() * grid.outputs + rank;
  const int64_t* end = ends + grid.first_tap() * grid.stretches + rank / kWarpSize;
  for (int tap = 0; tap < grid.taps_per_plane; ++tap, found += grid.outputs, end += grid.stretches) {
    const int32_t hit = rank < grid.outputs ? *found : -1;
    const uint32_t hits = ballot(hit >= 0);
    if (hit < 0) {
      continue;
    }
    const int64_t pair = *end - __popc(hits >> lane());
    sources[pair] = hit;
    targets[pair] = rank;
  }
}

Ptr<const AlignedSite> aligned(const Call& call, const View<const Site>& sites) {
  const Ptr<const AlignedSite> first = View<const AlignedSite>(sites.tensor());
  require(first.aligned_to(alignof(AlignedSite)), call.op,
          "on CUDA, sites must start at a multiple of 16 bytes");
  return first;
}

PlannedMap window_map(Tensor fine, Tensor fine_rows, Tensor coarse, Tensor coarse_rows,
                      std::vector<int64_t> size, std::vector<int64_t> stride, std::vector<int64_t> padding,
                      std::vector<int64_t> dilation) {
  static_assert(Window::kMaxTaps < kBlockSize, "some kernels give each tap a thread of one block");
  const Window window("kernel_map", size, stride, padding, dilation);
  const WindowMapArgs args(fine, fine_rows, coarse, coarse_rows);
  const Device device(args);
  const int64_t outputs = args.coarse.size(0);
  const int64_t planes = size[0];
  const Grid grid = {.outputs = outputs,
                     .stretches = ceil_divide(outputs, kWarpSize),
                     .blocks_per_plane = static_cast<uint32_t>(ceil_divide(outputs, kBlockSize)),
                     .taps = window.taps,
                     .taps_per_plane = static_cast<int>(window.taps / planes)};
  const int64_t blocks = planes * grid.blocks_per_plane;
  const auto table = args.output<int32_t>({window.taps, outputs});
  const auto counts = args.output<int64_t>({window.taps * grid.stretches});
  device.launch(search_window_kernel, blocks, kBlockSize, grid, window, aligned(args, args.fine),
                args.fine.size(0), aligned(args, args.coarse), table, counts);
  const auto ends = running_sums(device, counts.tensor());

  const bool tabled = window.taps <= TablePlan::kMaxTaps;
  const int64_t room =
      tabled && table.numel() <= kMaxPairsUncounted ? table.numel() : read_total(device, ends);
  require_pairs(room);
  const auto sources = args.output<int32_t>({room});
  const auto targets = args.output<int32_t>({room});
  const auto tap_starts = args.output<int64_t>({window.taps + 1});
  if (outputs == 0) {
    device.zero(tap_starts);
  }
  device.launch(list_pairs_kernel, blocks, kBlockSize, grid, table, ends, sources, targets, tap_starts);
  const NeighbourTable neighbours = {.ranks = table,
                                     .source_rows = args.fine_rows,
                                     .target_rows = args.coarse_rows,
                                     .tap_starts = tap_starts,
                                     .outputs = outputs,
                                     .taps = window.taps};
  const auto plan = tabled ? make_table_plan(device, neighbours) : make_link_plan(device, neighbours, room);
  return {sources.tensor(), targets.tensor(), tap_starts.tensor(), plan.tensor()};
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(window_map); }
