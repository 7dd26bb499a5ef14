// kNN, ball query and radius search: a warp per centre, which scans a small cloud or walks a large one's
// tree.
//
// The best keys so far form a sorted list across the warp's registers. More slots than that holds take more
// walks, each resuming after the last key of the one before. A scan for the lowest rows needs no list,
// because it meets them in order.
//
// For the few nearest points of a small cloud, a warp would spend its time on the list. There a thread takes
// each centre instead, and the block shares the points through shared memory.
#include "args/search.h"
#include "spatial/collectors.cuh"
#include "spatial/traversal.cuh"

namespace pk::gpu {
namespace {

// The tree's sort costs about as much as scanning this many pairs on each multiprocessor.
constexpr int64_t kPairsWorthATree = 1 << 18;
constexpr int64_t kMaxScannedCloud = 2048;  // always scanned; a packed batch counts as one cloud
constexpr int kLongListPerLane = 4;
constexpr int kMaxTreeDims = 8;  // with more, boxes around three of them rule out too little

constexpr int kMaxFewSlots = 4;
constexpr int kFewThreads = 64;  // small blocks, so that a few thousand centres reach many multiprocessors
constexpr int kFewBlocks = 8;    // to a multiprocessor, at least; left to choose, ptxas spills to fit more
constexpr int kFewTile = 256;    // points in shared memory at a time
// A thread's scan lasts as long as its cloud is large, so it takes this many centres a point to beat the
// warps.
constexpr int kFewCentresPerPoint = 4;

template <class T>
struct Search {
  Ptr<const T> x;
  Ptr<const T> y;
  RaggedBatch support;
  RaggedBatch centres;
  int64_t dims;
  Ranking<T> ranking;
  bool dense;
  bool repeat_first;
  int64_t slots;               // for each centre, if there are no `offsets`
  Ptr<const int64_t> offsets;  // where each centre's slots start, in a radius search
  Ptr<int64_t> idx;
  Ptr<T> dist2;
};

// One warp's centre and slots.
template <class T>
class Query {
 public:
  PK_DEVICE Query(const Search<T>& search, int64_t centre)
      : search_(search),
        centre_(search.y + centre * search.dims),
        cloud_(is_finite(centre_, search.dims) ? search.support.rows_of(search.centres.id_of(centre))
                                               : Range{}),
        first_slot_(search.offsets ? search.offsets[centre] : centre * search.slots),
        slots(search.offsets ? search.offsets[centre + 1] - first_slot_ : search.slots) {}

  template <class Traversal, class Collector>
  PK_DEVICE void walk(const Traversal& traversal, Collector& collector) const {
    traversal.walk(centre_, cloud_, search_.ranking, collector);
  }

  PK_DEVICE void write(int slot, Key<T> key) const {
    search_.idx[first_slot_ + slot] = index_of(key);
    const T* point = search_.x + search_.dims * int64_t(key.row);
    search_.dist2[first_slot_ + slot] = search_.ranking.nearest_first
                                            ? bits_as<T>(key.major)
                                            : squared_distance(centre_, point, search_.dims);
  }

  // `least` is the least key that this lane wrote.
  PK_DEVICE void pad(int found, Key<T> least) const {
    if (found >= slots) {
      return;
    }
    const int64_t filler = search_.repeat_first && found > 0 ? index_of(warp_min(least)) : -1;
    for (int64_t slot = int64_t{found} + lane(); slot < slots; slot += kWarpSize) {
      search_.idx[first_slot_ + slot] = filler;
      search_.dist2[first_slot_ + slot] = -1;
    }
  }

 private:
  PK_DEVICE int64_t index_of(Key<T> key) const { return key.row - (search_.dense ? cloud_.begin : 0); }

  const Search<T>& search_;
  const T* centre_;
  Range cloud_;
  int64_t first_slot_;

