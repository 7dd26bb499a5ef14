// Gathering and grouping: plain copies, so one kernel serves every dtype of a width.
#include "args/gather.h"
#include "runtime/channel_block.h"
#include "runtime/indices.h"

PK_ISA_BEGIN
namespace {

// A few channels share each index load, while their rows still fit the L1 cache together.
constexpr int kChannelsAtOnce = 2;
constexpr int64_t kIndicesPerTask = 1 << 15;

template <int Channels, class T>
void gather_channels(const T* features, int64_t points, const int64_t* idx, int64_t count, T* out,
                     int64_t pitch) {
  for (int64_t at = 0; at < count; ++at) {
    const int64_t row = max<int64_t>(idx[at], 0);
    const T keep = idx[at] < 0 ? T{0} : static_cast<T>(-1);
    PK_UNROLL
    for (int c = 0; c < Channels; ++c) {
      out[c * pitch + at] = features[c * points + row] & keep;
    }
  }
}

// It does if points are read several times over, and channels fill the vectors and give every thread a task.
bool pays_to_transpose(const GatherArgs& args) {
  return args.queries * args.neighbours >= 4 * args.points &&
         args.clouds * (args.channels / kLanes<float>) >= available_threads();
}

// Transposed, a point's channels take one load. Float lanes move any 32 bits unchanged.
void gather_transposed(const GatherArgs& args, const float* features, float* out) {
  const int64_t count = args.queries * args.neighbours;
  for_each_channel_block<float>(args, [&](int64_t cloud, int64_t channel) {
    const Buffer<float> table = ChannelBlock(args, cloud, channel, features, args.points).transposed();
    ChannelBlock(args, cloud, channel, out, count)
        .write([idx = args.idx.cpu_data() + cloud * count, from = table.get()](int64_t at) {
          return idx[at] < 0 ? Vec<float>{} : load(from + idx[at] * kLanes<float>);
        });
  });
}

template <class T>
void gather_dense(const GatherArgs& args, const T* features, T* out) {
  const int64_t count = args.queries * args.neighbours;
  if constexpr (sizeof(T) == sizeof(float)) {
    if (pays_to_transpose(args)) {
      return gather_transposed(args, reinterpret_cast<const float*>(features), reinterpret_cast<float*>(out));
    }
  }
  const int64_t blocks = ceil_divide(args.channels, kChannelsAtOnce);
  const int64_t stretches = ceil_divide(count, kIndicesPerTask);
  parallel_ranges(args.clouds * blocks * stretches, grain_for(count), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % stretches * kIndicesPerTask;
      const int64_t cloud = task / stretches / blocks;
      const int64_t channel = task / stretches % blocks * kChannelsAtOnce;
      const int64_t plane = cloud * args.channels + channel;
      const auto kernel =
          channel + 1 < args.channels ? gather_channels<kChannelsAtOnce, T> : gather_channels<1, T>;
      kernel(features + plane * args.points, args.points, args.idx.cpu_data() + cloud * count + first,
             min(kIndicesPerTask, count - first), out + plane * count + first, count);
    }
  });
}

template <class T>
void gather_packed(const GatherArgs& args, const T* features, T* out) {
  const int64_t* idx = args.idx.cpu_data();
  const int64_t channels = args.channels;
  parallel_ranges(args.idx.numel(), grain_for(channels), [=](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      if (idx[at] < 0) {
        std::fill_n(out + at * channels, channels, T{0});
      } else {
        std::copy_n(features + idx[at] * channels, channels, out + at * channels);
      }
    }
  });
}

// Only the derivative reads the last argument.
Tensor gather(Tensor features, Tensor idx, StringArg caller, bool /*low_precision_atomics*/) {
  const GatherArgs args(caller.c_str(), features, idx);
  check_indices(args.op, "idx", args.idx.cpu_data(), args.idx.numel(), args.points);
  dispatch_width(args.op, features, [&]<class T>() {
    const T* from = static_cast<const T*>(args.features.cpu_data());
    T* out = static_cast<T*>(writable(args.out));
    if (args.points == 0) {
      std::fill_n(out, args.out.numel(), T{0});
    } else if (args.dense) {
      gather_dense(args, from, out);
    } else {
      gather_packed(args, from, out);
    }
  });
  return args.out.tensor();
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(gather); }
