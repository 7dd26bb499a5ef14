// Voxelisation: find each point's cell, sort the cells, and number the runs.
#include "args/voxelize.h"
#include "runtime/batch.cuh"
#include "sparse/site_order.cuh"

namespace pk::gpu {
namespace {

template <class T>
__global__ void find_cells_kernel(Ptr<const T> points, Ptr<const int64_t> batch, int64_t rows, VoxelGrid grid,
                                  Ptr<Site> sites) {
  const int64_t row = thread_number();
  if (row >= rows) {
    return;
  }
  const T* point = points + 3 * row;
  const double x = grid.cell(point[0], 0);
  const double y = grid.cell(point[1], 1);
  const double z = grid.cell(point[2], 2);
  if (VoxelGrid::fits(x) && VoxelGrid::fits(y) && VoxelGrid::fits(z)) {
    sites[row] = {{batch ? static_cast<int32_t>(batch[row]) : 0, int32_t(x), int32_t(y), int32_t(z)}};
  } else {
    sites[row] = {{is_finite(point) ? kBeyondRange : kNoSite}};
  }
}

__global__ void list_voxels_kernel(Ptr<const Site> sites, Ptr<const int64_t> order,
                                   Ptr<const int64_t> distinct_so_far, int64_t rows, Ptr<Site> coords,
                                   Ptr<int64_t> inverse, Ptr<int64_t> first, Ptr<int64_t> counts) {
  const int64_t rank = thread_number();
  if (rank >= rows) {
    return;
  }
  const int64_t row = order[rank];
  const int64_t voxel = distinct_so_far[rank] - 1;
  inverse[row] = voxel;
  if (!starts_run(distinct_so_far, rank)) {
    return;
  }
  coords[voxel] = sites[row];
  first[voxel] = row;
  counts[voxel] =
      partition_point(rank, rows, [&](int64_t at) { return distinct_so_far[at] == voxel + 1; }) - rank;
}

using Voxels = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Voxels voxelize(Tensor points, OptionalTensor batch, std::vector<double> size, std::vector<double> origin) {
  return dispatch_positions("voxelize", points, [&]<class T>() {
    const VoxelizeArgs<T> args(points, batch, size, origin);
    const Device device(args);
    const int64_t rows = args.rows;
    check_ascending(device, args.batch, INT32_MAX, Limit::kInt32);
    const auto sites = output_sites(args, rows);
    device.launch_threads(find_cells_kernel<T>, rows, args.points, args.batch, rows, args.grid, sites);
    const Survey survey = survey_sites(device, sites, rows, /*marked=*/true);
    if (survey.first_beyond_range < rows) {
      args.fail_out_of_range(survey.first_beyond_range);
    }

    const SiteOrder order(device, sites, rows, survey.box);
    const int64_t voxels = read_total(device, order.distinct_so_far);
    const auto coords = output_sites(args, voxels);
    const auto inverse = args.template output<int64_t>({rows});
    const auto first = args.template output<int64_t>({voxels});
    const auto counts = args.template output<int64_t>({voxels});
    device.launch_threads(list_voxels_kernel, rows, sites, order.rows, order.distinct_so_far, rows, coords,
                          inverse, first, counts);
    return Voxels(coords.tensor(), inverse.tensor(), first.tensor(), counts.tensor());
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(voxelize); }
