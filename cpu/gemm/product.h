// The arithmetic of a matrix product. Packing and the micro-kernels take it as their parameter `Product`:
//
//   Operand      the type that both matrices have when they are multiplied
//   Acc          the type of the sums
//   kDepth       how many steps of the inner dimension, k, one instruction consumes; it must divide k's size
//   interleave   makes one vector of the right matrix from kDepth of its rows
//   broadcast    puts kDepth consecutive values of the left matrix in every lane
//   accumulate   adds each lane's dot product to that lane's sum
#pragma once

#include "../runtime/simd.h"

PK_ISA_BEGIN

// One multiply-add a lane, which every instruction set has. Narrow operands are widened to T first.
template <class T>
struct FmaProduct {
  using Operand = T;
  using Acc = T;
  static constexpr int kDepth = 1;

  PK_INLINE static Vec<T> interleave(const Vec<T>* rows) { return rows[0]; }
  PK_INLINE static Vec<T> broadcast(const T* values) { return splat(*values); }
  PK_INLINE static Vec<T> accumulate(Vec<T> left, Vec<T> right, Vec<T> sums) {
    return multiply_add(left, right, sums);
  }
};

// One step of every micro-kernel: block[r][v] += the values from `left[r]` on x vector v of `right`.
template <class Product, int Rows, int Vectors, class Left>
PK_INLINE void add_outer_product(Left left, const typename Product::Operand* right,
                                 Vec<typename Product::Acc> (&block)[Rows][Vectors]) {
  using Operand = typename Product::Operand;
  Vec<Operand> columns[Vectors];
  PK_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    columns[v] = load(right + v * kLanes<Operand>);
#ifdef PK_ISA_AVX512
    asm("" : "+v"(columns[v]));  // or GCC may load it again for each row
#endif
  }
  PK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Vec<Operand> values = Product::broadcast(&left[r]);
    PK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      block[r][v] = Product::accumulate(values, columns[v], block[r][v]);
    }
  }
}

PK_ISA_END
