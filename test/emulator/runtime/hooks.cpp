// Where compiled code calls into the emulator without knowing it.
//
// Kernels are compiled with -fsanitize=thread,alignment but not linked to the sanitizers, so the calls that
// the compiler puts before each access land here. The linker's --wrap adds asserts and tensor addresses.
#include <torch/csrc/stable/c/shim.h>

#include <utility>

#include "memory.h"
#include "scheduler.h"

using simt::Access;
using simt::check_access;
using simt::Role;

namespace {

void note_tensor(AtenTensorHandle tensor, const void* address, Role role) {
  int64_t count = 0;
  int32_t dtype = 0;
  aoti_torch_get_numel(tensor, &count);
  aoti_torch_get_dtype(tensor, &dtype);
  const size_t element = aoti_torch_dtype_element_size(dtype);
  simt::add_tensor(address, count * element, element, role);
}

}  // namespace

extern "C" {

#define SIMT_ACCESS_HOOKS(bytes)                                                          \
  void __tsan_read##bytes(void* address) { check_access(address, bytes, Access::kRead); } \
  void __tsan_write##bytes(void* address) { check_access(address, bytes, Access::kWrite); }

SIMT_ACCESS_HOOKS(1)
SIMT_ACCESS_HOOKS(2)
SIMT_ACCESS_HOOKS(4)
SIMT_ACCESS_HOOKS(8)
SIMT_ACCESS_HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) { check_access(address, bytes, Access::kRead); }
void __tsan_write_range(void* address, size_t bytes) { check_access(address, bytes, Access::kWrite); }

#if !SIMT_SANITIZED
void __ubsan_handle_type_mismatch_v1(void*, void*) {
  if (simt::clock.running) {
    simt::fail("misaligned access");
  }
}
#endif

// Host code is instrumented too, and its shared pointers and statics use these.
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit(void*) {}
void __tsan_vptr_update(void*, void*) {}
int8_t __tsan_atomic8_load(const int8_t* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }
int64_t __tsan_atomic64_load(const int64_t* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }
int32_t __tsan_atomic32_fetch_add(int32_t* at, int32_t step, int) {
  return __atomic_fetch_add(at, step, __ATOMIC_SEQ_CST);
}

[[noreturn]] void __real___assert_fail(const char*, const char*, unsigned, const char*);
[[noreturn]] void __wrap___assert_fail(const char* text, const char* file, unsigned line,
                                       const char* function) {
  if (std::exchange(simt::clock.running, false)) {
    simt::fail(("device assert: " + std::string(text)).c_str());
  }
  __real___assert_fail(text, file, line, function);
}

AOTITorchError __real_torch_get_const_data_ptr(AtenTensorHandle, const void**);
AOTITorchError __wrap_torch_get_const_data_ptr(AtenTensorHandle tensor, const void** address) {
  const AOTITorchError error = __real_torch_get_const_data_ptr(tensor, address);
  if (!error) {
    note_tensor(tensor, *address, Role::kInput);
  }
  return error;
}

AOTITorchError __real_torch_get_mutable_data_ptr(AtenTensorHandle, void**);
AOTITorchError __wrap_torch_get_mutable_data_ptr(AtenTensorHandle tensor, void** address) {
  const AOTITorchError error = __real_torch_get_mutable_data_ptr(tensor, address);
  if (!error) {
    note_tensor(tensor, *address, Role::kOutput);
  }
  return error;
}

AOTITorchError __real_aoti_torch_get_data_ptr(AtenTensorHandle, void**);
AOTITorchError __wrap_aoti_torch_get_data_ptr(AtenTensorHandle tensor, void** address) {
  const AOTITorchError error = __real_aoti_torch_get_data_ptr(tensor, address);
  if (!error) {
    note_tensor(tensor, *address, Role::kUpdated);
  }
  return error;
}

}  // extern "C"
