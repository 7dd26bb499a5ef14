// The register side of a matrix product: a block's Rows x Columns sums, on tensor cores or by plain FMA.
//
// Both have the same two members, so one kernel template serves every dtype and GPU:
//   add(a, b)         adds one stage's product
//   for_each(visit)   calls visit(row, column, sum) on each of the thread's sums
#pragma once

#include "operand.cuh"
#include "warp.cuh"

namespace pk::gpu {

// The warps stand in `WarpsAcross` columns. `float` operands are rounded to TF32.
template <class A, class B, int WarpsAcross>
class TensorCoreProduct {
 public:
  PK_DEVICE void add(const A& a, const B& b) {
#pragma unroll
    for (int depth = 0; depth < kStageDepth<T>; depth += 2 * kPerChunk<T>) {
      uint32_t left[kDown][4];
      uint32_t right[4];
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        load<true>(a, first_row(), 16 * i, depth, left[i]);
      }
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        load<false>(b, first_column(), 16 * j, depth, right);
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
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
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j) {
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          visit(row + 16 * i + n / 2 * 8, column + 8 * j + n % 2, sums_[i][j][n]);
        }
      }
    }
  }

 private:
  using T = typename A::Value;
  static constexpr int kWarpRows = A::kSpan / (A::kThreads / kWarpSize / WarpsAcross);
  static constexpr int kWarpColumns = B::kSpan / WarpsAcross;
  static constexpr int kDown = kWarpRows / 16;
  static constexpr int kAcross = kWarpColumns / 16;

  PK_DEVICE static int first_row() { return warp_in_block() / WarpsAcross * kWarpRows; }
  PK_DEVICE static int first_column() { return warp_in_block() % WarpsAcross * kWarpColumns; }

  // Loads 16 of an operand's span, from `first + skipped`, by two chunks of depth, a quarter to a register.
  // Span first, they make an A fragment; depth first, two B fragments.
  template <bool SpanFirst, class Operand>
  PK_DEVICE static void load(const Operand& operand, int first, int skipped, int depth,
                             uint32_t (&quarters)[4]) {
    const auto span_of = [=](uint32_t quarter) {
      return first + (SpanFirst ? quarter % 2 : quarter / 2) * 8;
    };
    const auto depth_of = [=](uint32_t quarter) {
      return (SpanFirst ? quarter / 2 : quarter % 2) * kPerChunk<T>;
    };
    const uint32_t quarter = lane() / 8;
    const uint32_t row = lane() % 8;
    if constexpr (Operand::kDepthAlongRows) {
      ptx::ldmatrix<false>(quarters, operand.at(span_of(quarter) + row, depth + depth_of(quarter), skipped));
    } else if constexpr (sizeof(T) == 2) {
      ptx::ldmatrix<true>(quarters, operand.at(depth_of(quarter) + row, skipped + span_of(quarter), depth));
    } else {  // ldmatrix transposes only 16-bit values
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* value = operand.at(depth_of(i) + lane() % 4, skipped + span_of(i) + lane() / 4, depth);
        quarters[i] = bits_as<uint32_t>(*value);
      }
    }
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (uint32_t& quarter : quarters) {
        quarter = ptx::round_to_tf32(quarter);
      }
    }
  }

  float sums_[kDown][2 * kAcross][4] = {};
};

