// Greedy suppression, wholly on the GPU, and in memory that is in proportion to the boxes.
//
// The boxes come best first, and go in tiles of 1,024. A warp holds a set of a tile's boxes in one word a
// lane: bit k of lane l stands for box 32 k + l, so that the lanes read neighbouring boxes together.
//
// One launch finds each box's rivals: the better boxes of its own tile that would suppress it. Then, tile by
// tile, one warp sweeps through the rivals to settle which boxes are kept, and those strike out boxes in all
// later tiles. So across tiles a pair is measured only if one box is kept and the other still stands.
#include "args/nms.h"
#include "runtime/batch.cuh"
#include "runtime/warp.cuh"
#include "spatial/boxes.cuh"

namespace pk::gpu {
namespace {

constexpr int kTile = kWarpSize * kWarpSize;

template <class T>
struct Contest {
  BoxTable table;
  Ptr<const int64_t> batch;
  int64_t rows;
  T threshold;

  PK_DEVICE bool same_scene(int64_t one, int64_t other) const { return !batch || batch[one] == batch[other]; }

  // Which of this lane's `candidates`, in the tile that starts at `first`, would suppress `row`. All the
  // cheap tests come first, so that the lanes that have an area to measure do it together.
  PK_DEVICE uint32_t suppressors(int64_t row, int64_t first, uint32_t candidates) const {
    const Bounds bounds = table.bounds[row];
    uint32_t near = 0;
    for (int bit = 0; bit < kWarpSize; ++bit) {
      const int64_t other = first + bit * kWarpSize + lane();
      if ((candidates >> bit & 1) && bounds.meets(table.bounds[other]) && same_scene(row, other)) {
        near |= 1u << bit;
      }
    }
    uint32_t found = 0;
    for (; near != 0; near &= near - 1) {
      const int bit = lowest_bit(near);
      if (suppresses(table.boxes[first + bit * kWarpSize + lane()], table.boxes[row], threshold)) {
        found |= 1u << bit;
      }
    }
    return found;
  }
};

// A warp to each box.
template <class T>
__global__ void nms_rivals_kernel(Contest<T> contest, Ptr<uint32_t> rivals) {
  const int64_t row = warp_number();
  if (row >= contest.rows) {
    return;
  }
  const int place = row % kTile;
  const int better_in_lane = ceil_divide(place - lane(), kWarpSize);
  const uint32_t better = (uint64_t{1} << better_in_lane) - 1;
  rivals[row * kWarpSize + lane()] = contest.suppressors(row, row - place, better);
}

// One warp. A box is kept if it still stands and none of its rivals is kept.
__global__ void nms_sweep_kernel(Ptr<const uint32_t> rivals, int64_t first, int count, Ptr<bool> keep,
                                 Ptr<uint32_t> kept_in_tile) {
  uint32_t kept = 0;
  for (int bit = 0; bit * kWarpSize < count; ++bit) {
    const int64_t group = first + bit * kWarpSize;
    const int group_size = count - bit * kWarpSize;
    uint32_t words[kWarpSize];  // all loads come first, so that the chain of votes waits for none
#pragma unroll
    for (int turn = 0; turn < kWarpSize; ++turn) {
      words[turn] = turn < group_size ? rivals[(group + turn) * kWarpSize + lane()] : 0;
    }
    const bool stands = lane() < group_size && keep[group + lane()];
#pragma unroll
    for (int turn = 0; turn < kWarpSize; ++turn) {
      const bool beaten = ballot(words[turn] & kept) != 0;
      if (turn == lane() && stands && !beaten) {
        kept |= 1u << bit;
      }
    }
    if (stands) {
      keep[group + lane()] = kept >> bit & 1;
    }
  }
  kept_in_tile[lane()] = kept;
}

// A warp to each box after the tile that starts at `first`.
template <class T>
__global__ void nms_strike_kernel(Contest<T> contest, int64_t first, Ptr<const uint32_t> kept_in_tile,
                                  Ptr<bool> keep) {
  const int64_t row = first + kTile + warp_number();
  if (row >= contest.rows || !keep[row] || !contest.same_scene(row, first + kTile - 1)) {
    return;
  }
  const bool beaten = ballot(contest.suppressors(row, first, kept_in_tile[lane()])) != 0;
  __syncwarp();  // every lane has read keep[row]
  if (beaten && lane() == 0) {
    keep[row] = false;
  }
}

Tensor nms_mask(Tensor boxes, OptionalTensor batch, double threshold) {
  return dispatch_positions("nms", boxes, [&]<class T>() {
    const NmsArgs<T> args(boxes, batch, threshold);
    const Device device(args);
    check_ascending(device, args.batch, INT64_MAX, Limit::kRows);
    const PreparedBoxes prepared(device, args.boxes);
    const Contest<T> contest = {prepared.table(), args.batch, args.rows, args.threshold};
    const auto rivals = device.scratch<uint32_t>(args.rows * kWarpSize);
    const auto kept_in_tile = device.scratch<uint32_t>(kWarpSize);

    device.fill_bytes(args.keep, true);
    device.launch_threads(nms_rivals_kernel<T>, args.rows * kWarpSize, contest, rivals);
    for (int64_t first = 0; first < args.rows; first += kTile) {
      const int count = min<int64_t>(kTile, args.rows - first);
      const int64_t later = args.rows - first - count;
      device.launch(nms_sweep_kernel, 1, kWarpSize, rivals, first, count, args.keep, kept_in_tile);
      device.launch_threads(nms_strike_kernel<T>, later * kWarpSize, contest, first, kept_in_tile, args.keep);
    }
    return args.keep.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(nms_mask); }
