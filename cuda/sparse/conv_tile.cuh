// What the blocks of one convolution share, and which part of it each computes.
#pragma once

#include "../gemm/epilogue.cuh"
#include "../gemm/packed_weights.cuh"
#include "../gemm/tiling.cuh"
#include "plan.cuh"

namespace pk::gpu {

// A tall tile reads the weights half as often, and takes fewer instructions a row. It is for tensor cores,
// and has registers only for table plans.
inline constexpr int kTileRows = 64;
inline constexpr int kTallTileRows = TablePlan::kMaxTileRows;

template <class T, int Rows, int Columns, int Depth, bool TensorCores>
using ConvTiling = Tiling<T, Rows, Columns, Depth, /*Weights=*/true, TensorCores>;

// The sums of a reduction that is split among several blocks. A chunk of outputs may have two chunks of sums,
// and each has a plane of its own, so that adjacent threads touch adjacent bytes: [split][plane][row][chunk].
template <class T>
struct SplitSums {
  using Acc = acc_t<T>;
  using Sums = Pack<Acc, kPerChunk<T>>;
  static constexpr int kPlanes = kPerChunk<T> / kPerChunk<Acc>;

  PK_DEVICE void store(int split, int64_t row, int group, int column, const Sums& sums) const {
    const int64_t at = row * chunks_per_row + group * chunks_per_group + column / kPerChunk<T>;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      Chunk<Acc> part;
#pragma unroll
      for (int i = 0; i < kPerChunk<Acc>; ++i) {
        part.at[i] = sums.at[plane * kPerChunk<Acc> + i];
      }
      chunks[(split * kPlanes + plane) * plane_size + at] = part;
    }
  }

  // Adds up the splits, in order, at one place in the planes.
  PK_DEVICE Sums total(int64_t at) const {
    Sums sums = {};
    for (int split = 0; split < splits; ++split) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const Chunk<Acc> part = chunks[(split * kPlanes + plane) * plane_size + at];
#pragma unroll
        for (int i = 0; i < kPerChunk<Acc>; ++i) {
          sums.at[plane * kPerChunk<Acc> + i] += part.at[i];
        }
      }
    }
    return sums;
  }

  int splits;
  int chunks_per_group;
  int chunks_per_row;
  int64_t plane_size;
  Ptr<Chunk<Acc>> chunks;  // if there are several splits
};

template <class T>
struct Convolution {
  Plan plan;
  typename ChunkedRows<T>::Source features;
  PackedShape<T> shape;
  Ptr<const Chunk<T>> weights;
  int64_t first_tap;  // where tap t starts among the weights is first_tap + t * tap_pitch
  int64_t tap_pitch;
  Epilogue<T> epilogue;
  Matrix<T> out;
  SplitSums<T> split_sums;
};

// A tall tile is launched only for a table plan, and so needs no code for links.
template <class Tiling>
PK_DEVICE bool is_tabled(const Plan& plan) {
  return Tiling::kBlockM == kTallTileRows || plan.tabled;
}

// Likewise, a tall and shallow tile is launched only where it fills the GPU unsplit.
template <class Tiling>
inline constexpr bool kMaySplit = Tiling::kBlockM == kTileRows || Tiling::kDepth == kDeep;

// Tile coordinates: which outputs, channels and share of the reduction a block computes.
struct TileCoord {
  uint32_t first_position;
  int group;
  int column_block;
  int split;
  int splits;

  // Blocks that read the same rows are neighbours, so they find them in the L2 cache. The plan ends with the
  // outputs that have most taps, and those go first, so that no long tile is left to run alone.
  template <class T>
  PK_DEVICE TileCoord(const PackedShape<T>& shape, int splits, int rows) : splits(splits) {
    const uint32_t parts = shape.groups * shape.column_blocks;
    const uint32_t block = gridDim.x - 1 - blockIdx.x;
    first_position = block / parts / splits * rows;
    group = block % parts / shape.column_blocks;
    column_block = block % shape.column_blocks;
    split = block / parts % splits;
  }
};

}  // namespace pk::gpu
