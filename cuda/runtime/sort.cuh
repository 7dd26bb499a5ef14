// Sorting and running sums, which torch does well already, and searches in their results.
// Only read_total syncs.
#pragma once

#include "device.cuh"

namespace pk::gpu {

template <class Key>
struct Sorted {
  View<const Key> keys;
  View<const int64_t> origins;  // where each key was
};

// A stable sort of int32_t or int64_t keys.
template <class Key>
Sorted<Key> sort(const Device& device, const Tensor& keys);

// Item i is the sum of `counts` up to and including i.
View<const int64_t> running_sums(const Device& device, const Tensor& counts);

// The last of the running sums, or 0 if there are none. Syncs.
inline int64_t read_total(const Device& device, const View<const int64_t>& sums) {
  return sums.numel() > 0 ? device.read(sums, sums.numel() - 1) : 0;
}

// The first position from `begin` to `end` that is not `before` the wanted one.
template <class Before>
PK_DEVICE int64_t partition_point(int64_t begin, int64_t end, const Before& before) {
  while (begin < end) {
    const int64_t middle = (begin + end) >> 1;
    if (before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

struct Range {
  int64_t begin;
  int64_t end;

  PK_DEVICE int64_t size() const { return end - begin; }
};

// Where `value` stands among `count` ascending values.
template <class T>
PK_DEVICE Range equal_range(const T* values, int64_t count, int64_t value) {
  const int64_t begin = partition_point(0, count, [=](int64_t at) { return values[at] < value; });
  return {begin, partition_point(begin, count, [=](int64_t at) { return values[at] <= value; })};
}

}  // namespace pk::gpu
