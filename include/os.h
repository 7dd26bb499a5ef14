// All that the kernels ask of the operating system: first of POSIX systems, then of Windows.
#pragma once

#include <cstdint>

#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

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

// Calls a boxed op so that torch can catch what it throws.
template <auto BoxedOp>
inline constexpr auto called_by_torch = BoxedOp;

}  // namespace pk

#else
#include <cstdio>
#include <stdexcept>

// <windows.h> would make macros of `near`, `far` and other words that the kernels use.
extern "C" __declspec(dllimport) void* GetModuleHandleA(const char* library);
extern "C" __declspec(dllimport) void* GetProcAddress(void* library, const char* name);

namespace pk {

inline bool call_in_forked_child(void (*)()) { return true; }  // there is no fork

inline void prefer_huge_pages(void*, int64_t) {}  // they need a privilege that users lack

template <class Function>
Function* find_loaded_function(const char* library, const char* name) {
  return reinterpret_cast<Function*>(GetProcAddress(GetModuleHandleA(library), name));
}

// MSVC builds torch and cannot build us, and an exception of another compiler's would end the process. So
// ours stop here, and MSVC's own library throws their like. That runs no destructor of ours on its way out.
template <auto BoxedOp>
void called_by_torch(uint64_t* stack, uint64_t arguments, uint64_t results) {
  char message[2048];
  const char* thrower = "?_Xruntime_error@std@@YAXPEBD@Z";
  try {
    return BoxedOp(stack, arguments, results);
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    if (dynamic_cast<const std::invalid_argument*>(&error)) {
      thrower = "?_Xinvalid_argument@std@@YAXPEBD@Z";
    }
  }
  find_loaded_function<void(const char*)>("msvcp140.dll", thrower)(message);
}

}  // namespace pk
#endif
