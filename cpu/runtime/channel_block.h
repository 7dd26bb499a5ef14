// Turns dense features, which lie channel by channel, into a vector of channels for each row, and back.
#pragma once

#include "args/indexed.h"
#include "convert.h"
#include "memory.h"
#include "parallel.h"

PK_ISA_BEGIN

// Up to one vector of channels from one dense cloud, a [channels, rows] matrix.
template <class T>
struct ChannelBlock {
  using Acc = acc_t<std::remove_const_t<T>>;
  static constexpr int kWidth = kLanes<Acc>;

  ChannelBlock(const IndexedArgs& args, int64_t cloud, int64_t channel, T* features, int64_t rows)
      : planes(features + (cloud * args.channels + channel) * rows),
        channels(min<int64_t>(kWidth, args.channels - channel)),
        rows(rows) {}

  // Calls `visit(row, its channels)` for every row.
  template <class Visit>
  PK_INLINE void read(const Visit& visit) const {
    for (int64_t first = 0; first < rows; first += kWidth) {
      Vec<Acc> square[kWidth];
      PK_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        square[c] = c < channels ? load_wide(planes + c * rows + first, rows - first) : Vec<Acc>{};
      }
      transpose(square);
      for (int64_t row = first; row < min(rows, first + kWidth); ++row) {
        visit(row, square[row - first]);
      }
    }
  }

  // Sets every row to `channels_of(row)`.
  template <class ChannelsOf>
  PK_INLINE void write(const ChannelsOf& channels_of) const {
    for (int64_t first = 0; first < rows; first += kWidth) {
      Vec<Acc> square[kWidth];
      for (int at = 0; at < kWidth; ++at) {
        square[at] = first + at < rows ? channels_of(first + at) : Vec<Acc>{};
      }
      transpose(square);
      PK_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        if (c < channels) {
          store_narrow(planes + c * rows + first, square[c], rows - first);
        }
      }
    }
  }

  Buffer<Acc> transposed() const {
    Buffer<Acc> table(rows * kWidth);
    read([to = table.get()](int64_t row, Vec<Acc> values) { store(to + row * kWidth, values); });
    return table;
  }

  T* planes;
  int64_t channels;
  int64_t rows;
};

template <class T, class Body>
void for_each_channel_block(const IndexedArgs& args, const Body& body) {
  const int64_t blocks = ceil_divide(args.channels, kLanes<acc_t<T>>);
  parallel_tasks(args.clouds * blocks,
                 [&](int64_t task) { body(task / blocks, task % blocks * kLanes<acc_t<T>>); });
}

PK_ISA_END
