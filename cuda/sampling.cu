// Exact farthest point sampling: a block per cloud, and one barrier per pick.
//
// A small cloud stays in registers. A large one is pruned: it lies in curve order, in leaves of 32 points
// that are dealt out to the warps in turn, so the few leaves near a pick update in parallel. Each warp keeps
// its own two-level tree of boxes, and visits only those that are nearer to the pick than their farthest
// point is. In any dimension but three, each pick meets every point.
#include "args/sampling.h"
#include "spatial/curve.cuh"

namespace pk::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kFewPerThread = 4;
template <class T>
constexpr int kManyPerThread = sizeof(T) == 4 ? 16 : 6;  // as many as a thread's 128 registers can work on

template <class T>
constexpr T kSpent = -1;  // the distance of a point that is picked, not finite or not there

// The least key is that of the greatest distance, and the lowest row among equals.
template <class T>
PK_DEVICE Key<T> farthest_first(T distance, uint32_t row) {
  return distance < 0 ? Key<T>::none() : Key<T>{row, ~bits_as<Bits<T>>(distance)};
}

template <class T>
struct Pick {
  T at[3];
  uint32_t row;

  // A point's distance from all picks so far, given its distance from the earlier ones.
  PK_DEVICE T update(T distance, const T* point, uint32_t point_row) const {
    // Choosing inside the minimum compiles to a select; around it, to a branch.
    return fmin(point_row == row ? kSpent<T> : distance, squared_distance(point, at));
  }
};

template <class T>
struct Sampling {
  Ptr<const T> xyz;
  int64_t dims;
  RaggedBatch clouds;
  Ptr<const int64_t> start;
  Ptr<const int64_t> pick_ends;  // without these, every cloud has `npoint` picks
  int64_t npoint;
  Ptr<int64_t> out;

  PK_DEVICE Pick<T> pick(uint32_t row) const {
    const T* point = xyz + 3 * int64_t{row};
    return {{point[0], point[1], point[2]}, row};
  }

  // Samples this block's cloud. `farthest` is the thread's best key so far, and `update(row)` gives its
  // next, after that row is picked.
  template <class Update>
  PK_DEVICE void run(Range rows, Key<T> farthest, const Update& update) const {
    const int64_t cloud = blockIdx.x;
    const int64_t first = start[cloud];
    const Range slots = pick_ends ? Range{cloud > 0 ? pick_ends[cloud - 1] : 0, pick_ends[cloud]}
                                  : Range{cloud * npoint, (cloud + 1) * npoint};
    if (rows.size() > 0) {
      PK_DEVICE_REQUIRE(slots.size() <= rows.size(),
                        "npoint must be at most the size of every non-empty cloud");
      PK_DEVICE_REQUIRE(0 <= first && first < rows.size(), "start must be one of its cloud's points");
    }
    PK_SHARED(finalists, Key<T>[2][kWarps]);  // used in turn, which saves a second barrier
    int64_t slot = slots.begin;
    for (; slot < slots.end; ++slot) {
      const Key<T> own = warp_min(farthest);
      if (lane() == 0) {
        finalists[slot & 1][warp_in_block()] = own;
      }
      __syncthreads();
      const bool warp_exists = lane() * kWarpSize < blockDim.x;
      uint32_t row = warp_min(warp_exists ? finalists[slot & 1][lane()] : Key<T>::none()).row;
      if (row == kNoRow) {
        break;
      }
      // At first all distances tie, so `row` is the first finite point.
      if (slot == slots.begin && is_finite(xyz + dims * (rows.begin + first), dims)) {
        row = rows.begin + first;
      }
      if (threadIdx.x == 0) {
        out[slot] = row - (clouds.offsets ? 0 : rows.begin);
      }
      farthest = update(row);
    }
    for (slot += threadIdx.x; slot < slots.end; slot += blockDim.x) {
      out[slot] = -1;
    }
  }
};

