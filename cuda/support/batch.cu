#include "batch.cuh"

namespace pk::gpu {
namespace {

__global__ void check_ascending_kernel(Ptr<const int64_t> values, int64_t count, int64_t limit) {
  const int64_t at = thread_number();
  if (at >= count) {
    return;
  }
  PK_DEVICE_REQUIRE(values[at] >= 0, "batch ids and offsets must not be negative");
  PK_DEVICE_REQUIRE(at == 0 || values[at - 1] <= values[at], "batch ids and offsets must ascend");
  PK_DEVICE_REQUIRE(values[at] <= limit,
                    "a batch id or offset is too large: past batch_size, past int32 for voxels, or above 0 "
                    "with only one of a search's two batch vectors");
}

}  // namespace

void check_ascending(const Device& device, const View<const int64_t>& values, int64_t limit) {
  device.launch_threads(check_ascending_kernel, values.numel(), values, values.numel(), limit);
}

}  // namespace pk::gpu
