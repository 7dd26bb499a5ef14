#include "sort.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "parallel.h"

namespace pk {
namespace {

constexpr int64_t kFewKeys = 48;  // below this, clearing a histogram costs more than comparing
constexpr int64_t kKeysPerThread = 1 << 14;
constexpr int kMaxDigitBits = 11;  // more buckets than this thrash the L1 cache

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

}  // namespace pk
