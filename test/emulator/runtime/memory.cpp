// Each few bytes of device memory have a cell that remembers when they were last read and written.
#include "memory.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "scheduler.h"

namespace simt {
namespace {

constexpr int kPoison = 0xfe;  // an absurd number in every dtype, and not -1

// Two accesses that no barrier orders are enough to catch a later one that conflicts with any.
struct Recent {
  Moment moments[2];

  void add(Moment now) {
    if (clock.follows(moments[0])) {
      moments[0] = now;
    } else if (clock.follows(moments[1]) || moments[0].thread / kLanes != now.thread / kLanes) {
      moments[1] = now;
    }
  }

  bool race_with(Moment now) const {
    return std::ranges::any_of(
        moments, [&](Moment then) { return !clock.follows(then) && !(then.atomic && now.atomic); });
  }
};

struct Cell {
  Recent writes, reads;
};

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

struct Region {
  Region(const void* address, size_t bytes, size_t cell_bytes, bool writable)
      : begin(reinterpret_cast<uintptr_t>(address)),
        bytes(bytes),
        cell_bits(std::countr_zero(cell_bytes)),
        cells(writable ? static_cast<Cell*>(std::calloc(bytes / cell_bytes + 1, sizeof(Cell))) : nullptr) {}

  bool holds(uintptr_t address, size_t count) const {
    return address - begin < bytes && count <= begin + bytes - address;
  }

  template <class Visit>
  void for_each_cell(const void* address, size_t count, const Visit& visit) const {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - begin;
    for (size_t at = offset >> cell_bits; at <= (offset + count - 1) >> cell_bits; ++at) {
      visit(cells[at]);
    }
  }

  uintptr_t begin;
  size_t bytes;
  int cell_bits;
  std::unique_ptr<Cell[], Free> cells;  // none for an input
  const void* site = nullptr;           // of a shared variable
  std::unique_ptr<void, Free> storage;  // likewise
};

std::vector<Region> regions;  // newest first, since those are the most used
size_t dynamic_shared_bytes;
size_t shared_limit;

Region* find(const void* address, size_t bytes) {
  for (Region& region : regions) {
    if (region.holds(reinterpret_cast<uintptr_t>(address), bytes)) {
      return &region;
    }
  }
  return nullptr;
}

void check_cell(Cell& cell, Access access, bool shared) {
  // Each block has shared memory of its own.
  if (shared && std::max(cell.writes.moments[0].epoch, cell.reads.moments[0].epoch) < clock.block_began) {
    cell = {};
  }
  Moment now = clock.now;
  now.atomic = access == Access::kAtomic;
  if (cell.writes.race_with(now) || (access != Access::kRead && cell.reads.race_with(now))) {
    fail(shared ? "race on shared memory" : "race on global memory");
  }
  if (access != Access::kWrite && cell.writes.moments[0].epoch == 0) {
    fail(shared ? "read of uninitialised shared memory" : "read of uninitialised global memory");
  }
  (access == Access::kRead ? cell.reads : cell.writes).add(now);
}

}  // namespace

int64_t global_bytes_read = 0;

void check_access(const void* address, size_t bytes, Access access) {
  if (SIMT_SANITIZED || !clock.running || is_private(address)) {
    return;
  }
  const Region* region = find(address, bytes);
  if (!region) {
    fail(access == Access::kRead ? "read out of bounds" : "write out of bounds");
  }
  if (access == Access::kRead && !region->site) {
    global_bytes_read += bytes;
  }
  if (region->cells) {
    region->for_each_cell(address, bytes, [&](Cell& cell) { check_cell(cell, access, region->site); });
  } else if (access != Access::kRead) {
    fail("write to an input");
  }
}

void check_atomic(const void* address, size_t bytes) { check_access(address, bytes, Access::kAtomic); }

bool is_shared(const void* address) {
  const Region* region = find(address, 1);
  return region && region->site;
}

void invalidate(const void* address, size_t bytes) {
  find(address, bytes)->for_each_cell(address, bytes, [](Cell& cell) { cell = {}; });
}

void* shared_memory(const void* site, size_t bytes) {
  size_t total = bytes;
  for (const Region& region : regions) {
    if (region.site == site) {
      return region.storage.get();
    }
    if (region.site) {
      total += region.bytes;
    }
  }
  if (total > shared_limit) {
    fail("too much shared memory");
  }
  void* memory = std::malloc(bytes);
  Region& region = *regions.emplace(regions.begin(), memory, bytes, sizeof(uint16_t), true);
  region.site = site;
  region.storage.reset(memory);
  return memory;
}

void* dynamic_shared_memory() {
  if (dynamic_shared_bytes == 0) {
    fail("the launch asked for no dynamic shared memory");
  }
  return shared_memory(&dynamic_shared_bytes, dynamic_shared_bytes);
}

void reset_shared(size_t dynamic_bytes, size_t limit) {
  dynamic_shared_bytes = dynamic_bytes;
  shared_limit = limit;
  std::erase_if(regions, [](const Region& region) { return region.site; });
}

void add_tensor(const void* address, size_t bytes, size_t element_bytes, Role role) {
  if (bytes == 0) {
    return;
  }
  const bool writable = role != Role::kInput;
  // Inputs may overlap each other. Any other overlap means that the older tensor was freed.
  const auto begin = reinterpret_cast<uintptr_t>(address);
  std::erase_if(regions, [&](const Region& old) {
    return (writable || old.cells) && old.begin < begin + bytes && begin < old.begin + old.bytes;
  });
  if (role == Role::kOutput) {
    std::memset(const_cast<void*>(address), kPoison, bytes);
  }
  regions.emplace(regions.begin(), address, bytes, element_bytes, writable);
  if (role == Role::kUpdated) {
    host_writes(address, bytes);
  }
}

void forget_tensors() { regions.clear(); }

bool host_writes(const void* address, size_t bytes) {
  const Region* region = find(address, bytes);
  if (!region || !region->cells) {
    return false;
  }
  const Moment now = {++clock.now.epoch};
  region->for_each_cell(address, bytes, [&](Cell& cell) { cell = {.writes = {{now}}}; });
  return true;
}

bool host_reads(const void* address, size_t bytes) {
  const Region* region = find(address, bytes);
  bool initialised = region;
  if (!SIMT_SANITIZED && region && region->cells) {
    region->for_each_cell(address, bytes,
                          [&](Cell& cell) { initialised &= cell.writes.moments[0].epoch > 0; });
  }
  return initialised;
}

}  // namespace simt
