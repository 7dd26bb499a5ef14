// Interpolation and its two adjoints. `spread` is also the gradient of gathering.
//
// Vectors always run along channels. Packed features lie that way already. Dense ones are transposed a
// vector's worth of channels at a time, so that each neighbour costs one load rather than one per channel.
#include "args/interpolate.h"
#include "runtime/convert.h"
#include "runtime/indices.h"

PK_ISA_BEGIN
namespace {

// Up to one vector of channels from one dense cloud, a [channels, rows] matrix.
template <class T>
struct ChannelBlock {
  using Acc = acc_t<std::remove_const_t<T>>;
  static constexpr int kWidth = kLanes<Acc>;

  ChannelBlock(const IndexedArgs& args, int64_t cloud, int64_t channel, T* features, int64_t rows)
      : planes(features + (cloud * args.channels + channel) * rows),
        channels(min<int64_t>(kWidth, args.channels - channel)),
        rows(rows) {}

  // Calls `visit(row, its channels)` for every row.
  template <class Visit>
  PK_INLINE void read(const Visit& visit) const {
    for (int64_t first = 0; first < rows; first += kWidth) {
      Vec<Acc> square[kWidth];
      PK_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        square[c] = c < channels ? load_wide(planes + c * rows + first, rows - first) : Vec<Acc>{};
      }
      transpose(square);
      for (int64_t row = first; row < min(rows, first + kWidth); ++row) {
        visit(row, square[row - first]);
      }
    }
  }

  // Sets every row to `channels_of(row)`.
  template <class ChannelsOf>
  PK_INLINE void write(const ChannelsOf& channels_of) const {
    for (int64_t first = 0; first < rows; first += kWidth) {
      Vec<Acc> square[kWidth];
      for (int at = 0; at < kWidth; ++at) {
        square[at] = first + at < rows ? channels_of(first + at) : Vec<Acc>{};
      }
      transpose(square);
      PK_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        if (c < channels) {
          store_narrow(planes + c * rows + first, square[c], rows - first);
        }
      }
    }
  }

  Buffer<Acc> transposed() const {
    Buffer<Acc> table(rows * kWidth);
    read([to = table.get()](int64_t row, Vec<Acc> values) { store(to + row * kWidth, values); });
    return table;
  }

  T* planes;
  int64_t channels;
  int64_t rows;
};

template <class T, class Body>
void for_each_channel_block(const IndexedArgs& args, const Body& body) {
  const int64_t blocks = ceil_divide(args.channels, kLanes<acc_t<T>>);
  parallel_tasks(args.clouds * blocks,
                 [&](int64_t task) { body(task / blocks, task % blocks * kLanes<acc_t<T>>); });
}

// The weighted sum of `channels_of(row)` over one query's neighbours.
template <class Acc, class ChannelsOf>
PK_INLINE Vec<Acc> blend(const int64_t* idx, const Acc* weight, int64_t neighbours,
                         const ChannelsOf& channels_of) {
  Vec<Acc> sum = {};
  for (int64_t k = 0; k < neighbours; ++k) {
    if (idx[k] >= 0) {
      sum = multiply_add(channels_of(idx[k]), splat(weight[k]), sum);
    }
  }
  return sum;
}

template <class T>
void run(const InterpolateArgs<T>& args) {
  using Acc = acc_t<T>;
  const int64_t* idx = args.idx.cpu_data();
  const int64_t neighbours = args.neighbours;
  const int64_t channels = args.channels;
  const Acc* weight = args.weight.cpu_data();
  const T* features = args.features.cpu_data();
  T* out = writable(args.out);
  if (args.dense) {
    return for_each_channel_block<T>(args, [&](int64_t cloud, int64_t channel) {
      const Buffer<Acc> table = ChannelBlock(args, cloud, channel, features, args.points).transposed();
      ChannelBlock(args, cloud, channel, out, args.queries)
          .write([=, first = cloud * args.queries, from = table.get()](int64_t query) {
            const int64_t at = (first + query) * neighbours;
            return blend(idx + at, weight + at, neighbours,
                         [=](int64_t row) { return load(from + row * kLanes<Acc>); });
          });
    });
  }
  parallel_ranges(args.queries, grain_for(channels * neighbours), [=](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      const int64_t at = query * neighbours;
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        const auto channels_of = [=](int64_t row) {
          return load_wide(features + row * channels + c, channels - c);
        };
        store_narrow(out + query * channels + c, blend(idx + at, weight + at, neighbours, channels_of),
                     channels - c);
      }
    }
  });
}

