// Which rows belong to which cloud.
#pragma once

#include <cstdint>
#include <vector>

#include "check.h"

namespace pk {

struct CloudRows {
  int64_t id;
  int64_t begin;
  int64_t end;
};

// The non-empty clouds of a batch vector, which must ascend from 0 or more. No vector means one cloud, id 0.
inline std::vector<CloudRows> split_batch(const char* op, const char* name, const int64_t* batch,
                                          int64_t rows) {
  if (rows == 0) {
    return {};
  }
  if (!batch) {
    return {{0, 0, rows}};
  }
  require(batch[0] >= 0, op, name, " must not be negative, got ", batch[0]);
  std::vector<CloudRows> clouds = {{batch[0], 0, rows}};
  for (int64_t row = 1; row < rows; ++row) {
    if (batch[row] == batch[row - 1]) {
      continue;
    }
    require(batch[row] > batch[row - 1], op, name, " must ascend, got ", batch[row], " after ",
            batch[row - 1], " at row ", row);
    clouds.back().end = row;
    clouds.push_back({batch[row], row, rows});
  }
  return clouds;
}

}  // namespace pk
