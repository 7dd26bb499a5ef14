// Turns a batch vector into the row at which each cloud starts, by one binary search for each; and dense
// indices into packed ones.
#include "args/batch.h"
#include "runtime/batch.cuh"
#include "runtime/indices.cuh"

namespace pk::gpu {
namespace {

__global__ void batch_offsets_kernel(Ptr<const int64_t> batch, int64_t rows, int64_t count,
                                     Ptr<int64_t> offsets) {
  const int64_t id = thread_number();
  if (id < count) {
    offsets[id] = partition_point(0, rows, [&](int64_t row) { return batch[row] < id; });
  }
}

Tensor batch_offsets(Tensor batch, std::optional<int64_t> batch_size, StringArg caller) {
  const BatchOffsetsArgs args(caller.c_str(), batch, batch_size);
  const Device device(args);
  const int64_t clouds = args.count_clouds([&] { return device.read(args.batch, args.rows - 1); });
  check_ascending(device, args.batch, clouds - 1, Limit::kBatchSize);
  const auto offsets = args.output<int64_t>({clouds + 1});
  device.launch_threads(batch_offsets_kernel, clouds + 1, args.batch, args.rows, clouds + 1, offsets);
  return offsets.tensor();
}

__global__ void packed_rows_kernel(Ptr<const int64_t> idx, int64_t count, int64_t per_cloud, int64_t points,
                                   Ptr<int64_t> rows) {
  const int64_t at = thread_number();
  if (at < count) {
    const int64_t row = checked_index(idx[at], points);
    rows[at] = row < 0 ? -1 : row + at / per_cloud * points;
  }
}

Tensor packed_rows(Tensor idx, int64_t points, StringArg caller) {
  const PackedRowsArgs args(caller.c_str(), idx, points);
  const int64_t count = args.idx.numel();
  Device(args).launch_threads(packed_rows_kernel, count, args.idx, count, args.per_cloud, points, args.out);
  return args.out.tensor();
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(batch_offsets);
  PK_CUDA_OP(packed_rows);
}
