// A ball query that looks only at the voxels around each centre's own, in the order of the table.
#include "args/voxel_query.h"

#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/parallel.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kWorkPerCentre = 512;

// Returns how many slots it filled.
template <class T>
int64_t query_centre(const VoxelQueryArgs<T>& args, int64_t points, int64_t centre, int64_t* hits) {
  const TableShape& shape = args.shape;
  const int64_t* cell = args.cells.cpu_data() + 4 * centre;
  require(0 <= cell[0] && cell[0] < shape.scenes, args.op, "cells must name one of the table's ",
          shape.scenes, " scenes, got ", cell[0]);
  const CellRun along_z = shape.z.around(cell[1]);
  const CellRun along_y = shape.y.around(cell[2]);
  const CellRun along_x = shape.x.around(cell[3]);
  const T* position = args.centres.cpu_data() + 3 * centre;
  int64_t found = 0;
  for (int32_t z = along_z.first; z < along_z.first + along_z.count; ++z) {
    for (int32_t y = along_y.first; y < along_y.first + along_y.count; ++y) {
      const int32_t* line = args.table.cpu_data() + shape.offset(cell[0], z, y, along_x.first);
      for (int32_t x = 0; x < along_x.count; ++x) {
        const int64_t row = line[x];
        if (row < 0) {
          continue;
        }
        require(row < points, args.op, "table must hold -1 or one of ", points, " rows, got ", row);
        if (!within_ball(position, args.xyz.cpu_data() + 3 * row, args.radius2)) {
          continue;
        }
        hits[found] = row;
        ++found;
        if (found == args.slots) {
          return found;
        }
      }
    }
  }
  return found;
}

Tensor voxel_query(Tensor xyz, Tensor centres, Tensor cells, Tensor table, std::vector<int64_t> reach,
                   double radius, int64_t nsample) {
  return dispatch_positions("voxel_query", xyz, [&]<class T>() {
    const VoxelQueryArgs<T> args(xyz, centres, cells, table, reach, radius, nsample);
    const int64_t points = args.xyz.size(0);
    int64_t* out = writable(args.out);
    parallel_ranges(args.centres.size(0), grain_for(kWorkPerCentre), [&](int64_t begin, int64_t end) {
      for (int64_t centre = begin; centre < end; ++centre) {
        int64_t* hits = out + centre * args.slots;
        const int64_t found = query_centre(args, points, centre, hits);
        std::fill(hits + found, hits + args.slots, -1);
      }
    });
    return args.out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(voxel_query); }
