// Boxes as kernels read them: each one's sine and cosine are taken once, and its bounds lie apart from the
// rest, since most pairs need no more than those 16 bytes.
#pragma once

#include "../runtime/device.cuh"
#include "box.h"

namespace pk::gpu {

struct BoxTable {
  Ptr<const Box> boxes;
  Ptr<const Bounds> bounds;
};

// Owns a table's memory.
struct PreparedBoxes {
  template <class T>
  PreparedBoxes(const Device& device, const View<const T>& rows, double margin = 0);

  BoxTable table() const { return {boxes, bounds}; }

  View<Box> boxes;
  View<Bounds> bounds;
};

}  // namespace pk::gpu
