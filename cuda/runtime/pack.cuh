// The unit of wide loads and stores.
#pragma once

#include "device.cuh"

namespace pk::gpu {

// `Count` adjacent values, moved 16 bytes to an instruction.
template <class T, int Count>
struct alignas(min<size_t>(sizeof(T) * Count, 16)) Pack {
  T at[Count];
};

}  // namespace pk::gpu
