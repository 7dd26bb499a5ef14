// A convolution's weights, rearranged so that each stage of its main loop is one straight copy.
#pragma once

#include "../runtime/warp.cuh"
#include "args/conv.h"
#include "operand.cuh"

namespace pk::gpu {

// A weight tensor as it was given, in either of the two dtypes that it may have.
template <class T>
struct Weights {
  Weights(const ConvArgs<T>& args, const WeightLayout& layout)
      : full_precision(args.low_precision_weight ? View<const void>() : args.weight),
        low_precision(args.weight),
        layout(layout),
        rounded(args.options.rounded) {}

  PK_DEVICE acc_t<T> at(int64_t index) const {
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

// The weights, padded with zeros and cut into panels: [tap][group][column block][chunk along K][column].
// It depends on the weights alone, so tiles of any height and depth read the same panels.
template <class T>
struct PackedShape {
  static constexpr int kFewestColumns = 32;

  PackedShape() = default;
  PackedShape(int64_t taps, int groups, int group_in, int group_out, bool tensor_cores)
      : groups(groups),
        group_in(group_in),
        group_out(group_out),
        depth(ceil_divide(max(1, group_in), kPerChunk<T>)) {
    // A narrow panel shares each stage with those of other taps. It has the fewest columns, so that pays
    // only if the extra column blocks do not outnumber the steps saved.
    const bool is_narrow =
        taps > 1 && depth <= kShallow / 2 && group_out <= kFewestColumns * kShallow / depth;
    // Wider tiles read each input row fewer times; FMA has no registers to spare for the widest.
    columns = is_narrow || group_out <= 32 ? kFewestColumns : group_out <= 64 || !tensor_cores ? 64 : 128;
    column_blocks = ceil_divide(group_out, columns);
    depth = is_narrow ? depth : round_up(depth, kShallow);
    tap_chunks = int64_t{groups} * column_blocks * depth * columns;
  }

  bool narrow() const { return depth < kShallow; }

  // Where a panel starts among the chunks of its tap.
  PK_DEVICE int64_t panel(int group, int column_block) const {
    return int64_t{group * column_blocks + column_block} * (depth * columns);
  }

  int groups = 0;
  int group_in = 0;
  int group_out = 0;
  int depth = 0;  // in chunks
  int columns = 0;
  int column_blocks = 0;
  int64_t tap_chunks = 0;
};

// A block of pack_weights_kernel takes a square of one tap's and group's weights through shared memory, so
// that both its loads and its stores are adjacent, whichever way the weights lie.
inline constexpr int kPackedSide = kWarpSize;
inline constexpr int kPackingWarps = 4;

template <class T>
struct PackedWeights {
  // The whole block writes the square that starts at `first_k` and `first_column`, and holds `at(k, column)`.
  template <class At>
  PK_DEVICE void write_square(int64_t tap, int group, uint32_t first_k, uint32_t first_column,
                              const At& at) const {
    const int column_block = first_column >> lowest_bit(shape.columns);
    if (column_block >= shape.column_blocks) {
      return;
    }
    Chunk<T>* top = chunks + tap * shape.tap_chunks + shape.panel(group, column_block) +
                    (first_column & (shape.columns - 1)) + lane();
#pragma unroll
    for (int first = 0; first < kPackedSide; first += kPackingWarps * kPerChunk<T>) {
      const int k = first + warp_in_block() * kPerChunk<T>;
      const int chunk = (first_k + k) / kPerChunk<T>;
      Chunk<T> values;
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        values.at[i] = T(at(k + i, lane()));
      }
      if (chunk < shape.depth) {
        top[chunk * shape.columns] = values;
      }
    }
  }

  PackedShape<T> shape;
  Ptr<Chunk<T>> chunks;
};

// Packs for the convolution itself, and for its transpose unless that has an empty shape.
template <class T>
__global__ void __launch_bounds__(kPackingWarps* kWarpSize)
    pack_weights_kernel(Weights<T> weights, bool tf32, uint32_t squares_in, uint32_t squares_out,
                        PackedWeights<T> forward, PackedWeights<T> transposed) {
  PK_SHARED(square, acc_t<T>[kPackedSide][kPackedSide + 1]);  // [in][out]; padded against bank conflicts
  const PackedShape<T>& shape = forward.shape;
  const uint32_t strip = blockIdx.x / squares_out;
  const uint32_t matrix = strip / squares_in;
  const uint32_t tap = matrix / shape.groups;
  const int group = matrix - tap * shape.groups;
  const int first_in = (strip - matrix * squares_in) * kPackedSide;
  const int first_out = (blockIdx.x - strip * squares_out) * kPackedSide;

  // Lanes run along the axis that is adjacent in memory, and warps along the other.
  const WeightLayout& layout = weights.layout;
  const bool lanes_along_out = layout.out_pitch == 1;
  const int in = lanes_along_out ? warp_in_block() : lane();
  const int out = lanes_along_out ? lane() : warp_in_block();
  const int ins_left = shape.group_in - first_in - in;
  const int outs_left = shape.group_out - first_out - out;
  const int lines_left = min(ins_left, outs_left) <= 0 ? 0 : lanes_along_out ? ins_left : outs_left;
  const int64_t first = layout.at(tap, group, first_in + in, first_out + out);
  const int64_t pitch = lanes_along_out ? layout.in_pitch : layout.out_pitch;
  acc_t<T> values[kPackedSide / kPackingWarps];
#pragma unroll
  for (int line = 0; line < kPackedSide; line += kPackingWarps) {
    values[line / kPackingWarps] = line < lines_left ? weights.at(first + line * pitch) : 0;
  }
#pragma unroll
  for (int line = 0; line < kPackedSide; line += kPackingWarps) {
    acc_t<T> value = values[line / kPackingWarps];
    if constexpr (std::is_same_v<T, float>) {
      value = tf32 ? bits_as<float>(ptx::round_to_tf32(bits_as<uint32_t>(value))) : value;
    }
    square[lanes_along_out ? in + line : in][lanes_along_out ? out : out + line] = value;
  }
  __syncthreads();

  forward.write_square(tap, group, first_in, first_out, [&](int k, int column) { return square[k][column]; });
  if (transposed.chunks) {
    transposed.write_square(tap, group, first_out, first_in,
                            [&](int k, int column) { return square[column][k]; });
  }
}

// The taps keep their order, even if `args` mirrors them. With `tf32`, the weights are rounded to it.
template <class T>
void pack_weights(const Device& device, const ConvArgs<T>& args, bool tf32, const PackedWeights<T>& forward,
                  const PackedWeights<T>& transposed) {
  const auto squares = [](const PackedShape<T>& as_k, const PackedShape<T>& as_columns) {
    return ceil_divide(max(as_k.depth * kPerChunk<T>, as_columns.column_blocks * as_columns.columns),
                       kPackedSide);
  };
  const int64_t squares_in = squares(forward.shape, transposed.shape);
  const int64_t squares_out = squares(transposed.shape, forward.shape);
  const WeightLayout layout(args.channels, args.map.taps, {.transposed = args.options.transposed});
  device.launch(pack_weights_kernel<T>, args.map.taps * args.channels.groups * squares_in * squares_out,
                kPackingWarps * kWarpSize, Weights<T>(args, layout), tf32, squares_in, squares_out, forward,
                transposed);
}

}  // namespace pk::gpu
