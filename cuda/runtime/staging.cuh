// Dense features lie a channel at a time, so lanes that follow different indices touch different sectors.
// Where the indices are many, a block instead keeps a few whole channels of one cloud in shared memory.
#pragma once

#include "args/indexed.h"
#include "indices.cuh"

namespace pk::gpu {

inline constexpr int kStagingThreads = 512;
template <class T>
inline constexpr int kStagedValues = (48 << 10) / sizeof(T);  // all the static shared memory there is

// Deals out the clouds, their channels and their slots.
class Staging {
 public:
  static constexpr int kMaxChannels = 8;

  struct Block {
    int64_t plane;  // the first channel, counted over all clouds
    int channels;
    int64_t cloud;
    Range slots;
  };

  // `room` values fit in shared memory.
  Staging(const Device& device, const IndexedArgs& args, int room)
      : points(args.points),
        slots(args.queries * args.neighbours),
        channels_(args.channels),
        staged_(min<int64_t>(kMaxChannels, room / max<int64_t>(1, points))),
        pays_(args.dense && staged_ > 0 && points > 0 && slots >= kMinUses * points &&
              args.clouds * channels_ > 0) {
    if (!pays_) {
      return;
    }
    channel_blocks_ = ceil_divide(channels_, staged_);
    const int64_t whole = args.clouds * channel_blocks_;
    stretches_ = std::clamp<int64_t>(kBlocksPerMultiprocessor * device.multiprocessors() / whole, 1,
                                     slots / (kMinUses * points));
    blocks_ = whole * stretches_;
  }

  bool pays() const { return pays_; }

  template <class Kernel, class... Arguments>
  void launch(const Device& device, Kernel* kernel, const Arguments&... arguments) const {
    device.launch(kernel, blocks_, kStagingThreads, *this, arguments...);
  }

  PK_DEVICE Block block() const {
    const int64_t cloud = blockIdx.x / stretches_ / channel_blocks_;
    const int64_t channel = blockIdx.x / stretches_ % channel_blocks_ * staged_;
    const int64_t length = round_up(ceil_divide(slots, stretches_), kWarpSize);
    const int64_t first = blockIdx.x % stretches_ * length;
    return {.plane = cloud * channels_ + channel,
            .channels = static_cast<int>(min<int64_t>(staged_, channels_ - channel)),
            .cloud = cloud,
            .slots = {first, min(slots, first + length)}};
  }

  const int64_t points;
  const int64_t slots;

 private:
  static constexpr int kMinUses = 2;  // of each staged value, on average, by each block
  static constexpr int kBlocksPerMultiprocessor = 4;

  int64_t channels_;
  int staged_;
  bool pays_;
  int64_t channel_blocks_ = 0;
  int64_t stretches_ = 1;
  int64_t blocks_ = 0;
};

}  // namespace pk::gpu
