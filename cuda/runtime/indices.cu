#include "indices.cuh"

namespace pk::gpu {
namespace {

__global__ void index_key_kernel(Ptr<const int64_t> indices, int64_t count, int64_t per_cloud, int64_t rows,
                                 Ptr<int32_t> keys) {
  const int64_t at = thread_number();
  if (at >= count) {
    return;
  }
  const int64_t row = checked_index(indices[at], rows);
  keys[at] = row < 0 ? -1 : at / per_cloud * rows + row;
}

__global__ void index_starts_kernel(Ptr<const int32_t> keys, int64_t count, int64_t rows,
                                    Ptr<int64_t> starts) {
  const int64_t row = thread_number();
  if (row <= rows) {
    starts[row] = partition_point(0, count, [&](int64_t at) { return keys[at] < row; });
  }
}

}  // namespace

InvertedIndex::InvertedIndex(const Device& device, const View<const int64_t>& indices, int64_t clouds,
                             int64_t rows) {
  const int64_t count = indices.numel();
  const int64_t all_rows = clouds * rows;
  require_rows(count, device.call.op, "on CUDA, the indices of an ordered sum");
  require_rows(all_rows, device.call.op, "on CUDA, all clouds together");
  const auto keys = device.call.output<int32_t>({count});
  device.launch_threads(index_key_kernel, count, indices, count, count / max<int64_t>(1, clouds), rows, keys);
  const auto sorted = sort<int32_t>(device, keys.tensor());
  positions = sorted.origins;
  starts = device.call.output<int64_t>({all_rows + 1});
  device.launch_threads(index_starts_kernel, all_rows + 1, sorted.keys, count, all_rows, starts);
}

}  // namespace pk::gpu
