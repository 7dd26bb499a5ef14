// All PTX, and all contact with the CUDA runtime. The other CUDA sources are plain CUDA C++ on top of this
// file, which is what lets test/emulator run them on a CPU.
#pragma once

#include <cuda_runtime.h>

#include <cassert>
#include <cstring>
#include <limits>

#include "geometry.h"
#include "rounding.h"
#include "tensor.h"

#define PK_DEVICE __device__ __forceinline__

// Checks the contents of a tensor without a host sync. A failure stops the kernel, and prints the message.
#define PK_DEVICE_REQUIRE(condition, message) assert((condition) && message)
#ifdef NDEBUG
#error "The device asserts guard memory accesses, so these sources must be built without NDEBUG"
#endif

#ifdef PK_EMULATED
#include <emulated_device.h>  // its own version of everything down to the #endif
#else
#include <torch/csrc/stable/accelerator.h>

#include "os.h"

#define PK_REGISTER_CUDA_OPS STABLE_TORCH_LIBRARY_IMPL(points_kernels, CUDA, library)
#define PK_SHARED(name, ...) __shared__ std::type_identity_t<__VA_ARGS__> name

namespace pk::gpu {

using torch::stable::accelerator::DeviceGuard;

// The block's dynamic shared memory, which `Device::launch_sharing<Shared>` has sized.
template <class Shared>
PK_DEVICE Shared& dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_words[];
  return *reinterpret_cast<Shared*>(dynamic_shared_words);
}

// Looked up late, so that the extension also loads beside a torch that has no libtorch_cuda.
inline cudaStream_t current_stream(int device) {
  static const auto find_stream = find_loaded_function<int32_t(int32_t, void**)>(
      "libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  if (!find_stream || find_stream(device, &stream) != 0) {
    throw std::runtime_error("points_kernels: this build of torch does not give its current CUDA stream");
  }
  return static_cast<cudaStream_t>(stream);
}