template <class T>
void run(const SpreadArgs<T>& args) {
  using Acc = acc_t<T>;
  const int64_t* idx = args.idx.cpu_data();
  const int64_t neighbours = args.neighbours;
  const int64_t channels = args.channels;
  const Acc* weight = args.weight.cpu_data();
  const T* values = args.values.cpu_data();
  T* out = writable(args.out);
  if (args.dense) {
    return for_each_channel_block<T>(args, [&](int64_t cloud, int64_t channel) {
      const Buffer<Acc> table(args.points * kLanes<Acc>);
      Acc* sums = table.get();
      std::fill_n(sums, args.points * kLanes<Acc>, Acc{0});
      ChannelBlock(args, cloud, channel, values, args.queries)
          .read([=, first = cloud * args.queries](int64_t query, Vec<Acc> value) {
            const int64_t begin = (first + query) * neighbours;
            for (int64_t at = begin; at < begin + neighbours; ++at) {
              if (idx[at] < 0) {
                continue;
              }
              Acc* sum = sums + idx[at] * kLanes<Acc>;
              store(sum, weight ? multiply_add(value, splat(weight[at]), load(sum)) : value + load(sum));
            }
          });
      ChannelBlock(args, cloud, channel, out, args.points).write([=](int64_t row) {
        return load(sums + row * kLanes<Acc>);
      });
    });
  }
  const InvertedIndex users(idx, args.idx.numel(), args.points);
  const int64_t grain = grain_for(channels * (1 + args.idx.numel() / (1 + args.points)));
  parallel_ranges(args.points, grain, [&](int64_t begin, int64_t end) {
    const Buffer<Acc> sum(round_up(channels, kLanes<Acc>));
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        store(&sum[c], Vec<Acc>{});
      }
      for (const int64_t at : users[row]) {
        const T* value = values + (neighbours == 1 ? at : at / neighbours) * channels;
        const Vec<Acc> share = splat(weight ? weight[at] : Acc{1});
        for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
          store(&sum[c], multiply_add(load_wide(value + c, channels - c), share, load(&sum[c])));
        }
      }
      narrow_row(sum.get(), channels, out + row * channels);
    }
  });
}

template <class T>
void run(const NeighbourDotArgs<T>& args) {
  using Acc = acc_t<T>;
  const int64_t* idx = args.idx.cpu_data();
  const int64_t neighbours = args.neighbours;
  const int64_t channels = args.channels;
  const T* features = args.features.cpu_data();
  const T* values = args.values.cpu_data();
  Acc* out = writable(args.out);
  std::fill_n(out, args.out.numel(), Acc{0});
  if (args.dense) {
    return parallel_tasks(args.clouds, [&](int64_t cloud) {
      for (int64_t channel = 0; channel < channels; channel += kLanes<Acc>) {
        const Buffer<Acc> table = ChannelBlock(args, cloud, channel, features, args.points).transposed();
        ChannelBlock(args, cloud, channel, values, args.queries).read([&](int64_t query, Vec<Acc> value) {
          const int64_t begin = (cloud * args.queries + query) * neighbours;
          const int64_t end = begin + neighbours;
          for (int64_t at = begin; at < end; ++at) {
            if (idx[at] >= 0) {
              out[at] += sum_of_lanes(value * load(&table[idx[at] * kLanes<Acc>]));
            }
          }
        });
      }
    });
  }
  parallel_ranges(args.idx.numel(), grain_for(channels), [=](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      if (idx[at] < 0) {
        continue;
      }
      const T* feature = features + idx[at] * channels;
      const T* value = values + at / neighbours * channels;
      Vec<Acc> dot = {};
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        dot = multiply_add(load_wide(feature + c, channels - c), load_wide(value + c, channels - c), dot);
      }
      out[at] = sum_of_lanes(dot);
    }
  });
}

template <template <class> class Args, class... Inputs>
Tensor check_and_run(const char* op, const Tensor& features, const Inputs&... inputs) {
  return dispatch_features(op, features, [&]<class T>() {
    const Args<T> args(op, features, inputs...);
    check_indices(op, "idx", args.idx.cpu_data(), args.idx.numel(), args.points);
    run(args);
    return args.out.tensor();
  });
}

Tensor interpolate(Tensor features, Tensor idx, Tensor weight) {
  return check_and_run<InterpolateArgs>("three_interpolate", features, idx, weight);
}

// On the CPU, sums are always deterministic and in the accumulator type.
Tensor spread(Tensor values, Tensor idx, OptionalTensor weight, int64_t size, bool /*deterministic*/,
              bool /*low_precision_atomics*/) {
  return check_and_run<SpreadArgs>("spread", values, idx, weight, size);
}

Tensor neighbour_dot(Tensor features, Tensor idx, Tensor values) {
  return check_and_run<NeighbourDotArgs>("neighbour_dot", features, idx, values);
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(interpolate);
  PK_CPU_OP(spread);
  PK_CPU_OP(neighbour_dot);
}
