// A ball query that looks only at the voxels around each centre's own. A warp takes each centre, and 32 cells
// of its window at a time, so that a vote puts the hits in the order of the table.
#include "args/voxel_query.h"
#include "runtime/warp.cuh"

namespace pk::gpu {
namespace {

template <class T>
struct VoxelQuery {
  Ptr<const T> xyz;
  int64_t points;
  Ptr<const T> centres;
  int64_t queries;
  Ptr<const int64_t> cells;
  Ptr<const int32_t> table;
  TableShape shape;
  T radius2;
  int64_t slots;
  Ptr<int64_t> out;
};

template <class T>
__global__ void voxel_query_kernel(VoxelQuery<T> job) {
  const int64_t centre = warp_number();
  if (centre >= job.queries) {
    return;
  }
  const int64_t* cell = job.cells + 4 * centre;
  const int64_t scene = cell[0];
  PK_DEVICE_REQUIRE(0 <= scene && scene < job.shape.scenes, "a cell must name one of the table's scenes");
  const CellRun along_z = job.shape.z.around(cell[1]);
  const CellRun along_y = job.shape.y.around(cell[2]);
  const CellRun along_x = job.shape.x.around(cell[3]);
  const uint32_t window = along_z.count * along_y.count * along_x.count;
  const auto row_at = [&](uint32_t place) {
    const uint32_t line = place / along_x.count;
    return job
        .table[job.shape.offset(scene, along_z.first + line / along_y.count,
                                along_y.first + line % along_y.count, along_x.first + place % along_x.count)];
  };

  int64_t* hits = job.out + centre * job.slots;
  int64_t found = 0;
  for (uint32_t first = 0; first < window && found < job.slots; first += kWarpSize) {
    const int64_t row = first + lane() < window ? row_at(first + lane()) : -1;
    PK_DEVICE_REQUIRE(row < job.points, "a table must hold -1 or one of the rows that it points into");
    const bool hit = row >= 0 && within_ball<T>(job.centres + 3 * centre, job.xyz + 3 * row, job.radius2);
    const uint32_t votes = ballot(hit);
    const int64_t slot = found + count_below_lane(votes);
    if (hit && slot < job.slots) {
      hits[slot] = row;
    }
    found += __popc(votes);
  }
  for (int64_t slot = found + lane(); slot < job.slots; slot += kWarpSize) {
    hits[slot] = -1;
  }
}

Tensor voxel_query(Tensor xyz, Tensor centres, Tensor cells, Tensor table, std::vector<int64_t> reach,
                   double radius, int64_t nsample) {
  return dispatch_positions("voxel_query", xyz, [&]<class T>() {
    const VoxelQueryArgs<T> args(xyz, centres, cells, table, reach, radius, nsample);
    const VoxelQuery<T> job = {.xyz = args.xyz,
                               .points = args.xyz.size(0),
                               .centres = args.centres,
                               .queries = args.centres.size(0),
                               .cells = args.cells,
                               .table = args.table,
                               .shape = args.shape,
                               .radius2 = args.radius2,
                               .slots = args.slots,
                               .out = args.out};
    Device(args).launch_threads(voxel_query_kernel<T>, job.queries * kWarpSize, job);
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(voxel_query); }
