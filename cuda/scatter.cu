// Reduces rows into groups, without atomics: each group walks its own members. For that, scatter inverts its
// index, whereas segment_csr's members are in order already.
//
// A crowded group would make that walk long. So the sorted members are first reduced in aligned runs of 32,
// those in runs of 32 again, and so on, wherever a run lies within one group. A group then takes the longest
// runs that fit it, in order.
//
// gather_csr goes the other way, and is the gradient of segment_csr.
#include "args/scatter.h"
#include "runtime/batch.cuh"
#include "runtime/indices.cuh"
#include "runtime/thread_map.cuh"
#include "runtime/warp.cuh"

namespace pk::gpu {
namespace {

constexpr int kBitsPerLevel = 5;
constexpr int kRun = 1 << kBitsPerLevel;
constexpr int kMaxTopRuns = 4 * kRun;  // a further level would cost more to launch than it could save

constexpr int kGatheredValues =
    16 * kBlockSize;  // by a block, so that its searches are a small part of its work

template <class Acc>
struct Partial {
  Acc value;
  std::conditional_t<sizeof(Acc) == 4, int32_t, int64_t> row;  // of the extreme; -1 before any member

  // The first NaN wins, as in torch; otherwise the lowest row among equals.
  PK_DEVICE Partial with(const Partial& other, Reduce reduce) const {
    if (reduce == Reduce::kSum || reduce == Reduce::kMean) {
      return {value + other.value, -1};
    }
    if (row < 0 || other.row < 0) {
      return row < 0 ? other : *this;
    }
    const bool nan = value != value;
    const bool other_nan = other.value != other.value;
    if ((nan && other_nan) || value == other.value) {
      return row < other.row ? *this : other;
    }
    return nan || (reduce == Reduce::kMax ? value > other.value : value < other.value) ? *this : other;
  }
};

// The groups of scatter. Like Segments, it numbers all members group after group.
struct IndexedGroups {
  static constexpr int kMaxLevel = 31 / kBitsPerLevel;

  Ptr<const int64_t> index;
  Ptr<const int64_t> starts;
  Ptr<const int64_t> rows;

  PK_DEVICE void check() const {}  // inverting the index did
  PK_DEVICE Range members(int64_t group) const { return {starts[group], starts[group + 1]}; }
  PK_DEVICE int32_t row(uint32_t member) const { return rows[member]; }

  PK_DEVICE bool are_one_group(Range members) const {
    const int64_t group = index[rows[members.begin]];
    return group >= 0 && group == index[rows[members.end - 1]];
  }

  template <class P>
  PK_DEVICE P screened(const P& candidate, Reduce) const {
    return candidate;
  }
};

// Ranges of rows between pointers, which the kernels check as they go, to save a launch.
struct Segments {
  Ptr<const int64_t> indptr;
  int64_t pointers;
  int64_t rows;

  PK_DEVICE Range checked(int64_t begin, int64_t end) const {
    PK_DEVICE_REQUIRE(0 <= begin && begin <= end && end <= rows,
                      "indptr must ascend within 0 to the number of rows");
    return {begin, end};
  }

  // The whole grid checks every pointer.
  PK_DEVICE void check() const {
    for (int64_t at = thread_number(); at < pointers; at += int64_t{gridDim.x} * blockDim.x) {
      checked(indptr[max<int64_t>(0, at - 1)], indptr[at]);
    }
  }

  PK_DEVICE Range members(int64_t segment) const { return checked(indptr[segment], indptr[segment + 1]); }

  // Or -1. It stays within bounds even if the pointers do not ascend.
  PK_DEVICE int64_t segment_of(int64_t row) const {
    const int64_t next = partition_point(0, pointers, [&](int64_t at) { return indptr[at] <= row; });
    return next < pointers ? next - 1 : -1;
  }
};

// The groups of segment_csr.
template <class Acc>
struct SegmentGroups : Segments {
  static constexpr int kMaxLevel = 3;  // so four launches at most, with runs of 32,768 rows

  Acc limit;

  PK_DEVICE int32_t row(uint32_t member) const { return member; }

  PK_DEVICE bool are_one_group(Range members) const {
    const int64_t segment = segment_of(members.begin);
    return segment >= 0 && members.end <= indptr[segment + 1];
  }

  // A candidate for an extreme counts only if it beats the limit.
  PK_DEVICE Partial<Acc> screened(const Partial<Acc>& candidate, Reduce reduce) const {
    const bool fails = (reduce == Reduce::kMax && !(candidate.value > limit)) ||
                       (reduce == Reduce::kMin && !(candidate.value < limit));
    return fails ? Partial<Acc>{0, -1} : candidate;
  }
};

template <class T, class Groups>
struct Scatter {
  using P = Partial<acc_t<T>>;

