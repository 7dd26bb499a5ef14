// kNN, ball query and radius search.
//
// Centres are searched in packets, one per lane. In three to eight dimensions they are put in a spatial
// order, and walk a tree together. Otherwise a matrix product filters the points, and a few centres meet
// every point. Lowest-index ball queries on small 3-D clouds turn this around, and scan the points a vector
// at a time until the slots are full.
#include "args/search.h"

#include <atomic>

#include "runtime/batch.h"
#include "spatial/all_pairs.h"
#include "spatial/collectors.h"
#include "spatial/wide_tree.h"

PK_ISA_BEGIN
namespace {

constexpr int kPacketsPerTask = 32;
constexpr int kPacketsWorthATree = 6;    // building costs about this many passes over the points
constexpr int kMaxScannedVectors = 256;  // a longer scan loses to the tree
constexpr int kScanStep = 64;            // points between looks at the slots

// A radius search that lists more hits than this stops, and counts them all before it tries again.
constexpr int64_t kHitsOnTrust = 1 << 26;
constexpr size_t kShortList = 64;  // lists up to this long are left out of the shared, atomic total

using RowList = std::vector<int32_t>;

// What the threads of a radius search share.
struct Lists {
  Lists(int64_t centres, int64_t allowed) : rows(centres), allowed(allowed) {}

  std::vector<RowList> rows;
  int64_t allowed;
  std::atomic<int64_t> hits = 0;
  std::atomic<int64_t> counted_centres = 0;
};

// One cloud's points, centres and results: slots, or for a radius search a list per centre.
template <class T>
struct CloudSearch {
  const SearchRule& rule;
  T radius2;
  int64_t dims;
  const T* x;
  int64_t support;
  int64_t first_row;
  const T* y;
  int64_t centres;
  int64_t* idx;
  T* dist2;
  Lists* lists;
  int64_t first_centre;

  const T* point(int64_t id) const { return x + id * dims; }
  const T* centre(int64_t id) const { return y + id * dims; }
  int64_t usable_slots() const { return std::min(rule.slots, support); }
  bool on_itself() const { return x == y && support == centres; }
  bool has_many_centres() const { return centres > kPacketsWorthATree * kLanes<T>; }
  bool wants_scan() const {
    return dims == 3 && (!has_many_centres() || support <= kMaxScannedVectors * kLanes<T>);
  }
};

// Fills one centre's slots.
template <class T>
class RowWriter {
 public:
  PK_INLINE RowWriter(const CloudSearch<T>& cloud, int64_t centre)
      : x_(cloud.x),
        centre_(cloud.centre(centre)),
        dims_(cloud.dims),
        first_row_(cloud.first_row),
        slots_(cloud.rule.slots),
        repeat_first_(cloud.rule.repeat_first),
        idx_(cloud.idx + centre * slots_),
        dist2_(cloud.dist2 + centre * slots_) {}

  PK_INLINE bool full() const { return used_ == slots_; }

  PK_INLINE void operator()(int64_t id, T dist2) {
    idx_[used_] = first_row_ + id;
    dist2_[used_] = dist2;
    ++used_;
  }

  PK_INLINE void operator()(int64_t id) {
    const T* point = x_ + dims_ * id;
    (*this)(id, dims_ == 3 ? squared_distance(point, centre_) : squared_distance(point, centre_, dims_));
  }

  PK_INLINE void pad() {
    std::fill(idx_ + used_, idx_ + slots_, repeat_first_ && used_ > 0 ? idx_[0] : -1);
    std::fill(dist2_ + used_, dist2_ + slots_, T{-1});
  }

 private:
  const T* x_;
  const T* centre_;
  int64_t dims_;
  int64_t first_row_;
  int64_t slots_;
  int64_t used_ = 0;
  bool repeat_first_;
  int64_t* idx_;
  T* dist2_;
};

// Fills one centre's list, which is never full.
template <class T>
class ListWriter {
 public:
  PK_INLINE ListWriter(const CloudSearch<T>& cloud, int64_t centre)
      : first_row_(cloud.first_row), all_(*cloud.lists), list_(all_.rows[cloud.first_centre + centre]) {}

