// Voxelisation: find each point's cell, radix-sort the cells, and number the runs.
#include "args/sites.h"
#include "support/indices.h"
#include "support/simd.h"
#include "support/sort.h"

PK_ISA_BEGIN
namespace {

constexpr int32_t kNoVoxel = -1;  // as a batch id, it sorts non-finite points ahead of all others

template <class T>
SiteBox find_cells(const VoxelizeArgs<T>& args, Site* sites) {
  const int64_t grain = grain_for(4), *batch = args.batch.host();
  std::vector<SiteBox> boxes(ceil_divide(args.rows, grain));
  parallel_ranges(args.rows, grain, [&](int64_t begin, int64_t end) {
    const VoxelGrid grid = args.grid;
    SiteBox box;
    for (int64_t row = begin; row < end; ++row) {
      const T* point = args.points.host() + 3 * row;
      const double x = grid.cell(point[0], 0), y = grid.cell(point[1], 1), z = grid.cell(point[2], 2);
      if (VoxelGrid::fits(x) & VoxelGrid::fits(y) & VoxelGrid::fits(z)) [[likely]] {
        const Site site = {
            {batch ? static_cast<int32_t>(batch[row]) : 0, int32_t(x), int32_t(y), int32_t(z)}};
        box.include(site);
        sites[row] = site;
      } else if (is_finite(point)) {
        args.fail_out_of_range(row);
      } else {
        sites[row].at[0] = kNoVoxel;
      }
    }
    boxes[begin / grain] = box;
  });
  return SiteBox::around(boxes);
}

using Voxels = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Voxels voxelize(Tensor points, OptionalTensor batch, std::vector<double> size, std::vector<double> origin) {
  return dispatch_positions("voxelize", points, [&]<class T>() {
    const VoxelizeArgs<T> args(points, batch, size, origin);
    const auto clouds = split_batch(args.op, "batch", args.batch.host(), args.rows);
    if (!clouds.empty())
      require(clouds.back().id <= INT32_MAX, args.op, "batch must fit int32, got ", clouds.back().id);

    const Buffer<Site> sites(args.rows);
    SiteBox box = find_cells(args, sites.get());
    const Site nowhere = {{kNoVoxel, box.lo.at[1], box.lo.at[2], box.lo.at[3]}};
    int64_t skipped = 0;
    for (int64_t row = 0; row < args.rows; ++row) {
      if (sites[row].at[0] == kNoVoxel) sites[row] = nowhere, ++skipped;
    }
    if (skipped) box.include(nowhere);

    const SiteOrder order(sites.get(), args.rows, box);
    const int64_t voxels = order.count_distinct() - (skipped > 0);
    const auto coords = output_sites(args, voxels);
    const auto inverse = args.template output<int64_t>({args.rows});
    const auto first = args.template output<int64_t>({voxels}),
               counts = args.template output<int64_t>({voxels});

    // `counts` first holds the rank at which each voxel ends.
    int64_t *voxel_of = writable(inverse), *ends = writable(counts), voxel = -1;
    for (int64_t rank = 0; rank < skipped; ++rank) voxel_of[order.row(rank)] = -1;
    for (int64_t rank = skipped; rank < args.rows; ++rank) {
      voxel += !order.repeats_previous(rank);
      voxel_of[order.row(rank)] = voxel;
      ends[voxel] = rank + 1;
    }
    int64_t *first_row = writable(first), begin = skipped;
    Site* cells = writable(coords);
    for (voxel = 0; voxel < voxels; ++voxel) {
      cells[voxel] = sites[first_row[voxel] = order.row(begin)];
      ends[voxel] -= std::exchange(begin, ends[voxel]);
    }
    return Voxels(coords.tensor(), inverse.tensor(), first.tensor(), counts.tensor());
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(voxelize); }
