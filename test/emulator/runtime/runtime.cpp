// The CUDA runtime's calls, with the checks that a real one makes, and the emulator's controls.
#include <emulated_device.h>

#include <cstring>
#include <map>

#include "memory.h"
#include "scheduler.h"

// Shared with Python, which holds the same fields.
struct Controls {
  simt::Order order;
  int architecture, multiprocessors;
  void (*on_launch)(const void* kernel, unsigned blocks, unsigned threads, int64_t bytes_read);
  int64_t syncs;
  bool faulted;
};

extern "C" {
[[gnu::visibility("default")]] Controls simt_controls;
AOTITorchError __real_aoti_torch_get_data_ptr(AtenTensorHandle, void**);
}

struct Stream {};

namespace {

Stream torchs_stream;
int guards = 0;
std::string last_error;
std::map<const void*, size_t> shared_allowed;  // by cudaFuncSetAttribute, until the op ends

// The most shared memory that a block can have, on the smallest GPU of this generation.
size_t shared_capacity() { return (simt::has_sm80() ? 99 : 64) << 10; }

cudaError_t refuse(std::string reason) {
  last_error = "emulator: " + std::move(reason);
  return cudaErrorLaunchFailure;
}

cudaError_t check_target(cudaStream_t stream) {
  if (guards == 0) {
    return refuse("the device is not guarded");
  }
  return stream == &torchs_stream ? cudaSuccess : refuse("work went to a stream other than the current one");
}

}  // namespace

pk::gpu::DeviceGuard::DeviceGuard(int) { ++guards; }

pk::gpu::DeviceGuard::~DeviceGuard() {
  if (--guards == 0) {
    simt::forget_tensors();
    shared_allowed.clear();
  }
}

cudaStream_t pk::gpu::current_stream(int) { return &torchs_stream; }

bool simt::has_sm80() { return simt_controls.architecture >= 80; }

cudaError_t simt::launch(const cudaLaunchConfig_t& config, const void* kernel, size_t parameter_bytes,
                         Body body) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (const cudaError_t error = check_target(config.stream)) {
    return error;
  }
  if (threads == 0 || threads > 1024 || block.z > 64) {
    return refuse("invalid block size");
  }
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    return refuse("invalid grid size");
  }
  if (parameter_bytes > 4096) {
    return refuse("too many bytes of parameters");
  }
  const size_t limit = config.dynamicSmemBytes <= shared_allowed[kernel] && shared_allowed[kernel] > 0
                           ? shared_capacity()
                           : kDefaultSharedBytes;
  reset_shared(config.dynamicSmemBytes, limit);
  const int64_t read_before = global_bytes_read;
  const std::optional<std::string> failure = run_grid(grid, block, body, simt_controls.order);
  reset_shared(0, 0);
  simt_controls.on_launch(kernel, grid.x * grid.y * grid.z, threads, global_bytes_read - read_before);
  return failure ? refuse(*failure) : cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (const cudaError_t error = check_target(stream)) {
    return error;
  }
  if (!simt::host_writes(memory, bytes)) {
    return refuse("memset out of bounds");
  }
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

bool pk::gpu::fetch(const Tensor& tensor, int64_t index, void* item, size_t bytes) {
  void* start = nullptr;
  __real_aoti_torch_get_data_ptr(tensor.get(), &start);  // unseen by the hooks, which would reset its state
  const char* from = static_cast<const char*>(start) + index * bytes;
  if (!simt::host_reads(from, bytes)) {
    throw std::runtime_error("emulator: copy out of bounds, or of uninitialised memory");
  }
  ++simt_controls.syncs;
  std::memcpy(item, from, bytes);
  return true;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++simt_controls.syncs;
  return simt_controls.faulted ? refuse("an earlier kernel faulted") : check_target(stream);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = simt_controls.multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  if (static_cast<size_t>(bytes) > shared_capacity()) {
    return refuse("too much shared memory for this GPU");
  }
  shared_allowed[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = simt_controls.architecture;
  return cudaSuccess;
}
