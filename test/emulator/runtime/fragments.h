// Which lane's registers hold which items of a matrix, from the PTX manual. test_fragments.py checks every
// function here against CuTe's traits.
#pragma once

namespace simt {

struct Position {
  int row, column;
};

// `value` counts a lane's items, in the order of its registers. A register holds `packed` of them: two of 16
// bits in mma.m16n8k16, or one TF32 in mma.m16n8k8.
constexpr Position mma_a(int lane, int value, int packed) {
  const int word = value / packed;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * packed + value % packed};
}

constexpr Position mma_b(int lane, int value, int packed) {
  return {(lane % 4 + value / packed * 4) * packed + value % packed, lane / 4};
}

constexpr Position mma_sums(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// For ldmatrix.x4: the lane that pointed at the item's row, and the item's place in that row.
constexpr Position ldmatrix_source(int lane, int value, bool transposed) {
  const int down = lane / 4, across = lane % 4 * 2 + value % 2, matrix = value / 2;
  return transposed ? Position{8 * matrix + across, down} : Position{8 * matrix + down, across};
}

}  // namespace simt
