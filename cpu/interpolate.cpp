// Interpolation and its two adjoints. `spread` is also the gradient of gathering.
//
// Vectors always run along channels. Packed features lie that way already. Dense ones are transposed a
// vector's worth of channels at a time, so that each neighbour costs one load rather than one per channel.
#include "args/interpolate.h"

#include <array>
#include <map>

#include "runtime/channel_block.h"
#include "runtime/indices.h"

PK_ISA_BEGIN
namespace {

// One running float32 sum of a million terms can be off by a percent, so a point's terms are added in blocks.
constexpr int kTermsPerBlock = 1024;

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

// The positions among one cloud's indices at which some point's block is full, and then one that none has.
std::vector<int64_t> find_block_ends(const IndexedArgs& args, int64_t cloud) {
  const int64_t* idx = args.idx.cpu_data();
  const int64_t count = args.queries * args.neighbours;
  std::vector<uint16_t> terms(args.points);  // which may wrap
  std::vector<int64_t> ends;
  for (int64_t at = cloud * count; at < (cloud + 1) * count; ++at) {
    if (idx[at] >= 0) {
      ++terms[idx[at]];
      if (terms[idx[at]] % kTermsPerBlock == 0) {
        ends.push_back(at);
      }
    }
  }
  ends.push_back(-1);
  return ends;
}

// The sums of the full blocks, for the few points that have any.
template <class Acc>
class FullBlocks {
 public:
  [[gnu::noinline]] void take(int64_t point, Acc* block) {
    Acc* sum = sums_[point].data();
    store(sum, load(sum) + load(block));
    store(block, Vec<Acc>{});
  }

  void add_to(Acc* last_blocks) const {
    for (const auto& [point, sum] : sums_) {
      Acc* block = last_blocks + point * kLanes<Acc>;
      store(block, load(sum.data()) + load(block));
    }
  }

 private:
  std::map<int64_t, std::array<Acc, kLanes<Acc>>> sums_;
};

// Adds one dense cloud's terms to their points' sums, and calls `after(its position)` after each.
template <class T, class After>
void add_terms(const SpreadArgs<T>& args, int64_t cloud, ChannelBlock<const T> values, acc_t<T>* sums,
               const After& after) {
  using Acc = acc_t<T>;
  const int64_t* idx = args.idx.cpu_data();
  const Acc* weight = args.weight.cpu_data();
  const int64_t neighbours = args.neighbours;
  const int64_t first = cloud * args.queries;
  const auto add = [=](int64_t at, Vec<Acc> value, Acc share) {
    if (idx[at] >= 0) {
      Acc* sum = sums + idx[at] * kLanes<Acc>;
      store(sum, multiply_add(value, splat(share), load(sum)));
      after(at);
    }
  };
  if (!weight && neighbours == 1) {  // the gradient of gathering
    return values.read([=](int64_t query, Vec<Acc> value) { add(first + query, value, 1); });
  }
  values.read([=](int64_t query, Vec<Acc> value) {
    const int64_t begin = (first + query) * neighbours;
    for (int64_t at = begin; at < begin + neighbours; ++at) {
      add(at, value, weight ? weight[at] : 1);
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
    std::vector<std::vector<int64_t>> block_ends(args.clouds);
    parallel_tasks(args.clouds, [&](int64_t cloud) { block_ends[cloud] = find_block_ends(args, cloud); });
    return for_each_channel_block<T>(args, [&](int64_t cloud, int64_t channel) {
      const Buffer<Acc> table(args.points * kLanes<Acc>);
      Acc* sums = table.get();
      std::fill_n(sums, args.points * kLanes<Acc>, Acc{0});
      const ChannelBlock terms(args, cloud, channel, values, args.queries);
      if (block_ends[cloud].size() == 1) {
        add_terms(args, cloud, terms, sums, [](int64_t) {});
      } else {
        FullBlocks<Acc> full;
        const int64_t* block_end = block_ends[cloud].data();
        add_terms(args, cloud, terms, sums, [&](int64_t at) {
          if (at == *block_end) [[unlikely]] {
            full.take(idx[at], sums + idx[at] * kLanes<Acc>);
            ++block_end;
          }
        });
        full.add_to(sums);
      }
      ChannelBlock(args, cloud, channel, out, args.points).write([=](int64_t row) {
        return load(sums + row * kLanes<Acc>);
      });
    });
  }
  const InvertedIndex users(idx, args.idx.numel(), args.points);
  const int64_t grain = grain_for(channels * (1 + args.idx.numel() / (1 + args.points)));
  parallel_ranges(args.points, grain, [&](int64_t begin, int64_t end) {
    const int64_t pitch = round_up(channels, kLanes<Acc>);
    const Buffer<Acc> block(pitch);
    const Buffer<Acc> sum(pitch);
    std::fill_n(block.get(), pitch, Acc{0});
    for (int64_t row = begin; row < end; ++row) {
      const std::span<const int64_t> terms = users[row];
      for (size_t first = 0; first == 0 || first < terms.size(); first += kTermsPerBlock) {
        for (const int64_t at : terms.subspan(first, min<size_t>(kTermsPerBlock, terms.size() - first))) {
          const T* value = values + (neighbours == 1 ? at : at / neighbours) * channels;
          const Vec<Acc> share = splat(weight ? weight[at] : Acc{1});
          for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
            store(&block[c], multiply_add(load_wide(value + c, channels - c), share, load(&block[c])));
          }
        }
        for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
          store(&sum[c], first == 0 ? load(&block[c]) : load(&sum[c]) + load(&block[c]));
          store(&block[c], Vec<Acc>{});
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
