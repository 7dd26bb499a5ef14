// Kernel maps by binary search in sorted sites, equal to the CPU's pair for pair.
//
// A block takes a stretch of coarse sites through a run of taps. A tap one step up in z from the last needs
// no search, so a 3x3x3 kernel takes nine. One pass counts each stretch's pairs per tap and a second writes
// them, so there is never a table of rows by taps.
#include "args/kernel_map.h"
#include "runtime/sort.cuh"
#include "runtime/warp.cuh"
#include "sparse/wide_key.cuh"

namespace pk::gpu {
namespace {

constexpr int kTapsPerBlock = 9;

__global__ void wide_key_kernel(Ptr<const Site> sites, int64_t count, Ptr<WideKey> keys) {
  const int64_t rank = thread_number();
  if (rank >= count) {
    return;
  }
  const WideKey key = WideKey::of(sites[rank]);
  keys[rank] = key;
  PK_DEVICE_REQUIRE(rank == 0 || !(key < WideKey::of(sites[rank - 1])), "the fine sites must be sorted");
}

struct Pairing {
  Ptr<const WideKey> fine;
  Ptr<const Site> coarse;
  Ptr<const int32_t> offsets;
  int64_t fine_count;
  int64_t coarse_count;
  int64_t taps;
  uint32_t stretches;
  Stride stride;
  bool transposed;

  // For each of the block's taps, calls `body(tap, cell, rank, hits, hits before, block's hits)` on every
  // thread. `cell` numbers the tap and stretch; `hits` are the fine ranks that pair with coarse site `rank`.
  template <class Body>
  PK_DEVICE void for_each_tap(const Body& body) const {
    PK_SHARED(warp_hits, int64_t[2][kBlockSize / kWarpSize]);  // used in turn, which saves a second barrier
    const int64_t stretch = blockIdx.x % stretches;
    const int64_t rank = stretch * kBlockSize + threadIdx.x;
    const int64_t first_tap = int64_t{blockIdx.x / stretches} * kTapsPerBlock;
    const bool active = rank < coarse_count && !(transposed && rank > 0 && coarse[rank] == coarse[rank - 1]);
    const Site site = active ? coarse[rank] : Site{};
    Range equal = {};
    WideKey last = {};
    bool searched = false;
    for (int64_t tap = first_tap; tap < min(taps, first_tap + kTapsPerBlock); ++tap) {
      int64_t at[3];
      bool possible = active;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        at[axis] = site.at[axis + 1] * stride.at[axis] + offsets[3 * tap + axis];
        possible &= at[axis] == static_cast<int32_t>(at[axis]);
      }
      Range hits = {};
      if (possible) {
        const WideKey key = WideKey::of(site.at[0], at[0], at[1], at[2]);
        const bool follows =
            searched && last.y_and_z < INT64_MAX && key == WideKey{last.batch_and_x, last.y_and_z + 1};
        if (!follows) {
          equal.end = partition_point(0, fine_count, [&](int64_t i) { return fine[i] < key; });
        }
        const auto matches = [&](int64_t i) { return i < fine_count && fine[i] == key; };
        equal.begin = equal.end;
        if (matches(equal.end)) {
          ++equal.end;
          if (matches(equal.end)) {  // only duplicate coordinates need a second search
            equal.end = partition_point(equal.end, fine_count, matches);
          }
        }
        hits = {equal.begin, transposed ? equal.end : min(equal.end, equal.begin + 1)};
        last = key;
        searched = true;
      }
      const uint32_t own = hits.size();
      const uint32_t through_lane = warp_running_sum(own);  // the lanes' hits are distinct, so under 2^31
      if (lane() == kWarpSize - 1) {
        warp_hits[tap & 1][warp_in_block()] = through_lane;
      }
      __syncthreads();
      int64_t before = through_lane - own;
      int64_t total = 0;
#pragma unroll
      for (int warp = 0; warp < kBlockSize / kWarpSize; ++warp) {
        total += warp_hits[tap & 1][warp];
        if (warp + 1 == warp_in_block()) {
          before += total;
        }
      }
      body(tap, tap * stretches + stretch, rank, hits, before, total);
    }
  }
};

__global__ void __launch_bounds__(kBlockSize) count_pairs_kernel(Pairing pairing, Ptr<int64_t> counts) {
  pairing.for_each_tap([&](int64_t, int64_t cell, int64_t, Range, int64_t, int64_t total) {
    if (threadIdx.x == 0) {
      counts[cell] = total;
    }
  });
}

__global__ void __launch_bounds__(kBlockSize)
    write_pairs_kernel(Pairing pairing, Ptr<const int64_t> ends, Ptr<int32_t> fine_ranks,
                       Ptr<int32_t> coarse_ranks, Ptr<int64_t> tap_starts) {
  pairing.for_each_tap(
      [&](int64_t tap, int64_t cell, int64_t rank, Range hits, int64_t before, int64_t total) {
        const int64_t start = ends[cell] - total;
        if (rank == 0) {
          tap_starts[tap + 1] = ends[cell + pairing.stretches - 1];
        }
        for (int64_t hit = 0; hit < hits.size(); ++hit) {
          fine_ranks[start + before + hit] = hits.begin + hit;
          coarse_ranks[start + before + hit] = rank;
        }
      });
}

// The pairs' fine ranks, their coarse ranks, and where each tap's pairs start.
std::tuple<Tensor, Tensor, Tensor> kernel_map(Tensor fine, Tensor coarse, Tensor offsets,
                                              std::vector<int64_t> stride, bool transposed) {
  const KernelMapArgs args(fine, coarse, offsets, stride, transposed);
  const Device device(args);
  const int64_t fine_count = args.fine.size(0);
  const int64_t coarse_count = args.coarse.size(0);
  const auto keys = device.scratch<WideKey>(fine_count);
  device.launch_threads(wide_key_kernel, fine_count, args.fine, fine_count, keys);

  const uint32_t stretches = ceil_divide(coarse_count, kBlockSize);
  const Pairing pairing = {.fine = keys,
                           .coarse = args.coarse,
                           .offsets = args.offsets,
                           .fine_count = fine_count,
                           .coarse_count = coarse_count,
                           .taps = args.taps,
                           .stretches = stretches,
                           .stride = args.stride,
                           .transposed = transposed};
  const int64_t blocks = stretches * ceil_divide(args.taps, kTapsPerBlock);
  const auto counts = args.output<int64_t>({args.taps * stretches});
  device.launch(count_pairs_kernel, blocks, kBlockSize, pairing, counts);
  const auto ends = running_sums(device, counts.tensor());
  const int64_t pairs = read_total(device, ends);
  require_pairs(pairs);

  const auto fine_ranks = args.output<int32_t>({pairs});
  const auto coarse_ranks = args.output<int32_t>({pairs});
  const auto tap_starts = args.output<int64_t>({args.taps + 1});
  device.zero(tap_starts);
  device.launch(write_pairs_kernel, blocks, kBlockSize, pairing, ends, fine_ranks, coarse_ranks, tap_starts);
  return {fine_ranks.tensor(), coarse_ranks.tensor(), tap_starts.tensor()};
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(kernel_map); }