 public:
  const int slots;
};

template <class T, class Traversal, int PerLane>
__global__ void __launch_bounds__(kBlockSize, 2)
    search_list_kernel(const Search<T> search, const Traversal traversal) {
  using List = SortedList<T, PerLane>;
  if (warp_number() >= search.centres.rows) {
    return;
  }
  const Query<T> query(search, warp_number());
  Key<T> floor = {};
  Key<T> least = Key<T>::none();
  int found = 0;
  while (found < query.slots) {
    List list(min(query.slots - found, List::kCapacity), floor);
    query.walk(traversal, list);
    const int count = list.drain([&](int rank, Key<T> key) {
      query.write(found + rank, key);
      least = min(least, key);
    });
    found += count;
    if (count < List::kCapacity) {
      break;
    }
    floor = list.bound();
    ++floor.row;
  }
  query.pad(found, least);
}

template <class T>
__global__ void __launch_bounds__(kBlockSize, 2)
    search_in_order_kernel(const Search<T> search, const Scan<T> scan) {
  if (warp_number() >= search.centres.rows) {
    return;
  }
  const Query<T> query(search, warp_number());
  Appender<T, Query<T>> appender = {query};
  query.walk(scan, appender);
  query.pad(appender.found, appender.least);
}

// One thread's nearest points, in registers. It meets them in row order, so a tie keeps the earlier.
template <class T, int Slots>
struct FewNearest {
  T dist2[Slots];  // NaN while a slot is free, since a true distance may overflow to infinity
  int32_t row[Slots];

  PK_DEVICE FewNearest() {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      dist2[slot] = kNaN<T>;
      row[slot] = -1;
    }
  }

