// Runs a grid one block at a time, and a block one thread at a time, each on a stack of its own.
#pragma once

#include <cuda_runtime.h>

#include <optional>
#include <string>

namespace simt {

// In which order blocks, warps and lanes take their turns.
enum class Order { kAscending, kDescending, kShuffled };

// When something happened, precisely enough to tell whether a barrier lies between two events.
struct Moment {
  uint32_t epoch;  // counts blocks and block barriers since loading; zero means never
  uint32_t thread : 10, warp_epoch : 21, atomic : 1;
};

struct Clock {
  Moment now;
  uint32_t launch_began, block_began;
  bool running;  // whether kernel code is, rather than the host's or the emulator's

  // Whether CUDA promises that the running thread sees `event` as past.
  bool follows(Moment event) const {
    if (event.epoch < block_began) {
      return event.epoch < launch_began;
    }
    return event.epoch < now.epoch || event.thread == now.thread ||
           (event.thread / kLanes == now.thread / kLanes && event.warp_epoch < now.warp_epoch);
  }
};

extern Clock clock;

// Returns why the grid failed, if it did.
std::optional<std::string> run_grid(dim3 grid, dim3 block, Body body, Order order);

// Whether `address` is on the running thread's stack, or among the kernel's parameters on the host's.
bool is_private(const void* address);

}  // namespace simt
