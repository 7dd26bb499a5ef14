// Many keys are dealt into buckets by their top bits, until a bucket fits the cache. One thread then sorts it
// from the lowest digit up, so a key seldom moves between cores.
#include "sort.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "memory.h"
#include "parallel.h"

namespace pk {
namespace {

constexpr int64_t kFewKeys = 48;  // below this, clearing a histogram costs more than comparing
constexpr int64_t kKeysPerThread = 1 << 14;
constexpr int64_t kCachedKeys = 1 << 15;
constexpr int64_t kKeysPerBucket = 1 << 10;  // on average, after dealing
constexpr int kMaxDealtBits = 11;            // more buckets than this thrash the L1 cache
constexpr int kMaxDigitBits = 13;            // of cached keys, whose counters alone must fit it

struct Digit {
  int shift;
  int bits;

  int64_t buckets() const { return int64_t{1} << bits; }
  int64_t of(uint64_t key) const { return key >> shift & (buckets() - 1); }
};

// A few keys are loaded before any is visited. Otherwise a run of one digit is several times slower.
template <class Visit>
void for_each_key(const uint64_t* keys, int64_t count, const Visit& visit) {
  int64_t at = 0;
  for (; at + 4 <= count; at += 4) {
    const auto [a, b, c, d] = std::array{keys[at], keys[at + 1], keys[at + 2], keys[at + 3]};
    visit(a);
    visit(b);
    visit(c);
    visit(d);
  }
  std::for_each(keys + at, keys + count, visit);
}

void count_digits(const uint64_t* keys, int64_t count, Digit digit, uint32_t* sizes) {
  for_each_key(keys, count, [=](uint64_t key) { ++sizes[digit.of(key)]; });
}

void place_by_digit(const uint64_t* from, uint64_t* to, int64_t count, Digit digit, uint32_t* cursors) {
  for_each_key(from, count, [=](uint64_t key) {
    uint32_t& cursor = cursors[digit.of(key)];
    to[cursor] = key;
    ++cursor;
  });
}

void move_keys(const uint64_t* keys, int64_t count, uint64_t* to) {
  if (keys != to) {
    std::copy_n(keys, count, to);
  }
}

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

void sort_in_cache(uint64_t* keys, int64_t count, int low, int high, uint64_t* result) {
  const Buffer<uint64_t> scratch(count);  // the caller's spare keys may be in another core's cache
  uint64_t* spare = scratch.get();
  // A counter costs far less than a key does, so a pass may have several for each.
  const int widest_digit = std::min(kMaxDigitBits, bit_width(4 * count));
  for (int64_t passes = ceil_divide(high - low, widest_digit); passes > 0; --passes) {
    const Digit digit = {low, static_cast<int>(ceil_divide(high - low, passes))};
    low += digit.bits;
    uint32_t cursors[1 << kMaxDigitBits];
    std::fill_n(cursors, digit.buckets(), 0);
    count_digits(keys, count, digit, cursors);
    std::exclusive_scan(cursors, cursors + digit.buckets(), cursors, uint32_t{0});
    place_by_digit(keys, spare, count, digit, cursors);
    std::swap(keys, spare);
  }
  move_keys(keys, count, result);
}

// Returns the buckets' bounds. Each thread counts, then places, its own stretch, which keeps the pass stable.
std::vector<int64_t> deal(const uint64_t* from, uint64_t* to, int64_t count, Digit digit) {
  const int64_t parts = std::min<int64_t>(count / kKeysPerThread, available_threads());
  const int64_t stretch = ceil_divide(count, parts);
  const int64_t pitch = digit.buckets() + 2 * kCacheLine / sizeof(uint32_t);  // threads share no line
  std::vector<uint32_t> cursors(parts * pitch);
  parallel_ranges(count, stretch, [&](int64_t begin, int64_t end) {
    count_digits(from + begin, end - begin, digit, &cursors[begin / stretch * pitch]);
  });
  std::vector<int64_t> bounds = {0};
  for (int64_t bucket = 0; bucket < digit.buckets(); ++bucket) {
    int64_t placed = bounds.back();
    for (int64_t part = 0; part < parts; ++part) {
      placed += std::exchange(cursors[part * pitch + bucket], placed);
    }
    bounds.push_back(placed);
  }
  parallel_ranges(count, stretch, [&](int64_t begin, int64_t end) {
    place_by_digit(from + begin, to, end - begin, digit, &cursors[begin / stretch * pitch]);
  });
  return bounds;
}

// The bits above these are the same in every key.
int varying_bits(const uint64_t* keys, int64_t count) {
  uint64_t differences = 0;
  for (int64_t at = 0; at < count; ++at) {
    differences |= keys[at] ^ keys[0];
  }
  return bit_width(differences);
}

// Leaves the sorted keys in `result`, which is either array.
void sort_into(uint64_t* keys, uint64_t* spare, int64_t count, int low, int high, uint64_t* result) {
  if (high <= low) {
    return move_keys(keys, count, result);
  }
  if (count <= kFewKeys) {
    insertion_sort(keys, count, low);
    return move_keys(keys, count, result);
  }
  if (count <= kCachedKeys) {
    return sort_in_cache(keys, count, low, high, result);
  }
  const int bits = std::min({kMaxDealtBits, bit_width(count / kKeysPerBucket), high - low});
  const std::vector<int64_t> bounds = deal(keys, spare, count, {high - bits, bits});
  const auto sort_bucket = [&](int64_t bucket) {
    const int64_t first = bounds[bucket];
    const int64_t size = bounds[bucket + 1] - first;
    sort_into(spare + first, keys + first, size, low, varying_bits(spare + first, size), result + first);
  };
  // A bucket too large to balance against the others gets every thread.
  const int64_t fair_share = std::max(2 * kKeysPerThread, count / available_threads());
  std::vector<int64_t> others;
  for (int64_t bucket = 0; bucket < 1 << bits; ++bucket) {
    if (bounds[bucket + 1] - bounds[bucket] > fair_share) {
      sort_bucket(bucket);
    } else {
      others.push_back(bucket);
    }
  }
  parallel_tasks(others.size(), [&](int64_t at) { sort_bucket(others[at]); });
}

}  // namespace

uint64_t* radix_sort(uint64_t* keys, uint64_t* spare, int64_t count, int low, int high) {
  if (std::is_sorted(keys, keys + count)) {
    return keys;
  }
  uint64_t* result = count > kCachedKeys ? spare : keys;
  sort_into(keys, spare, count, low, high, result);
  return result;
}

}  // namespace pk
