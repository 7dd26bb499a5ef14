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

// Returns how many sites these rows reach.
int64_t list_reached(const ReachArgs& args, int64_t begin, int64_t end, Site* reached) {
  const Reach reach = args.reach;
  const Site* sites = args.sites.cpu_data();
  const int32_t* offsets = args.offsets.cpu_data();
  int64_t count = 0;
  bool overflow = false;
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t tap = 0; tap < args.taps; ++tap) {
      count += reach.apply(sites[row], offsets + 3 * tap, reached[count], overflow);
    }
  }
  if (overflow) {
    args.fail_overflow();
  }
  return count;
}

Tensor reach_sites(Tensor coords, Tensor offsets, std::vector<int64_t> up, std::vector<int64_t> down,
                   bool exact, Corners /*box*/) {
  const ReachArgs args(coords, offsets, up, down, exact);
  const Buffer<Site> reached(args.rows * args.taps);
  // Each task lists its sites at the start of its own stretch, and the lists are then closed up.
  const int64_t grain = grain_for(4 * args.taps);
  std::vector<int64_t> found(ceil_divide(args.rows, grain));
  parallel_ranges(args.rows, grain, [&](int64_t begin, int64_t end) {
    found[begin / grain] = list_reached(args, begin, end, &reached[begin * args.taps]);
  });
  int64_t count = 0;
  for (size_t task = 0; task < found.size(); ++task) {
    if (const int64_t first = task * grain * args.taps; first != count) {
      std::copy(&reached[first], &reached[first + found[task]], &reached[count]);
    }
    count += found[task];
  }
  const SiteBox box = bounding_box(reached.get(), count);
  box.validate(args.op);

  const SiteOrder order(reached.get(), count, box);
  const std::vector<SiteOrder::Part> parts = order.split();
  const auto distinct = output_sites(args, parts.back().distinct_before);
  Site* sites = writable(distinct);
  parallel_tasks(parts.size() - 1, [&](int64_t index) {
    int64_t at = parts[index].distinct_before - 1;
    for (int64_t rank = parts[index].rank; rank < parts[index + 1].rank; ++rank) {
      at += !order.repeats_previous(rank);
      sites[at] = order.site(rank);
    }
  });
  return distinct.tensor();
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(site_box);
  PK_CPU_OP(sort_sites);
  PK_CPU_OP(reach_sites);
}