// Threads stand 16 by 8, and read both operands in vectors.
template <class A, class B>
class FmaProduct {
 public:
  PK_DEVICE void add(const A& a, const B& b) {
#pragma unroll 1
    for (int depth = 0; depth < kStageDepth<T>; depth += kVector) {
      S left[kDown][kVector];
      S right[kAcross][kVector];
      load(a, threadIdx.x / 8, depth, left);
      load(b, threadIdx.x % 8, depth, right);
#pragma unroll
      for (int k = 0; k < kVector; ++k) {
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
#pragma unroll
          for (int j = 0; j < kAcross; ++j) {
            sums_[i][j] = fma(left[i][k], right[j][k], sums_[i][j]);
          }
        }
      }
    }
  }

  template <class Visit>
  PK_DEVICE void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        visit(position<A, kDown>(threadIdx.x / 8, i), position<B, kAcross>(threadIdx.x % 8, j), sums_[i][j]);
      }
    }
  }

 private:
  using T = typename A::Value;
  using S = Sum<T>;
  static constexpr int kDown = A::kSpan / 16;
  static constexpr int kAcross = B::kSpan / 8;
  static constexpr int kVector = 16 / sizeof(S);

  // How many of a thread's positions along the span are adjacent.
  template <class Operand, int Count>
  static constexpr int kRun = Operand::kDepthAlongRows ? 1 : min(Count, kVector);

  template <class Operand, int Count>
  PK_DEVICE static int position(int thread, int i) {
    constexpr int kAdjacent = kRun<Operand, Count>;
    return (i / kAdjacent * (Operand::kSpan / Count) + thread) * kAdjacent + i % kAdjacent;
  }

  template <class Operand, int Count>
  PK_DEVICE static void load(const Operand& operand, int thread, int depth, S (&values)[Count][kVector]) {
    constexpr int kAdjacent = kRun<Operand, Count>;
#pragma unroll
    for (int i = 0; i < Count; i += kAdjacent) {
      const int span = position<Operand, Count>(thread, i);
      if constexpr (Operand::kDepthAlongRows) {
        const auto run = *reinterpret_cast<const Pack<T, kVector>*>(operand.at(span, depth));
#pragma unroll
        for (int k = 0; k < kVector; ++k) {
          values[i][k] = run.at[k];
        }
      } else {
#pragma unroll
        for (int k = 0; k < kVector; ++k) {
          const auto run = *reinterpret_cast<const Pack<T, kAdjacent>*>(operand.at(depth + k, span));
#pragma unroll
          for (int n = 0; n < kAdjacent; ++n) {
            values[i + n][k] = run.at[n];
          }
        }
      }
    }
  }

  S sums_[kDown][kAcross] = {};
};

// What a kernel is instantiated for.
template <class T, int Rows, int Columns, bool DepthAlongRows, bool TensorCores>
struct Tiling {
  using Value = T;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;

  // Four warps stand two by two, unless the tile is taller. Then each has 32 rows by up to 64 columns.
  static constexpr int kWarpsDown = max(2, Rows / 32);
  static constexpr int kWarpsAcross = Rows > 64 ? max(1, Columns / 64) : 2;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpSize;
  static_assert(TensorCores || kThreads == kProductThreads);

  // Tensor cores get through a stage so fast that they need two more in flight, and 16 warps, in several
  // blocks that hide each other's barriers. FMA needs its registers more, and so does a short, wide tile.
  static constexpr int kStages = TensorCores ? 3 : 2;
  static constexpr int kMinBlocks = !TensorCores ? 1 : Columns > Rows ? 3 : 16 * kWarpSize / kThreads;

  struct Stage {
    Operand<T, Rows, DepthAlongRows, kThreads> a;
    Operand<T, Columns, DepthAlongRows, kThreads> b;
  };

  using Product =
      std::conditional_t<TensorCores, TensorCoreProduct<decltype(Stage::a), decltype(Stage::b), kWarpsAcross>,
                         FmaProduct<decltype(Stage::a), decltype(Stage::b)>>;

  // An older GPU's copy of a tensor-core kernel is left empty; the host never launches it.
  PK_DEVICE static bool runs_here() { return !TensorCores || ptx::available(); }
};

// Calls `body.operator()<whether to use tensor cores>()`. `probe` is any kernel of the calling file.
template <class T, class Kernel, class Body>
void choose_cores(const Device& device, Kernel* probe, bool tf32, const Body& body) {
  if constexpr (!std::is_same_v<T, double>) {
    if ((sizeof(T) == 2 || tf32) && device.has_ptx(probe)) {
      return body.template operator()<true>();
    }
  }
  body.template operator()<false>();
}

}  // namespace pk::gpu
