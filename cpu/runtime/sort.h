// A stable radix sort of packed keys.
#pragma once

#include <bit>
#include <cstdint>

namespace pk {

inline int bit_width(uint64_t value) { return static_cast<int>(std::bit_width(value)); }

// Sorts by bits `low` to `high`; the bits below ride along, and those above must be zero.
// Returns whichever of `keys` and `spare` ends up holding the result.
uint64_t* radix_sort(uint64_t* keys, uint64_t* spare, int64_t count, int low, int high);

}  // namespace pk
