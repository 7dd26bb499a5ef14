// Voxelisation: find each point's cell, radix-sort the cells, and number the runs.
#include <atomic>

#include "args/voxelize.h"
#include "runtime/batch.h"
#include "runtime/parallel.h"
#include "runtime/simd.h"
#include "sparse/site_order.h"

PK_ISA_BEGIN
namespace {

constexpr int32_t kNoVoxel = -1;  // as a batch id, it sorts non-finite points ahead of all others

constexpr int kBatch = 256;      // points whose cells are found in one vector loop
constexpr int kRanksAhead = 32;  // whose rows are prefetched

// Returns the box of the finite points, and whether there are others.
template <class T>
std::pair<SiteBox, bool> find_cells(const VoxelizeArgs<T>& args, int64_t begin, int64_t end, Site* sites) {
  // Coordinates are taken as one stream, beside the grid's three values repeated.
  double origin[3 * kBatch];
  double size[3 * kBatch];
  for (int at = 0; at < 3 * min<int64_t>(kBatch, end - begin); ++at) {
    origin[at] = args.grid.origin.at[at % 3];
    size[at] = args.grid.size.at[at % 3];
  }
  const int64_t* batch = args.batch.cpu_data();
  Vec<int32_t, 4> lo = Vec<int32_t, 4>{} + INT32_MAX;
  Vec<int32_t, 4> hi = Vec<int32_t, 4>{} + INT32_MIN;
  bool skipped = false;
  for (int64_t first = begin; first < end; first += kBatch) {
    const int count = min<int64_t>(kBatch, end - first);
    const T* points = args.points.cpu_data() + 3 * first;
    double cells[3 * kBatch];
    int32_t whole[1 + 3 * kBatch];  // the cells as integers, after one spare value
    whole[0] = 0;
    int32_t misfits = 0;
    for (int at = 0; at < 3 * count; ++at) {
      cells[at] = VoxelGrid::cell(points[at], origin[at], size[at]);
      misfits |= !VoxelGrid::fits(cells[at]);
      whole[1 + at] = static_cast<int32_t>(min<double>(max<double>(cells[at], INT32_MIN), INT32_MAX));
    }
    for (int at = 0; at < count; ++at) {
      Vec<int32_t, 4> site;  // loaded from one value before the cell, which the batch id then replaces
      std::memcpy(&site, &whole[3 * at], sizeof site);
      site[0] = batch ? static_cast<int32_t>(batch[first + at]) : 0;
      if (!misfits || std::all_of(cells + 3 * at, cells + 3 * at + 3, VoxelGrid::fits)) [[likely]] {
        lo = min(lo, site);
        hi = max(hi, site);
      } else {
        if (is_finite(points + 3 * at)) {
          args.fail_out_of_range(first + at);
        }
        site[0] = kNoVoxel;
        skipped = true;
      }
      std::memcpy(&sites[first + at], &site, sizeof site);
    }
  }
  // Lane by lane: with a cast, GCC would keep the bounds in memory all through the loop.
  return {{.lo = {{lo[0], lo[1], lo[2], lo[3]}}, .hi = {{hi[0], hi[1], hi[2], hi[3]}}}, skipped};
}

// Returns the box of all sites, and how many points have no voxel. Those share one site, which sorts first.
template <class T>
std::pair<SiteBox, int64_t> find_sites(const VoxelizeArgs<T>& args, Site* sites) {
  const int64_t grain = grain_for(4);
  std::vector<SiteBox> boxes(ceil_divide(args.rows, grain));
  std::atomic<bool> any_skipped = false;
  parallel_ranges(args.rows, grain, [&](int64_t begin, int64_t end) {
    const auto [box, skipped] = find_cells(args, begin, end, sites);
    boxes[begin / grain] = box;
    if (skipped) {
      any_skipped = true;
    }
  });
  SiteBox box = SiteBox::around(boxes);
  int64_t skipped = 0;
  if (any_skipped) {
    const Site nowhere = {{kNoVoxel, box.lo.at[1], box.lo.at[2], box.lo.at[3]}};
    for (int64_t row = 0; row < args.rows; ++row) {
      if (sites[row].at[0] == kNoVoxel) {
        sites[row] = nowhere;
        ++skipped;
      }
    }
    box.include(nowhere);
  }
  return {box, skipped};
}

using Voxels = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Voxels voxelize(Tensor points, OptionalTensor batch, std::vector<double> size, std::vector<double> origin) {
  return dispatch_positions("voxelize", points, [&]<class T>() {
    const VoxelizeArgs<T> args(points, batch, size, origin);
    const auto clouds = split_batch(args.op, "batch", args.batch.cpu_data(), args.rows);
    if (!clouds.empty()) {
      require(clouds.back().id <= INT32_MAX, args.op, "batch must fit int32, got ", clouds.back().id);
    }

    const Buffer<Site> sites(args.rows);
    const auto [box, skipped] = find_sites(args, sites.get());
    const SiteOrder order(sites.get(), args.rows, box);
    const std::vector<SiteOrder::Part> parts = order.split(skipped);
    const int64_t voxels = parts.back().distinct_before;
    const auto coords = output_sites(args, voxels);
    const auto inverse = args.template output<int64_t>({args.rows});
    const auto first = args.template output<int64_t>({voxels});
    const auto counts = args.template output<int64_t>({voxels});

    int64_t* voxel_of = writable(inverse);
    int64_t* first_row = writable(first);
    int64_t* sizes = writable(counts);
    Site* cells = writable(coords);
    for (int64_t rank = 0; rank < parts[0].rank; ++rank) {
      voxel_of[order.row(rank)] = -1;
    }
    parallel_tasks(parts.size() - 1, [&](int64_t index) {
      const auto [begin, first_voxel] = parts[index];
      const auto [end, end_voxel] = parts[index + 1];
      // Without a branch on where runs end: each voxel's size first holds the rank at which it ends.
      int64_t current = first_voxel - 1;
      for (int64_t rank = begin; rank < end; ++rank) {
        prefetch(voxel_of + order.row(min(rank + kRanksAhead, end - 1)));
        current += !order.repeats_previous(rank);
        voxel_of[order.row(rank)] = current;
        sizes[current] = rank + 1;
      }
      int64_t run_begin = begin;
      for (int64_t voxel = first_voxel; voxel < end_voxel; ++voxel) {
        const int64_t run_end = sizes[voxel];
        cells[voxel] = order.site(run_begin);
        first_row[voxel] = order.row(run_begin);
        sizes[voxel] = run_end - run_begin;
        run_begin = run_end;
      }
    });
    return Voxels(coords.tensor(), inverse.tensor(), first.tensor(), counts.tensor());
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(voxelize); }
