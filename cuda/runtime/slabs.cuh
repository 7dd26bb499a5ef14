// Cuts a matrix into blocks for kernels that sum its columns, or work with those sums.
//
// A block takes a slab of rows by 32 channels, and each thread keeps to one chunk of channels in it. One
// kernel stores each slab's sums, and every block of the next adds them up again, in order. So results
// repeat. There is one large block to a multiprocessor, which keeps the slabs few enough for that to cost
// less than a third launch. Only a thread's own short sums are in float32.
#pragma once

#include "epilogue.h"
#include "matrix.cuh"
#include "thread_map.cuh"
#include "warp.cuh"

namespace pk::gpu {

inline constexpr int kSlabThreads = 512;
inline constexpr int kSlabChannels = kWarpSize;  // so that a warp has a lane for each

// In shared memory, for a block to add up its sums.
using WarpSums = Moments[kSlabThreads / kWarpSize][kSlabChannels];

template <class T>
class Slabs {
 public:
  // A thread's rows are first_row, first_row + step, and so on; it may have none.
  struct Part {
    int64_t first_row;
    int64_t end_row;
    int step;
    int channel;
    int count;

    PK_DEVICE int channel_in_block() const { return channel % kSlabChannels; }

    // Calls `use(row, load(row))` for each row, with several loads in flight.
    template <int InFlight, class Load, class Use>
    PK_DEVICE void for_each_row(const Load& load, const Use& use) const {
      for (int64_t row = first_row; row < end_row; row += InFlight * step) {
        decltype(load(row)) loaded[InFlight];
#pragma unroll
        for (int i = 0; i < InFlight; ++i) {
          if (row + i * step < end_row) {
            loaded[i] = load(row + i * step);
          }
        }
#pragma unroll
        for (int i = 0; i < InFlight; ++i) {
          if (row + i * step < end_row) {
            use(row + i * step, loaded[i]);
          }
        }
      }
    }
  };

  Slabs(const Device& device, int64_t rows, int64_t channels)
      : rows(rows),
        channels(channels),
        lane_bits_(lane_bits_for(ceil_divide(min<int64_t>(channels, kSlabChannels), kPerChunk<T>))),
        column_blocks_(ceil_divide(channels, kSlabChannels)) {
    const int64_t wanted = max<int64_t>(1, device.multiprocessors() / max(1, column_blocks_));
    length_ = round_up(rows / wanted + 1, kSlabThreads >> lane_bits_);
    count_ = ceil_divide(rows, length_);
  }

  template <class Kernel, class... Arguments>
  void launch(const Device& device, Kernel* kernel, const Arguments&... arguments) const {
    device.launch(kernel, int64_t{count_} * column_blocks_, kSlabThreads, *this, arguments...);
  }

  // Room for each slab's sums: [slab][channel].
  View<Moments> allocate_sums(const Device& device) const {
    return device.scratch<Moments>(int64_t{channels} * count_);
  }

  PK_DEVICE Part part() const {
    const int channel = first_channel() + (threadIdx.x & (across() - 1)) * kPerChunk<T>;
    const int64_t first = slab() * length_;
    const int64_t end = channel < channels ? min(rows, first + length_) : 0;
    const int step = kSlabThreads >> lane_bits_;
    return {.first_row = first + (threadIdx.x >> lane_bits_),
            .end_row = end,
            .step = step,
            .channel = channel,
            .count = channels - channel};
  }

  // The first threads of a block each lead one of its channels. For the others this is -1.
  PK_DEVICE int led_channel() const {
    const int channel = first_channel() + threadIdx.x;
    return threadIdx.x < kSlabChannels && channel < channels ? channel : -1;
  }

  PK_DEVICE bool in_first_slab() const { return slab() == 0; }

  // The whole block adds up its threads' sums, which are `sum_of(i)` for channel i of each one's chunk.
  template <class SumOf>
  PK_DEVICE void store_sums(Moments* sums, WarpSums& by_warp, const SumOf& sum_of) const {
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      Moments sum = sum_of(i);
      for (int distance = across(); distance < kWarpSize; distance *= 2) {
        sum.add(from_lane(sum, lane() ^ distance));
      }
      if (lane() < across()) {
        by_warp[warp_in_block()][lane() * kPerChunk<T> + i] = sum;
      }
    }
    const Moments total = add_warps(by_warp);
    if (led_channel() >= 0) {
      sums[slab() * channels + led_channel()] = total;
    }
  }

  // The whole block adds up all slabs' sums. Each leading thread gets its channel's.
  PK_DEVICE Moments total(const Moments* sums, WarpSums& by_warp) const {
    const int channel = first_channel() + lane();
    Moments own = {};
    if (channel < channels) {
#pragma unroll 4
      for (int64_t slab = warp_in_block(); slab < count_; slab += kWarps) {
        own.add(sums[slab * channels + channel]);
      }
    }
    by_warp[warp_in_block()][lane()] = own;
    return add_warps(by_warp);
  }

  const int64_t rows;
  const int channels;

 private:
  static constexpr int kWarps = kSlabThreads / kWarpSize;

  PK_DEVICE Moments add_warps(const WarpSums& by_warp) const {
    __syncthreads();
    Moments total = {};
    if (led_channel() < 0) {
      return total;
    }
    for (int warp = 0; warp < kWarps; ++warp) {
      total.add(by_warp[warp][threadIdx.x]);
    }
    return total;
  }

  PK_DEVICE int across() const { return 1 << lane_bits_; }
  PK_DEVICE int64_t slab() const { return blockIdx.x / column_blocks_; }
  PK_DEVICE int first_channel() const { return blockIdx.x % column_blocks_ * kSlabChannels; }

  int lane_bits_;
  int column_blocks_;
  int count_;
  int64_t length_;
};

}  // namespace pk::gpu
