// Stands in for CUDA's header: the keywords, intrinsics and runtime calls that cuda/ uses.
#pragma once

#include <math.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include "simt.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __syncthreads() simt::barrier(__LINE__)

// Constant as far as any one thread can tell, so reading them is not checked. The scheduler sets them.
extern const uint3 threadIdx asm("simt_thread_index"), blockIdx asm("simt_block_index");
extern const uint3 blockDim asm("simt_block_size"), gridDim asm("simt_grid_size");

inline void __syncwarp(uint32_t mask = 0xffffffff) { simt::sync_warp(mask); }
inline uint32_t __shfl_sync(uint32_t mask, uint32_t value, int source) {
  return simt::shuffle(mask, value, source);
}
inline uint32_t __ballot_sync(uint32_t mask, bool vote) { return simt::ballot(mask, vote); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }

namespace simt {

template <class T, class Change>
[[gnu::noinline, gnu::no_sanitize("thread")]] T atomically(T* address, Change change) {
  check_atomic(address, sizeof(T));
  const T before = *address;
  *address = change(before);
  return before;
}

}  // namespace simt

template <class T>
T atomicAdd(T* address, T value) {
  return simt::atomically(address, [=](T sum) -> T { return sum + value; });
}

// On global memory, this one flushes subnormal operands and results to zero.
inline float atomicAdd(float* address, float value) {
  const auto flushed = [](float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; };
  return simt::atomically(address, [=](float sum) { return flushed(flushed(sum) + flushed(value)); });
}

inline int atomicMin(int* address, int value) {
  return simt::atomically(address, [=](int least) { return value < least ? value : least; });
}

inline int atomicMax(int* address, int value) {
  return simt::atomically(address, [=](int most) { return value > most ? value : most; });
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInsufficientDriver,
  cudaErrorStreamCaptureUnsupported
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);

namespace simt {

// One thread's work.
struct Body {
  void (*run)(const void* context);
  const void* context;
};

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, size_t parameter_bytes, Body body);

}  // namespace simt

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const auto call = [=] { kernel(arguments...); };
  const auto run = [](const void* context) { (*static_cast<decltype(call)*>(context))(); };
  return simt::launch(*config, reinterpret_cast<const void*>(kernel), sizeof(call), {run, &call});
}