  PK_INLINE bool full() const { return false; }
  PK_INLINE void operator()(int64_t id, T /*dist2*/ = 0) { list_.push_back(first_row_ + id); }

  PK_INLINE void pad() {
    if (list_.size() <= kShortList) {
      return;
    }
    const int64_t before = all_.hits.fetch_add(list_.size());
    if (before > all_.allowed) {
      throw std::bad_alloc();
    }
  }

 private:
  int64_t first_row_;
  Lists& all_;
  RowList& list_;
};

// Adds the size of one centre's ball to the total. Past the limit it gives up, and estimates the rest.
template <class T>
class SizeWriter {
 public:
  SizeWriter(const CloudSearch<T>& cloud, int64_t /*centre*/) : all_(*cloud.lists) {}

  void operator()(int64_t size) {
    const int64_t hits = all_.hits.fetch_add(size) + size;
    const int64_t counted = all_.counted_centres.fetch_add(1) + 1;
    if (hits > kMaxPairs) {
      require_hits(std::max<int64_t>(hits, hits / counted * all_.rows.size()));
    }
  }

  void pad() {}

 private:
  Lists& all_;
};

// Runs `search(first, collector)` on each packet of `count` centres, whose ids `centre_id` gives.
template <class Collector, template <class> class Writer, class T, class CentreId, class Search>
void for_each_packet(const CloudSearch<T>& cloud, int64_t count, int64_t packets_per_task,
                     const CentreId& centre_id, const Search& search) {
  parallel_ranges(count, packets_per_task * kLanes<T>, [&](int64_t begin, int64_t end) {
    Collector collector(cloud.usable_slots(), cloud.radius2);
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      collector.reset();
      search(first, collector);
      collector.finish();
      const int lanes = min<int64_t>(kLanes<T>, end - first);
      PK_NO_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        Writer<T> row(cloud, centre_id(first + lane));
        collector.drain(lane, row);
        row.pad();
      }
    }
  });
}

template <class Collector, template <class> class Writer, class T>
void search_tree(const CloudSearch<T>& cloud) {
  const KdTree<T> tree(cloud.x, cloud.support);
  const bool on_itself = cloud.on_itself();
  Curve<T> own_curve(cloud.y, on_itself ? 0 : cloud.centres);
  own_curve.sort(2 * kLanes<T>);
  const Curve<T>& curve = on_itself ? tree.curve() : own_curve;
  const Point<T>* centres = curve.points();

  const auto centre_id = [=](int64_t at) { return centres[at].id; };
  for_each_packet<Collector, Writer>(
      cloud, curve.size(), kPacketsPerTask, centre_id, [&](int64_t first, Collector& collector) {
        T planes[3][kLanes<T>];
        for (int lane = 0; lane < kLanes<T>; ++lane) {  // spare lanes repeat the last centre
          for (int axis = 0; axis < 3; ++axis) {
            planes[axis][lane] = centres[min(first + lane, curve.size() - 1)].at[axis];
          }
        }
        traverse(tree, tree.nodes()[0], Points<T>::load(planes[0], kLanes<T>), collector);
      });
}

template <class Collector, template <class> class Writer, class T>
void search_wide_tree(const CloudSearch<T>& cloud) {
  const WideTree<T> tree(cloud.x, cloud.support, cloud.dims);
  const KdOrder<T> own_order(cloud.y, cloud.on_itself() ? 0 : cloud.centres, cloud.dims, kLanes<T>);
  const KdOrder<T>& order = cloud.on_itself() ? tree.order() : own_order;

  const auto centre_id = [&](int64_t at) { return order.id(at); };
  const auto search = [&](int64_t first, Collector& collector) {
    typename WideTree<T>::Packet packet = {};
    PK_NO_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const T* centre = order.point(min(first + lane, order.size() - 1));
      for (int64_t axis = 0; axis < cloud.dims; ++axis) {
        packet.along[axis][lane] = centre[axis];
      }
    }
    traverse(tree, tree.nodes()[0], packet, collector);
  };
  for_each_packet<Collector, Writer>(cloud, order.size(), kPacketsPerTask, centre_id, search);
}

