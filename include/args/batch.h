// Checked arguments of the ops that convert between layouts of a batch, for every device.
#pragma once

#include "tensor.h"

namespace pk {

// Per-cloud tables are indexed by batch id, so a stray huge id must not size them.
inline constexpr int64_t kMaxClouds = 1 << 24;

struct BatchOffsetsArgs : Call {
  BatchOffsetsArgs(const char* op, const Tensor& batch_in, std::optional<int64_t> batch_size)
      : Call(op, batch_in),
        batch(input<int64_t>("batch", batch_in, {kAny})),
        rows(batch.size(0)),
        batch_size(batch_size) {}

  // `last_id()` is called only if there are rows and no batch size, since on a GPU it syncs.
  template <class LastId>
  int64_t count_clouds(const LastId& last_id) const {
    int64_t clouds = batch_size.value_or(0);
    if (!batch_size && rows > 0) {
      clouds = std::min<int64_t>(last_id(), INT64_MAX - 1) + 1;
    }
    require(0 <= clouds && clouds <= kMaxClouds, op, "batch and batch_size must describe 0 to ", kMaxClouds,
            " clouds, got ", clouds);
    return clouds;
  }

  View<const int64_t> batch;
  int64_t rows;
  std::optional<int64_t> batch_size;
};

struct PackedRowsArgs : Call {
  PackedRowsArgs(const char* op, const Tensor& idx_in, int64_t points)
      : Call(op, idx_in),
        idx(input<int64_t>("idx", idx_in, {kAny, kAny, kAny})),
        per_cloud(idx.size(1) * idx.size(2)),
        out(output<int64_t>({idx.size(0) * idx.size(1), idx.size(2)})) {
    require_rows(points, op, "each cloud");
  }

  View<const int64_t> idx;
  int64_t per_cloud;
  View<int64_t> out;
};

}  // namespace pk
