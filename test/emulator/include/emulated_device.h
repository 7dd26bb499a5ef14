// Stands in for the part of cuda/runtime/device.cuh that needs nvcc or torch's CUDA library.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "tensor.h"

#define PK_REGISTER_CUDA_OPS STABLE_TORCH_LIBRARY_IMPL(points_kernels_emulated, CPU, library)

#define PK_SHARED(name, ...) \
  static char name##_site;   \
  auto& name =               \
      *static_cast<std::add_pointer_t<__VA_ARGS__>>(simt::shared_memory(&name##_site, sizeof(__VA_ARGS__)))

namespace pk::gpu {

template <class Shared>
Shared& dynamic_shared() {
  return *static_cast<Shared*>(simt::dynamic_shared_memory());
}

// Work sent to the device outside a guard, or to any other stream, fails.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();
};

cudaStream_t current_stream(int device);

bool fetch(const Tensor& tensor, int64_t index, void* item, size_t bytes);

namespace ptx {

inline bool is_sm80() { return simt::has_sm80(); }

uint32_t redux_min(uint32_t value);
void cp_async(void* shared, const void* global, bool read);
void cp_async_commit();
void cp_async_wait(int pending);
uint32_t round_to_tf32(uint32_t bits);

template <int Pending>
void cp_async_wait() {
  cp_async_wait(Pending);
}

template <bool Transposed>
void ldmatrix(uint32_t (&to)[4], const void* row);

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace ptx
}  // namespace pk::gpu
