// The search for the nearest points in many dimensions, such as a network's features.
#pragma once

#include "query.cuh"

namespace pk::gpu {

// Fills the slots of a search that ranks the nearest first, and has no `offsets`.
template <class T>
void search_in_tiles(const Device& device, const Search<T>& search);

}  // namespace pk::gpu