template <class Collector, template <class> class Writer, class T>
void search_all_pairs(const CloudSearch<T>& cloud) {
  const int64_t dims = cloud.dims;
  const std::vector<int32_t> points = finite_rows(cloud.x, cloud.support, dims);
  const std::vector<int32_t> centres = finite_rows(cloud.y, cloud.centres, dims);
  std::optional<ProductFilter<T>> filter;
  if (cloud.has_many_centres()) {
    filter.emplace(cloud.x, dims, points);
  }

  const auto centre_id = [&](int64_t at) { return centres[min<int64_t>(at, centres.size() - 1)]; };
  const auto search = [&](int64_t first, Collector& collector) {
    const Buffer<T> planes(dims * kLanes<T>);
    PK_NO_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const T* centre = cloud.centre(centre_id(first + lane));
      for (int64_t axis = 0; axis < dims; ++axis) {
        planes[axis * kLanes<T> + lane] = centre[axis];
      }
    }
    ExactRanking ranking(cloud.x, dims, planes.get(), collector);
    if (filter) {
      filter->search(planes.get(), collector, [&](int32_t id) { ranking.add(id); });
    } else {
      for (const int32_t id : points) {
        ranking.add(id);
      }
    }
    ranking.flush();
  };
  for_each_packet<Collector, Writer>(cloud, centres.size(), grain_for(points.size() * dims), centre_id,
                                     search);
}

template <class Collector, template <class> class Writer = RowWriter, class T>
void search_in_packets(const CloudSearch<T>& cloud) {
  if (!cloud.has_many_centres() || cloud.dims < 3 || cloud.dims > kMaxTreeDims) {
    search_all_pairs<Collector, Writer>(cloud);
  } else if (cloud.dims == 3) {
    search_tree<Collector, Writer>(cloud);
  } else {
    search_wide_tree<Collector, Writer>(cloud);
  }
}

template <template <class> class Writer = RowWriter, class T>
void scan_in_index_order(const CloudSearch<T>& cloud) {
  const int64_t pitch = round_up(cloud.support, kScanStep);
  const Buffer<T> planes(3 * pitch);
  for (int64_t id = 0; id < pitch; ++id) {  // NaN is in no ball, not even an infinite one
    const bool usable = id < cloud.support && is_finite(cloud.point(id));
    for (int axis = 0; axis < 3; ++axis) {
      planes[axis * pitch + id] = usable ? cloud.point(id)[axis] : std::numeric_limits<T>::quiet_NaN();
    }
  }
  parallel_ranges(cloud.centres, grain_for(pitch / kLanes<T>), [&](int64_t begin, int64_t end) {
    const Vec<T> radius2 = splat(cloud.radius2);
    for (int64_t id = begin; id < end; ++id) {
      if (!is_finite(cloud.centre(id))) {
        continue;
      }
      const auto centre = Points<T>::splat(cloud.centre(id));
      Writer<T> row(cloud, id);
      for (int64_t base = 0; base < pitch && !row.full(); base += kScanStep) {
        T dist2[kScanStep];
        uint64_t hits = 0;
        PK_UNROLL
        for (int at = 0; at < kScanStep; at += kLanes<T>) {
          const Vec<T> distances = centre.distance_to(Points<T>::load(&planes[base + at], pitch));
          store(dist2 + at, distances);
          hits |= uint64_t{bits(distances <= radius2)} << at;
        }
        for (; hits && !row.full(); hits &= hits - 1) {
          row(base + std::countr_zero(hits), dist2[std::countr_zero(hits)]);
        }
      }
      row.pad();
    }
  });
}

