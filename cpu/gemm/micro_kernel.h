// Multiplies a batch of rows by packed weights, a register block at a time.
//
// The parameter `Batch` says where the rows come from and what becomes of their products, as IndirectRows
// does. Whole blocks are computed, so it must answer for rows up to the next multiple of the block's height.
#pragma once

#include "packed_weights.h"

PK_ISA_BEGIN

inline constexpr int kBatchRows = 48;  // a multiple of every kBlockRows, whose inputs fit the L1 cache

// Rows that are read through pointers, and whose products are added to rows of sums. `T` is the type that
// the inputs are stored in.
template <class T, class Product>
struct IndirectRows {
  using Acc = typename Product::Acc;

  const typename Product::Operand* inputs[kBatchRows];
  Acc* sums[kBatchRows];
  const T* ahead[kBatchRows];  // the next batch's inputs
  int count;

  // Fills the last block with rows whose products go to `discarded`.
  PK_INLINE void pad(Acc* discarded) {
    for (int row = count; row < min(kBatchRows, count + kMaxBlockRows); ++row) {
      inputs[row] = inputs[0];
      sums[row] = discarded;
      ahead[row] = ahead[0];
    }
  }

  template <int Vectors>
  PK_INLINE void finish(int row, int64_t column, const Vec<Acc> (&products)[Vectors]) const {
    Acc* sum = sums[row] + column;
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(sum + v * kLanes<Acc>, load(sum + v * kLanes<Acc>) + products[v]);
    }
  }
};

// Rows that are in cache already, and whose products are stored in consecutive rows.
template <class Product>
struct DenseRows {
  using Acc = typename Product::Acc;

  const typename Product::Operand* inputs[kBatchRows];
  int count;
  Acc* results;
  int64_t pitch;

  template <int Vectors>
  PK_INLINE void finish(int row, int64_t column, const Vec<Acc> (&products)[Vectors]) const {
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(results + row * pitch + column + v * kLanes<Acc>, products[v]);
    }
  }
};

// The weights from `k_size` input channels, starting at `channel`, to a block of columns.
template <class Product>
struct Panel {
  const typename Product::Operand* weights;
  int64_t channel;
  int64_t k_size;
  int64_t column;
  bool prefetches;  // only the last panel does: any earlier, the next batch's rows could evict this one's
};

// One column of a matrix whose rows are reached through pointers.
template <class Operand>
struct Column {
  const Operand* const* rows;
  int64_t k;

  PK_INLINE const Operand& operator[](int row) const { return rows[row][k]; }
};

// Finishes inputs[r][channel...] x panel, for `Rows` rows from `first`.
template <int Rows, int Vectors, class Batch, class Product>
PK_INLINE void multiply_block(const Batch& batch, int first, const Panel<Product>& panel) {
  using Operand = typename Product::Operand;
  Vec<typename Product::Acc> block[Rows][Vectors] = {};
  const Operand* input[Rows];
  PK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    input[r] = batch.inputs[first + r];
  }
  const Operand* weights = panel.weights;
  const int64_t end = panel.channel + panel.k_size;
  for (int64_t k = panel.channel; k < end;) {
    int64_t stop = end;
    if constexpr (requires { batch.ahead; }) {
      if (panel.prefetches) {
        stop = min<int64_t>(end, k + kCacheLine / sizeof(*batch.ahead[0]));
        PK_UNROLL
        for (int r = 0; r < Rows; ++r) {
          prefetch(batch.ahead[first + r] + k);
        }
      }
    }
    for (; k < stop; k += Product::kDepth) {
      add_outer_product<Product>(Column<Operand>{input, k}, weights, block);
      weights += Vectors * kLanes<Operand>;
    }
  }
  // Rows finish one after another, since two may be added to the same sums.
  PK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    batch.finish(first + r, panel.column, block[r]);
  }
}

template <int Vectors, class Batch, class Product>
PK_MICRO_KERNEL void multiply_panel(const Batch& batch, const Panel<Product>& panel) {
  constexpr int kRows = kBlockRows<Vectors>;
  static_assert(kBatchRows % kRows == 0);
  int first = 0;
  for (; batch.count - first > kRows / 2; first += kRows) {
    multiply_block<kRows, Vectors>(batch, first, panel);
  }
  if (first < batch.count) {
    multiply_block<kRows / 2, Vectors>(batch, first, panel);
  }
}

// Multiplies the batch's inputs, from `channel` on, by one matrix. The products finish from `column` on.
template <class Batch, class Product>
PK_INLINE void multiply_rows(const Batch& batch, int64_t channel, const PackedWeights<Product>& weights,
                             int64_t matrix, int64_t column) {
  const int64_t vectors = weights.vectors();
  for_each_block(vectors, [&]<int Vectors>(int64_t vector) {
    const int64_t offset = vector * kLanes<typename Product::Acc>;
    multiply_panel<Vectors>(batch, Panel<Product>{.weights = weights.panel(matrix, offset),
                                                  .channel = channel,
                                                  .k_size = weights.k_size(),
                                                  .column = column + offset,
                                                  .prefetches = vector + Vectors == vectors});
  });
}

PK_ISA_END
