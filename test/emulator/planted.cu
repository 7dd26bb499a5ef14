// Small kernels that are right unless told to make one mistake, for the emulator's own tests.
#include "runtime/pack.cuh"
#include "runtime/warp.cuh"

namespace pk::gpu {
namespace {

constexpr int kThreads = 64, kBlocks = 2;

// test_emulator.py lists these in the same order.
enum Bug {
  kNone,
  kMissingBarrier,
  kMissingBarrierBeforeReuse,
  kMissingSyncWarp,
  kPlainAdd,
  kRaceBetweenBlocks,
  kUninitialisedShared,
  kUninitialisedGlobal,
  kReadPastEnd,
  kWritePastEnd,
  kWritePastShared,
  kWriteToInput,
  kMisaligned,
  kDivergentBarrier,
  kBarrierAfterExit,
  kLaneLeavesEarly,
  kMixedWarpOperations,
  kShortAsyncWait,
  kTooMuchShared,
  kFailedAssert,
  kHugeBlock,
  kEmptyGrid,
  kWrongStream,
  kNoGuard,
};

// Adds each block's values, reversed and then swapped in pairs, into the same 64 totals.
__global__ void planted_kernel(Bug bug, Ptr<const float> values, Ptr<float> totals, Ptr<float> copies) {
  PK_SHARED(tile, float[kThreads]);
  PK_SHARED(staged, Pack<float, 4>[kThreads / 4]);
  const int t = threadIdx.x;
  const int64_t at = thread_number();
  PK_DEVICE_REQUIRE(bug != kFailedAssert || t != 5, "the planted assert");
  if (bug == kTooMuchShared) {
    PK_SHARED(large, float[12 << 10]);
    large[t] = 0;
  }
  if (bug == kWriteToInput) {
    const_cast<float&>(values[at]) = 0;
  }
  if (bug == kMisaligned) {
    copies[at] = reinterpret_cast<const Pack<float, 2>*>(values + 1)->at[0];
  }
  if (bug == kBarrierAfterExit && t >= kWarpSize) {
    return;
  }

  if (t % 4 == 0 && ptx::is_sm80()) {
    ptx::cp_async(&staged[t / 4], values + at, true);
  }
  ptx::cp_async_commit();
  bug == kShortAsyncWait ? ptx::cp_async_wait<1>() : ptx::cp_async_wait<0>();
  __syncwarp();
  if (bug != kUninitialisedShared || t > 0) {
    tile[t + (bug == kWritePastShared)] = staged[t / 4].at[t % 4];
  }
  if (bug == kDivergentBarrier && t % 2) {
    __syncthreads();
  } else if (bug != kMissingBarrier) {
    __syncthreads();
  }
  const float reversed = tile[kThreads - 1 - t];
  if (bug != kMissingBarrierBeforeReuse) {
    __syncthreads();
  }
  tile[t] = reversed;
  if (bug != kMissingSyncWarp) {
    __syncwarp();
  }
  float value = tile[t ^ 1];

  if (bug == kLaneLeavesEarly && t == 3) {
    return;
  }
  value = bug == kMixedWarpOperations && t % 2 ? ballot(true) : from_lane(value, lane());
  if (bug == kReadPastEnd) {
    value += values[at + 1];
  }
  if (bug == kUninitialisedGlobal) {
    value += copies[at];
  }
  copies[bug == kRaceBetweenBlocks ? t : at + (bug == kWritePastEnd)] = value;
  if (bug == kPlainAdd) {
    totals[t] += value;
  } else {
    atomicAdd(totals + t, value);
  }
}

Tensor planted_bug(Tensor values_in, int64_t number) {
  const Bug bug = static_cast<Bug>(number);
  const Call call("planted_bug", values_in);
  const auto values = call.input<float>("values", values_in, {kBlocks * kThreads});
  const auto totals = call.output<float>({kThreads}), copies = call.output<float>({kBlocks * kThreads});
  if (bug >= kEmptyGrid) {  // Device cannot make these mistakes
    std::optional<DeviceGuard> guard;
    if (bug != kNoGuard) {
      guard.emplace(0);
    }
    const cudaLaunchConfig_t config = {bug == kEmptyGrid ? 0u : kBlocks, kThreads, 0,
                                       bug == kWrongStream ? nullptr : current_stream(0)};
    throw std::runtime_error(
        cudaGetErrorString(cudaLaunchKernelEx(&config, planted_kernel, bug, values, totals, copies)));
  }
  const Device device(call);
  device.zero(totals);
  device.launch(planted_kernel, kBlocks, bug == kHugeBlock ? 1025 : kThreads, bug, values, totals, copies);
  return totals.tensor();
}

// test_emulator.py lists these in the same order too.
enum DynamicBug { kNoDynamicBug, kDynamicRace, kPastDynamicEnd, kNotAllowed, kNotSized };

// More than an sm_75 has. Only its last values are used.
constexpr int kDynamicValues = 20 << 10;
using DynamicValues = float[kDynamicValues];

// Reverses the values.
__global__ void planted_dynamic_kernel(DynamicBug bug, Ptr<const float> values, Ptr<float> reversed) {
  float* tile = dynamic_shared<DynamicValues>() + kDynamicValues - kThreads;
  tile[threadIdx.x + (bug == kPastDynamicEnd)] = values[threadIdx.x];
  if (bug != kDynamicRace) {
    __syncthreads();
  }
  reversed[threadIdx.x] = tile[kThreads - 1 - threadIdx.x];
}

Tensor planted_dynamic(Tensor values_in, int64_t number) {
  const DynamicBug bug = static_cast<DynamicBug>(number);
  const Call call("planted_dynamic", values_in);
  const auto values = call.input<float>("values", values_in, {kThreads});
  const auto reversed = call.output<float>({kThreads});
  const Device device(call);
  if (bug == kNotAllowed) {  // Device cannot make this mistake
    const cudaLaunchConfig_t config = {1, kThreads, sizeof(DynamicValues), current_stream(0)};
    check_status(cudaLaunchKernelEx(&config, planted_dynamic_kernel, bug, values, reversed), call.op);
  } else if (bug == kNotSized) {
    device.launch(planted_dynamic_kernel, 1, kThreads, bug, values, reversed);
  } else {
    device.launch_sharing<DynamicValues>(planted_dynamic_kernel, 1, kThreads, bug, values, reversed);
  }
  return reversed.tensor();
}

// Lists the threads in the order that they ran.
__global__ void planted_order_kernel(Ptr<int32_t> next, Ptr<int32_t> turns) {
  turns[atomicAdd(&next[0], 1)] = thread_number();
}

Tensor planted_order(Tensor like) {
  const Call call("planted_order", like);
  const Device device(call);
  const auto next = call.output<int32_t>({1}), turns = call.output<int32_t>({kBlocks * kThreads});
  device.zero(next);
  device.launch(planted_order_kernel, kBlocks, kThreads, next, turns);
  return turns.tensor();
}

}  // namespace
}  // namespace pk::gpu

STABLE_TORCH_LIBRARY_FRAGMENT(points_kernels_emulated, library) {
  library.def("planted_bug(Tensor values, int bug) -> Tensor");
  library.def("planted_dynamic(Tensor values, int bug) -> Tensor");
  library.def("planted_order(Tensor like) -> Tensor");
}

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(planted_bug);
  PK_CUDA_OP(planted_dynamic);
  PK_CUDA_OP(planted_order);
}
