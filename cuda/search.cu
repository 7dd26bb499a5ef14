// kNN, ball query and radius search: a warp per centre, which scans a small cloud or walks a large one's
// tree.
//
// The best keys so far form a sorted list across the warp's registers. A scan for the lowest rows needs no
// list, because it meets them in order.
//
// For the few nearest points of a small cloud, a warp would spend its time on the list. There a thread takes
// each centre instead, and the block shares the points through shared memory. For the nearest points in many
// dimensions, see spatial/tiled_search.cu.
#include "args/search.h"
#include "spatial/collectors.cuh"
#include "spatial/query.cuh"
#include "spatial/tiled_search.cuh"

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

constexpr int kMinTiledCentres = 8;  // of each cloud; with fewer, most of a block would idle
// The host cannot count the clouds of a batch vector. But with a centre for this many points, a cloud that
// has too few centres is also no larger than a tile.
constexpr int kMaxPointsPerTiledCentre = 16;

template <class T, class Traversal, int PerLane>
__global__ void __launch_bounds__(kBlockSize, 2)
    search_list_kernel(const Search<T> search, const Traversal traversal) {
  using List = SortedList<T, PerLane>;
  if (warp_number() >= search.centres.rows) {
    return;
  }
  const Query<T> query(search, warp_number());
  Progress<T> progress;
  while (progress.found < query.slots) {
    List list(min(query.slots - progress.found, List::kCapacity), progress.floor);
    query.walk(traversal, list);
    if (progress.write(query, list) < List::kCapacity) {
      break;
    }
    progress.resume_after(list.bound());
  }
  query.pad(progress.found, progress.least);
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

// While each centre can have one of a multiprocessor's four schedulers to itself, a warp each ends sooner.
template <class T>
bool wants_tiles(const Device& device, const Search<T>& search, bool ragged) {
  const bool enough_each = ragged ? search.centres.rows * kMaxPointsPerTiledCentre >= search.support.rows
                                  : search.centres.each >= kMinTiledCentres;
  return search.ranking.nearest_first && search.dims > kMaxTreeDims && enough_each &&
         search.centres.rows > 4 * device.multiprocessors();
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
    } else if (wants_tiles(device, search, /*ragged=*/batch_y.has_value())) {
      search_in_tiles(device, search);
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