template <class T>
void fill_slots(const CloudSearch<T>& cloud) {
  const bool nothing_to_find = cloud.usable_slots() == 0;
  parallel_ranges(cloud.centres, grain_for(cloud.dims), [&](int64_t begin, int64_t end) {
    for (int64_t id = begin; id < end; ++id) {
      if (nothing_to_find || !is_finite(cloud.centre(id), cloud.dims)) {
        RowWriter<T>(cloud, id).pad();
      }
    }
  });
  if (nothing_to_find) {
    return;
  }

  const bool fits_list = cloud.usable_slots() <= kMaxListSlots;
  if (cloud.rule.nearest_first) {
    if (cloud.usable_slots() == 1) {
      search_in_packets<Nearest<T>>(cloud);
    } else if (fits_list) {
      search_in_packets<NearestList<T>>(cloud);
    } else {
      search_in_packets<Selection<T, true>>(cloud);
    }
  } else if (cloud.wants_scan()) {
    scan_in_index_order(cloud);
  } else if (fits_list) {
    search_in_packets<LowestList<T>>(cloud);
  } else {
    search_in_packets<Selection<T, false>>(cloud);
  }
}

template <class T>
void fill_lists(const CloudSearch<T>& cloud) {
  if (cloud.wants_scan()) {
    scan_in_index_order<ListWriter>(cloud);
  } else {
    search_in_packets<WholeBall<T>, ListWriter>(cloud);
  }
}

template <class T>
void count_hits(const CloudSearch<T>& cloud) {
  if (cloud.support > 0) {
    search_in_packets<BallSize<T>, SizeWriter>(cloud);
  }
}

template <class T>
std::vector<CloudSearch<T>> match_clouds(const SearchArgs<T>& args, Lists* lists = nullptr) {
  int64_t* idx = writable(args.idx);
  T* dist2 = writable(args.dist2);
  std::vector<CloudSearch<T>> clouds;
  const auto add = [&](const CloudRows& x, const CloudRows& y) {
    clouds.push_back({.rule = args.rule,
                      .radius2 = args.radius2,
                      .dims = args.dims,
                      .x = args.x.cpu_data() + x.begin * args.dims,
                      .support = x.end - x.begin,
                      .first_row = args.dense ? 0 : x.begin,
                      .y = args.y.cpu_data() + y.begin * args.dims,
                      .centres = y.end - y.begin,
                      .idx = idx + y.begin * args.rule.slots,
                      .dist2 = dist2 + y.begin * args.rule.slots,
                      .lists = lists,
                      .first_centre = y.begin});
  };
  if (args.dense) {
    for (int64_t id = 0; id < args.clouds; ++id) {
      add({id, id * args.support, (id + 1) * args.support}, {id, id * args.centres, (id + 1) * args.centres});
    }
    return clouds;
  }
  const auto supports = split_batch(args.op, "batch_x", args.batch_x.cpu_data(), args.support);
  const auto queries = split_batch(args.op, "batch_y", args.batch_y.cpu_data(), args.centres);
  args.require_batch_id(supports.empty() ? 0 : supports.back().id);
  args.require_batch_id(queries.empty() ? 0 : queries.back().id);
  auto support = supports.begin();
  for (const CloudRows& query : queries) {
    while (support != supports.end() && support->id < query.id) {
      ++support;
    }
    add(support != supports.end() && support->id == query.id ? *support : CloudRows{}, query);
  }
  return clouds;
}

// A cloud too large to balance against the others gets every thread; the rest get one each.
template <class T>
void for_each_cloud(const std::vector<CloudSearch<T>>& clouds, int64_t centres,
                    void (*search)(const CloudSearch<T>&)) {
  const int64_t fair_share = centres / (2 * available_threads());
  for (const CloudSearch<T>& cloud : clouds) {
    if (cloud.centres > fair_share) {
      search(cloud);
    }
  }
  parallel_tasks(clouds.size(), [&](int64_t index) {
    if (clouds[index].centres <= fair_share) {
      search(clouds[index]);
    }
  });
}