// Each kernel takes the clouds of `least` to `most` points, and leaves the rest to the others.
template <class T, int PerThread>
__global__ void __launch_bounds__(kThreads, 1)
    sample_in_registers_kernel(Sampling<T> job, int least, int most) {
  const Range rows = job.clouds.rows_of(blockIdx.x);
  if (rows.size() < least || rows.size() > most) {
    return;
  }
  // A thread's rows are consecutive, so they cost one register between them. The strided load happens once.
  const uint32_t first_row = rows.begin + threadIdx.x * PerThread;
  T points[PerThread][3];
  T distances[PerThread];
#pragma unroll
  for (int i = 0; i < PerThread; ++i) {
    const int64_t row = int64_t{first_row} + i;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      points[i][axis] = row < rows.end ? job.xyz[3 * row + axis] : kNaN<T>;
    }
    distances[i] = is_finite(points[i]) ? kInfinity<T> : kSpent<T>;
  }
  const auto farthest = [&] {
    T greatest = distances[0];
    int winner = 0;
#pragma unroll
    for (int i = 1; i < PerThread; ++i) {
      if (distances[i] > greatest) {
        greatest = distances[i];
        winner = i;
      }
    }
    return farthest_first(greatest, first_row + winner);
  };
  job.run(rows, farthest(), [&](uint32_t row) {
    Pick<T> pick = job.pick(row);
    pick.row -= first_row;
#pragma unroll
    for (int i = 0; i < PerThread; ++i) {
      distances[i] = pick.update(distances[i], points[i], i);
    }
    return farthest();
  });
}

// A leaf, or a group of 32 of one warp's leaves. Only the lane that owns it ever touches it.
template <class T>
struct alignas(16) Bucket {
  Aabb<T> box;
  Key<T> farthest;

  PK_DEVICE static Bucket empty() { return {Aabb<T>::empty(), Key<T>::none()}; }

  // The whole warp updates each bucket that `pick` could change, with `update(its owner's lane)`.
  // Returns whether this lane's was one of them.
  template <class Update>
  PK_DEVICE bool refresh(const Pick<T>& pick, const Update& update) {
    const bool stale =
        farthest.row == pick.row || box.squared_distance_to(pick.at) < bits_as<T>(Bits<T>(~farthest.major));
    for (uint32_t owners = ballot(stale); owners; owners &= owners - 1) {
      const Key<T> key = warp_min(update(lowest_bit(owners)));
      if (lane() == lowest_bit(owners)) {
        farthest = key;
      }
    }
    return stale;
  }
};

// A cloud's buckets lie at its first row divided by this, which leaves room to round up to whole groups.
constexpr int kRowsPerBucket = 4;

// One warp's share of a large cloud: its leaves, one to a lane in each group, and the groups above them.
template <class T>
class WarpTree {
 public:
  PK_DEVICE WarpTree(Range rows, const Point<T>* points, T* distances, Bucket<T>* buckets)
      : rows_(rows),
        points_(points),
        distances_(distances),
        group_count_(ceil_divide(rows.size(), kThreads * kWarpSize)),
        leaves_(buckets + rows.begin / kRowsPerBucket),
        groups_(leaves_ + group_count_ * (kThreads + warp_in_block())) {}

  // Sets the distances and buckets for before the first pick. Returns this thread's farthest point.
  PK_DEVICE Key<T> build() const {
    Key<T> farthest = Key<T>::none();
    for (int group = 0; group < group_count_; ++group) {
      const Bucket<T> leaf = build_leaf(leaf_start(group, lane()));
      own_leaf(group) = leaf;
      const Bucket<T> whole = {leaf.box.across_warp(), warp_min(leaf.farthest)};
      if (lane() == group % kWarpSize) {
        groups_[group] = whole;
      }
      farthest = min(farthest, leaf.farthest);
    }
    return farthest;
  }

  // The whole warp applies a pick. Returns the farthest point in this lane's groups.
  PK_DEVICE Key<T> update(const Pick<T>& pick) const {
    Key<T> best = Key<T>::none();
    for (int first = 0; first < group_count_; first += kWarpSize) {
      const int own = first + lane();
      Bucket<T> group = own < group_count_ ? groups_[own] : Bucket<T>::empty();
      const bool changed = group.refresh(pick, [&](int owner) { return update_group(pick, first + owner); });
      if (changed) {
        groups_[own].farthest = group.farthest;
      }
      best = min(best, group.farthest);
    }
    return best;
  }

 private:
  // The position on the curve of the first point of lane `owner`'s leaf.
  PK_DEVICE int64_t leaf_start(int64_t group, int owner) const {
    return rows_.begin + ((group * kWarpSize + owner) * kWarps + warp_in_block()) * kWarpSize;
  }

