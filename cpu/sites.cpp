// Sorts a coordinate set, and derives the output sites of strided and expanding convolutions.
#include "args/sites.h"

#include "runtime/isa.h"
#include "runtime/parallel.h"
#include "sparse/site_order.h"

PK_ISA_BEGIN
namespace {

// The lowest value of each column, and then the highest.
Tensor site_box(Tensor coords) {
  const Call call("SparseTensor", coords);
  const auto sites = input_sites(call, "coords", coords);
  const View<SiteBox> box(call.allocate({sizeof(SiteBox) / sizeof(int32_t)}, ScalarType::Int));
  *box.cpu_data() = bounding_box(sites.cpu_data(), sites.size(0));
  return box.tensor();
}

// The sorted sites, the row that each came from, and how many repeat an earlier one. A known box would only
// spare a GPU its sync, so here and below it goes unread.
std::tuple<Tensor, Tensor, Tensor> sort_sites(Tensor coords, Corners /*box*/) {
  const Call call("SparseTensor", coords);
  const auto sites = input_sites(call, "coords", coords);
  const int64_t count = sites.size(0);
  const SiteBox box = bounding_box(sites.cpu_data(), count);
  box.validate(call.op);
  const SiteOrder order(sites.cpu_data(), count, box);

  const auto sorted = output_sites(call, count);
  const auto rows = call.output<int32_t>({count});
  const auto duplicates = call.output<int64_t>({});
  Site* to = writable(sorted);
  int32_t* row = writable(rows);
  parallel_ranges(count, grain_for(2), [&](int64_t begin, int64_t end) {
    for (int64_t rank = begin; rank < end; ++rank) {
      to[rank] = order.site(rank);
      row[rank] = order.row(rank);
    }
  });
  *duplicates.cpu_data() = count - order.count_distinct();
  return {sorted.tensor(), rows.tensor(), duplicates.tensor()};
}

Tensor reach_sites(Tensor coords, Tensor offsets, std::vector<int64_t> up, std::vector<int64_t> down,
                   bool exact, Corners /*box*/) {
  const ReachArgs args(coords, offsets, up, down, exact);
  const Buffer<Site> reached(args.rows * args.taps);
  const Reach reach = args.reach;
  int64_t count = 0;
  bool overflow = false;
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int64_t tap = 0; tap < args.taps; ++tap) {
      count += reach.apply(args.sites.cpu_data()[row], args.offsets.cpu_data() + 3 * tap, reached[count],
                           overflow);
    }
  }
  if (overflow) {
    args.fail_overflow();
  }
  const SiteBox box = bounding_box(reached.get(), count);
  box.validate(args.op);

  const SiteOrder order(reached.get(), count, box);
  const auto distinct = output_sites(args, order.count_distinct());
  Site* sites = writable(distinct);
  int64_t at = -1;
  for (int64_t rank = 0; rank < count; ++rank) {
    at += !order.repeats_previous(rank);
    sites[at] = order.site(rank);
  }
  return distinct.tensor();
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(site_box);
  PK_CPU_OP(sort_sites);
  PK_CPU_OP(reach_sites);
}
