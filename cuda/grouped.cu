// The first layer of a set abstraction, which writes each neighbour's row once and never groups its input.
// A block's weights are in shared memory: in half precision, a thread's share would not fit its registers.
#include "args/grouped.h"
#include "gemm/slab_columns.cuh"
#include "runtime/indices.cuh"

namespace pk::gpu {
namespace {

constexpr int kNeighboursInFlight = 2;

template <class T, class P>
struct GroupLinear {
  struct Neighbour {
    T offset[3];
    Chunk<T> projected;
  };

  Ptr<const P> xyz;
  Ptr<const P> centres;
  Ptr<const int64_t> idx;
  int64_t points;
  uint32_t slots;
  P unit;
  Matrix<const T> projected;
  Ptr<const T> weight;
  int64_t weight_pitch;
  Epilogue<T> epilogue;
  Matrix<T> out;
  Ptr<T> offsets;

  PK_DEVICE Neighbour load(uint32_t row, int channel, int count) const {
    const int64_t point = checked_index(idx[row], points);
    Neighbour found = {{},
                       projected.values && point >= 0 ? projected.load(point, channel, count) : Chunk<T>{}};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      found.offset[axis] = offset_in_units<T, P>(xyz, point, centres + 3 * int64_t{row / slots}, unit, axis);
    }
    return found;
  }
};

template <class T, class P>
__global__ void __launch_bounds__(kSlabThreads, 1)
    group_linear_kernel(Slabs<T> slabs, GroupLinear<T, P> job) {
  using Acc = acc_t<T>;
  PK_SHARED(affine, BlockTerms<T>);
  PK_SHARED(weight, Acc[3][kSlabChannels]);
  if (threadIdx.x < kSlabChannels) {
    const int channel = slabs.led_channel();
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      weight[axis][threadIdx.x] = channel >= 0 ? Acc(job.weight[channel * job.weight_pitch + axis]) : 0;
    }
  }
  const auto own = load_columns(slabs, affine, job.epilogue);  // whose barrier serves the weights too
  const int column = slabs.part().channel_in_block();
  const auto load = [&](int64_t row) { return job.load(row, own.first, own.count); };
  slabs.part().template for_each_row<kNeighboursInFlight>(load, [&](int64_t row, const auto& neighbour) {
    const auto value_of = [&](int i) {
      Acc sum = neighbour.projected.at[i];
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        sum = fma(Acc(neighbour.offset[axis]), weight[axis][column + i], sum);
      }
      return sum;
    };
    job.out.store(row, own.first, own.count, job.epilogue.finish(own, row, value_of));
    if (own.first == 0) {
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        job.offsets[3 * row + axis] = neighbour.offset[axis];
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
      const Device device(args);
      const int64_t width = args.channels;
      const GroupLinear<T, P> job = {.xyz = args.xyz,
                                     .centres = args.centres,
                                     .idx = args.idx,
                                     .points = args.points,
                                     .slots = static_cast<uint32_t>(args.slots),
                                     .unit = args.unit,
                                     .projected = {args.projected, width, width},
                                     .weight = args.weight,
                                     .weight_pitch = args.weight.size(1),
                                     .epilogue = {args.epilogue, width, width},
                                     .out = {args.out, width, width},
                                     .offsets = args.offsets};
      Slabs<T>(device, args.rows, width).launch(device, group_linear_kernel<T, P>, job);
      return args.results();
    });
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(group_linear); }
