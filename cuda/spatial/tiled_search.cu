// In many dimensions no tree helps, so every centre meets every point of its cloud, tiled as in a matrix
// product. A block takes 16 centres, and brings their cloud through shared memory 128 points at a time, a few
// axes to a stage. Each warp has 4 of the centres and each lane 4 of the points, so a thread keeps 16 sums in
// registers. After a tile's last axis, the warp offers those to its centres' lists.
//
// Each sum adds squared differences axis after axis, so it has the CPU's bits.
#include "../gemm/operand.cuh"
#include "merged_list.cuh"
#include "tiled_search.cuh"

namespace pk::gpu {
namespace {

// With these, a thread loads 8 chunks from shared memory for 192 operations in float32.
constexpr int kCentresPerWarp = 4;
constexpr int kPointsPerLane = 4;

constexpr int kTilePoints = kPointsPerLane * kWarpSize;
constexpr int kTileThreads = kTilePoints;  // each copies one point
constexpr int kTileCentres = kTileThreads / kWarpSize * kCentresPerWarp;
constexpr int kPlanesPerStage = 4;  // two stages take 18 KB, which leaves even sm_75 room for two blocks

// The points and then the centres, as [plane][row], where a plane has one chunk of every row's axes. Zeros
// fill the last stage, and add nothing to a distance. Whatever is not finite is NaN, which passes no test of
// one.
template <class T>
struct ChunkPlanes {
  Ptr<Chunk<T>> chunks;
  int64_t rows;
  int64_t count;

  PK_DEVICE Chunk<T>& at(int64_t plane, int64_t row) const { return chunks[plane * rows + row]; }
};

template <class T>
__global__ void chunk_planes_kernel(const Search<T> search, const ChunkPlanes<T> planes) {
  const int64_t row = thread_number() / planes.count;
  const int64_t plane = thread_number() % planes.count;
  if (row >= planes.rows) {
    return;
  }
  const int64_t centre = row - search.support.rows;
  const T* values = centre < 0 ? search.x + row * search.dims : search.y + centre * search.dims;
  Chunk<T> chunk;
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    const int64_t axis = plane * kPerChunk<T> + i;
    const T value = axis < search.dims ? values[axis] : 0;
    chunk.at[i] = is_finite(&value, 1) ? value : kNaN<T>;
  }
  planes.at(plane, row) = chunk;
}

template <class T>
using TileSums = T[kCentresPerWarp][kPointsPerLane];

// Lanes read adjacent points and the same centre, so no banks conflict.
template <class T>
struct SearchStage {
  Chunk<T> points[kPlanesPerStage][kTilePoints];
  Chunk<T> centres[kPlanesPerStage][kTileCentres];

  // Both ranges are rows of `planes`. Their last rows stand in for any past their ends.
  PK_DEVICE void load(const ChunkPlanes<T>& planes, int64_t first_plane, Range point_rows,
                      Range centre_rows) {
    const int64_t row = min(point_rows.begin + threadIdx.x, point_rows.end - 1);
#pragma unroll
    for (int plane = 0; plane < kPlanesPerStage; ++plane) {
      copy_chunk<T>(points[plane][threadIdx.x], &planes.at(first_plane + plane, row), true);
    }
    if (threadIdx.x < kPlanesPerStage * kTileCentres) {
      const int plane = threadIdx.x / kTileCentres;
      const int centre = threadIdx.x % kTileCentres;
      const int64_t centre_row = min(centre_rows.begin + centre, centre_rows.end - 1);
      copy_chunk<T>(centres[plane][centre], &planes.at(first_plane + plane, centre_row), true);
    }
  }

  PK_DEVICE void add_squares(TileSums<T>& sums) const {
#pragma unroll
    for (int plane = 0; plane < kPlanesPerStage; ++plane) {
      Chunk<T> own[kPointsPerLane];
#pragma unroll
      for (int p = 0; p < kPointsPerLane; ++p) {
        own[p] = points[plane][p * kWarpSize + lane()];
      }
#pragma unroll
      for (int c = 0; c < kCentresPerWarp; ++c) {
        const Chunk<T> centre = centres[plane][warp_in_block() * kCentresPerWarp + c];
#pragma unroll
        for (int p = 0; p < kPointsPerLane; ++p) {
          sums[c][p] = squared_distance(centre.at, own[p].at, kPerChunk<T>, sums[c][p]);
        }
      }
    }
  }
};

// Moves the first item to the end. So a loop can visit an array of registers without being unrolled, which
// would multiply its code and the registers that it holds.
template <class Item, int Count>
PK_DEVICE void take_turns(Item (&items)[Count]) {
  const Item first = items[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) {
    items[i - 1] = items[i];
  }
  items[Count - 1] = first;
}

// The whole block searches one cloud, for up to kTileCentres of its centres.
template <class T, int PerLane>
class TiledSearch {
 public:
  PK_DEVICE TiledSearch(const Search<T>& search, const ChunkPlanes<T>& planes, Range centres, Range cloud)
      : search_(search),
        planes_(planes),
        centres_(centres),
        cloud_(cloud),
        first_centre_(centres.begin + warp_in_block() * kCentresPerWarp),
        own_centres_(centres.end - first_centre_) {}

