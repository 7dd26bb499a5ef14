// Sums the outer products of a batch of input rows and gradient rows, a register block at a time. That is the
// gradient of a weight.
#pragma once

#include <utility>

#include "../runtime/memory.h"
#include "../runtime/parallel.h"
#include "blocking.h"
#include "product.h"
#include "rounding.h"

PK_ISA_BEGIN

// One operand's rows for a batch, copied side by side so that one copy holds kDepth rows. Blocks read past
// the last channel, so copies are padded, which also keeps those of a power-of-two size out of each other's
// cache sets. A cursor walks down them from some channel, and is small enough to live in registers.
template <class Product>
class CopiedRows {
 public:
  using Operand = typename Product::Operand;
  using Acc = typename Product::Acc;
  static constexpr int kDepth = Product::kDepth;

  struct Cursor {
    const Operand* row;
    int64_t pitch;

    PK_INLINE const Operand* next() { return std::exchange(row, row + pitch); }
  };

  CopiedRows(int64_t batch, int64_t channels)
      : channels_(channels),
        pitch_(kDepth * round_up(channels + max(kMaxBlockRows, kLanes<Acc>), kCacheLine / sizeof(Acc))),
        copies_(batch / kDepth * pitch_) {
    std::fill_n(copies_.get(), batch / kDepth * pitch_, Operand{0});
  }

  // Slots are filled in order. The first row of a copy clears the others.
  template <class ValuesAt>
  PK_INLINE void put_computed(int slot, const ValuesAt& values_at) const {
    const int64_t channels = channels_;
    const int step = slot % kDepth;
    Operand* copy = &copies_[slot / kDepth * pitch_];
    for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
      const Vec<Operand> earlier = step == 0 ? Vec<Operand>{} : load(copy + c * kDepth);
      store(copy + c * kDepth, Product::insert(earlier, values_at(c), step));
    }
  }

  template <class T>
  PK_INLINE void put(int slot, const T* row) const {
    put_computed(slot, [row, channels = channels_](int64_t c) { return load_wide(row + c, channels - c); });
  }

  Cursor from(int64_t channel) const { return {&copies_[channel * kDepth], pitch_}; }

 private:
  int64_t channels_;
  int64_t pitch_;
  Buffer<Operand> copies_;
};

// Finds a channel's values in a row, or in a copy of several.
template <class Product>
struct ByChannel {
  const typename Product::Operand* row;

  PK_INLINE const auto& operator[](int channel) const { return row[channel * Product::kDepth]; }
};

// A batch's rows, from some channel of each on, and one cache line of each of the next batch's.
template <class Cursor>
struct OuterOperands {
  Cursor inputs;
  Cursor grads;
  int64_t count;
  const char* const* ahead;  // null once every line has been asked for
  int64_t ahead_offset;
};

// sums[r][...] += the sum over the pairs of inputs[pair][r] * grads[pair][...], for `rows` of one block.
template <class Product, int Rows, int Vectors, class Cursor, class Acc>
PK_MICRO_KERNEL void add_outer_products(const OuterOperands<Cursor>& operands, Acc* sums, int64_t sum_pitch,
                                        int64_t rows, int64_t columns) {
  auto [inputs, grads, count, ahead, ahead_offset] = operands;
  Vec<Acc> block[Rows][Vectors] = {};
  if (ahead) {
    for (int64_t pair = 0; pair < count; pair += Product::kDepth) {
      PK_UNROLL
      for (int step = 0; step < Product::kDepth; ++step) {
        prefetch(ahead[pair + step] + ahead_offset);
      }
      add_outer_product<Product>(ByChannel<Product>{inputs.next()}, grads.next(), block);
    }
  } else {
    for (int64_t pair = 0; pair < count; pair += Product::kDepth) {
      add_outer_product<Product>(ByChannel<Product>{inputs.next()}, grads.next(), block);
    }
  }
  PK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Acc* sum = sums + r * sum_pitch + v * kLanes<Acc>;
      const int64_t left = columns - v * kLanes<Acc>;
      if (r < rows) {
        store_narrow(sum, load_wide(sum, left) + block[r][v], left);
      }
    }
  }
}

// Adds the next block of the remaining `rows`, and returns its height. Short blocks let any multiple of four
// rows end without padding.
template <class Product, int Vectors, class Cursor, class Acc>
PK_INLINE int add_next_block(const OuterOperands<Cursor>& operands, Acc* sums, int64_t sum_pitch,
                             int64_t rows, int64_t columns) {
  constexpr int kRows = kBlockRows<Vectors>;
  constexpr int kShortRows = 4;
  static_assert(kRows == 6 || kRows == 8);
  if (rows <= kShortRows || (kRows == 6 && rows == 2 * kShortRows)) {
    add_outer_products<Product, kShortRows, Vectors>(operands, sums, sum_pitch, rows, columns);
    return kShortRows;
  }
  add_outer_products<Product, kRows, Vectors>(operands, sums, sum_pitch, rows, columns);
  return kRows;
}

// For rows that are computed as they are needed, by `values_at(row, channel)`, and then rounded to T.
template <class T, class Product>
class OuterProducts {
 public:
  using Acc = typename Product::Acc;

  OuterProducts(int64_t batch, int64_t in, int64_t out)
      : in_(in), out_(out), inputs_(batch, in), grads_(batch, out) {}

  // `sums` is [in, out].
  template <class InputsAt, class GradsAt>
  void add(int count, InputsAt inputs_at, GradsAt grads_at, Acc* sums) const {
    for (int at = 0; at < count; ++at) {
      inputs_.put_computed(at, [&](int64_t c) { return rounded_to<T>(inputs_at(at, c)); });
      grads_.put_computed(at, [&](int64_t c) { return rounded_to<T>(grads_at(at, c)); });
    }
    for_each_block(ceil_divide(out_, kLanes<Acc>), [&]<int Vectors>(int64_t vector) {
      const int64_t column = vector * kLanes<Acc>;
      for (int64_t k = 0; k < in_;) {
        const OuterOperands<typename CopiedRows<Product>::Cursor> operands = {
            .inputs = inputs_.from(k), .grads = grads_.from(column), .count = count};
        k += add_next_block<Product, Vectors>(operands, sums + k * out_ + column, out_, in_ - k,
                                              out_ - column);
      }
    });
  }

 private:
  int64_t in_;
  int64_t out_;
  CopiedRows<Product> inputs_;
  CopiedRows<Product> grads_;
};

// Adds `count` arrays of that `size` to `sums`, in order.
template <class Acc>
void add_partials(const Acc* partials, int64_t count, int64_t size, Acc* sums) {
  parallel_ranges(size, round_up(grain_for(count), 1024), [&](int64_t begin, int64_t end) {
    for (const Acc* partial = partials; partial < partials + count * size; partial += size) {
      for (int64_t at = begin; at < end; ++at) {
        sums[at] += partial[at];
      }
    }
  });
}

PK_ISA_END
