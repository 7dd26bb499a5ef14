// The first layer of a set abstraction, which writes each neighbour's row once and never groups its input.
#include "args/grouped.h"

#include "gemm/epilogue.h"
#include "runtime/indices.h"

PK_ISA_BEGIN
namespace {

template <class T, class P>
void write_rows(const GroupLinearArgs<T, P>& args) {
  using Acc = acc_t<T>;
  const int64_t channels = args.channels;
  const int64_t pitch = round_up(channels, kLanes<Acc>);
  std::vector<Acc> by_axis(3 * pitch);
  for (int64_t c = 0; c < channels; ++c) {
    for (int axis = 0; axis < 3; ++axis) {
      by_axis[axis * pitch + c] = args.weight.cpu_data()[c * args.weight.size(1) + axis];
    }
  }
  const Epilogue<T> epilogue(args.epilogue, channels);
  const int64_t* idx = args.idx.cpu_data();
  const T* projected = args.projected.cpu_data();
  const Acc* weight = by_axis.data();
  T* out = writable(args.out);
  T* offsets = writable(args.offsets);

  parallel_ranges(args.centres.size(0), grain_for(args.slots * channels), [&](int64_t begin, int64_t end) {
    for (int64_t centre = begin; centre < end; ++centre) {
      const P* own = args.centres.cpu_data() + 3 * centre;
      for (int64_t row = centre * args.slots; row < (centre + 1) * args.slots; ++row) {
        const int64_t point = idx[row];
        Vec<Acc> along[3];
        PK_UNROLL
        for (int axis = 0; axis < 3; ++axis) {
          const T offset = offset_in_units<T>(args.xyz.cpu_data(), point, own, args.unit, axis);
          offsets[3 * row + axis] = offset;
          along[axis] = splat(Acc(offset));
        }
        const T* features = projected && point >= 0 ? projected + point * channels : nullptr;
        epilogue.store_computed(row, 0, channels, out, [&](int64_t c) {
          Vec<Acc> sum = features ? load_wide(features + c, channels - c) : Vec<Acc>{};
          PK_UNROLL
          for (int axis = 0; axis < 3; ++axis) {
            sum = multiply_add(along[axis], load(weight + axis * pitch + c), sum);
          }
          return sum;
        });
      }
    }
  });
}

std::tuple<Tensor, Tensor> group_linear(Tensor xyz, Tensor centres, Tensor idx, double unit,
                                        OptionalTensor projected, Tensor weight, OptionalTensor mean,
                                        OptionalTensor variance, OptionalTensor norm_weight,
                                        OptionalTensor norm_bias, double eps, OptionalTensor residual,
                                        bool relu) {
  const EpilogueTensors epilogue = {mean, variance, norm_weight, norm_bias, eps, residual, relu};
  return dispatch_features("group_linear", weight, [&]<class T>() {
    return dispatch_positions("group_linear", xyz, [&]<class P>() {
      const GroupLinearArgs<T, P> args(xyz, centres, idx, unit, projected, weight, epilogue);
      check_indices(args.op, "idx", args.idx.cpu_data(), args.rows, args.points);
      write_rows(args);
      return args.results();
    });
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(group_linear); }
