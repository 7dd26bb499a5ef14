// Scratch memory, prefetches, and cheaper first touches of large results.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#include "check.h"
#include "os.h"

namespace pk {

inline constexpr int64_t kCacheLine = 64;

// Into the L2 cache. A burst of these stalls, so kernels spread them among their arithmetic.
[[gnu::always_inline]] inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T>
[[gnu::always_inline]] inline void prefetch_row(const T* row, int64_t count) {
  for (int64_t at = 0; at < count; at += kCacheLine / sizeof(T)) {
    prefetch(row + at);
  }
}

// The memory of a result that the kernel is about to fill.
template <class View>
PK_OUT_OF_LINE auto* writable(const View& view) {
  prefer_huge_pages(view.cpu_data(), view.numel() * view.tensor().element_size());
  return view.cpu_data();
}

// An uninitialised array that starts on a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  PK_OUT_OF_LINE explicit Buffer(int64_t count) {
    // Aligned by hand: glibc's aligned allocation splinters the heap, so freed blocks are seldom reused.
    block_.reset(std::malloc(count * sizeof(T) + kCacheLine));
    if (!block_) {
      throw std::bad_alloc();
    }
    items_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block_.get()) + kCacheLine - 1) & -kCacheLine);
    prefer_huge_pages(items_, count * sizeof(T));
  }

  T* get() const { return items_; }
  T& operator[](int64_t index) const { return items_[index]; }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  std::unique_ptr<void, Free> block_;
  T* items_ = nullptr;
};

}  // namespace pk
