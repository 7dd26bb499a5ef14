// The register side of a matrix product: a block's M x N accumulators, on tensor cores or by plain FMA.
//
// Both have the same two members, so one kernel template serves every dtype and GPU:
//   add(a, b)         adds one stage's product
//   for_each(visit)   calls visit(row, column, sums) on each Pack of adjacent sums that the thread has
#pragma once

#include "../runtime/warp.cuh"
#include "operand.cuh"

namespace pk::gpu {

// The warps form a grid with `WarpsN` columns. Each computes kRepeatM x kRepeatN squares of 16 x 16.
// `float` operands are rounded to TF32.
template <class A, class B, int WarpsN>
class TensorCoreMma {
 public:
  PK_DEVICE void add(const A& a, const B& b) {
#pragma unroll
    for (int first_k = 0; first_k < A::kBlockK; first_k += 2 * kPerChunk<T>) {
      uint32_t left[kRepeatM][4];
      uint32_t right[4];
#pragma unroll
      for (int i = 0; i < kRepeatM; ++i) {
        load<true>(a, first_row(), 16 * i, first_k, left[i]);
      }
#pragma unroll
      for (int j = 0; j < kRepeatN; ++j) {
        load<false>(b, first_column(), 16 * j, first_k, right);
#pragma unroll
        for (int i = 0; i < kRepeatM; ++i) {
          ptx::mma<T>(sums_[i][2 * j], left[i], right[0], right[1]);
          ptx::mma<T>(sums_[i][2 * j + 1], left[i], right[2], right[3]);
        }
      }
    }
  }

  template <class Visit>
  PK_DEVICE void for_each(const Visit& visit) const {
    const int row = first_row() + lane() / 4;
    const int column = first_column() + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kRepeatM; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kRepeatN; ++j) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Pack<float, 2> sums = {sums_[i][j][2 * half], sums_[i][j][2 * half + 1]};
          visit(row + 16 * i + 8 * half, column + 8 * j, sums);
        }
      }
    }
  }

 private:
  using T = typename A::Value;
  static constexpr int kWarpM = A::kExtent / (kMmaWarps / WarpsN);
  static constexpr int kWarpN = B::kExtent / WarpsN;
  static constexpr int kRepeatM = kWarpM / 16;
  static constexpr int kRepeatN = kWarpN / 16;

  PK_DEVICE static int first_row() { return warp_in_block() / WarpsN * kWarpM; }
  PK_DEVICE static int first_column() { return warp_in_block() % WarpsN * kWarpN; }

  // Loads 16 positions along M or N, from `first + skipped`, by two chunks along K, a quarter to each
  // register. With `ExtentFirst` the quarters are in the order of an A fragment, and otherwise of two B
  // fragments.
  template <bool ExtentFirst, class Operand>
  PK_DEVICE static void load(const Operand& operand, int first, int skipped, int first_k,
                             uint32_t (&quarters)[4]) {
    const auto mn_of = [=](uint32_t quarter) {
      return first + (ExtentFirst ? quarter % 2 : quarter / 2) * 8;
    };
    const auto k_of = [=](uint32_t quarter) {
      return (ExtentFirst ? quarter / 2 : quarter % 2) * kPerChunk<T>;
    };
    const uint32_t quarter = lane() / 8;
    const uint32_t row = lane() % 8;
    if constexpr (Operand::kKMajor) {
      ptx::ldmatrix<false>(quarters, operand.at(mn_of(quarter) + row, first_k + k_of(quarter), skipped));
    } else if constexpr (sizeof(T) == 2) {
      ptx::ldmatrix<true>(quarters, operand.at(k_of(quarter) + row, skipped + mn_of(quarter), first_k));
    } else {  // ldmatrix transposes only 16-bit values
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* value = operand.at(k_of(i) + lane() % 4, skipped + mn_of(i) + lane() / 4, first_k);
        quarters[i] = bits_as<uint32_t>(*value);
      }
    }
    if constexpr (std::is_same_v<T, float> && !Operand::kRounded) {
#pragma unroll
      for (uint32_t& quarter : quarters) {
        quarter = ptx::round_to_tf32(quarter);
      }
    }
  }

  float sums_[kRepeatM][2 * kRepeatN][4] = {};
};

// Plain FMA. The 128 threads form a grid of 16 along M by 8 along N. Each keeps kRepeatM x kRepeatN
// accumulators, and reads both operands in vectors.
template <class A, class B>
class SimtMma {
 public:
  PK_DEVICE void add(const A& a, const B& b) {
#pragma unroll 1
    for (int first_k = 0; first_k < A::kBlockK; first_k += kVector) {
      Acc left[kRepeatM][kVector];
      Acc right[kRepeatN][kVector];
      load(a, threadIdx.x / 8, first_k, left);
      load(b, threadIdx.x % 8, first_k, right);
#pragma unroll
      for (int k = 0; k < kVector; ++k) {
#pragma unroll
        for (int i = 0; i < kRepeatM; ++i) {
#pragma unroll
          for (int j = 0; j < kRepeatN; ++j) {
            sums_[i][j] = fma(left[i][k], right[j][k], sums_[i][j]);
          }
        }
      }
    }
  }

  template <class Visit>
  PK_DEVICE void for_each(const Visit& visit) const {
    constexpr int kAdjacent = kRun<B, kRepeatN>;
#pragma unroll
    for (int i = 0; i < kRepeatM; ++i) {
#pragma unroll
      for (int j = 0; j < kRepeatN; j += kAdjacent) {
        Pack<Acc, kAdjacent> sums;
#pragma unroll
        for (int n = 0; n < kAdjacent; ++n) {
          sums.at[n] = sums_[i][j + n];
        }
        visit(position<A, kRepeatM>(threadIdx.x / 8, i), position<B, kRepeatN>(threadIdx.x % 8, j), sums);
      }
    }
  }

 private:
  using T = typename A::Value;
  using Acc = acc_t<T>;
  static constexpr int kRepeatM = A::kExtent / 16;
  static constexpr int kRepeatN = B::kExtent / 8;
  static constexpr int kVector = 16 / sizeof(Acc);

  // How many of a thread's positions along M or N are adjacent.
  template <class Operand, int Count>
  static constexpr int kRun = Operand::kKMajor ? 1 : min(Count, kVector);

  template <class Operand, int Count>
  PK_DEVICE static int position(int thread, int i) {
    constexpr int kAdjacent = kRun<Operand, Count>;
    return (i / kAdjacent * (Operand::kExtent / Count) + thread) * kAdjacent + i % kAdjacent;
  }

  template <class Operand, int Count>
  PK_DEVICE static void load(const Operand& operand, int thread, int first_k, Acc (&values)[Count][kVector]) {
    constexpr int kAdjacent = kRun<Operand, Count>;
#pragma unroll
    for (int i = 0; i < Count; i += kAdjacent) {
      const int mn = position<Operand, Count>(thread, i);
      if constexpr (Operand::kKMajor) {
        const auto run = *reinterpret_cast<const Pack<T, kVector>*>(operand.at(mn, first_k));
#pragma unroll
        for (int k = 0; k < kVector; ++k) {
          values[i][k] = run.at[k];
        }
      } else {
#pragma unroll
        for (int k = 0; k < kVector; ++k) {
          const auto run = *reinterpret_cast<const Pack<T, kAdjacent>*>(operand.at(first_k + k, mn));
#pragma unroll
          for (int n = 0; n < kAdjacent; ++n) {
            values[i + n][k] = run.at[n];
          }
        }
      }
    }
  }

  Acc sums_[kRepeatM][kRepeatN] = {};
};

}  // namespace pk::gpu
