// Warp intrinsics, and the PTX instructions of cuda/runtime/device.cuh.
#include <emulated_device.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "fragments.h"
#include "memory.h"
#include "scheduler.h"

namespace simt {
namespace {

// Gives `resolve` all the lanes' slots, with their type.
template <class Slot, class Resolver>
void meet_with(uint32_t mask, Slot& slot, Resolver) {
  meet(mask, &slot, [](void* const(&slots)[kLanes]) {
    Resolver()([&](int lane) -> Slot& { return *static_cast<Slot*>(slots[lane]); });
  });
}

template <class Combine>
uint32_t reduce(uint32_t mask, uint32_t value, Combine) {
  meet_with(mask, value, [](auto slot) {
    uint32_t result = slot(0);
    for (int lane = 1; lane < kLanes; ++lane) {
      result = Combine()(result, slot(lane));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      slot(lane) = result;
    }
  });
  return value;
}

}  // namespace

uint32_t shuffle(uint32_t mask, uint32_t value, int source) {
  struct {
    uint32_t given, taken;
    int source;
  } own = {value, 0, source & (kLanes - 1)};
  meet_with(mask, own, [](auto slot) {
    for (int lane = 0; lane < kLanes; ++lane) {
      slot(lane).taken = slot(slot(lane).source).given;
    }
  });
  return own.taken;
}

uint32_t ballot(uint32_t mask, bool vote) {
  return reduce(mask, uint32_t{vote} << clock.now.thread % kLanes, std::bit_or());
}

}  // namespace simt

namespace pk::gpu::ptx {
namespace {

using namespace simt;

constexpr uint32_t kAllLanes = 0xffffffff;
constexpr size_t kChunk = 16;
constexpr uint32_t kTf32Bits = 0xffffe000;

struct Copy {
  void* to;
  const void* from;  // null for zeros
  int group;
};

struct Copies {
  std::vector<Copy> in_flight;
  int committed;
  uint32_t block;
};

Copies& own_copies() {
  static Copies all[1024];
  Copies& own = all[simt::clock.now.thread];
  if (own.block != simt::clock.block_began) {
    own = {.block = simt::clock.block_began};
  }
  return own;
}

void require_sm80() {
  if (!is_sm80()) {
    simt::fail("this instruction needs sm_80");
  }
}

void check_chunk(const void* address, Access access, bool shared) {
  if (reinterpret_cast<uintptr_t>(address) % kChunk != 0) {
    simt::fail("misaligned access");
  }
  check_access(address, kChunk, access);
  if (is_shared(address) != shared) {
    simt::fail("an address is in the wrong memory space");
  }
}

// Tensor cores multiply exactly, and truncate their sums (Fasi et al., "Numerical behavior of NVIDIA tensor
// cores", 2021).
float round_towards_zero(double exact) {
  const float nearest = static_cast<float>(exact);
  return std::isfinite(nearest) && std::abs(nearest) > std::abs(exact) ? std::nextafter(nearest, 0.0f)
                                                                       : nearest;
}

template <class T>
float item(const uint32_t* registers, int value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(registers[value] & kTf32Bits);
  } else {
    return T(static_cast<uint16_t>(registers[value / 2] >> value % 2 * 16), T::from_bits());
  }
}

}  // namespace

uint32_t redux_min(uint32_t value) {
  require_sm80();
  return reduce(kAllLanes, value, [](uint32_t a, uint32_t b) { return std::min(a, b); });
}

// A copy may land at any time until it is waited for, so its target counts as written at both ends, and as
// uninitialised in between.
void cp_async(void* shared, const void* global, bool read) {
  require_sm80();
  if (read) {
    check_chunk(global, Access::kRead, false);
  }
  check_chunk(shared, Access::kWrite, true);
  invalidate(shared, kChunk);
  Copies& own = own_copies();
  own.in_flight.push_back({shared, read ? global : nullptr, own.committed});
}

void cp_async_commit() {
  require_sm80();
  ++own_copies().committed;
}

void cp_async_wait(int pending) {
  require_sm80();
  Copies& own = own_copies();
  std::erase_if(own.in_flight, [&](const Copy& copy) {
    if (copy.group >= own.committed - pending) {
      return false;
    }
    check_access(copy.to, kChunk, Access::kWrite);
    copy.from ? std::memcpy(copy.to, copy.from, kChunk) : std::memset(copy.to, 0, kChunk);
    return true;
  });
}

// To nearest, with ties away from zero.
uint32_t round_to_tf32(uint32_t bits) {
  require_sm80();
  return std::isnan(std::bit_cast<float>(bits)) ? 0x7fffffff : (bits + 0x1000) & kTf32Bits;
}

template <bool Transposed>
void ldmatrix(uint32_t (&to)[4], const void* row) {
  require_sm80();
  check_chunk(row, Access::kRead, true);
  struct {
    uint16_t row[8], items[8];
  } own;
  std::memcpy(own.row, row, kChunk);
  meet_with(kAllLanes, own, [](auto slot) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int value = 0; value < 8; ++value) {
        const Position source = ldmatrix_source(lane, value, Transposed);
        slot(lane).items[value] = slot(source.row).row[source.column];
      }
    }
  });
  std::memcpy(to, own.items, sizeof(to));
}

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_sm80();
  struct {
    float* sums;
    const uint32_t* a;
    uint32_t b[2];
  } own = {sums, a, {b0, b1}};
  meet_with(kAllLanes, own, [](auto slot) {
    constexpr int kPacked = sizeof(uint32_t) / sizeof(T), kDepth = 8 * kPacked;
    float left[16][kDepth], right[kDepth][8];
    double product[16][8] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int value = 0; value < 4 * kPacked; ++value) {
        const Position at = mma_a(lane, value, kPacked);
        left[at.row][at.column] = item<T>(slot(lane).a, value);
      }
      for (int value = 0; value < 2 * kPacked; ++value) {
        const Position at = mma_b(lane, value, kPacked);
        right[at.row][at.column] = item<T>(slot(lane).b, value);
      }
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < kDepth; ++k) {
        for (int column = 0; column < 8; ++column) {
          product[row][column] += double{left[row][k]} * right[k][column];
        }
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int value = 0; value < 4; ++value) {
        const Position at = mma_sums(lane, value);
        float& sum = slot(lane).sums[value];
        sum = round_towards_zero(sum + product[at.row][at.column]);
      }
    }
  });
}

template void ldmatrix<false>(uint32_t (&)[4], const void*);
template void ldmatrix<true>(uint32_t (&)[4], const void*);
template void mma<torch::headeronly::Half>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void mma<torch::headeronly::BFloat16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void mma<float>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);

}  // namespace pk::gpu::ptx
