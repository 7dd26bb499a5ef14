// The shared-memory side of a matrix product: swizzled operand tiles, and the pipeline that fills them.
#pragma once

#include "../runtime/matrix.cuh"

namespace pk::gpu {

inline constexpr int kMmaThreads = 128;  // unless a tiling says otherwise

// What a stage of the pipeline holds along K, the axis that is summed over, in any dtype.
inline constexpr int kChunksPerStage = 4;
template <class T>
inline constexpr int kBlockK = kChunksPerStage * kPerChunk<T>;

// One stage of one operand: `Extent` values along M (for A) or N (for B), by kBlockK. It is stored as it lies
// in global memory: `KMajor` if K runs along its rows, and otherwise with a row for each k.
template <class T, int Extent, bool KMajor, int Threads = kMmaThreads>
class Operand {
 public:
  using Value = T;
  static constexpr int kExtent = Extent;
  static constexpr bool kKMajor = KMajor;
  static constexpr int kRows = KMajor ? Extent : kBlockK<T>;
  static constexpr int kChunksPerRow = (KMajor ? kBlockK<T> : Extent) / kPerChunk<T>;
  static constexpr int kChunks = kRows * kChunksPerRow;
  static constexpr int kThreads = Threads;
  static constexpr int kPasses = kChunks / Threads;
  static constexpr int kRowsPerPass = Threads / kChunksPerRow;
  static_assert(kChunks % Threads == 0);

  // Permutes each row's chunks, so that the rows that a warp reads together fall in different banks: eight
  // for ldmatrix, or four of two chunks each for 32-bit values that are not K-major.
  PK_DEVICE static int swizzled(uint32_t row, uint32_t chunk) {
    const uint32_t swizzle = kChunksPerRow == 4 ? row / 2 % 4 : sizeof(T) == 4 ? row % 4 * 2 : row % 8;
    return row * kChunksPerRow + (chunk ^ swizzle);
  }

  PK_DEVICE const T* at(uint32_t row, uint32_t column) const {
    return &chunks_[swizzled(row, column / kPerChunk<T>)].at[column % kPerChunk<T>];
  }

  // As at(row + skipped_rows, column), for a multiple of eight `skipped_rows`. The swizzle repeats every
  // eight rows, so such addresses differ by a constant and share their arithmetic.
  PK_DEVICE const T* at(uint32_t row, uint32_t column, int skipped_rows) const {
    return at(row, column) + skipped_rows * kChunksPerRow * kPerChunk<T>;
  }

  // The row of which this thread gathers a chunk.
  PK_DEVICE static int gathered_row(int pass) { return threadIdx.x / kChunksPerRow + pass * kRowsPerPass; }

  // The whole block starts to copy columns `first` to `end` of the matrix's row `row_of(pass)` into each
  // `gathered_row(pass)`. Whatever lies past `end`, or outside its `rows`, becomes zero.
  template <class RowOf>
  PK_DEVICE void gather(const Matrix<const T>& from, uint32_t rows, int first, int end, const RowOf& row_of) {
    const int chunk = threadIdx.x % kChunksPerRow;
    const int count = end - first - chunk * kPerChunk<T>;
    const T* column = from.values + (count > 0 ? end - count : 0);
    const uint32_t readable_rows = count > 0 ? rows : 0;
    const auto copy_rows = [&](const auto& copy) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int within = pass * kRowsPerPass % 8;
        const int skipped = pass * kRowsPerPass - within;
        Chunk<T>& to = chunks_[swizzled(gathered_row(0) + within, chunk) + skipped * kChunksPerRow];
        const uint32_t source_row = row_of(pass);
        const bool present = source_row < readable_rows;
        copy(to, from.below(column, present ? source_row : 0), present);
      }
    };
    if (from.chunked) {
      return copy_rows([](auto& to, const T* source, bool present) { copy_chunk(to, source, present); });
    }
    copy_rows([&](Chunk<T>& to, const T* source, bool present) {
      Chunk<T> values;
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        values.at[i] = present && i < count ? source[i] : T{};
      }
      to = values;
    });
  }

  // The whole block starts to copy a stage that is already laid out as this one is.
  PK_DEVICE void copy(const Chunk<T>* from) {
#pragma unroll
    for (int pass = 0; pass < kChunks; pass += Threads) {
      copy_chunk(chunks_[pass + threadIdx.x], from + pass + threadIdx.x, true);
    }
  }

 private:
  PK_DEVICE static void copy_chunk(Chunk<T>& to, const void* from, bool present) {
    if (ptx::is_sm80()) {
      return ptx::cp_async(&to, from, present);
    }
    to = present ? *static_cast<const Chunk<T>*>(from) : Chunk<T>{};
  }

  Chunk<T> chunks_[kChunks];
};

// Calls `load(stage)` and, once that has landed, `multiply(stage)`, `steps` times each, with one barrier a
// step. The stages are free again when it returns.
template <class Stage, int Stages, class Load, class Multiply>
PK_DEVICE void run_pipeline(Stage (&stages)[Stages], int steps, const Load& load, const Multiply& multiply) {
  int loading = 0;
  for (int step = 1 - Stages; step < steps; ++step) {
    if (step >= 0) {
      if (ptx::is_sm80()) {
        ptx::cp_async_wait<Stages - 2>();
      }
      __syncthreads();  // this step's stage is whole, and the last step's is free
    }
    if (step + Stages - 1 < steps) {
      load(stages[loading]);
    }
    if (ptx::is_sm80()) {
      ptx::cp_async_commit();
    }
    loading = loading + 1 == Stages ? 0 : loading + 1;
    if (step >= 0) {
      multiply(stages[loading]);
    }
  }
  __syncthreads();
}

}  // namespace pk::gpu
