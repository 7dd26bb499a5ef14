// Weight matrices, rearranged so that a micro-kernel reads each straight through.
//
// A matrix has `k_size` rows, and is padded with zeros to whole steps of the product and whole vectors. Its
// columns are cut into the blocks of for_each_block. A panel holds one block of columns for every row in
// turn.
#pragma once

#include "../runtime/convert.h"
#include "../runtime/memory.h"
#include "blocking.h"
#include "product.h"
#include "rounding.h"

PK_ISA_BEGIN

// A matrix as it is stored. One of its pitches is 1.
template <class Stored>
struct StoredMatrix {
  const Stored* data;
  int64_t row_pitch;
  int64_t column_pitch;
};

template <class Product>
class PackedWeights {
 public:
  using Operand = typename Product::Operand;
  using Acc = typename Product::Acc;

  PackedWeights(int64_t matrices, int64_t k_size, int64_t columns)
      : k_size_(k_size),
        columns_(columns),
        pitch_(round_up(columns, kLanes<Acc>)),
        panels_(matrices * round_up(k_size, kDepth) * pitch_) {}

  int64_t k_size() const { return k_size_; }
  int64_t vectors() const { return pitch_ / kLanes<Acc>; }

  // The panel whose block starts at this column.
  Operand* panel(int64_t matrix, int64_t column) const {
    return &panels_[(matrix * pitch_ + column) * round_up(k_size_, kDepth)];
  }

  // Fills one matrix. Each vector of weights passes through `adjust` on its way.
  template <class Stored, class Adjust>
  void pack(int64_t matrix, StoredMatrix<Stored> from, const Adjust& adjust) const {
    for_each_block(vectors(),
                   [&]<int Vectors>(int64_t first) { pack_panel(matrix, first, Vectors, from, adjust); });
  }

 private:
  static constexpr int kDepth = Product::kDepth;

  template <class Stored, class Adjust>
  PK_OUT_OF_LINE void pack_panel(int64_t matrix, int64_t first_vector, int vectors, StoredMatrix<Stored> from,
                                 const Adjust& adjust) const {
    Operand* to = panel(matrix, first_vector * kLanes<Acc>);
    for (int v = 0; v < vectors; ++v) {
      const auto put = [&](int64_t k, const Vec<Acc>* rows) {
        Vec<Operand> packed = {};
        for (int step = 0; step < kDepth; ++step) {
          packed = Product::insert(packed, adjust(rows[step]), step);
        }
        store(to + k * vectors * kLanes<Acc> + v * kLanes<Operand>, packed);
      };
      const int64_t column = (first_vector + v) * kLanes<Acc>;
      if (from.column_pitch == 1) {
        read_rows(from.data + column, from.row_pitch, columns_ - column, put);
      } else {
        read_columns(from.data + column * from.column_pitch, from.column_pitch, columns_ - column, put);
      }
    }
  }

  // Calls `put(k, kDepth rows from k on)` down one vector of columns, of which `count` exist.
  template <class Stored, class Put>
  PK_INLINE void read_rows(const Stored* first, int64_t pitch, int64_t count, const Put& put) const {
    const int64_t k_size = k_size_;
    for (int64_t k = 0; k < k_size; k += kDepth) {
      Vec<Acc> rows[kDepth];
      for (int step = 0; step < kDepth; ++step) {
        rows[step] = k + step < k_size ? load_wide(first + (k + step) * pitch, count) : Vec<Acc>{};
      }
      put(k, rows);
    }
  }

  // The same, where each column is consecutive in memory.
  template <class Stored, class Put>
  PK_INLINE void read_columns(const Stored* first, int64_t pitch, int64_t count, const Put& put) const {
    const int64_t k_size = k_size_;
    const int lanes = min<int64_t>(kLanes<Acc>, count);
    for (int64_t corner = 0; corner < k_size; corner += kLanes<Acc>) {
      Vec<Acc> square[kLanes<Acc>] = {};
      PK_NO_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        square[lane] = load_wide(first + lane * pitch + corner, k_size - corner);
      }
      transpose(square);
      const int rows = min<int64_t>(kLanes<Acc>, k_size - corner);
      PK_NO_UNROLL
      for (int k = 0; k < rows; k += kDepth) {
        put(corner + k, square + k);
      }
    }
  }

  int64_t k_size_;
  int64_t columns_;
  int64_t pitch_;
  Buffer<Operand> panels_;
};

PK_ISA_END
