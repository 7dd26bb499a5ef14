// The overlap of each box with each other box of its scene, and its gradient. A row visits only the columns
// whose bounds meet its own, so no thread shares a result.
#include "args/box_overlap.h"

#include "spatial/box_tree.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kWorkPerPair = 256;
constexpr int64_t kMaxScanned = 16;  // rows or columns: so few do not repay a tree

// Calls `fill(row, for_each_partner)` for each row of `a`, counted through all scenes.
// `for_each_partner(visit)` then calls `visit(own box, other box, column)` wherever their bounds meet.
template <class T, class Fill>
void for_each_row(const BoxPairs<T>& args, const Fill& fill) {
  const T* a = args.a.cpu_data();
  const T* b = args.b.cpu_data();
  if (args.columns <= kMaxScanned && args.rows <= kMaxScanned) {
    const int64_t grain = grain_for(kWorkPerPair * args.columns);
    parallel_ranges(args.scenes * args.rows, grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const Box own = Box::from_row(a + row * kBoxColumns);
        const T* others = b + row / args.rows * args.columns * kBoxColumns;
        fill(row, [&](const auto& visit) {
          for (int64_t column = 0; column < args.columns; ++column) {
            const Box other = Box::from_row(others + column * kBoxColumns);
            if (own.bounds().meets(other.bounds())) {
              visit(own, other, column);
            }
          }
        });
      }
    });
    return;
  }

  for (int64_t scene = 0; scene < args.scenes; ++scene) {
    const BoxTree others(b + scene * args.columns * kBoxColumns, args.columns);
    parallel_ranges(args.rows, grain_for(kWorkPerPair + args.columns), [&](int64_t begin, int64_t end) {
      for (int64_t row = scene * args.rows + begin; row < scene * args.rows + end; ++row) {
        const Box own = Box::from_row(a + row * kBoxColumns);
        fill(row, [&](const auto& visit) {
          others.for_each_meeting(own.bounds(),
                                  [&](int64_t column) { visit(own, others.box(column), column); });
        });
      }
    });
  }
}

Tensor box_overlap(Tensor a, Tensor b, StringArg measure) {
  return dispatch_positions("box_overlap", a, [&]<class T>() {
    const BoxOverlapArgs<T> args(a, b, measure);
    T* out = writable(args.out);
    for_each_row(args, [&](int64_t row, const auto& for_each_partner) {
      T* values = out + row * args.columns;
      std::fill_n(values, args.columns, T{0});
      for_each_partner([&](const Box& own, const Box& other, int64_t column) {
        values[column] = overlap(own, other, args.measure);
      });
    });
    return args.out.tensor();
  });
}

Tensor box_overlap_grad(Tensor grad, Tensor a, Tensor b, StringArg measure) {
  return dispatch_positions("box_overlap_grad", a, [&]<class T>() {
    const BoxOverlapGradArgs<T> args(grad, a, b, measure);
    T* grad_a = writable(args.grad_a);
    for_each_row(args, [&](int64_t row, const auto& for_each_partner) {
      const T* weights = args.grad.cpu_data() + row * args.columns;
      BoxSlopes sum;
      for_each_partner([&](const Box& own, const Box& other, int64_t column) {
        if (weights[column] != 0) {  // a loss over matched pairs weighs few of them
          sum.add(overlap_slopes(own, other, args.measure), weights[column]);
        }
      });
      std::copy_n(sum.by, kBoxColumns, grad_a + row * kBoxColumns);
    });
    return args.grad_a.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(box_overlap);
  PK_CPU_OP(box_overlap_grad);
}
