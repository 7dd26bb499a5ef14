// The shared-memory side of a matrix product: the operands' tiles, and the pipeline that fills them.
#pragma once

#include "chunked_rows.cuh"

namespace pk::gpu {

inline constexpr int kMmaWarps = 4;  // in a block
inline constexpr int kMmaThreads = kMmaWarps * kWarpSize;

// A stage's depth is the number of chunks that it holds along K, the axis that is summed over.
inline constexpr int kShallow = 4;
inline constexpr int kDeep = 8;

// Starts to copy a chunk into shared memory, or zeros if it is not `present`. Then `from` may be any address.
template <class T>
PK_DEVICE void copy_chunk(Chunk<T>& to, const void* from, bool present) {
  if (ptx::is_sm80()) {
    return ptx::cp_async(&to, from, present);
  }
  to = present ? *static_cast<const Chunk<T>*>(from) : Chunk<T>{};
}

// One stage of an operand that is gathered from rows of features: `Extent` values along M (for A) or N (for
// B), by `Depth` chunks. It is stored as it lies in global memory: `KMajor` if K runs along its rows, and
// otherwise with a row for each k.
template <class T, int Extent, int Depth, bool KMajor>
class GatheredOperand {
 public:
  using Value = T;
  using Source = typename ChunkedRows<T>::Source;
  static constexpr int kExtent = Extent;
  static constexpr int kBlockK = Depth * kPerChunk<T>;
  static constexpr bool kKMajor = KMajor;
  static constexpr bool kRounded = false;
  static constexpr int kChunksPerRow = KMajor ? Depth : Extent / kPerChunk<T>;
  static constexpr int kRowsPerPass = kMmaThreads / kChunksPerRow;
  static constexpr int kPasses = Extent * Depth / kMmaThreads;
  static_assert(Extent * Depth % kMmaThreads == 0);

  // The value at `column` of `row + skipped_rows`, for a multiple of eight `skipped_rows`. The swizzle
  // repeats every eight rows, so such addresses differ by a constant and share their arithmetic.
  PK_DEVICE const T* at(uint32_t row, uint32_t column, int skipped_rows = 0) const {
    const Chunk<T>* chunk = chunks_ + swizzled(row, column / kPerChunk<T>) + skipped_rows * kChunksPerRow;
    return chunk->at + column % kPerChunk<T>;
  }

  // In each pass, a thread gathers the same chunk of another row.
  PK_DEVICE static int gathered_chunk() { return threadIdx.x % kChunksPerRow; }
  PK_DEVICE static int gathered_row(int pass) { return threadIdx.x / kChunksPerRow + pass * kRowsPerPass; }

  // The whole block starts to fill the stage. This thread copies a group's `chunk` from each of its `rows`.
  // A chunk or a row that does not exist becomes zero.
  PK_DEVICE void gather(const Source& from, int group, int chunk, const int32_t (&rows)[kPasses]) {
    const char* top = reinterpret_cast<const char*>(from.chunks + (group * from.group_chunks + chunk));
    const uint32_t readable_rows = chunk < from.group_chunks ? from.rows : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int within = pass * kRowsPerPass % 8;
      const int skipped = pass * kRowsPerPass - within;
      const int place = swizzled(gathered_row(0) + within, gathered_chunk()) + skipped * kChunksPerRow;
      const uint32_t row = rows[pass];
      copy_chunk<T>(chunks_[place], top + uint64_t{row} * from.row_bytes, row < readable_rows);
    }
  }

 private:
  // Permutes each row's chunks, so that the rows that a warp reads together fall in different banks: eight
  // for ldmatrix, or four of two chunks each for 32-bit values that are not K-major.
  PK_DEVICE static int swizzled(uint32_t row, uint32_t chunk) {
    const uint32_t swizzle = kChunksPerRow == 4          ? row / 2 % 4
                             : sizeof(T) == 4 && !KMajor ? row % 4 * 2
                                                         : row % 8;
    return row * kChunksPerRow + (chunk ^ swizzle);
  }

  Chunk<T> chunks_[Extent * Depth];
};

// One stage of packed weights: [chunk along K][column]. Adjacent columns fall in different banks with no
// swizzle, so a stage of any depth is a straight copy.
template <class T, int Columns, int Depth>
class PackedOperand {
 public:
  using Value = T;
  static constexpr int kExtent = Columns;
  static constexpr bool kKMajor = true;
  static constexpr bool kRounded = true;  // to TF32, if that is how it is multiplied
  static constexpr int kChunks = Columns * Depth;
  static_assert(kChunks % kMmaThreads == 0);

  PK_DEVICE const T* at(uint32_t column, uint32_t k, int skipped_columns = 0) const {
    const Chunk<T>* chunk = chunks_ + (k / kPerChunk<T> * Columns + column) + skipped_columns;
    return chunk->at + k % kPerChunk<T>;
  }

  // The whole block starts to fill the stage. Thread t copies chunks t, t + kMmaThreads and so on, from `own`
  // on, or zeros if they are not `present`.
  PK_DEVICE void copy(const Chunk<T>* own, bool present = true) {
#pragma unroll
    for (int first = 0; first < kChunks; first += kMmaThreads) {
      copy_chunk<T>(chunks_[first + threadIdx.x], own + first, present);
    }
  }

 private:
  Chunk<T> chunks_[kChunks];
};

// Calls `load(stage)` and, once that has landed, `multiply(stage)`, `steps` times each, with one barrier a
// step. The stages are free again when it returns.
template <class Stage, int Stages, class Load, class Multiply>
PK_DEVICE void run_pipeline(Stage (&stages)[Stages], int steps, const Load& load, const Multiply& multiply) {
  const auto start = [&](int step, Stage& stage) {
    if (step < steps) {
      load(stage);
    }
    if (ptx::is_sm80()) {
      ptx::cp_async_commit();
    }
  };
#pragma unroll 1
  for (int step = 0; step < Stages - 1; ++step) {
    start(step, stages[step]);
  }
  int free = Stages - 1;
  for (int step = 0; step < steps; ++step) {
    if (ptx::is_sm80()) {
      ptx::cp_async_wait<Stages - 2>();
    }
    __syncthreads();  // this step's stage is whole, and the last step's is free
    start(step + Stages - 1, stages[free]);
    free = free + 1 == Stages ? 0 : free + 1;
    multiply(stages[free]);
  }
  __syncthreads();
}

}  // namespace pk::gpu
