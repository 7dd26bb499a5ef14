// A thread runs until it must wait, and the last one to arrive releases the rest. Released lanes go to the
// front of the queue, so one warp runs as far ahead of the others as CUDA allows.
//
// ucontext starts each thread. After that longjmp switches between them, since it makes no system call.
#include "scheduler.h"

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

uint3 thread_index asm("simt_thread_index"), block_index asm("simt_block_index");
uint3 block_size asm("simt_block_size"), grid_size asm("simt_grid_size");

namespace simt {

Clock clock = {};

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10, kGuardBytes = 64 << 10;
constexpr size_t kStagger = 320;  // keeps the stacks' tops in different cache sets
constexpr size_t kMaxParameterBytes = 4096;

struct Thread {
  jmp_buf resume;
  bool parked;  // at the top of its loop, ready for another block
  uint3 index;
};

struct Warp {
  int arrived;
  uint32_t epoch;
  Resolve resolve;
  void* slots[kLanes];
};

struct Block {
  int threads, finished, at_barrier, barrier_line;
  Warp warps[kMaxThreads / kLanes];
};

Thread threads[kMaxThreads];
Block block;
std::vector<int> ready;  // the last runs next
jmp_buf host;
Body body;
Order order;
std::minstd_rand shuffler;
std::optional<std::string> failure;

char* const stacks = static_cast<char*>(
    mmap(nullptr, kMaxThreads* kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));

// The C library's own longjmp: the fortified and the sanitized ones both object to a change of stack.
[[noreturn]] void jump(jmp_buf to) {
  static const auto plain = dlsym(dlopen("libc.so.6", RTLD_LAZY), "_longjmp");
  reinterpret_cast<void (*)(jmp_buf, int)>(plain)(to, 1);
  std::abort();
}

template <class T>
void queue(std::vector<T>& turns, int64_t first, int64_t count) {
  turns.resize(turns.size() + count);
  const auto begin = turns.end() - count;
  std::iota(begin, turns.end(), first);
  if (order == Order::kAscending) {
    std::reverse(begin, turns.end());
  }
  if (order == Order::kShuffled) {
    std::shuffle(begin, turns.end(), shuffler);
  }
}

// Saves the caller's place in `resume`, and runs the next thread or else the host.
[[gnu::noinline]] void yield(jmp_buf resume) {
  if (_setjmp(resume)) {
    return;
  }
  clock.running = !ready.empty();
  if (!clock.running) {
    jump(host);
  }
  const int next = ready.back();
  ready.pop_back();
  clock.now.thread = next;
  clock.now.warp_epoch = block.warps[next / kLanes].epoch;
  thread_index = threads[next].index;
  jump(threads[next].resume);
}

void thread_main(int number) {
  for (;; ++block.finished) {
    threads[number].parked = true;
    yield(threads[number].resume);
    threads[number].parked = false;
    body.run(body.context);
  }
}

// Parks a thread that is new, or that a failure left in the middle of a kernel. No other may be ready.
[[gnu::noinline]] void start(int number) {
  if (_setjmp(host)) {
    return;
  }
  char* stack = stacks + number * kStackBytes;
  mprotect(stack, kGuardBytes, PROT_NONE);
  if (SIMT_SANITIZED) {
    __asan_unpoison_memory_region(stack, kStackBytes);  // of the abandoned frames
  }
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack + kGuardBytes;
  context.uc_stack.ss_size = kStackBytes - kGuardBytes - number % 32 * kStagger;
  context.uc_link = nullptr;
  makecontext(&context, reinterpret_cast<void (*)()>(thread_main), 1, number);
  setcontext(&context);
}

void run_block(int count) {
  block = {.threads = count};
  clock.block_began = ++clock.now.epoch;
  queue(ready, 0, count);
  yield(host);
  if (failure || block.finished == count) {
    return;
  }
  const int at_collectives = count - block.finished - block.at_barrier;
  failure = "deadlock: " + std::to_string(block.at_barrier) + " threads wait at __syncthreads, " +
            std::to_string(at_collectives) + " wait for their warp and " + std::to_string(block.finished) +
            " have left";
}

}  // namespace

std::optional<std::string> run_grid(dim3 grid, dim3 size, Body launched, Order turns) {
  grid_size = {grid.x, grid.y, grid.z}, block_size = {size.x, size.y, size.z};
  body = launched, order = turns;
  failure.reset();
  ready.clear();
  const unsigned count = size.x * size.y * size.z;
  for (unsigned number = 0; number < count; ++number) {
    if (!threads[number].parked) {
      start(number);
    }
    threads[number].index = {number % size.x, number / size.x % size.y, number / size.x / size.y};
  }
  shuffler.seed(count);  // so that a failure repeats
  clock.launch_began = clock.now.epoch + 1;
  std::vector<int64_t> blocks;
  for (queue(blocks, 0, int64_t{grid.x} * grid.y * grid.z); !blocks.empty() && !failure; blocks.pop_back()) {
    const int64_t column = blocks.back() / grid.x;
    block_index = {unsigned(blocks.back() % grid.x), unsigned(column % grid.y), unsigned(column / grid.y)};
    run_block(count);
  }
  return failure;
}

bool is_private(const void* address) {
  const auto within = [at = reinterpret_cast<uintptr_t>(address)](const void* begin, size_t bytes) {
    return at - reinterpret_cast<uintptr_t>(begin) < bytes;
  };
  return within(stacks + clock.now.thread * kStackBytes, kStackBytes) ||
         within(body.context, kMaxParameterBytes);
}

void fail(const char* message) {
  clock.running = false;
  failure = std::string(message) + " (block " + std::to_string(block_index.x) + ", thread " +
            std::to_string(clock.now.thread) + ")";
  jump(host);
}

void barrier(int line) {
  if (block.at_barrier > 0 && line != block.barrier_line) {
    fail("threads wait at different __syncthreads");
  }
  block.barrier_line = line;
  if (++block.at_barrier == block.threads) {
    block.at_barrier = 0;
    ++clock.now.epoch;
    queue(ready, 0, block.threads);
  }
  yield(threads[clock.now.thread].resume);
}

void meet(uint32_t mask, void* slot, Resolve resolve) {
  if (mask != 0xffffffff) {
    fail("only whole-warp operations are emulated");
  }
  const int thread = clock.now.thread;
  Warp& warp = block.warps[thread / kLanes];
  if (warp.arrived > 0 && warp.resolve != resolve) {
    fail("lanes meet in different warp operations");
  }
  warp.resolve = resolve;
  warp.slots[thread % kLanes] = slot;
  if (++warp.arrived == kLanes) {
    warp.arrived = 0;
    resolve(warp.slots);
    queue(ready, thread / kLanes * kLanes, kLanes);
  }
  yield(threads[thread].resume);
}

// Unlike the other warp operations, this one orders memory accesses.
void sync_warp(uint32_t mask) {
  meet(mask, nullptr, [](auto&) { ++block.warps[clock.now.thread / kLanes].epoch; });
}

}  // namespace simt
