// Sorts a coordinate set, and derives the output sites of strided and expanding convolutions.
#include "args/sites.h"
#include "sparse/site_order.cuh"

namespace pk::gpu {
namespace {

// The lowest value of each column, and then the highest.
Tensor site_box(Tensor coords) {
  static_assert(offsetof(Survey, box) == 0);
  const Call call("SparseTensor", coords);
  const auto sites = input_sites(call, "coords", coords);
  Tensor survey = start_survey(Device(call), sites, sites.size(0), /*marked=*/false).tensor();
  Tensor words = torch::stable::flatten(survey);
  return torch::stable::narrow(words, 0, 0, sizeof(SiteBox) / sizeof(int32_t));
}

__global__ void list_sorted_kernel(Ptr<const Site> sites, Ptr<const int64_t> order,
                                   Ptr<const int64_t> distinct_so_far, int64_t count, Ptr<Site> sorted,
                                   Ptr<int32_t> rows, Ptr<int64_t> duplicates) {
  const int64_t rank = thread_number();
  if (rank == 0) {
    duplicates[0] = count > 0 ? count - distinct_so_far[count - 1] : 0;
  }
  if (rank < count) {
    const int32_t row = order[rank];
    rows[rank] = row;
    sorted[rank] = sites[row];
  }
}

// The sorted sites, the row that each came from, and how many repeat an earlier one.
std::tuple<Tensor, Tensor, Tensor> sort_sites(Tensor coords, Corners corners) {
  const Call call("SparseTensor", coords);
  const auto sites = input_sites(call, "coords", coords);
  const Device device(call);
  const int64_t count = sites.size(0);
  const auto known = input_box(call.op, corners);
  const SiteBox box = known ? *known : survey_sites(device, sites, count, /*marked=*/false).box;
  box.validate(call.op);
  const SiteOrder order(device, sites, count, box);

  const auto sorted = output_sites(call, count);
  const auto rows = call.output<int32_t>({count});
  const auto duplicates = call.output<int64_t>({});
  device.launch_threads(list_sorted_kernel, max<int64_t>(1, count), sites, order.rows, order.distinct_so_far,
                        count, sorted, rows, duplicates);
  return {sorted.tensor(), rows.tensor(), duplicates.tensor()};
}

__global__ void reach_kernel(Ptr<const Site> sites, Ptr<const int32_t> offsets, int64_t count, int64_t taps,
                             Reach reach, Ptr<Site> reached) {
  const int64_t at = thread_number();
  if (at >= count) {
    return;
  }
  Site site;
  bool overflow = false;
  const bool exists = reach.apply(sites[at / taps], offsets + at % taps * 3, site, overflow);
  PK_DEVICE_REQUIRE(site.at[0] >= 0, "coords must have batch ids of at least 0");
  if (overflow || !exists) {
    site.at[0] = overflow ? kBeyondRange : kNoSite;
  }
  reached[at] = site;
}

__global__ void list_distinct_kernel(Ptr<const Site> sites, Ptr<const int64_t> order,
                                     Ptr<const int64_t> distinct_so_far, int64_t count, Ptr<Site> distinct) {
  const int64_t rank = thread_number();
  if (rank < count && starts_run(distinct_so_far, rank)) {
    distinct[distinct_so_far[rank] - 1] = sites[order[rank]];
  }
}

// `corners`, if given, are those of the output.
Tensor reach_sites(Tensor coords, Tensor offsets, std::vector<int64_t> up, std::vector<int64_t> down,
                   bool exact, Corners corners) {
  const ReachArgs args(coords, offsets, up, down, exact);
  const Device device(args);
  const int64_t count = args.rows * args.taps;
  const auto reached = output_sites(args, count);
  device.launch_threads(reach_kernel, count, args.sites, args.offsets, count, args.taps, args.reach, reached);
  const auto known = input_box(args.op, corners);
  const Survey survey = known ? Survey{*known} : survey_sites(device, reached, count, /*marked=*/true);
  if (survey.first_beyond_range < count) {
    args.fail_overflow();
  }
  survey.box.validate(args.op);

  const SiteOrder order(device, reached, count, survey.box);
  const auto distinct = output_sites(args, read_total(device, order.distinct_so_far));
  device.launch_threads(list_distinct_kernel, count, reached, order.rows, order.distinct_so_far, count,
                        distinct);
  return distinct.tensor();
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(site_box);
  PK_CUDA_OP(sort_sites);
  PK_CUDA_OP(reach_sites);
}
