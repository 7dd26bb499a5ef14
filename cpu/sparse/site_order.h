// Sorts voxel sites, and numbers the distinct ones.
#pragma once

#include <cstdint>
#include <vector>

#include "../runtime/memory.h"
#include "site.h"

namespace pk {

SiteBox bounding_box(const Site* sites, int64_t count);

// The rows of `sites` in (batch, x, y, z) order, for any box. Equal sites keep their order.
class SiteOrder {
 public:
  SiteOrder(const Site* sites, int64_t count, const SiteBox& box);

  int32_t row(int64_t rank) const { return static_cast<int32_t>(keys_[rank] & row_mask_); }

  // Unpacking the key is quicker than fetching the row.
  Site site(int64_t rank) const {
    if (!keys_hold_sites_) [[unlikely]] {
      return sites_[row(rank)];
    }
    Site site;
    for (int c = 0; c < 4; ++c) {
      site.at[c] = lo_.at[c] + (static_cast<uint32_t>(keys_[rank] >> shifts_[c]) & masks_[c]);
    }
    return site;
  }

  bool repeats_previous(int64_t rank) const {
    if (rank == 0) {
      return false;
    }
    if (keys_hold_sites_) [[likely]] {
      return (keys_[rank] ^ keys_[rank - 1]) <= row_mask_;
    }
    return sites_[row(rank)] == sites_[row(rank - 1)];
  }

  struct Part {
    int64_t rank;
    int64_t distinct_before;
  };

  // Cuts the ranks from `first` on into tasks, between runs of equal sites. The last part marks the end.
  std::vector<Part> split(int64_t first = 0) const;

  int64_t count_distinct() const { return split().back().distinct_before; }

 private:
  const Site* sites_;
  int64_t count_;
  Buffer<uint64_t> storage_;
  uint64_t* keys_;
  uint64_t row_mask_;
  Site lo_;
  uint32_t shifts_[4] = {};
  uint32_t masks_[4] = {};
  bool keys_hold_sites_ = true;  // whether one key was wide enough for all four columns
};

}  // namespace pk
