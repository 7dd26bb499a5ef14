#include "sort.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "parallel.h"

namespace pk {
namespace {

constexpr int64_t kFewKeys = 48;  // below this, clearing a histogram costs more than comparing
constexpr int64_t kKeysPerThread = 1 << 14;
constexpr int kMaxDigitBits = 11;  // more buckets than this thrash the L1 cache

int bit_width(uint64_t value) { return static_cast<int>(std::bit_width(value)); }

void insertion_sort(uint64_t* keys, int64_t count, int low) {
  for (int64_t next = 1; next < count; ++next) {
    const uint64_t key = keys[next];
    int64_t at = next;
    for (; at > 0 && keys[at - 1] >> low > key >> low; --at) {
      keys[at] = keys[at - 1];
    }
    keys[at] = key;
  }
}

// Each thread counts, then places, its own stretch of the keys, which keeps the pass stable.
void sort_by_digit(const uint64_t* from, uint64_t* to, int64_t count, int shift, int digit_bits) {
  const int64_t buckets = int64_t{1} << digit_bits;
  const int64_t parts =
      count < 2 * kKeysPerThread ? 1 : std::min<int64_t>(count / kKeysPerThread, available_threads());
  const int64_t stretch = ceil_divide(count, parts);
  std::vector<uint32_t> cursors(parts * buckets);
  const auto for_each_key = [&](auto visit) {
    parallel_ranges(count, stretch, [&](int64_t begin, int64_t end) {
      uint32_t* cursor = &cursors[begin / stretch * buckets];
      const uint64_t mask = buckets - 1;
      const int right = shift;
      const uint64_t* last = from + end;
      for (const uint64_t* key = from + begin; key != last; ++key) {
        visit(*key, cursor[*key >> right & mask]);
      }
    });
  };
  for_each_key([](uint64_t, uint32_t& size) { ++size; });
  uint32_t placed = 0;
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    for (int64_t part = 0; part < parts; ++part) {
      uint32_t& cursor = cursors[part * buckets + bucket];
      const uint32_t size = cursor;
      cursor = placed;
      placed += size;
    }
  }
  for_each_key([to](uint64_t key, uint32_t& cursor) {
    to[cursor] = key;
    ++cursor;
  });
}

}  // namespace

uint64_t* radix_sort(uint64_t* keys, uint64_t* spare, int64_t count, int low, int high) {
  if (count <= kFewKeys) {
    insertion_sort(keys, count, low);
    return keys;
  }
  if (std::is_sorted(keys, keys + count)) {
    return keys;
  }
  const int widest_digit = std::min(kMaxDigitBits, bit_width(count) - 1);
  for (int64_t passes = ceil_divide(high - low, widest_digit); passes > 0; --passes) {
    const int digit_bits = static_cast<int>(ceil_divide(high - low, passes));
    sort_by_digit(keys, spare, count, low, digit_bits);
    std::swap(keys, spare);
    low += digit_bits;
  }
  return keys;
}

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
