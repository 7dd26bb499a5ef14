// A few rows of an MLP, which stay in cache from one step to the next.
#pragma once

#include "../gemm/micro_kernel.h"

PK_ISA_BEGIN

// Consecutive rows, of which a tile holds at most kBatchRows.
struct RowSpan {
  int64_t first;
  int count;
};

template <class Body>
PK_INLINE void for_each_span(int64_t begin, int64_t end, const Body& body) {
  for (int64_t first = begin; first < end; first += kBatchRows) {
    body(RowSpan{first, static_cast<int>(min<int64_t>(kBatchRows, end - first))});
  }
}

// The same place in the next tile's rows, which may be past the end of the matrix.
template <class T>
PK_INLINE void prefetch_next_tile(const T* place, int64_t channels) {
  prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + kBatchRows * channels * sizeof(T)));
}

// Stores a tile's values in its rows of a matrix.
template <class T, class ValuesAt>
PK_INLINE void write_rows_of(T* matrix, RowSpan span, int64_t channels, ValuesAt values_at) {
  T* row = matrix + span.first * channels;
  for (int at = 0; at < span.count; ++at, row += channels) {
    for (int64_t c = 0; c < channels; c += kLanes<acc_t<T>>) {
      prefetch_next_tile(row + c, channels);
      store_narrow(row + c, values_at(at, c), channels - c);
    }
  }
}

// It holds values in the type of the sums. Rows pass between steps as a function `values_at(at, c)`, which
// gives row `at`'s vector of channels from `c` on.
template <class T, class Product>
class RowTile {
 public:
  using Operand = typename Product::Operand;
  using Acc = typename Product::Acc;

  // The spare vector keeps rows of a power-of-two size out of each other's cache sets.
  explicit RowTile(int64_t widest)
      : pitch_(round_up(widest, kLanes<Acc>) + kLanes<Acc>),
        values_(kBatchRows * pitch_),
        operands_(kBatchRows * pitch_) {}

  auto values() const {
    return
        [values = values_.get(), pitch = pitch_](int at, int64_t c) { return load(values + at * pitch + c); };
  }

  template <class ValuesAt>
  PK_INLINE void fill(int count, int64_t channels, ValuesAt values_at) {
    Acc* row = values_.get();
    for (int at = 0; at < count; ++at, row += pitch_) {
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        store(row + c, values_at(at, c));
      }
    }
  }

  // Fills it with the product of these values, rounded to T, and a matrix. They may be the tile's own.
  template <class ValuesAt>
  PK_INLINE void multiply(int count, const PackedWeights<Product>& weights, ValuesAt values_at) {
    const int64_t channels = weights.k_size();
    DenseRows<Product> batch;
    Operand* row = operands_.get();
    for (int at = 0; at < count; ++at, row += pitch_) {
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        store_operands(row + c, values_at(at, c));
      }
      std::fill(row + channels, row + round_up(channels, Product::kDepth), Operand{0});
      batch.inputs[at] = row;
    }
    std::fill(batch.inputs + count, std::end(batch.inputs), operands_.get());
    batch.count = count;
    batch.results = values_.get();
    batch.pitch = pitch_;
    multiply_rows(batch, 0, weights, 0, 0);
  }

 private:
  PK_INLINE static void store_operands(Operand* to, Vec<Acc> values) {
    if constexpr (std::is_same_v<Operand, Acc>) {
      store(to, rounded_to<T>(values));
    } else {
      store_narrow(reinterpret_cast<T*>(to), values);
    }
  }

  int64_t pitch_;
  Buffer<Acc> values_;
  Buffer<Operand> operands_;
};

// Some rows of a matrix in memory, as a `values_at`.
template <class T>
PK_INLINE auto rows_of(const T* matrix, RowSpan span, int64_t channels) {
  return [first = matrix + span.first * channels, channels](int at, int64_t c) {
    prefetch_next_tile(first + at * channels + c, channels);
    return load_wide(first + at * channels + c, channels - c);
  };
}

PK_ISA_END
