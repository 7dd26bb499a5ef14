// Sorts voxel sites, and numbers the distinct ones.
#pragma once

#include "../runtime/sort.cuh"
#include "site.h"

namespace pk::gpu {

// As batch ids, these mark rows that have no site, and rows whose site would not fit int32.
inline constexpr int32_t kNoSite = -1;
inline constexpr int32_t kBeyondRange = -2;

struct Survey {
  SiteBox box;
  int32_t first_beyond_range = INT32_MAX;
};

// Syncs. Unless the sites are `marked` as above, a negative batch id counts like any other.
Survey survey_sites(const Device& device, Ptr<const Site> sites, int64_t count, bool marked);

// The same, but it leaves the survey on the device, and does not sync.
View<Survey> start_survey(const Device& device, Ptr<const Site> sites, int64_t count, bool marked);

// The rows in (batch, x, y, z) order, for any box. Rows with no site come first; equal sites keep their
// order.
struct SiteOrder {
  SiteOrder(const Device& device, Ptr<const Site> sites, int64_t count, const SiteBox& box);

  View<const int64_t> rows;
  View<const int64_t> distinct_so_far;  // at each rank, its own site included
};

// Whether the site at `rank` is the first of its kind.
PK_DEVICE bool starts_run(const int64_t* distinct_so_far, int64_t rank) {
  return distinct_so_far[rank] > (rank > 0 ? distinct_so_far[rank - 1] : 0);
}

}  // namespace pk::gpu
