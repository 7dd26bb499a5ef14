// Greedy suppression. Each box that is kept looks up its neighbours in a tree, and strikes out the worse ones
// that still stand. So no pair is stored, and a box that is already struck out costs nothing more.
#include "args/nms.h"

#include "runtime/batch.h"
#include "spatial/box_tree.h"

PK_ISA_BEGIN
namespace {

template <class T>
void suppress_in_scene(const T* boxes, int64_t count, T threshold, bool* keep) {
  const BoxTree tree(boxes, count);
  std::fill_n(keep, count, true);
  for (int64_t row = 0; row < count; ++row) {
    if (!keep[row]) {
      continue;
    }
    const Box& better = tree.box(row);
    tree.for_each_meeting(better.bounds(), [&](int64_t other) {
      if ((other > row) & keep[other]) {
        keep[other] = !suppresses(better, tree.box(other), threshold);
      }
    });
  }
}

Tensor nms_mask(Tensor boxes, OptionalTensor batch, double threshold) {
  return dispatch_positions("nms", boxes, [&]<class T>() {
    const NmsArgs<T> args(boxes, batch, threshold);
    const auto scenes = split_batch(args.op, "batch", args.batch.cpu_data(), args.rows);
    bool* keep = writable(args.keep);
    parallel_tasks(scenes.size(), [&](int64_t at) {
      const CloudRows& scene = scenes[at];
      suppress_in_scene(args.boxes.cpu_data() + scene.begin * kBoxColumns, scene.end - scene.begin,
                        args.threshold, keep + scene.begin);
    });
    return args.keep.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(nms_mask); }