  PK_DEVICE Bucket<T>& own_leaf(int group) const { return leaves_[group * kThreads + threadIdx.x]; }

  PK_DEVICE Bucket<T> build_leaf(int64_t begin) const {
    Bucket<T> leaf = Bucket<T>::empty();
    for (int64_t at = begin; at < min(begin + kWarpSize, rows_.end); ++at) {
      const Point<T> point = points_[at];
      const T distance = point.row == kNoRow ? kSpent<T> : kInfinity<T>;
      distances_[at] = distance;
      leaf = {leaf.box.with(point.at, point.at), min(leaf.farthest, farthest_first(distance, point.row))};
    }
    return leaf;
  }

  // Each lane takes one leaf of the group, and returns that leaf's farthest point.
  PK_DEVICE Key<T> update_group(const Pick<T>& pick, int group) const {
    Bucket<T>& stored = own_leaf(group);
    Bucket<T> leaf = stored;  // a copy in registers, written back only if it changes
    const bool changed =
        leaf.refresh(pick, [&](int owner) { return update_leaf(pick, leaf_start(group, owner)); });
    if (changed) {
      stored.farthest = leaf.farthest;
    }
    return leaf.farthest;
  }

  // Each lane takes one point of the leaf, and returns that point's key.
  PK_DEVICE Key<T> update_leaf(const Pick<T>& pick, int64_t begin) const {
    const int64_t at = begin + lane();
    if (at >= rows_.end) {
      return Key<T>::none();
    }
    const Point<T> point = points_[at];
    const T distance = pick.update(distances_[at], point.at, point.row);
    distances_[at] = distance;
    return farthest_first(distance, point.row);
  }

  Range rows_;
  const Point<T>* points_;
  T* distances_;
  int group_count_;
  Bucket<T>* leaves_;
  Bucket<T>* groups_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    sample_pruned_kernel(Sampling<T> job, int least, Ptr<const Point<T>> points, Ptr<T> distances,
                         Ptr<Bucket<T>> buckets) {
  const Range rows = job.clouds.rows_of(blockIdx.x);
  if (rows.size() < least) {
    return;
  }
  const WarpTree<T> tree(rows, points, distances, buckets);
  job.run(rows, tree.build(), [&](uint32_t row) { return tree.update(job.pick(row)); });
}

// Each thread keeps to its own rows, which it first copies to `planes[dims][rows]` so that loads coalesce.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    sample_wide_kernel(Sampling<T> job, Ptr<T> planes, Ptr<T> distances) {
  const Range rows = job.clouds.rows_of(blockIdx.x);
  const int64_t pitch = job.clouds.rows;
  Key<T> first = Key<T>::none();
  for (int64_t row = rows.begin + threadIdx.x; row < rows.end; row += kThreads) {
    const T* point = job.xyz + job.dims * row;
    for (int64_t axis = 0; axis < job.dims; ++axis) {
      planes[axis * pitch + row] = point[axis];
    }
    distances[row] = is_finite(point, job.dims) ? kInfinity<T> : kSpent<T>;
    first = min(first, farthest_first<T>(distances[row], row));
  }
  job.run(rows, first, [&](uint32_t picked) {
    const T* pick = job.xyz + job.dims * picked;
    Key<T> farthest = Key<T>::none();
    for (int64_t row = rows.begin + threadIdx.x; row < rows.end; row += kThreads) {
      T dist2 = 0;
      for (int64_t axis = 0; axis < job.dims; ++axis) {
        const T step = planes[axis * pitch + row] - pick[axis];
        dist2 += step * step;
      }
      const T distance = fmin(row == picked ? kSpent<T> : distances[row], dist2);
      distances[row] = distance;
      farthest = min(farthest, farthest_first(distance, row));
    }
    return farthest;
  });
}

