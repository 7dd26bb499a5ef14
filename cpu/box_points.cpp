// Points in boxes, from both sides: each point's lowest box, through a tree of the boxes, and all of each
// box's points, by a scan that meets them in order.
#include "args/box_points.h"

#include <cstring>
#include <numeric>

#include "runtime/batch.h"
#include "spatial/box_tree.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kWorkPerLookUp = 16;

// The ascending rows of a scene's boxes, less repeats. Those are never lowest, yet a point would meet them
// all.
template <class T>
std::vector<int64_t> distinct_boxes(const T* boxes, CloudRows scene) {
  std::vector<int64_t> rows(scene.end - scene.begin);
  std::iota(rows.begin(), rows.end(), scene.begin);
  const auto compare = [=](int64_t a, int64_t b) {
    return std::memcmp(boxes + a * kBoxColumns, boxes + b * kBoxColumns, kBoxColumns * sizeof(T));
  };
  std::stable_sort(rows.begin(), rows.end(), [&](int64_t a, int64_t b) { return compare(a, b) < 0; });
  const auto repeats = std::ranges::unique(rows, [&](int64_t a, int64_t b) { return compare(a, b) == 0; });
  rows.erase(repeats.begin(), repeats.end());
  std::ranges::sort(rows);
  return rows;
}

template <class T>
void find_lowest_boxes(const PointsInBoxesArgs<T>& args, CloudRows points, CloudRows scene, double margin) {
  const std::vector<int64_t> box_rows = distinct_boxes(args.boxes.cpu_data(), scene);
  const int64_t count = box_rows.size();
  std::vector<T> boxes(count * kBoxColumns);
  for (int64_t box = 0; box < count; ++box) {
    std::copy_n(args.boxes.cpu_data() + box_rows[box] * kBoxColumns, kBoxColumns, &boxes[box * kBoxColumns]);
  }
  const BoxTree tree(boxes.data(), count, margin);
  int64_t* out = args.out.cpu_data();
  parallel_ranges(points.end - points.begin, grain_for(kWorkPerLookUp), [&](int64_t begin, int64_t end) {
    for (int64_t row = points.begin + begin; row < points.begin + end; ++row) {
      const T* point = args.points.cpu_data() + 3 * row;
      int64_t lowest = count;
      tree.for_each_meeting(Bounds::of_point(point), [&](int64_t box) {
        if (box < lowest && tree.box(box).holds(point)) {
          lowest = box;
        }
      });
      out[row] = lowest < count ? box_rows[lowest] : -1;
    }
  });
}

Tensor points_in_boxes(Tensor points, Tensor boxes, OptionalTensor batch_points, OptionalTensor batch_boxes,
                       double margin) {
  return dispatch_positions("points_in_boxes", points, [&]<class T>() {
    const PointsInBoxesArgs<T> args(points, boxes, batch_points, batch_boxes);
    const auto clouds = split_batch(args.op, "batch_points", args.batch_points.cpu_data(), points.size(0));
    const auto scenes = split_batch(args.op, "batch_boxes", args.batch_boxes.cpu_data(), boxes.size(0));
    writable(args.out);
    for (const CloudRows& cloud : clouds) {
      const auto scene = std::ranges::lower_bound(scenes, cloud.id, {}, &CloudRows::id);
      const bool has_boxes = scene != scenes.end() && scene->id == cloud.id;
      find_lowest_boxes(args, cloud, has_boxes ? *scene : CloudRows{}, margin);
    }
    return args.out.tensor();
  });
}

// Calls `visit(box's number, box, point's row, point)` for each member. A box's all come on one thread.
template <class T, class Visit>
void for_each_member(const BoxMembersArgs<T>& args, double margin, const Visit& visit) {
  parallel_ranges(args.all_boxes, grain_for(args.points_each), [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const Box box = Box::from_row(args.boxes.cpu_data() + number * kBoxColumns, margin);
      const Bounds bounds = box.bounds();
      const int64_t first = number / args.boxes_each * args.points_each;
      for (int64_t row = first; row < first + args.points_each; ++row) {
        const T* point = args.points.cpu_data() + 3 * row;
        if (bounds.meets(Bounds::of_point(point)) && box.holds(point)) {
          visit(number, box, row, point);
        }
      }
    }
  });
}

std::tuple<Tensor, Tensor, Tensor> box_members(Tensor points, Tensor boxes, double margin,
                                               std::vector<int64_t> grid) {
  return dispatch_positions("box_members", points, [&]<class T>() {
    const BoxMembersArgs<T> args(points, boxes, grid);
    int64_t* counts = writable(args.counts);
    std::fill_n(counts, args.all_boxes, 0);
    for_each_member(args, margin, [&](int64_t number, const Box&, int64_t, const T*) { ++counts[number]; });

    std::vector<int64_t> next(args.all_boxes + 1);
    std::partial_sum(counts, counts + args.all_boxes, next.begin() + 1);
    const auto members = args.output_members(next.back());
    int64_t* rows = writable(members.first);
    int64_t* cells = writable(members.second);
    for_each_member(args, margin, [&](int64_t number, const Box& box, int64_t row, const T* point) {
      rows[next[number]] = row;
      cells[next[number]] = cell_in_box(box, args.boxes.cpu_data() + number * kBoxColumns, point, args.grid);
      ++next[number];
    });
    return std::tuple(args.counts.tensor(), members.first.tensor(), members.second.tensor());
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(points_in_boxes);
  PK_CPU_OP(box_members);
}
