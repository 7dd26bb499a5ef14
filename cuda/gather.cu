// Gathering and grouping: plain copies, so one kernel serves every dtype. Packed rows move in the widest
// pieces that their size and address allow. Dense grouping goes through shared memory where it can.
#include "args/gather.h"
#include "runtime/feature_layout.cuh"
#include "runtime/indices.cuh"
#include "runtime/pack.cuh"
#include "runtime/staging.cuh"
#include "runtime/thread_map.cuh"

namespace pk::gpu {
namespace {

template <class Piece>
__global__ void gather_kernel(ThreadMap thread_map, Ptr<const Piece> features, FeatureLayout from,
                              Ptr<const int64_t> idx, Ptr<Piece> out, FeatureLayout to) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t cloud = to.cloud_of(tile.item);
  const int64_t row = checked_index(idx[tile.item], from.rows);
  const int64_t source = from.start(cloud, row);
  const int64_t target = to.start_of_item(cloud, tile.item);
  Piece pieces[ThreadTile::kChannels] = {};  // all loads come first, so that they are in flight together
  if (row >= 0) {
    tile.for_each_channel([&](int i, int64_t c) { pieces[i] = features[source + c * from.channel_pitch]; });
  }
  tile.for_each_channel([&](int i, int64_t c) { out[target + c * to.channel_pitch] = pieces[i]; });
}

template <class T>
__global__ void __launch_bounds__(kStagingThreads)
    gather_staged_kernel(Staging staging, Ptr<const T> features, Ptr<const int64_t> idx, Ptr<T> out) {
  PK_SHARED(staged, T[kStagedValues<T>]);
  const Staging::Block block = staging.block();
  const int points = staging.points;
  for (int at = threadIdx.x; at < block.channels * points; at += kStagingThreads) {
    staged[at] = features[block.plane * points + at];
  }
  __syncthreads();
  const int64_t* own_idx = idx + block.cloud * staging.slots;
  T* own_out = out + block.plane * staging.slots;
#pragma unroll 4
  for (int64_t slot = block.slots.begin + threadIdx.x; slot < block.slots.end; slot += kStagingThreads) {
    const int row = checked_index(own_idx[slot], points);
    T* to = own_out + slot;
#pragma unroll 1
    for (int at = row; at < row + block.channels * points; at += points) {
      *to = row < 0 ? T{0} : staged[at];
      to += staging.slots;
    }
  }
}

// Returns whether staging suited the call.
bool gather_staged(const Device& device, const GatherArgs& args) {
  return dispatch_width(args.op, args.features.tensor(), [&]<class T>() {
    // Bytes are seldom grouped, and the race checker cannot tell adjacent ones apart in shared memory.
    if constexpr (sizeof(T) > 1) {
      const Staging staging(device, args, kStagedValues<T>);
      if (staging.pays()) {
        staging.launch(device, gather_staged_kernel<T>, args.features, args.idx, args.out);
        return true;
      }
    }
    return false;
  });
}

template <class Piece, class... Narrower>
void gather_in_pieces(const Device& device, const GatherArgs& args) {
  const int64_t element = args.features.tensor().element_size();
  const int64_t size = sizeof(Piece);
  const int64_t adjacent = args.dense ? element : element * args.channels;
  if constexpr (sizeof...(Narrower) > 0) {
    if (adjacent % size != 0 || !Ptr<const Piece>(args.features).aligned_to(size)) {
      return gather_in_pieces<Narrower...>(device, args);
    }
  }
  const int64_t pieces = args.channels * element / size;
  ThreadMap(args.idx.numel(), pieces, !args.dense)
      .launch(device, gather_kernel<Piece>, args.features, FeatureLayout(args.dense, args.points, pieces),
              args.idx, args.out, FeatureLayout(args.dense, args.queries * args.neighbours, pieces));
}

// Stored programs pass the last argument, which has no effect.
Tensor gather(Tensor features, Tensor idx, StringArg caller, bool /*low_precision_atomics*/) {
  const GatherArgs args(caller.c_str(), features, idx);
  const Device device(args);
  if (!gather_staged(device, args)) {
    gather_in_pieces<Pack<uint32_t, 4>, uint64_t, uint32_t, uint16_t, uint8_t>(device, args);
  }
  return args.out.tensor();
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(gather); }
