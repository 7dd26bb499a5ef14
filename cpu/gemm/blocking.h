// How a matrix product is cut into blocks whose sums stay in registers.
#pragma once

#include <algorithm>

#include "../runtime/simd.h"

PK_ISA_BEGIN

// A micro-kernel holds kBlockRows<V> x V vectors of sums in registers, beside V operands and one broadcast.
// Rows stop at 8 because each needs a pointer register too.
inline constexpr int kMaxBlockRows = 8;
inline constexpr int kMaxBlockVectors = kVectorRegisters / 8;
template <int Vectors>
inline constexpr int kBlockRows = std::min(kMaxBlockRows, (kVectorRegisters - Vectors - 2) / Vectors);

// Inlined, a micro-kernel would lose registers to its caller's constants, and spill in its inner loop.
#define PK_MICRO_KERNEL [[gnu::noinline]]

// Calls `body.operator()<V>(first vector)` over blocks that cover `vectors`, the widest first.
template <int Widest = kMaxBlockVectors, class Body>
PK_INLINE void for_each_block(int64_t vectors, const Body& body, int64_t first = 0) {
  for (; first + Widest <= vectors; first += Widest) {
    body.template operator()<Widest>(first);
  }
  if constexpr (Widest > 1) {
    for_each_block<Widest - 1>(vectors, body, first);
  }
}

PK_ISA_END
