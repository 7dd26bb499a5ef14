// Compares the emulator's fragment layouts with CuTe's, and prints how many items agree and differ.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "runtime/fragments.h"

namespace {

int agreed = 0, differed = 0;

// CuTe's layouts take a lane and a value to a number, which `number_of` must reproduce.
template <class Layout, class NumberOf>
void compare(Layout layout, const NumberOf& number_of) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(layout); ++value) {
      ++(layout(lane, value) == number_of(lane, value) ? agreed : differed);
    }
  }
}

// CuTe numbers A as (M, K), B as (N, K) and the sums as (M, N), the first fastest.
template <class Instruction>
void compare_mma(int packed) {
  using Traits = cute::MMA_Traits<Instruction>;
  const auto rows_first = [](simt::Position at) { return at.row + 16 * at.column; };
  compare(typename Traits::ALayout(),
          [&](int lane, int value) { return rows_first(simt::mma_a(lane, value, packed)); });
  compare(typename Traits::CLayout(),
          [&](int lane, int value) { return rows_first(simt::mma_sums(lane, value)); });
  compare(typename Traits::BLayout(), [&](int lane, int value) {
    const simt::Position at = simt::mma_b(lane, value, packed);
    return at.column + 8 * at.row;
  });
}

// Here CuTe's values are single bits, and a bit has one number at both ends of the copy.
template <class Instruction>
void compare_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  compare(typename Traits::DstLayout(), [&](int lane, int bit) {
    const simt::Position source = simt::ldmatrix_source(lane, bit / 16, transposed);
    return typename Traits::SrcLayout()(source.row, 16 * source.column + bit % 16);
  });
}

}  // namespace

int main() {
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  compare_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d %d\n", agreed, differed);
}