// Fetches one item of a tensor, and waits for it. torch makes the copy, so that its sync debug mode sees it.
inline bool fetch(Tensor tensor, int64_t index, void* item, size_t bytes) {
  try {
    const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
    const Tensor copy = torch::stable::to(torch::stable::narrow(tensor, 0, index, 1), cpu);
    std::memcpy(item, copy.const_data_ptr(), bytes);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

// Every instruction here needs sm_80, so callers first ask `is_sm80()`.
namespace ptx {

#if __CUDA_ARCH__ >= 800
#define PK_PTX(...) asm volatile(__VA_ARGS__)
PK_DEVICE constexpr bool is_sm80() { return true; }
#else
#define PK_PTX(...) __trap()
PK_DEVICE constexpr bool is_sm80() { return false; }
#endif

PK_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

PK_DEVICE uint32_t redux_min(uint32_t value) {
  PK_PTX("redux.sync.min.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// Copies 16 bytes, or writes 16 zeros and leaves `global` unread.
PK_DEVICE void cp_async(void* shared, const void* global, bool read) {
  PK_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
         "l"(__cvta_generic_to_global(global)), "r"(read ? 16 : 0) : "memory");
}

PK_DEVICE void cp_async_commit() { PK_PTX("cp.async.commit_group;" :: : "memory"); }

template <int Pending>
PK_DEVICE void cp_async_wait() {
  PK_PTX("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads four 8x8 matrices of 16-bit items. Lanes 8m to 8m + 7 point at the rows of matrix m.
template <bool Transposed>
PK_DEVICE void ldmatrix(uint32_t (&to)[4], const void* row) {
#define PK_LDMATRIX(mode)                                                                          \
  PK_PTX("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), \
         "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (Transposed) {
    PK_LDMATRIX(".trans");
  } else {
    PK_LDMATRIX("");
  }
}

PK_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  PK_PTX("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// sums[16 x 8] += a[16 x K] b[K x 8], where K values make 32 bytes. `float` stands for TF32.
template <class T>
PK_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PK_MMA(shape, type)                                                                                 \
  PK_PTX("mma.sync.aligned." shape ".row.col.f32." type "." type                                            \
         ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums[0]),            \
         "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), \
         "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    PK_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    PK_MMA("m16n8k16", "bf16");
  } else {
    PK_MMA("m16n8k8", "tf32");
  }
}

}  // namespace ptx
}  // namespace pk::gpu
#endif

// The body of PK_REGISTER_CUDA_OPS is made of these.
#define PK_CUDA_OP(name) library.impl(#name, pk::gpu::run_op<TORCH_BOX(&pk::gpu::name)>)

namespace pk::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockSize = 256;  // unless a kernel says otherwise

// Shared memory for one block: what it gets unasked, the most on sm_75, and the most on every later GPU.
inline constexpr size_t kDefaultSharedBytes = 48 << 10;
inline constexpr size_t kSharedBytesOnSm75 = 64 << 10;
inline constexpr size_t kSharedBytesFromSm80 = 99 << 10;

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

// These take values: device code cannot refer to a host constant, as std::min would.
template <class T>
PK_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PK_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

PK_DEVICE int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
PK_DEVICE int64_t warp_number() { return thread_number() / kWarpSize; }
PK_DEVICE int lane() { return threadIdx.x % kWarpSize; }
PK_DEVICE int warp_in_block() { return threadIdx.x / kWarpSize; }

inline void check_status(cudaError_t error, const std::string& op) {
  if (error == cudaSuccess) {
    return;
  }
  std::string message = op + ": CUDA error: " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall points-kernels with this GPU in TORCH_CUDA_ARCH_LIST";
  } else if (error == cudaErrorInsufficientDriver) {
    message +=
        "; points-kernels was built with a newer CUDA than your driver's. Update the driver (the wheels need "
        "580), or install points-kernels from source with an older nvcc. CPU tensors work as it is";
  }
  throw std::runtime_error(message);
}

// After a fault on the GPU every call into torch fails, with its reason dropped. This throws that fault.
inline void check_for_fault(int device, const std::string& op) {
  const DeviceGuard guard(device);
  const cudaError_t error = cudaStreamSynchronize(current_stream(device));
  if (error != cudaErrorStreamCaptureUnsupported) {
    check_status(error, op);
  }
}

template <auto BoxedOp>
void run_op(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    BoxedOp(stack, arguments, results);
  } catch (const OutOfMemory& error) {
    check_for_fault(error.device, error.op);
    // Batch-size finders look for these words, and so does points_kernels/_core/errors.py.
    throw std::runtime_error(error.op + ": CUDA out of memory. There is no room for " + error.purpose);
  }
}

// Device memory, or null. A kernel uses it as a T*; host code cannot, or nvcc stops the build.
template <class T>
class Ptr {
 public:
  Ptr() = default;

  template <class U>
    requires std::is_convertible_v<U*, T*> || std::is_void_v<U>
  Ptr(const View<U>& view) : address_(static_cast<T*>(view.address_)) {}

  bool aligned_to(int64_t bytes) const { return reinterpret_cast<uintptr_t>(address_) % bytes == 0; }

  PK_DEVICE operator T*() const { return address_; }
  PK_DEVICE T* operator->() const { return address_; }

 private:
  friend class Device;
  T* address_ = nullptr;
};

// The GPU that one call's tensors are on. It is current for as long as this lives, and all work goes to
// torch's current stream there.
class Device {
 public:
  explicit Device(const Call& call)
      : call(call), index_(call.device_index()), guard_(index_), stream_(current_stream(index_)) {}

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads,
              std::type_identity_t<Parameters>... arguments) const {
    enqueue(kernel, blocks, threads, 0, arguments...);
  }

  // For a kernel whose only shared memory is `dynamic_shared<Shared>()`.
  template <class Shared, class... Parameters>
  void launch_sharing(void (*kernel)(Parameters...), int64_t blocks, int threads,
                      std::type_identity_t<Parameters>... arguments) const {
    static_assert(sizeof(Shared) <= kSharedBytesFromSm80 && alignof(Shared) <= 16);
    if (sizeof(Shared) > kDefaultSharedBytes) {
      // Each GPU keeps its own copy of this setting, so it is made every time.
      check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
    }
    enqueue(kernel, blocks, threads, sizeof(Shared), arguments...);
  }

  // Launches at least `threads` threads, in blocks of kBlockSize.
  template <class... Parameters>
  void launch_threads(void (*kernel)(Parameters...), int64_t threads,
                      std::type_identity_t<Parameters>... arguments) const {
    launch(kernel, ceil_divide(threads, kBlockSize), kBlockSize, arguments...);
  }

  // An uninitialised array of any plain type. torch's allocator frees it in stream order.
  template <class T>
  View<T> scratch(int64_t count) const {
    static_assert(sizeof(T) % sizeof(int32_t) == 0);
    return View<T>(call.allocate({count, sizeof(T) / sizeof(int32_t)}, ScalarType::Int));
  }

  template <class T>
  void fill_bytes(const View<T>& view, uint8_t byte) const {
    const int64_t bytes = view.numel() * view.tensor().element_size();
    if (bytes > 0) {
      check(cudaMemsetAsync(Ptr<T>(view).address_, byte, bytes, stream_));
    }
  }

  template <class T>
  void zero(const View<T>& view) const {
    fill_bytes(view, 0);
  }

  // The only way to the host, and so the only sync.
  template <class T>
  std::remove_const_t<T> read(const View<T>& view, int64_t index = 0) const {
    std::remove_const_t<T> value;
    if (fetch(view.tensor(), index, &value, sizeof(T))) {
      return value;
    }
    check_for_fault(index_, call.op);
    throw std::runtime_error(std::string(call.op) +
                             ": called a synchronizing CUDA operation, which is not allowed during graph "
                             "capture or under torch.cuda.set_sync_debug_mode(\"error\")");
  }

  int64_t multiprocessors() const {
    int count = 0;
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, index_));
    return count;
  }

  // What ptx::is_sm80() says inside `kernel`. A new GPU may be running code built for an old one.
  template <class Kernel>
  bool is_sm80(Kernel* kernel) const {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)));
    return attributes.ptxVersion >= 80;
  }

  const Call& call;

 private:
  template <class Kernel, class... Arguments>
  void enqueue(Kernel* kernel, int64_t blocks, int threads, size_t shared_bytes,
               const Arguments&... arguments) const {
    if (blocks == 0) {
      return;
    }
    require(blocks <= INT32_MAX, call.op, "the input is too large for one launch, at ", blocks, " blocks");
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(blocks);
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  void check(cudaError_t error) const {
    if (error != cudaSuccess) {
      check_status(error, call.op);
    }
  }

  int index_;
  DeviceGuard guard_;
  cudaStream_t stream_;
};

}  // namespace pk::gpu

// Reading a device pointer on the host would pass under emulation, and crash on a GPU.
#pragma GCC poison cpu_data data_ptr const_data_ptr mutable_data_ptr