  Reduce reduce;
  int64_t rows;
  int64_t channels;
  Groups groups;
  Ptr<const T> features;
  Ptr<P> partials;  // [run][channel], where level 1's runs come first
  Ptr<T> out;
  Ptr<int64_t> arg_or_count;

  // Level 0's runs are the members themselves.
  PK_HOST_DEVICE int64_t runs(int level) const { return rows >> kBitsPerLevel * level; }

  PK_HOST_DEVICE int64_t first_run(int level) const {
    int64_t first = 0;
    for (int lower = 1; lower < level; ++lower) {
      first += runs(lower);
    }
    return first;
  }

  // Reduces a range of one group's members, by runs of up to level `top`, for the thread's channels.
  PK_DEVICE void fold(const ThreadTile& tile, Range range, int top, P (&own)[ThreadTile::kChannels]) const {
    tile.for_each_channel([&](int i, int64_t) { own[i] = {0, -1}; });
    for (uint32_t at = range.begin; at < range.end;) {
      const int aligned_bits = at > 0 ? lowest_bit(at) : 31;
      const int fitting_bits = 31 - __clz(static_cast<uint32_t>(range.end) - at);
      const int level = min(top, min(aligned_bits, fitting_bits) / kBitsPerLevel);
      P next[ThreadTile::kChannels];  // all loads come first, so that they are in flight together
      if (level == 0) {
        const int32_t row = groups.row(at);
        tile.for_each_channel(
            [&](int i, int64_t c) { next[i] = {acc_t<T>(features[row * channels + c]), row}; });
      } else {
        const int64_t run = first_run(level) + (at >> kBitsPerLevel * level);
        tile.for_each_channel([&](int i, int64_t c) { next[i] = partials[run * channels + c]; });
      }
      tile.for_each_channel(
          [&](int i, int64_t) { own[i] = own[i].with(groups.screened(next[i], reduce), reduce); });
      at += 1u << kBitsPerLevel * level;
    }
  }
};

template <class T, class Groups>
__global__ void scatter_runs_kernel(ThreadMap thread_map, Scatter<T, Groups> job, int level) {
  if (level == 1) {
    job.groups.check();  // later launches rely on the runs that this one finds
  }
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int bits = kBitsPerLevel * level;
  const Range members = {tile.item << bits, (tile.item + 1) << bits};
  if (!job.groups.are_one_group(members)) {
    return;
  }
  Partial<acc_t<T>> own[ThreadTile::kChannels];
  job.fold(tile, members, level - 1, own);
  const int64_t run = job.first_run(level) + tile.item;
  tile.for_each_channel([&](int i, int64_t c) { job.partials[run * job.channels + c] = own[i]; });
}

template <class T, class Groups>
__global__ void scatter_kernel(ThreadMap thread_map, Scatter<T, Groups> job, int top) {
  const ThreadTile tile = thread_map.tile();
  if (tile.count <= 0) {
    return;
  }
  const int64_t group = tile.item;
  const Range members = job.groups.members(group);
  Partial<acc_t<T>> own[ThreadTile::kChannels];
  job.fold(tile, members, top, own);

  const bool extreme = job.reduce == Reduce::kMax || job.reduce == Reduce::kMin;
  const int64_t count = members.size();
  if (!extreme && tile.first == 0) {
    job.arg_or_count[group] = count;
  }
  tile.for_each_channel([&](int i, int64_t c) {
    if (extreme) {
      job.arg_or_count[group * job.channels + c] = own[i].row;
    }
    const bool averaged = job.reduce == Reduce::kMean && count > 0;
    job.out[group * job.channels + c] = T(averaged ? own[i].value / count : own[i].value);
  });
}

template <class T, class Groups>
std::tuple<Tensor, Tensor> reduce_groups(const Device& device, const ReductionArgs<T>& args,
                                         const Groups& groups) {
  if (args.channels == 0) {
    device.zero(args.arg_or_count);  // nothing will be divided by these counts
  }
  Scatter<T, Groups> job = {.reduce = args.reduce,
                            .rows = args.rows,
                            .channels = args.channels,
                            .groups = groups,
                            .features = args.features,
                            .partials = {},
                            .out = args.out,
                            .arg_or_count = args.arg_or_count};
  int top = 0;
  while (top < Groups::kMaxLevel && job.runs(top) > kMaxTopRuns) {
    ++top;
  }
  const auto partials = device.scratch<Partial<acc_t<T>>>(job.first_run(top + 1) * args.channels);
  job.partials = partials;
  for (int level = 1; level <= top; ++level) {
    ThreadMap(job.runs(level), args.channels, /*channels_adjacent=*/true)
        .launch(device, scatter_runs_kernel<T, Groups>, job, level);
  }
  ThreadMap(args.size, args.channels, /*channels_adjacent=*/true)
      .launch(device, scatter_kernel<T, Groups>, job, top);
  return {args.out.tensor(), args.arg_or_count.tensor()};
}

std::tuple<Tensor, Tensor> scatter(Tensor features, Tensor index, int64_t size, StringArg reduce) {
  return dispatch_features("scatter", features, [&]<class T>() {
    const ScatterArgs<T> args(features, index, size, reduce);
    const Device device(args);
    const InvertedIndex inverse(device, args.index, 1, size);
    return reduce_groups(device, args, IndexedGroups{args.index, inverse.starts, inverse.positions});
  });
}

std::tuple<Tensor, Tensor> segment_csr(Tensor features, Tensor indptr, StringArg reduce) {
  return dispatch_features("segment_csr", features, [&]<class T>() {
    const SegmentArgs<T> args(features, indptr, reduce);
    const Device device(args);
    if (args.out.numel() == 0) {  // no thread will read the pointers
      check_ascending(device, args.indptr, args.rows, Limit::kRows);
    }
    const Segments segments = {args.indptr, args.indptr.numel(), args.rows};
    return reduce_groups(device, args, SegmentGroups<acc_t<T>>{segments, args.limit});
  });
}

template <class T>
struct GatherSegments {
  Segments segments;
  int64_t channels;
  int rows_per_block;
  int lane_bits;  // a row has 2^lane_bits threads
  bool mean;
  Ptr<const T> values;
  Ptr<const int64_t> winners;
  Ptr<T> out;
};

// A block takes consecutive rows, however they fall into segments. First a thread finds each row's segment.
template <class T>
__global__ void gather_segments_kernel(const GatherSegments<T> job) {
  PK_SHARED(segment_of, int32_t[kBlockSize]);
  job.segments.check();
  const int64_t first_row = int64_t{blockIdx.x} * job.rows_per_block;
  const int rows = min<int64_t>(job.rows_per_block, max<int64_t>(0, job.segments.rows - first_row));
  if (static_cast<int>(threadIdx.x) < rows) {
    segment_of[threadIdx.x] = job.segments.segment_of(first_row + threadIdx.x);
  }
  __syncthreads();

  const int lanes = 1 << job.lane_bits;
  for (int at = threadIdx.x >> job.lane_bits; at < rows; at += kBlockSize >> job.lane_bits) {
    const int64_t row = first_row + at;
    const int64_t segment = segment_of[at];
    const acc_t<T> count = job.mean && segment >= 0 ? job.segments.members(segment).size() : 1;
    for (int64_t c = threadIdx.x & (lanes - 1); c < job.channels; c += lanes) {
      const int64_t source = segment * job.channels + c;
      const bool gets_it = segment >= 0 && (!job.winners || job.winners[source] == row);
      const T value = gets_it ? job.values[source] : T(0);
      job.out[row * job.channels + c] = job.mean ? T(acc_t<T>(value) / count) : value;
    }
  }
}

Tensor gather_csr(Tensor values, Tensor indptr, int64_t rows, bool mean, OptionalTensor winners) {
  return dispatch_features("gather_csr", values, [&]<class T>() {
    const GatherSegmentsArgs<T> args(values, indptr, rows, mean, winners);
    const Device device(args);
    const int rows_per_block = std::clamp<int64_t>(kGatheredValues / max<int64_t>(1, args.channels),
                                                   kBlockSize / kWarpSize, kBlockSize);
    const GatherSegments<T> job = {.segments = {args.indptr, args.indptr.numel(), rows},
                                   .channels = args.channels,
                                   .rows_per_block = rows_per_block,
                                   .lane_bits = lane_bits_for(args.channels),
                                   .mean = mean,
                                   .values = args.values,
                                   .winners = args.winners,
                                   .out = args.out};
    const int64_t blocks =
        max(ceil_divide(rows, rows_per_block), ceil_divide(job.segments.pointers, kBlockSize));
    device.launch(gather_segments_kernel<T>, blocks, kBlockSize, job);
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(scatter);
  PK_CUDA_OP(segment_csr);
  PK_CUDA_OP(gather_csr);
}
