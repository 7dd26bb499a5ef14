// Takes a convolution's sums from registers, through the epilogue, to their output rows.
#pragma once

#include "conv_tile.cuh"

namespace pk::gpu {

// The sums pass through shared memory, so that rows are written in chunks. The largest tile's go in two
// parts, which keeps them within the room of its stages.
template <class Tiling, class Acc = acc_t<typename Tiling::Value>>
struct FinishedRows {
  static constexpr int kParts = Tiling::kSumsPerThread > 64 ? 2 : 1;
  static constexpr int kRows = Tiling::kBlockM / kParts;

  alignas(16) Acc sums[kRows][Tiling::kBlockN + 8];  // the padding spreads a fragment's rows over the banks
  Affine<Acc> affine[Tiling::kBlockN];
};

template <class T>
PK_DEVICE Chunk<T> narrowed(const typename SplitSums<T>::Sums& sums) {
  Chunk<T> chunk;
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    chunk.at[i] = T(sums.at[i]);
  }
  return chunk;
}

// A thread keeps to one chunk of each of its rows. A split's sums stay raw, for sum_splits_kernel to finish.
template <class Tiling, class T = typename Tiling::Value>
PK_DEVICE void write_rows(const Convolution<T>& conv, const TileCoord& tile, uint32_t first_position,
                          const FinishedRows<Tiling>& finished) {
  using Sums = typename SplitSums<T>::Sums;
  constexpr int kChunksPerRow = Tiling::kBlockN / kPerChunk<T>;
  const int column = threadIdx.x % kChunksPerRow * kPerChunk<T>;
  const int in_group = tile.column_block * Tiling::kBlockN + column;
  const int channel = tile.group * conv.shape.group_out + in_group;
  const int count = conv.shape.group_out - in_group;
  if (count <= 0) {
    return;
  }
  const auto for_each_row = [&](const auto& write) {
    for (int row = threadIdx.x / kChunksPerRow; row < finished.kRows; row += kMmaThreads / kChunksPerRow) {
      const Plan& plan = conv.plan;
      const uint32_t position = first_position + row;
      const int32_t out_row =
          is_tabled<Tiling>(plan) ? plan.table.output_row(position) : plan.links.output(position).row;
      if (out_row < 0) {
        return;
      }
      write(out_row, *reinterpret_cast<const Sums*>(&finished.sums[row][column]));
    }
  };
  if (tile.splits > 1) {
    return for_each_row([&](int64_t row, const Sums sums) {
      conv.split_sums.store(tile.split, row, tile.group, in_group, sums);
    });
  }
  if (conv.epilogue.changes_nothing()) {
    return for_each_row(
        [&](int64_t row, const Sums sums) { conv.out.store(row, channel, count, narrowed<T>(sums)); });
  }
  const typename Epilogue<T>::Columns columns(channel, count, finished.affine + column);
  for_each_row([&](int64_t row, const Sums sums) {
    conv.out.store(row, channel, count,
                   conv.epilogue.finish(columns, row, [&](int i) { return sums.at[i]; }));
  });
}

template <class Tiling, class T = typename Tiling::Value>
PK_DEVICE void run_epilogue(const Convolution<T>& conv, const TileCoord& tile,
                            const typename Tiling::Mma& mma, FinishedRows<Tiling>& finished) {
  if (!conv.epilogue.changes_nothing() && threadIdx.x < Tiling::kBlockN) {
    const int in_group =
        min<int>(tile.column_block * Tiling::kBlockN + threadIdx.x, conv.shape.group_out - 1);
    finished.affine[threadIdx.x] = conv.epilogue.terms().at(tile.group * conv.shape.group_out + in_group);
  }
#pragma unroll 1
  for (int part = 0; part < finished.kParts; ++part) {
    if (part > 0) {
      __syncthreads();
    }
    if (finished.kParts == 1 || warp_in_block() / Tiling::kWarpsN == part) {
      mma.for_each([&]<class Sums>(int row, int column, const Sums& sums) {
        *reinterpret_cast<Sums*>(&finished.sums[row - part * finished.kRows][column]) = sums;
      });
    }
    __syncthreads();
    write_rows(conv, tile, tile.first_position + part * finished.kRows, finished);
  }
}

// A thread finishes one chunk of one row.
template <class T>
__global__ void sum_splits_kernel(const Convolution<T> conv) {
  const SplitSums<T>& split_sums = conv.split_sums;
  // Only a convolution of few tiles is split, so its chunks can be counted in 32 bits.
  const uint32_t at = thread_number();
  if (at >= split_sums.plane_size) {
    return;
  }
  const uint32_t row = at / split_sums.chunks_per_row;
  const uint32_t in_row = at % split_sums.chunks_per_row;
  const int in_group = in_row % split_sums.chunks_per_group * kPerChunk<T>;
  const int channel = in_row / split_sums.chunks_per_group * conv.shape.group_out + in_group;
  const int count = conv.shape.group_out - in_group;
  const auto sums = split_sums.total(at);
  if (conv.epilogue.changes_nothing()) {
    return conv.out.store(row, channel, count, narrowed<T>(sums));
  }
  Affine<acc_t<T>> affine[kPerChunk<T>];
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    affine[i] = conv.epilogue.terms().at(channel + min(i, count - 1));
  }
  const typename Epilogue<T>::Columns columns(channel, count, affine);
  conv.out.store(row, channel, count, conv.epilogue.finish(columns, row, [&](int i) { return sums.at[i]; }));
}

}  // namespace pk::gpu
