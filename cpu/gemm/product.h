// The arithmetic of a matrix product. Packing and the micro-kernels take it as their parameter `Product`:
//
//   Operand      the type that both matrices have when they are multiplied
//   Acc          the type of the sums
//   kDepth       how many steps of the inner dimension, k, one instruction consumes
//   insert       adds a row to a vector that holds kDepth rows, each lane having one value of each
//   broadcast    puts kDepth consecutive values of the left matrix in every lane
//   accumulate   adds each lane's dot product to that lane's sum
#pragma once

#include "../runtime/convert.h"

PK_ISA_BEGIN

// One multiply-add a lane, which every instruction set has. Narrow operands are widened to T first.
template <class T>
struct FmaProduct {
  using Operand = T;
  using Acc = T;
  static constexpr int kDepth = 1;

  PK_INLINE static Vec<T> insert(Vec<T> /*rows*/, Vec<T> row, int /*step*/) { return row; }
  PK_INLINE static Vec<T> broadcast(const T* values) { return splat(*values); }
  PK_INLINE static Vec<T> accumulate(Vec<T> left, Vec<T> right, Vec<T> sums) {
    return multiply_add(left, right, sums);
  }
};

#ifdef PK_ISA_AVX512
// Two products of bfloat16 a lane, which are exact, summed in float32. Subnormal numbers count as zero.
struct DotProduct {
  using Operand = uint16_t;
  using Acc = float;
  static constexpr int kDepth = 2;

  // `row` must hold values of bfloat16, whose lower halves are zero.
  PK_INLINE static Vec<Operand> insert(Vec<Operand> rows, Vec<float> row, int step) {
    return rows | Vec<Operand>(Vec<uint32_t>(row) >> (step == 0 ? 16 : 0));
  }
  PK_INLINE static Vec<Operand> broadcast(const Operand* values) {
    uint32_t both;
    std::memcpy(&both, values, sizeof both);
    return Vec<Operand>(splat(both));
  }
  // In assembly, since the intrinsic would need one more build of every kernel.
  PK_INLINE static Vec<float> accumulate(Vec<Operand> left, Vec<Operand> right, Vec<float> sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
  }
};
#endif

// Calls `body.operator()<Product>()` with the fastest product for features of T.
template <class T, class Body>
auto dispatch_product([[maybe_unused]] bool allows_dot_products, const Body& body) {
#ifdef PK_ISA_AVX512
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (allows_dot_products && has_bf16_dot_products()) {
      return body.template operator()<DotProduct>();
    }
  }
#endif
  return body.template operator()<FmaProduct<acc_t<T>>>();
}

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