std::tuple<Tensor, Tensor> search(const SearchRule& rule, const Tensor& x, const Tensor& y,
                                  const OptionalTensor& batch_x, const OptionalTensor& batch_y) {
  return dispatch_positions(rule.op, x, [&]<class T>() {
    const SearchArgs<T> args(rule, x, y, batch_x, batch_y);
    for_each_cloud(match_clouds(args), args.clouds * args.centres, fill_slots<T>);
    return std::tuple(args.idx.tensor(), args.dist2.tensor());
  });
}

std::tuple<Tensor, Tensor> knn(Tensor x, Tensor y, OptionalTensor batch_x, OptionalTensor batch_y, int64_t k,
                               StringArg caller) {
  return search(SearchRule::knn(caller.c_str(), k), x, y, batch_x, batch_y);
}

std::tuple<Tensor, Tensor> ball_query(Tensor x, Tensor y, OptionalTensor batch_x, OptionalTensor batch_y,
                                      double radius, int64_t nsample, bool sort, bool inclusive) {
  return search(SearchRule::ball(x, radius, nsample, sort, inclusive), x, y, batch_x, batch_y);
}

// Each centre's rows. Well over `allowed` of them in all count as running out of memory.
template <class T>
std::vector<RowList> list_hits(const SearchArgs<T>& args, int64_t allowed) {
  Lists lists(args.centres, allowed);
  for_each_cloud(match_clouds(args, &lists), args.centres, fill_lists<T>);
  return std::move(lists.rows);
}

// Counting takes no memory and a fraction of the time, so a result that cannot be had fails early.
template <class T>
void require_room_for_hits(const SearchArgs<T>& args) {
  Lists sizes(args.centres, 0);
  for_each_cloud(match_clouds(args, &sizes), args.centres, count_hits<T>);
  args.output_hits(sizes.hits);
}

std::tuple<Tensor, Tensor, Tensor> radius_search(Tensor x, Tensor y, OptionalTensor batch_x,
                                                 OptionalTensor batch_y, double radius, bool inclusive) {
  const SearchRule rule = SearchRule::uncapped(x, radius, inclusive);
  return dispatch_positions(rule.op, x, [&]<class T>() {
    const SearchArgs<T> args(rule, x, y, batch_x, batch_y);
    std::vector<RowList> lists;
    try {
      lists = list_hits(args, kHitsOnTrust);
    } catch (const std::bad_alloc&) {
      require_room_for_hits(args);
      lists = list_hits(args, INT64_MAX);
    }

    const auto offsets = args.template output<int64_t>({args.centres + 1});
    int64_t* starts = writable(offsets);
    starts[0] = 0;
    for (int64_t id = 0; id < args.centres; ++id) {
      starts[id + 1] = starts[id] + lists[id].size();
    }
    const int64_t hits = starts[args.centres];
    const auto [idx, dist2] = args.output_hits(hits);
    int64_t* rows = writable(idx);
    T* distances = writable(dist2);
    parallel_ranges(args.centres, grain_for(hits / (1 + args.centres)), [&](int64_t begin, int64_t end) {
      int64_t at = starts[begin];
      for (int64_t id = begin; id < end; ++id) {
        const RowList list = std::move(lists[id]);  // freed as soon as it is copied
        for (const int64_t row : list) {
          rows[at] = row;
          distances[at] = squared_distance(args.x.cpu_data() + args.dims * row,
                                           args.y.cpu_data() + args.dims * id, args.dims);
          ++at;
        }
      }
    });
    return std::tuple(offsets.tensor(), idx.tensor(), dist2.tensor());
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(knn);
  PK_CPU_OP(ball_query);
  PK_CPU_OP(radius_search);
}