// `smallest` and `largest` bound the sizes of the clouds.
template <class T>
void sample(const Device& device, const Sampling<T>& job, int64_t clouds, int64_t smallest, int64_t largest) {
  if (job.dims != 3) {
    const auto planes = device.scratch<T>(job.clouds.rows * job.dims);
    return device.launch(sample_wide_kernel<T>, clouds, kThreads, job, planes,
                         device.scratch<T>(job.clouds.rows));
  }
  constexpr int kFew = kThreads * kFewPerThread;
  constexpr int kMany = kThreads * kManyPerThread<T>;
  static_assert(kMany / kRowsPerBucket > (kMany / (kThreads * kWarpSize) + 1) * (kThreads + kWarps));
  const auto in_registers = [&](auto kernel, int per_thread, int least, int most) {
    if (largest < least || smallest > most) {
      return;
    }
    const int threads = round_up(ceil_divide(std::clamp<int64_t>(largest, 1, most), per_thread), kWarpSize);
    device.launch(kernel, clouds, threads, job, least, most);
  };
  in_registers(sample_in_registers_kernel<T, kFewPerThread>, kFewPerThread, 0, kFew);
  in_registers(sample_in_registers_kernel<T, kManyPerThread<T>>, kManyPerThread<T>, kFew + 1, kMany);
  if (largest <= kMany) {
    return;
  }
  const auto points = sort_along_curve(device, job.xyz, 3, job.clouds);
  const auto distances = device.scratch<T>(job.clouds.rows);
  const auto buckets = device.scratch<Bucket<T>>(job.clouds.rows / kRowsPerBucket);
  device.launch(sample_pruned_kernel<T>, clouds, kThreads, job, kMany + 1, points, distances, buckets);
}

// By `pick_offsets` if there are any, and otherwise by `ratio`.
__global__ void count_picks_kernel(Ptr<const int64_t> offsets, Ptr<const int64_t> pick_offsets,
                                   int64_t clouds, double ratio, Ptr<int64_t> picks, Ptr<int32_t> largest) {
  const int64_t cloud = thread_number();
  if (cloud >= clouds) {
    return;
  }
  const int64_t rows = offsets[cloud + 1] - offsets[cloud];
  if (pick_offsets) {
    PK_DEVICE_REQUIRE(pick_offsets[0] == 0, "pick_offsets must start at 0");
    picks[cloud] = pick_offsets[cloud + 1] - pick_offsets[cloud];
  } else {
    picks[cloud] = picks_at_ratio(ratio, rows);
  }
  atomicMax(&largest[0], static_cast<int32_t>(rows));
}

Tensor furthest_point_sample(Tensor xyz, OptionalTensor offsets, Tensor start, int64_t npoint,
                             std::optional<double> ratio, OptionalTensor pick_offsets) {
  return dispatch_positions("furthest_point_sample", xyz, [&]<class T>() {
    const SamplingArgs<T> args(xyz, offsets, start, npoint, ratio, pick_offsets);
    const Device device(args);
    const int64_t rows = args.xyz.numel() / args.dims;
    require_rows(rows, args.op, "on CUDA, all clouds together");
    if (!offsets) {
      args.require_enough(0, args.rows, npoint);
    }
    check_ascending(device, args.offsets, rows, Limit::kRows);
    check_ascending(device, args.pick_offsets, kMaxRows, Limit::kRows);

    View<const int64_t> pick_ends;
    int64_t largest = args.rows;
    int64_t picks = args.clouds * npoint;
    if (ratio || pick_offsets) {
      // The result's size needs a sync, which can also tell whether any cloud is large.
      const auto counts = args.template output<int64_t>({args.clouds});
      const auto most = device.scratch<int32_t>(1);
      device.zero(most);
      device.launch_threads(count_picks_kernel, args.clouds, args.offsets, args.pick_offsets, args.clouds,
                            ratio.value_or(0), counts, most);
      pick_ends = running_sums(device, counts.tensor());
      picks = read_total(device, pick_ends);
      largest = device.read(most);
    }
    const auto out = args.template output<int64_t>(offsets ? Shape{picks} : Shape{args.clouds, npoint});
    const Sampling<T> job = {.xyz = args.xyz,
                             .dims = args.dims,
                             .clouds = {.rows = rows,
                                        .each = args.rows,
                                        .offsets = args.offsets,
                                        .offset_count = args.offsets.numel()},
                             .start = args.start,
                             .pick_ends = pick_ends,
                             .npoint = npoint,
                             .out = out};
    const int64_t smallest = offsets ? 0 : args.rows;
    sample(device, job, args.clouds, smallest, largest);
    return out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(furthest_point_sample); }
