#include "../runtime/warp.cuh"
#include "site_order.cuh"

namespace pk::gpu {
namespace {

constexpr int kSitesPerThread = 8;  // so that few warps meet at the survey's atomics

__global__ void start_survey_kernel(Ptr<Survey> survey, Survey empty) {
  if (thread_number() == 0) {
    survey[0] = empty;
  }
}

__global__ void survey_kernel(Ptr<const Site> sites, int64_t count, bool marked, Ptr<Survey> survey) {
  SiteBox box;
  for (int64_t row = thread_number(); row < count; row += int64_t{gridDim.x} * blockDim.x) {
    const Site site = sites[row];
    if (!marked || site.at[0] >= 0) {
      box.include(site);
    } else if (site.at[0] == kBeyondRange) {
      atomicMin(&survey->first_beyond_range, static_cast<int32_t>(row));
    }
  }
#pragma unroll
  for (int column = 0; column < 4; ++column) {
    const int32_t lo = warp_reduce(box.lo.at[column], [](int32_t a, int32_t b) { return min(a, b); });
    const int32_t hi = warp_reduce(box.hi.at[column], [](int32_t a, int32_t b) { return max(a, b); });
    if (lane() > 0) {
      continue;
    }
    atomicMin(&survey->box.lo.at[column], lo);
    atomicMax(&survey->box.hi.at[column], hi);
  }
}

// Numbers the cells that some of a box's columns span.
struct Packing {
  Site lo;
  uint64_t weights[4];  // unsigned, since a site outside the box may wrap
};

template <class Key>
__global__ void site_key_kernel(Ptr<const Site> sites, Ptr<const int64_t> order, int64_t count,
                                Packing packing, Ptr<Key> keys) {
  const int64_t rank = thread_number();
  if (rank >= count) {
    return;
  }
  const Site site = sites[order ? order[rank] : rank];
  uint64_t key = UINT64_MAX;
  if (site.at[0] >= 0) {
    key = 0;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      key += (int64_t{site.at[c]} - packing.lo.at[c]) * packing.weights[c];
    }
  }
  keys[rank] = static_cast<Key>(key);
}

__global__ void compose_kernel(Ptr<const int64_t> first, Ptr<const int64_t> second, int64_t count,
                               Ptr<int64_t> both) {
  const int64_t rank = thread_number();
  if (rank < count) {
    both[rank] = first[second[rank]];
  }
}

__global__ void run_start_kernel(Ptr<const Site> sites, Ptr<const int64_t> order, int64_t count,
                                 Ptr<int32_t> starts) {
  const int64_t rank = thread_number();
  if (rank >= count) {
    return;
  }
  const Site site = sites[order[rank]];
  starts[rank] = site.at[0] >= 0 && (rank == 0 || !(site == sites[order[rank - 1]]));
}

template <class Key>
View<const int64_t> sort_again(const Device& device, Ptr<const Site> sites, int64_t count,
                               const Packing& packing, const View<const int64_t>& order) {
  const auto keys = device.call.output<Key>({count});
  device.launch_threads(site_key_kernel<Key>, count, sites, order, count, packing, keys);
  const auto moves = sort<Key>(device, keys.tensor()).origins;
  if (!order) {
    return moves;
  }
  const auto both = device.call.output<int64_t>({count});
  device.launch_threads(compose_kernel, count, order, moves, count, both);
  return View<const int64_t>(both.tensor());
}

}  // namespace

View<Survey> start_survey(const Device& device, Ptr<const Site> sites, int64_t count, bool marked) {
  const auto survey = device.scratch<Survey>(1);
  device.launch(start_survey_kernel, 1, kWarpSize, survey, {});
  device.launch_threads(survey_kernel, ceil_divide(count, kSitesPerThread), sites, count, marked, survey);
  return survey;
}

Survey survey_sites(const Device& device, Ptr<const Site> sites, int64_t count, bool marked) {
  return count > 0 ? device.read(start_survey(device, sites, count, marked)) : Survey{};
}

// A key holds as many columns as fit: nearly always all four, and often in 32 bits, which sort twice as fast.
// Wider boxes take one stable sort per group of columns, last group first.
SiteOrder::SiteOrder(const Device& device, Ptr<const Site> sites, int64_t count, const SiteBox& box) {
  for (int column = 3; column >= 0;) {
    Packing packing = {box.lo, {}};
    int64_t cells = 1;
    for (; column >= 0 && cells <= INT64_MAX / max<int64_t>(1, box.extent(column)); --column) {
      packing.weights[column] = cells;
      cells *= box.extent(column);
    }
    const auto sort_by_key = cells <= INT32_MAX ? sort_again<int32_t> : sort_again<int64_t>;
    rows = sort_by_key(device, sites, count, packing, rows);
  }
  const auto starts = device.call.output<int32_t>({count});
  device.launch_threads(run_start_kernel, count, sites, rows, count, starts);
  distinct_so_far = running_sums(device, starts.tensor());
}

}  // namespace pk::gpu