  PK_DEVICE void run() const {
    PK_SHARED(queues, typename List::Queue[kTileCentres]);
    Progress<T> progress[kCentresPerWarp];
    const uint32_t wanted = min(search_.slots, cloud_.size());
    for (uint32_t done = 0; done < wanted; done += List::kCapacity) {
      const int length = min<uint32_t>(wanted - done, List::kCapacity);
      const auto list_of = [&](int c) {
        return List(length, progress[c].floor, queues[warp_in_block() * kCentresPerWarp + c]);
      };
      List lists[kCentresPerWarp] = {list_of(0), list_of(1), list_of(2), list_of(3)};
      walk(lists);
#pragma unroll 1
      for (int c = 0; c < kCentresPerWarp; ++c) {
        if (c < own_centres_) {
          lists[0].merge_queue();
          progress[0].write(query(c), lists[0]);
          progress[0].resume_after(lists[0].bound());
        }
        take_turns(lists);
        take_turns(progress);
      }
    }
#pragma unroll 1
    for (int c = 0; c < min(kCentresPerWarp, own_centres_); ++c) {
      query(c).pad(progress[0].found, progress[0].least);
      take_turns(progress);
    }
  }

 private:
  using List = MergedList<T, PerLane>;

  PK_DEVICE Query<T> query(int c) const {
    return {search_, first_centre_ + c, [&](const T*) { return cloud_; }};
  }

  // A place in the walk: the first row of a tile, and the first plane of a stage.
  struct Step {
    uint32_t row;
    int plane = 0;

    // Returns whether that finished a tile.
    PK_DEVICE bool advance(int planes) {
      plane += kPlanesPerStage;
      if (plane < planes) {
        return false;
      }
      plane = 0;
      row += kTilePoints;
      return true;
    }
  };

  PK_DEVICE void walk(List (&lists)[kCentresPerWarp]) const {
    PK_SHARED(stages, SearchStage<T>[2]);
    const Range centre_rows = {search_.support.rows + centres_.begin, search_.support.rows + centres_.end};
    Step loading = {static_cast<uint32_t>(cloud_.begin)};
    const auto load = [&](SearchStage<T>& stage) {
      stage.load(planes_, loading.plane, {loading.row, cloud_.end}, centre_rows);
      loading.advance(planes_.count);
    };

    TileSums<T> sums = {};
    Step adding = loading;
    const auto measure = [&](const SearchStage<T>& stage) {
      if (own_centres_ <= 0) {
        return;
      }
      stage.add_squares(sums);
      const uint32_t first_row = adding.row;
      if (adding.advance(planes_.count)) {
        offer(sums, first_row, lists);
      }
    };
    const int steps = ceil_divide(cloud_.size(), kTilePoints) * (planes_.count / kPlanesPerStage);
    run_pipeline(stages, steps, load, measure);
  }

  // Clears the sums for the next tile.
  PK_DEVICE void offer(TileSums<T>& sums, uint32_t first_row, List (&lists)[kCentresPerWarp]) const {
    const Ranking<T> ranking = {search_.ranking.radius2, /*nearest_first=*/true};
#pragma unroll 1
    for (int turn = 0; turn < kPointsPerLane; ++turn) {
      const uint32_t row = first_row + turn * kWarpSize + lane();
#pragma unroll
      for (int c = 0; c < kCentresPerWarp; ++c) {
        lists[c].offer(ranking.key(row < cloud_.end ? sums[c][0] : kNaN<T>, row));
        sums[c][0] = 0;
        take_turns(sums[c]);
      }
    }
  }

  const Search<T>& search_;
  const ChunkPlanes<T>& planes_;
  Range centres_;
  Range cloud_;
  int64_t first_centre_;  // of this warp
  int own_centres_;       // how many are left from there on
};

// To a multiprocessor: as many as leave each thread the registers for its sums and lists.
template <class T>
constexpr int kTileBlocks = sizeof(T) == 4 ? 3 : 2;

// Where a block's centres belong to several clouds, it takes one cloud after another.
template <class T, int PerLane>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks<T>)
    search_tiled_kernel(const Search<T> search, const ChunkPlanes<T> planes) {
  int64_t centre = int64_t{blockIdx.x} * kTileCentres;
  const int64_t end = min(centre + kTileCentres, search.centres.rows);
  while (centre < end) {
    const int64_t id = search.centres.id_of(centre);
    const Range centres = {centre, partition_point(centre + 1, end, [&](int64_t other) {
                             return search.centres.id_of(other) == id;
                           })};
    TiledSearch<T, PerLane>(search, planes, centres, search.support.rows_of(id)).run();
    centre = centres.end;
  }
}

}  // namespace

template <class T>
void search_in_tiles(const Device& device, const Search<T>& search) {
  const int64_t rows = search.support.rows + search.centres.rows;
  const int64_t count = round_up(ceil_divide(search.dims, kPerChunk<T>), kPlanesPerStage);
  const auto chunks = device.scratch<Chunk<T>>(rows * count);
  const ChunkPlanes<T> planes = {chunks, rows, count};
  device.launch_threads(chunk_planes_kernel<T>, rows * count, search, planes);
  // More than 64 slots take more walks, since the registers have no room for longer lists.
  const auto kernel = search.slots <= kWarpSize ? search_tiled_kernel<T, 1> : search_tiled_kernel<T, 2>;
  device.launch(kernel, ceil_divide(search.centres.rows, kTileCentres), kTileThreads, search, planes);
}

template void search_in_tiles(const Device&, const Search<float>&);
template void search_in_tiles(const Device&, const Search<double>&);

}  // namespace pk::gpu
