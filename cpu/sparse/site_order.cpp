#include "site_order.h"

#include <algorithm>

#include "../runtime/parallel.h"
#include "../runtime/sort.h"

namespace pk {

SiteBox bounding_box(const Site* sites, int64_t count) {
  const int64_t grain = grain_for(1);
  std::vector<SiteBox> parts(ceil_divide(count, grain));
  parallel_ranges(count, grain, [&](int64_t begin, int64_t end) {
    SiteBox box;
    for (int64_t row = begin; row < end; ++row) {
      box.include(sites[row]);
    }
    parts[begin / grain] = box;
  });
  return SiteBox::around(parts);
}

// A key holds as many columns as fit above the row number: nearly always all four. Wider boxes take one
// stable sort per group of columns, last group first.
SiteOrder::SiteOrder(const Site* sites, int64_t count, const SiteBox& box)
    : sites_(sites), count_(count), storage_(2 * count), keys_(storage_.get()), lo_(box.lo) {
  const int row_bits = bit_width(count);
  row_mask_ = (uint64_t{1} << row_bits) - 1;
  for (int column = 3; column >= 0 && count > 0;) {
    keys_hold_sites_ = column == 3;
    std::fill_n(masks_, 4, 0);
    int bits = row_bits;
    for (; column >= 0; --column) {
      const int width = bit_width(box.extent(column) - 1);
      if (bits + width >= 64) {
        break;
      }
      shifts_[column] = bits;
      masks_[column] = (uint64_t{1} << width) - 1;
      bits += width;
    }
    const auto pack_keys = [&, keys = keys_, first = keys_hold_sites_](int64_t begin, int64_t end) {
      // Local copies stay in registers, since no store to the keys can change them.
      uint32_t lo[4];
      uint32_t masks[4];
      uint32_t shifts[4];
      for (int c = 0; c < 4; ++c) {
        lo[c] = lo_.at[c];
        masks[c] = masks_[c];
        shifts[c] = shifts_[c];
      }
      for (int64_t rank = begin; rank < end; ++rank) {
        uint64_t key = first ? rank : row(rank);
        const Site site = sites[key];
        for (int c = 0; c < 4; ++c) {
          key |= uint64_t{(site.at[c] - lo[c]) & masks[c]} << shifts[c];
        }
        keys[rank] = key;
      }
    };
    parallel_ranges(count, grain_for(2), pack_keys);
    uint64_t* spare = storage_.get() + (keys_ == storage_.get() ? count : 0);
    keys_ = radix_sort(keys_, spare, count, row_bits, bits);
  }
}

std::vector<SiteOrder::Part> SiteOrder::split(int64_t first) const {
  std::vector<Part> parts = {{first, 0}};
  while (parts.back().rank < count_) {
    int64_t rank = std::min(count_, parts.back().rank + grain_for(4));
    while (rank < count_ && repeats_previous(rank)) {
      ++rank;
    }
    parts.push_back({rank, 0});
  }
  parallel_tasks(parts.size() - 1, [&](int64_t index) {
    int64_t distinct = 0;
    for (int64_t rank = parts[index].rank; rank < parts[index + 1].rank; ++rank) {
      distinct += !repeats_previous(rank);
    }
    parts[index + 1].distinct_before = distinct;
  });
  for (size_t index = 1; index < parts.size(); ++index) {
    parts[index].distinct_before += parts[index - 1].distinct_before;
  }
  return parts;
}

}  // namespace pk