  PK_DEVICE void offer(T candidate, int32_t candidate_row, T radius2) {
    if (candidate >= dist2[Slots - 1] || !(candidate <= radius2)) {
      return;
    }
    bool moves = true;
#pragma unroll
    for (int slot = Slots - 1; slot >= 0; --slot) {
      const bool lands = moves;
      moves = slot > 0 && !(candidate >= dist2[max(slot - 1, 0)]);
      dist2[slot] = moves ? dist2[max(slot - 1, 0)] : lands ? candidate : dist2[slot];
      row[slot] = moves ? row[max(slot - 1, 0)] : lands ? candidate_row : row[slot];
    }
  }
};

template <class T, int Slots>
__global__ void __launch_bounds__(kFewThreads, kFewBlocks) search_few_kernel(const Search<T> search) {
  PK_SHARED(tile, Point<T>[kFewTile]);
  const auto cloud_of = [&](int64_t centre) {
    return search.support.rows_of(search.centres.id_of(min(centre, search.centres.rows - 1)));
  };
  const int64_t own = min(thread_number(), search.centres.rows - 1);
  const T centre[3] = {search.y[3 * own], search.y[3 * own + 1], search.y[3 * own + 2]};
  const Range cloud = is_finite(centre) ? cloud_of(own) : Range{};
  const int64_t first_centre = int64_t{blockIdx.x} * kFewThreads;
  const int64_t last_row = cloud_of(first_centre + kFewThreads - 1).end;

  FewNearest<T, Slots> nearest;
  for (int64_t first = cloud_of(first_centre).begin; first < last_row; first += kFewTile) {
    __syncthreads();
    for (int at = threadIdx.x; at < min<int64_t>(kFewTile, last_row - first); at += kFewThreads) {
      const T* point = search.x + 3 * (first + at);
      tile[at] = {{is_finite(point) ? point[0] : kNaN<T>, point[1], point[2]},
                  static_cast<Bits<T>>(first + at)};
    }
    __syncthreads();
    const int begin = min<int64_t>(kFewTile, max<int64_t>(0, cloud.begin - first));
    const int end = min<int64_t>(kFewTile, cloud.end - first);
#pragma unroll 8
    for (int at = begin; at < end; ++at) {
      const Point<T> point = tile[at];
      nearest.offer(squared_distance(centre, point.at), point.row, search.ranking.radius2);
    }
  }

  const int64_t base = search.dense ? cloud.begin : 0;
#pragma unroll
  for (int slot = 0; slot < Slots; ++slot) {
    if (thread_number() == own && slot < search.slots) {
      const bool found = nearest.row[slot] >= 0;
      const int32_t row = !found && search.repeat_first ? nearest.row[0] : nearest.row[slot];
      search.idx[own * search.slots + slot] = row < 0 ? -1 : row - base;
      search.dist2[own * search.slots + slot] = found ? nearest.dist2[slot] : -1;
    }
  }
}

// Centre c's count goes to c + 1, so that running sums are offsets.
template <class T, class Traversal>
__global__ void __launch_bounds__(kBlockSize, 2)
    search_count_kernel(const Search<T> search, const Traversal traversal, Ptr<int32_t> counts) {
  if (thread_number() == 0) {
    counts[0] = 0;
  }
  if (warp_number() >= search.centres.rows) {
    return;
  }
  Counter<T> counter;
  Query<T>(search, warp_number()).walk(traversal, counter);
  if (lane() == 0) {
    counts[warp_number() + 1] = counter.found;
  }
}

template <class T>
__global__ void planes_kernel(Ptr<const T> x, int64_t rows, int64_t dims, Ptr<T> planes) {
  const int64_t row = thread_number();
  for (int64_t axis = 0; row < rows && axis < dims; ++axis) {
    const T value = x[row * dims + axis];
    planes[axis * rows + row] = is_finite(&value, 1) ? value : kNaN<T>;
  }
}

template <class T>
__global__ void tree_level_kernel(const Tree<T> tree, int level) {
  if (warp_number() >= tree.count(level)) {
    return;
  }
  const int64_t child = thread_number();
  typename Tree<T>::Node node = {Aabb<T>::empty(), kNoRow};
  if (child < tree.count(level - 1)) {
    if (level > 1) {
      node = tree.nodes[tree.start(level - 1) + child];
    } else {
      const Point<T> point = tree.points[child];
      node = {node.box.with(point.at, point.at), point.row};
    }
  }
  node = {node.box.across_warp(), warp_min(static_cast<uint32_t>(node.lowest_row))};
  if (lane() == 0) {
    tree.nodes[tree.start(level) + warp_number()] = node;
  }
}

template <class T>
bool wants_scan(const Device& device, const Search<T>& search) {
  const int64_t cloud = search.support.each;
  // Centres per multiprocessor. Fewer than four leave it partly idle, and take as long as four do.
  const int64_t share = max<int64_t>(4, search.centres.rows / device.multiprocessors());
  return search.dims < 3 || search.dims > kMaxTreeDims || cloud <= kMaxScannedCloud ||
         cloud * share < kPairsWorthATree;
}

template <class T>
bool wants_few(const Device& device, const Search<T>& search) {
  return search.ranking.nearest_first && search.slots <= kMaxFewSlots && search.dims == 3 &&
         search.centres.rows >= kFewCentresPerPoint * search.support.each && wants_scan(device, search);
}

// Builds whichever traversal suits the sizes, for `use(traversal)`.
template <class T, class Use>
void with_traversal(const Device& device, const Search<T>& search, const Use& use) {
  const int64_t rows = search.support.rows;
  if (wants_scan(device, search)) {
    const auto planes = device.scratch<T>(rows * search.dims);
    device.launch_threads(planes_kernel<T>, rows, search.x, rows, search.dims, planes);
    return use(Scan<T>{planes, rows, search.dims});
  }
  const auto points = sort_along_curve(device, search.x, search.dims, search.support);
  Tree<T> tree = {.points = points,
                  .nodes = {},
                  .last_row = static_cast<uint32_t>(rows - 1),
                  .x = search.x,
                  .dims = static_cast<int>(search.dims)};
  const auto nodes = device.scratch<typename Tree<T>::Node>(tree.start(1) + tree.count(1));
  tree.nodes = nodes;
  for (int level = 1; level <= Tree<T>::kMaxLevel && tree.count(level) > 1; ++level) {
    device.launch_threads(tree_level_kernel<T>, tree.count(level - 1), tree, level);
  }
  use(tree);
}

template <class T, class Traversal>
void fill_slots(const Device& device, const Search<T>& search, const Traversal& traversal,
                int64_t usual_slots) {
  auto kernel = usual_slots <= kWarpSize ? search_list_kernel<T, Traversal, 1>
                                         : search_list_kernel<T, Traversal, kLongListPerLane>;
  if constexpr (std::is_same_v<Traversal, Scan<T>>) {
    if (!search.ranking.nearest_first) {
      kernel = search_in_order_kernel<T>;
    }
  }
  device.launch_threads(kernel, search.centres.rows * kWarpSize, search, traversal);
}

template <class T>
Search<T> describe(const Device& device, const SearchArgs<T>& args) {
  require_rows(args.clouds * args.support, args.op, "on CUDA, all clouds together");
  check_ascending(device, args.batch_x, args.max_batch_id(), Limit::kLoneBatchVector);
  check_ascending(device, args.batch_y, args.max_batch_id(), Limit::kLoneBatchVector);
  return {.x = args.x,
          .y = args.y,
          .support = {.rows = args.clouds * args.support, .each = args.support, .ids = args.batch_x},
          .centres = {.rows = args.clouds * args.centres, .each = args.centres, .ids = args.batch_y},
          .dims = args.dims,
          .ranking = {args.radius2, args.rule.nearest_first},
          .dense = args.dense,
          .repeat_first = args.rule.repeat_first,
          .slots = args.rule.slots,
          .offsets = {},
          .idx = args.idx,
          .dist2 = args.dist2};
}

std::tuple<Tensor, Tensor> search_capped(const SearchRule& rule, const Tensor& x, const Tensor& y,
                                         const OptionalTensor& batch_x, const OptionalTensor& batch_y) {
  return dispatch_positions(rule.op, x, [&]<class T>() {
    const SearchArgs<T> args(rule, x, y, batch_x, batch_y);
    const Device device(args);
    const Search<T> search = describe(device, args);
    if (wants_few(device, search)) {
      const auto kernel = rule.slots == 1 ? search_few_kernel<T, 1> : search_few_kernel<T, kMaxFewSlots>;
      device.launch(kernel, ceil_divide(search.centres.rows, kFewThreads), kFewThreads, search);
    } else {
      with_traversal(device, search,
                     [&](const auto& traversal) { fill_slots(device, search, traversal, rule.slots); });
    }
    return std::tuple(args.idx.tensor(), args.dist2.tensor());
  });
}

std::tuple<Tensor, Tensor> knn(Tensor x, Tensor y, OptionalTensor batch_x, OptionalTensor batch_y, int64_t k,
                               StringArg caller) {
  return search_capped(SearchRule::knn(caller.c_str(), k), x, y, batch_x, batch_y);
}

std::tuple<Tensor, Tensor> ball_query(Tensor x, Tensor y, OptionalTensor batch_x, OptionalTensor batch_y,
                                      double radius, int64_t nsample, bool sort, bool inclusive) {
  return search_capped(SearchRule::ball(x, radius, nsample, sort, inclusive), x, y, batch_x, batch_y);
}

// Counts, then fills exactly as many slots.
std::tuple<Tensor, Tensor, Tensor> radius_search(Tensor x, Tensor y, OptionalTensor batch_x,
                                                 OptionalTensor batch_y, double radius, bool inclusive) {
  return dispatch_positions("radius_search", x, [&]<class T>() {
    const SearchArgs<T> args(SearchRule::uncapped(x, radius, inclusive), x, y, batch_x, batch_y);
    const Device device(args);
    Search<T> search = describe(device, args);
    std::tuple<Tensor, Tensor, Tensor> result;
    with_traversal(device, search, [&]<class Traversal>(const Traversal& traversal) {
      const auto counts = args.template output<int32_t>({args.centres + 1});
      device.launch_threads(search_count_kernel<T, Traversal>, max<int64_t>(1, args.centres * kWarpSize),
                            search, traversal, counts);
      const auto offsets = running_sums(device, counts.tensor());
      const int64_t hits = read_total(device, offsets);
      const auto [idx, dist2] = args.output_hits(hits);
      search.offsets = offsets;
      search.idx = idx;
      search.dist2 = dist2;
      fill_slots(device, search, traversal, 2 * hits / (args.centres + 1));
      result = {offsets.tensor(), idx.tensor(), dist2.tensor()};
    });
    return result;
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(knn);
  PK_CUDA_OP(ball_query);
  PK_CUDA_OP(radius_search);
}
