// Checks and inverts index tensors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "check.h"
#include "memory.h"
#include "parallel.h"

namespace pk {

// Every index must name one of `size` rows, or be -1.
inline void check_indices(const char* op, const char* name, const int64_t* indices, int64_t count,
                          int64_t size) {
  parallel_ranges(count, grain_for(1), [=](int64_t begin, int64_t end) {
    // A branch-free pass sets the sign bit if any index is out of range. Only then is the culprit looked for.
    uint64_t signs = 0;
    for (int64_t at = begin; at < end; ++at) {
      const uint64_t index = indices[at];
      signs |= (index + 1) | (size - 1 - index);
    }
    for (int64_t at = begin; signs >> 63 && at < end; ++at) {
      require(-1 <= indices[at] && indices[at] < size, op, name, " must be -1 or one of ", size,
              " rows, got ", indices[at]);
    }
  });
}

// For each of `size` rows, the ascending positions of the checked indices that name it. Walking these turns a
// scatter into a gather: threads share no output, and sums keep one order.
class InvertedIndex {
 public:
  InvertedIndex(const int64_t* indices, int64_t count, int64_t size) : bounds_(size + 1), positions_(count) {
    for (int64_t at = 0; at < count; ++at) {
      ++bounds_[indices[at] + 1];
    }
    int64_t placed = 0;
    for (int64_t& bound : bounds_) {
      const int64_t members = bound;
      bound = placed;
      placed += members;
    }
    for (int64_t at = 0; at < count; ++at) {
      int64_t& bound = bounds_[indices[at] + 1];
      const int64_t slot = bound;
      bound = slot + 1;
      positions_[slot] = at;
    }
  }

  std::span<const int64_t> operator[](int64_t row) const {
    return {&positions_[bounds_[row]], &positions_[bounds_[row + 1]]};
  }

 private:
  std::vector<int64_t> bounds_;  // the positions of index -1 come first, and end at bounds_[0]
  Buffer<int64_t> positions_;
};

}  // namespace pk
