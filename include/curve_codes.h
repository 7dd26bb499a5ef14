// Where a cell of a 3-D grid lies along a space-filling curve. Within each level, x is the highest bit.
#pragma once

#include <cstdint>

#include "host_device.h"

namespace pk {

inline constexpr int kMaxCurveLevels = 21;  // three bits each, in a non-negative int64

PK_HOST_DEVICE inline uint64_t morton_code(const uint32_t (&cell)[3]) {
  uint64_t code = 0;
  for (int axis = 0; axis < 3; ++axis) {
    uint64_t spread = cell[axis];
    spread = (spread | spread << 32) & 0x001f00000000ffff;
    spread = (spread | spread << 16) & 0x001f0000ff0000ff;
    spread = (spread | spread << 8) & 0x100f00f00f00f00f;
    spread = (spread | spread << 4) & 0x10c30c30c30c30c3;
    spread = (spread | spread << 2) & 0x1249249249249249;
    code = code << 1 | spread;
  }
  return code;
}

// Skilling's transform ("Programming the Hilbert curve", 2004), which overwrites `cell`.
PK_HOST_DEVICE inline uint64_t hilbert_code(uint32_t (&cell)[3], int levels) {
  for (uint32_t bit = 1u << (levels - 1); bit > 1; bit >>= 1) {
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t reflect = (cell[axis] & bit) != 0 ? bit - 1 : 0;
      const uint32_t exchange = (cell[0] ^ cell[axis]) & (bit - 1) & ~reflect;
      cell[0] ^= reflect | exchange;
      cell[axis] ^= exchange;
    }
  }
  uint64_t code = morton_code(cell);
  for (int shift = 1; shift < 64; shift *= 2) {
    code ^= code >> shift;  // undoes the Gray code
  }
  return code;
}

struct GridCurve {
  bool hilbert;
  int levels;

  PK_HOST_DEVICE bool holds(const int64_t* cell) const {
    return (cell[0] | cell[1] | cell[2]) >> levels == 0;
  }

  PK_HOST_DEVICE int64_t code(const int64_t* cell) const {
    uint32_t narrow[3] = {uint32_t(cell[0]), uint32_t(cell[1]), uint32_t(cell[2])};
    return hilbert ? hilbert_code(narrow, levels) : morton_code(narrow);
  }
};

}  // namespace pk
