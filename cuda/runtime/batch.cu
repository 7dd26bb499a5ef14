#include "batch.cuh"

namespace pk::gpu {
namespace {

__global__ void check_ascending_kernel(Ptr<const int64_t> values, int64_t count, int64_t most, Limit limit) {
  const int64_t at = thread_number();
  if (at >= count) {
    return;
  }
  PK_DEVICE_REQUIRE(values[at] >= 0, "batch ids and offsets must not be negative");
  PK_DEVICE_REQUIRE(at == 0 || values[at - 1] <= values[at], "batch ids and offsets must ascend");
  const bool within = values[at] <= most;
  PK_DEVICE_REQUIRE(within || limit != Limit::kBatchSize, "a batch id is past batch_size");
  PK_DEVICE_REQUIRE(within || limit != Limit::kInt32, "a voxel's batch id is past int32");
  PK_DEVICE_REQUIRE(within || limit != Limit::kLoneBatchVector,
                    "a batch id is above 0, with only one of a search's two batch vectors");
  PK_DEVICE_REQUIRE(within, "an offset is past the last row");
}

}  // namespace

void check_ascending(const Device& device, const View<const int64_t>& values, int64_t most, Limit limit) {
  device.launch_threads(check_ascending_kernel, values.numel(), values, values.numel(), most, limit);
}

}  // namespace pk::gpu
