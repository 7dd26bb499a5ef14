// A convolution's weights, rearranged so that each stage of its main loop is one straight copy.
#pragma once

#include "args/conv.h"
#include "operand.cuh"

namespace pk::gpu {

// A weight tensor as it was given, in either of the two dtypes that it may have.
template <class T>
struct Weights {
  explicit Weights(const ConvArgs<T>& args)
      : full_precision(args.low_precision_weight ? View<const void>() : args.weight),
        low_precision(args.weight),
        layout(args.layout),
        rounded(args.rounded) {}

  PK_DEVICE acc_t<T> at(int64_t tap, int64_t group, int64_t in, int64_t out) const {
    const int64_t index = layout.at(tap, group, in, out);
    if (!full_precision) {
      return low_precision[index];
    }
    return rounded ? acc_t<T>(T(full_precision[index])) : full_precision[index];
  }

  Ptr<const acc_t<T>> full_precision;
  Ptr<const T> low_precision;
  WeightLayout layout;
  bool rounded;
};

// The weights, padded with zeros and cut into stages: [tap][group][column block][step along K].
struct PackedShape {
  PackedShape(const Call& call, const Channels& channels, int columns, int block_k)
      : groups(channels.groups),
        group_in(channels.group_in),
        group_out(channels.group_out),
        columns(columns),
        column_blocks(ceil_divide(group_out, columns)),
        k_steps(ceil_divide(max(1, group_in), block_k)) {
    const int64_t stages = int64_t{groups} * column_blocks * k_steps;
    require_rows(stages, call.op, "on CUDA, each tap's packed weight");
    stages_per_tap = stages;
  }

  int groups;
  int group_in;
  int group_out;
  int columns;
  int column_blocks;
  int k_steps;
  int stages_per_tap;
};

template <class T>
__global__ void pack_weights_kernel(Weights<T> weights, PackedShape shape, int64_t chunks,
                                    Ptr<Chunk<T>> packed) {
  const int64_t index = thread_number();
  if (index >= chunks) {
    return;
  }
  // Neighbouring threads read neighbouring weights, whichever way those lie.
  const int64_t stage = index / (kChunksPerStage * shape.columns);
  const int in_stage = index % (kChunksPerStage * shape.columns);
  const bool along_columns = weights.layout.out_pitch == 1;
  const int column = along_columns ? in_stage % shape.columns : in_stage / kChunksPerStage;
  const int chunk = along_columns ? in_stage / shape.columns : in_stage % kChunksPerStage;
  const int64_t block = stage / shape.k_steps;
  const int64_t matrix = block / shape.column_blocks;
  const int64_t in = (stage % shape.k_steps * kChunksPerStage + chunk) * kPerChunk<T>;
  const int64_t out = block % shape.column_blocks * shape.columns + column;
  const int64_t tap = matrix / shape.groups;
  const int64_t group = matrix % shape.groups;
  Chunk<T> values = {};
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    if (in + i >= shape.group_in || out >= shape.group_out) {
      continue;
    }
    values.at[i] = T(weights.at(tap, group, in + i, out));
  }
  packed[stage * shape.columns * kChunksPerStage + Operand<T, 32, true>::swizzled(column, chunk)] = values;
}

}  // namespace pk::gpu
