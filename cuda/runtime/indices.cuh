// Checks and inverts index tensors.
#pragma once

#include "sort.cuh"

namespace pk::gpu {

PK_DEVICE int64_t checked_index(int64_t index, int64_t rows) {
  PK_DEVICE_REQUIRE(-1 <= index && index < rows,
                    "an index must be -1 or one of the rows that it points into");
  return index;
}

// For each row, the ascending positions of the indices that name it. Walking these turns a scatter into a
// gather: threads share no output, and sums keep one order.
struct InvertedIndex {
  // `indices` holds as many for each of `clouds` clouds, each of which has `rows` rows.
  InvertedIndex(const Device& device, const View<const int64_t>& indices, int64_t clouds, int64_t rows);

  View<int64_t> starts;  // of each row's positions, cloud after cloud, and then their end
  View<const int64_t> positions;
};

}  // namespace pk::gpu
