// All that the kernels ask of the operating system. A port to one that is not POSIX replaces this file.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>

namespace pk {

// Has the child of every later fork call `handler`. Returns whether that could be arranged.
inline bool call_in_forked_child(void (*handler)()) { return pthread_atfork(nullptr, nullptr, handler) == 0; }

// Page faults on fresh memory can cost more than the kernel that fills it; huge pages need 512 times fewer.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  if (begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

// A function of a library that is already loaded, or of the whole process if that library is not. Null if
// there is no such function. It never loads anything.
template <class Function>
Function* find_loaded_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(dlsym(handle ? handle : RTLD_DEFAULT, name));
}

}  // namespace pk
