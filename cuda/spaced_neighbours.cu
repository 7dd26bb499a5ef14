// The neighbours at evenly spaced ranks by distance, a thread to each slot. It finds its rank's distance by
// bisection, so nothing is sorted or stored, and the threads of one list read the same entry together.
#include "args/spaced_neighbours.h"
#include "runtime/warp.cuh"

namespace pk::gpu {
namespace {

struct Lists {
  Ptr<const int64_t> offsets;
  Ptr<const int64_t> idx;
  Ptr<const float> dist2;
  int64_t lists;
  int64_t entries;
  int64_t slots;
  Ptr<int64_t> kept_idx;
  Ptr<float> kept_dist2;
};

// A non-negative float's bits sort as it does. Of equal distances, the earlier place has the lower rank.
PK_DEVICE int place_of_rank(const float* dist2, int count, int rank) {
  // The wanted key is from `low` to `high`, and `below` keys are less than `low`. Each pass moves one of
  // the two onto a key that is there, and at least halves the gap.
  uint32_t low = 0;
  uint32_t high = UINT32_MAX;
  int below = 0;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    uint32_t last_under = low;
    uint32_t first_over = high;
    int under = 0;
    for (int place = 0; place < count; ++place) {
      const uint32_t key = bits_as<uint32_t>(dist2[place]);
      if (key <= middle) {
        last_under = max(last_under, key);
        ++under;
      } else {
        first_over = min(first_over, key);
      }
    }
    if (rank < under) {
      high = last_under;
    } else {
      low = first_over;
      below = under;
    }
  }

  int place = -1;
  while (below <= rank) {
    ++place;
    below += bits_as<uint32_t>(dist2[place]) == low;
  }
  return place;
}

__global__ void spaced_neighbours_kernel(Lists job) {
  const int64_t at = thread_number();
  if (at >= job.lists * job.slots) {
    return;
  }
  const int64_t list = at / job.slots;
  const int64_t slot = at % job.slots;
  const int64_t begin = job.offsets[list];
  const int64_t end = job.offsets[list + 1];
  PK_DEVICE_REQUIRE(0 <= begin && begin <= end && end <= job.entries, "offsets must ascend within the lists");
  const int count = end - begin;
  if (slot >= count) {
    job.kept_idx[at] = -1;
    job.kept_dist2[at] = -1;
    return;
  }
  const int64_t entry = begin + place_of_rank(job.dist2 + begin, count, spaced_rank(slot, count, job.slots));
  job.kept_idx[at] = job.idx[entry];
  job.kept_dist2[at] = job.dist2[entry];
}

std::tuple<Tensor, Tensor> spaced_neighbours(Tensor offsets, Tensor idx, Tensor dist2, int64_t nsample) {
  const SpacedNeighboursArgs args(offsets, idx, dist2, nsample);
  const Lists job = {.offsets = args.offsets,
                     .idx = args.idx,
                     .dist2 = args.dist2,
                     .lists = args.lists,
                     .entries = args.entries,
                     .slots = args.slots,
                     .kept_idx = args.kept_idx,
                     .kept_dist2 = args.kept_dist2};
  Device(args).launch_threads(spaced_neighbours_kernel, args.lists * args.slots, job);
  return {args.kept_idx.tensor(), args.kept_dist2.tensor()};
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(spaced_neighbours); }
