// Operations across a warp. All 32 lanes must call them together.
#pragma once

#include <cstring>

#include "device.cuh"

namespace pk::gpu {

inline constexpr uint32_t kAllLanes = 0xffffffff;

template <class To, class From>
PK_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

PK_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
PK_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
PK_DEVICE int count_below_lane(uint32_t bits) { return __popc(bits & ((1u << lane()) - 1)); }

// Which is the set bit with `n` others below it.
PK_DEVICE int nth_bit(uint32_t bits, int n) {
  int position = 0;
#pragma unroll
  for (int width = 16; width > 0; width /= 2) {
    const int below = __popc(bits & ((1u << (position + width)) - 1));
    position += below <= n ? width : 0;
  }
  return position;
}

// The value that lane `source`, modulo 32, holds.
template <class T>
PK_DEVICE T from_lane(const T& value, int source) {
  struct Words {
    uint32_t at[sizeof(T) / sizeof(uint32_t)];
  };
  Words words = bits_as<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) {
    word = __shfl_sync(kAllLanes, word, source);
  }
  return bits_as<T>(words);
}

// Combines each run of `width` lanes, a power of two, and gives all of them the result.
template <class T, class Combine>
PK_DEVICE T warp_reduce(T value, const Combine& combine, int width = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < width) {
      value = combine(value, from_lane(value, lane() ^ distance));
    }
  }
  return value;
}

template <class T>
PK_DEVICE T warp_sum(T value, int width = kWarpSize) {
  return warp_reduce(value, [](T a, T b) { return a + b; }, width);
}

PK_DEVICE uint32_t warp_min(uint32_t value) {
  if (ptx::is_sm80()) {
    return ptx::redux_min(value);
  }
  return warp_reduce(value, [](uint32_t a, uint32_t b) { return min(a, b); });
}

PK_DEVICE uint64_t warp_min(uint64_t value) {
  const uint32_t high = warp_min(static_cast<uint32_t>(value >> 32));
  return uint64_t{high} << 32 | warp_min(value >> 32 == high ? static_cast<uint32_t>(value) : UINT32_MAX);
}

// The sum over this lane and those below it.
template <class T>
PK_DEVICE T warp_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = from_lane(value, lane() - distance);
    if (lane() >= distance) {
      value += below;
    }
  }
  return value;
}

}  // namespace pk::gpu
