// Checks every access that a kernel makes: for bounds, constness, initialisation and races.
#pragma once

#include <cstddef>
#include <cstdint>

namespace simt {

enum class Access { kRead, kWrite, kAtomic };

// Does nothing outside a kernel.
void check_access(const void* address, size_t bytes, Access access);

// The bytes that kernels have read from tensors, ever.
extern int64_t global_bytes_read;

bool is_shared(const void* address);

// Makes shared memory count as uninitialised again.
void invalidate(const void* address, size_t bytes);

// An input is read-only, and an output starts uninitialised. A tensor updated in place is neither.
enum class Role { kInput, kOutput, kUpdated };

// Kernels may touch only the tensors that their op has asked for.
void add_tensor(const void* address, size_t bytes, size_t element_bytes, Role role);
void forget_tensors();

// The host's own accesses. They return whether the bytes were in one tensor, and for a read initialised.
bool host_writes(const void* address, size_t bytes);
bool host_reads(const void* address, size_t bytes);

// What every GPU gives a block without being asked.
inline constexpr size_t kDefaultSharedBytes = 48 << 10;

// Frees the last launch's shared memory. The next has `dynamic_bytes`, and at most `limit` with its static
// ones.
void reset_shared(size_t dynamic_bytes, size_t limit);

}  // namespace simt
