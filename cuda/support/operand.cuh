// The shared-memory side of a matrix product: swizzled operand tiles, and the pipeline that fills them.
#pragma once

#include "sweep.cuh"

namespace pk {

inline constexpr int kProductThreads = 128;
inline constexpr int kStages = 3;  // two loads in flight while a third is multiplied

// Memory moves in chunks of 16 bytes, and a stage is four chunks deep in any dtype.
template <class T>
inline constexpr int kPerChunk = 16 / sizeof(T);
template <class T>
inline constexpr int kStageDepth = 4 * kPerChunk<T>;
template <class T>
using Chunk = Pack<T, kPerChunk<T>>;

// Rows of a tensor, of which a tile takes some columns.
template <class T>
struct Matrix {
  // Each group of `group_width` columns starts a run of chunks.
  Matrix(Ptr<T> values, int64_t width, int64_t group_width)
      : values(values), width(width), chunked(values.aligned_to(16) && group_width * sizeof(T) % 16 == 0) {}

  Ptr<T> values;
  int64_t width;
  bool chunked;  // whether it can be moved in whole chunks
};

// One stage of one operand: `Span` rows of the product, or columns, by the stage's depth. It is stored as it
// lies in global memory: with the depth along its rows, or across them.
template <class T, int Span, bool DepthAlongRows>
class Operand {
 public:
  using Value = T;
  static constexpr int kSpan = Span;
  static constexpr bool kDepthAlongRows = DepthAlongRows;
  static constexpr int kRows = DepthAlongRows ? Span : kStageDepth<T>;
  static constexpr int kChunksPerRow = (DepthAlongRows ? kStageDepth<T> : Span) / kPerChunk<T>;

  PK_DEVICE const T* at(int row, int column) const {
    return &chunks_[place(row, column / kPerChunk<T>)].at[column % kPerChunk<T>];
  }

  // The whole block starts to copy columns `first` to `end` of the matrix's row `row_of(r)` into each row r.
  // Whatever lies past `end`, or in row -1, becomes zero.
  template <class RowOf>
  PK_DEVICE void load(const Matrix<const T>& from, int64_t first, int64_t end, const RowOf& row_of) {
    static_assert(kRows * kChunksPerRow % kProductThreads == 0);
#pragma unroll
    for (int pass = 0; pass < kRows * kChunksPerRow / kProductThreads; ++pass) {
      const int index = pass * kProductThreads + threadIdx.x;
      const int row = index / kChunksPerRow, chunk = index % kChunksPerRow;
      const int64_t source_row = row_of(row), column = first + chunk * kPerChunk<T>;
      const bool present = source_row >= 0 && column < end;
      const T* source = from.values + (present ? source_row * from.width + column : 0);
      Chunk<T>& target = chunks_[place(row, chunk)];
      if (from.chunked && ptx::available()) {
        ptx::cp_async(&target, source, present);
      } else {
        target = present ? read_chunk(source, end - column, from.chunked) : Chunk<T>{};
      }
    }
  }

 private:
  PK_DEVICE static Chunk<T> read_chunk(const T* source, int64_t count, bool whole) {
    if (whole) return *reinterpret_cast<const Chunk<T>*>(source);
    Chunk<T> chunk;
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) chunk.at[i] = i < count ? source[i] : T{};
    return chunk;
  }

  // Permutes each row's chunks, so that the rows that a warp reads together fall in different banks: eight
  // for ldmatrix, or four of two chunks each for 32-bit values across the depth.
  PK_DEVICE static int place(int row, int chunk) {
    const int swizzle = kChunksPerRow == 4 ? row / 2 % 4 : sizeof(T) == 4 ? row % 4 * 2 : row % 8;
    return row * kChunksPerRow + (chunk ^ swizzle);
  }

  Chunk<T> chunks_[kRows * kChunksPerRow];
};

// Calls `load(stage)` and, once that has landed, `multiply(stage)`, `steps` times each, with one barrier a
// step. The stages are free again when it returns.
template <class Stage, class Load, class Multiply>
PK_DEVICE void run_pipeline(Stage (&stages)[kStages], int steps, const Load& load, const Multiply& multiply) {
  int loading = 0;
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      if (ptx::available()) ptx::cp_async_wait<kStages - 2>();
      __syncthreads();  // this step's stage is whole, and the last step's is free
    }
    if (step + kStages - 1 < steps) load(stages[loading]);
    if (ptx::available()) ptx::cp_async_commit();
    loading = loading + 1 == kStages ? 0 : loading + 1;
    if (step >= 0) multiply(stages[loading]);
  }
  __syncthreads();
}

}  // namespace pk
