// Orders each cloud along a Hilbert curve, so that neighbours in memory are neighbours in space.
#pragma once

#include "../runtime/batch.cuh"
#include "spatial.cuh"

namespace pk::gpu {

// Points are placed by their first three axes, and each cloud keeps its range of rows. The order affects only
// speed: results never depend on it.
template <class T>
View<Point<T>> sort_along_curve(const Device& device, Ptr<const T> xyz, int dims, const RaggedBatch& clouds);

}  // namespace pk::gpu
