// Which rows belong to which cloud. The host never learns a packed cloud's size, since that would sync.
#pragma once

#include "sort.cuh"

namespace pk::gpu {

// Why values have an upper limit. A device assert's message is fixed text, and this chooses it.
enum class Limit { kBatchSize, kInt32, kLoneBatchVector, kRows };

// Asserts on the device that `values` ascend, from 0 or more to `most` or less.
void check_ascending(const Device& device, const View<const int64_t>& values, int64_t most, Limit limit);

// `rows` rows, divided by a checked batch vector, or by checked offsets, or else into clouds of `each`.
struct RaggedBatch {
  int64_t rows;
  int64_t each;
  Ptr<const int64_t> ids = {};
  Ptr<const int64_t> offsets = {};
  int64_t offset_count = 0;

  PK_DEVICE int64_t id_of(int64_t row) const {
    if (ids) {
      return ids[row];
    }
    if (offsets) {
      return partition_point(0, offset_count, [&](int64_t at) { return offsets[at] <= row; }) - 1;
    }
    return row / each;
  }

  PK_DEVICE Range rows_of(int64_t id) const {
    if (ids) {
      return equal_range<int64_t>(ids, rows, id);
    }
    if (offsets) {
      return {id < 0 ? 0 : offsets[id], id + 1 < offset_count ? offsets[id + 1] : rows};
    }
    return {min(id * each, rows), min((id + 1) * each, rows)};
  }
};

}  // namespace pk::gpu
