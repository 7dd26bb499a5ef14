// What code under emulation asks of the emulator. The headers beside this one put CUDA's names on it.
#pragma once

#include <cstddef>
#include <cstdint>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

namespace simt {

inline constexpr int kLanes = 32;

// Stops the launch, which then returns an error with this message.
[[noreturn]] void fail(const char* message);

// Waits for the whole block, which must arrive from the same line.
void barrier(int line);

// Waits for the whole warp, which must bring the same `resolve`. That then runs once, on every lane's `slot`.
using Resolve = void (*)(void* const (&slots)[kLanes]);
void meet(uint32_t mask, void* slot, Resolve resolve);

uint32_t shuffle(uint32_t mask, uint32_t value, int source);
uint32_t ballot(uint32_t mask, bool vote);
void sync_warp(uint32_t mask);

// The block's copy of the variable declared at `site`.
void* shared_memory(const void* site, size_t bytes);

// The block's copy of the bytes that the launch asked for.
void* dynamic_shared_memory();

// The caller then makes the change itself, which is safe because only one thread runs at a time.
void check_atomic(const void* address, size_t bytes);

bool has_sm80();

}  // namespace simt
