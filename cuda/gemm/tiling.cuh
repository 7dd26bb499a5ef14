// What a matrix-product kernel is instantiated for, and the threads and shared memory that follow from it.
#pragma once

#include "mma.cuh"

namespace pk::gpu {

// A block computes BlockM x BlockN sums, in steps of `Depth` chunks along K. With `Weights`, it multiplies
// rows of features by packed weights. Otherwise both operands are features, and K runs over their rows.
template <class T, int BlockM, int BlockN, int Depth, bool Weights, bool TensorCores>
struct Tiling {
  using Value = T;
  static constexpr int kBlockM = BlockM;
  static constexpr int kBlockN = BlockN;
  static constexpr int kBlockK = Depth * kPerChunk<T>;
  static constexpr int kDepth = Depth;

  // The warps form a square, unless the tile is tall and narrow. The more sums a warp has, the fewer bytes it
  // reads from shared memory for each, and the largest tile gives it 64 x 64.
  static constexpr int kWarpsN = BlockM > BlockN&& BlockM > 64 ? 1 : 2;

  // Tensor cores get through a stage so fast that they need two more in flight, and several blocks that hide
  // each other's barriers: as many as leave each thread registers for its sums. FMA needs its registers more.
  static constexpr int kStages = TensorCores ? 3 : 2;
  static constexpr int kSumsPerThread = BlockM * BlockN / kMmaThreads;
  static constexpr int kMinBlocks = !TensorCores ? 1 : kSumsPerThread > 64 ? 2 : kSumsPerThread > 32 ? 3 : 4;

  // What a block may have on every GPU that runs this tiling.
  static constexpr size_t kSharedBytes = TensorCores ? kSharedBytesFromSm80 : kSharedBytesOnSm75;

  using A = GatheredOperand<T, BlockM, Depth, /*KMajor=*/Weights>;
  using B = std::conditional_t<Weights, PackedOperand<T, BlockN, Depth>,
                               GatheredOperand<T, BlockN, Depth, /*KMajor=*/false>>;
  using Mma = std::conditional_t<TensorCores, TensorCoreMma<A, B, kWarpsN>, SimtMma<A, B>>;

  struct Stage {
    A a;
    B b;
  };
  using Stages = Stage[kStages];

  // An older GPU's copy of a tensor-core kernel is left empty; the host never launches it.
  PK_DEVICE static bool runs_here() { return !TensorCores || ptx::is_sm80(); }
};

// Calls `body.operator()<whether to use tensor cores>()`. `probe` is any kernel of the calling file.
template <class T, class Kernel, class Body>
void choose_cores(const Device& device, Kernel* probe, bool tf32, const Body& body) {
  if constexpr (!std::is_same_v<T, double>) {
    if ((sizeof(T) == 2 || tf32) && device.is_sm80(probe)) {
      return body.template operator()<true>();
    }
  }
  body.template operator()<false>();
}

}  // namespace pk::gpu
