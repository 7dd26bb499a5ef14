// Points in boxes, from both sides.
//
// For each point's lowest box, a thread runs through its scene's boxes. Its whole warp reads the same bounds
// at once. For each box's points, a warp takes one stretch of the cloud: it counts its members first, and
// once running sums have given it a place, lists them in order.
#include "args/box_points.h"
#include "runtime/batch.cuh"
#include "runtime/warp.cuh"
#include "spatial/boxes.cuh"

namespace pk::gpu {
namespace {

constexpr int kStretch = 1024;  // points: a detector's hundred or so boxes alone would not fill a GPU

template <class T>
__global__ void points_in_boxes_kernel(Ptr<const T> points, RaggedBatch clouds, BoxTable table,
                                       RaggedBatch scenes, Ptr<int64_t> out) {
  const int64_t row = thread_number();
  if (row >= clouds.rows) {
    return;
  }
  const T point[3] = {points[3 * row], points[3 * row + 1], points[3 * row + 2]};
  const Bounds spot = Bounds::of_point(point);
  const Range own = scenes.rows_of(clouds.id_of(row));
  int64_t box = own.begin;
  while (box < own.end && !(spot.meets(table.bounds[box]) && table.boxes[box].holds(point))) {
    ++box;
  }
  out[row] = box < own.end ? box : -1;
}

Tensor points_in_boxes(Tensor points, Tensor boxes, OptionalTensor batch_points, OptionalTensor batch_boxes,
                       double margin) {
  return dispatch_positions("points_in_boxes", points, [&]<class T>() {
    const PointsInBoxesArgs<T> args(points, boxes, batch_points, batch_boxes);
    const Device device(args);
    check_ascending(device, args.batch_points, INT64_MAX, Limit::kRows);
    check_ascending(device, args.batch_boxes, INT64_MAX, Limit::kRows);
    const PreparedBoxes prepared(device, args.boxes, margin);
    const RaggedBatch clouds = {.rows = points.size(0), .each = points.size(0), .ids = args.batch_points};
    const RaggedBatch scenes = {.rows = boxes.size(0), .each = boxes.size(0), .ids = args.batch_boxes};
    device.launch_threads(points_in_boxes_kernel<T>, clouds.rows, args.points, clouds, prepared.table(),
                          scenes, args.out);
    return args.out.tensor();
  });
}

// A warp's task is one box and one stretch of its cloud, with the stretches fastest.
template <class T>
struct MemberScan {
  Ptr<const T> points;
  BoxTable table;
  int64_t points_each;
  int64_t boxes_each;
  int64_t stretches;
  int64_t tasks;

  // Calls `visit(row, members before it)` on the lane that finds each member. Returns their number.
  template <class Visit>
  PK_DEVICE int scan(int64_t task, const Visit& visit) const {
    const int64_t number = task / stretches;
    const Box box = table.boxes[number];
    const Bounds bounds = table.bounds[number];
    const int64_t cloud_begin = number / boxes_each * points_each;
    const int64_t begin = cloud_begin + task % stretches * kStretch;
    const int64_t end = min(begin + kStretch, cloud_begin + points_each);
    int found = 0;
    for (int64_t first = begin; first < end; first += kWarpSize) {
      const int64_t row = first + lane();
      const bool inside =
          row < end && bounds.meets(Bounds::of_point<T>(points + 3 * row)) && box.holds<T>(points + 3 * row);
      const uint32_t members = ballot(inside);
      if (inside) {
        visit(row, found + count_below_lane(members));
      }
      found += __popc(members);
    }
    return found;
  }
};

template <class T>
__global__ void count_members_kernel(MemberScan<T> job, Ptr<int64_t> found) {
  const int64_t task = warp_number();
  if (task >= job.tasks) {
    return;
  }
  const int count = job.scan(task, [](int64_t, int) {});
  if (lane() == 0) {
    found[task] = count;
  }
}

// `ends` holds the running sums of the tasks' counts.
template <class T>
__global__ void list_members_kernel(MemberScan<T> job, Ptr<const T> box_rows, BoxGrid grid,
                                    Ptr<const int64_t> ends, Ptr<int64_t> counts, Ptr<int64_t> rows,
                                    Ptr<int64_t> cells) {
  const int64_t task = warp_number();
  if (task >= job.tasks) {
    return;
  }
  const int64_t number = task / job.stretches;
  const int64_t start = task > 0 ? ends[task - 1] : 0;
  if (task % job.stretches == 0 && lane() == 0) {
    counts[number] = ends[task + job.stretches - 1] - start;
  }
  if (ends[task] == start) {
    return;
  }
  job.scan(task, [&](int64_t row, int before) {
    rows[start + before] = row;
    cells[start + before] =
        cell_in_box<T>(job.table.boxes[number], box_rows + number * kBoxColumns, job.points + 3 * row, grid);
  });
}

std::tuple<Tensor, Tensor, Tensor> box_members(Tensor points, Tensor boxes, double margin,
                                               std::vector<int64_t> grid) {
  return dispatch_positions("box_members", points, [&]<class T>() {
    const BoxMembersArgs<T> args(points, boxes, grid);
    const Device device(args);
    const PreparedBoxes prepared(device, args.boxes, margin);
    const int64_t stretches = max<int64_t>(1, ceil_divide(args.points_each, kStretch));
    const MemberScan<T> job = {.points = args.points,
                               .table = prepared.table(),
                               .points_each = args.points_each,
                               .boxes_each = args.boxes_each,
                               .stretches = stretches,
                               .tasks = args.all_boxes * stretches};
    const auto found = device.call.output<int64_t>({job.tasks});
    device.launch_threads(count_members_kernel<T>, job.tasks * kWarpSize, job, found);
    const auto ends = running_sums(device, found.tensor());
    const auto [rows, cells] = args.output_members(read_total(device, ends));
    device.launch_threads(list_members_kernel<T>, job.tasks * kWarpSize, job, args.boxes, args.grid, ends,
                          args.counts, rows, cells);
    return std::tuple(args.counts.tensor(), rows.tensor(), cells.tensor());
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(points_in_boxes);
  PK_CUDA_OP(box_members);
}
