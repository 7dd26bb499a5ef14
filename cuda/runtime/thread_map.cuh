// Deals a table of items by channels out to threads, so that a warp's accesses are adjacent in either layout.
#pragma once

#include <bit>

#include "device.cuh"

namespace pk::gpu {

// How many lanes, as a power of two, it takes to cover a row of `channels`.
inline int lane_bits_for(int64_t channels) {
  return std::bit_width(static_cast<uint64_t>(std::clamp<int64_t>(channels, 1, kWarpSize) - 1));
}

// What one thread works on: an item, and `count` of its channels, which are first, first + step, and so on.
struct ThreadTile {
  static constexpr int kChannels = 8;  // at most; they share each load of an index

  int64_t item;
  int64_t first;
  int step;
  int count;

  // Calls `body(i, channel)`. The loop unrolls, so arrays indexed by i stay in registers.
  template <class Body>
  PK_DEVICE void for_each_channel(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (i < count) {
        body(i, first + i * step);
      }
    }
  }
};

class ThreadMap {
 public:
  // Lanes run along the channels if those are adjacent in memory, and otherwise along the items.
  ThreadMap(int64_t items, int64_t channels, bool channels_adjacent)
      : items_(items),
        channels_(channels),
        lane_bits_(channels_adjacent ? lane_bits_for(max(min<int64_t>(channels, kMinLanes), channels / 4))
                                     : 0),
        item_blocks_(ceil_divide(items << lane_bits_, kBlockSize)) {}

  template <class Kernel, class... Arguments>
  void launch(const Device& device, Kernel* kernel, const Arguments&... arguments) const {
    const int64_t channel_blocks = ceil_divide(channels_, ThreadTile::kChannels << lane_bits_);
    device.launch(kernel, item_blocks_ * channel_blocks, kBlockSize, *this, arguments...);
  }

  // A thread with nothing to do gets no channels.
  PK_DEVICE ThreadTile tile() const {
    const uint32_t item_blocks = item_blocks_;
    const int step = 1 << lane_bits_;
    const int64_t item = (int64_t{blockIdx.x % item_blocks} * kBlockSize + threadIdx.x) >> lane_bits_;
    const int64_t first =
        int64_t{blockIdx.x / item_blocks} * ThreadTile::kChannels * step + (threadIdx.x & (step - 1));
    const int64_t left = item < items_ ? (channels_ - first + step - 1) >> lane_bits_ : 0;
    return {.item = item,
            .first = first,
            .step = step,
            .count = static_cast<int>(min<int64_t>(left, ThreadTile::kChannels))};
  }

 private:
  // This many fill a 32-byte sector even in half precision. More would leave each lane too little to do.
  static constexpr int kMinLanes = 16;

  int64_t items_;
  int64_t channels_;
  int lane_bits_;
  int64_t item_blocks_;
};

}  // namespace pk::gpu
