// The unit of wide loads and stores.
#pragma once

#include "device.cuh"

namespace pk::gpu {

// `Count` adjacent values, moved 16 bytes to an instruction.
template <class T, int Count>
struct alignas(min<size_t>(sizeof(T) * Count, 16)) Pack {
  T at[Count];
};

// Only `count` of the values exist, and the rest read as zero. `whole` promises that all do, and are aligned.
template <int Count, class T>
PK_DEVICE Pack<T, Count> load_pack(const T* from, int count, bool whole) {
  if (whole) {
    return *reinterpret_cast<const Pack<T, Count>*>(from);
  }
  Pack<T, Count> pack;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    pack.at[i] = i < count ? from[i] : T{};
  }
  return pack;
}

template <int Count, class T>
PK_DEVICE void store_pack(T* to, int count, bool whole, const Pack<T, Count>& pack) {
  if (whole) {
    *reinterpret_cast<Pack<T, Count>*>(to) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (i < count) {
      to[i] = pack.at[i];
    }
  }
}

}  // namespace pk::gpu
