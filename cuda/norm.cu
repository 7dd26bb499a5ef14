// Batch normalisation of rows, with the residual and the ReLU that follow it, and their gradients.
//
// A block takes a slab of rows, and each thread keeps to one chunk of channels in it. A sum over the rows
// takes two kernels: one for each slab's share, and one that adds those in order. So results repeat. Only a
// thread's own short sums are in float32.
#include "support/epilogue.cuh"
#include "support/warp.cuh"

namespace pk::gpu {
namespace {

constexpr int kBlocksToFill = 3;  // for each multiprocessor
constexpr int kRowsInFlight = 2;  // for each thread

template <class T>
class Slabs {
 public:
  // A thread's rows are first_row, first_row + step, and so on; it may have none.
  struct Part {
    int64_t first_row, end_row;
    int step, channel, count;

    // Calls `use(row, load(row))` for each row, with several loads in flight.
    template <class Load, class Use>
    PK_DEVICE void for_each_row(const Load& load, const Use& use) const {
      for (int64_t row = first_row; row < end_row; row += kRowsInFlight * step) {
        decltype(load(row)) loaded[kRowsInFlight];
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) {
          if (row + i * step < end_row) loaded[i] = load(row + i * step);
        }
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) {
          if (row + i * step < end_row) use(row + i * step, loaded[i]);
        }
      }
    }
  };

  Slabs(const Device& device, int64_t rows, int64_t channels)
      : rows(rows),
        channels(channels),
        lane_bits_(lane_bits_for(ceil_divide(channels, kPerChunk<T>))),
        column_blocks_(ceil_divide(channels, kPerChunk<T> << lane_bits_)) {
    const int64_t wanted = ceil_divide(kBlocksToFill * device.multiprocessors(), max(1, column_blocks_));
    length_ = round_up(rows / wanted + 1, kRowsInFlight * (kBlockSize >> lane_bits_));
    count_ = ceil_divide(rows, length_);
  }

  template <class Kernel, class... Arguments>
  void launch(const Device& device, Kernel* kernel, const Arguments&... arguments) const {
    device.launch(kernel, int64_t{count_} * column_blocks_, kBlockSize, *this, arguments...);
  }

  // Room for each slab's sums: [channel][slab].
  View<Moments> allocate_sums(const Device& device) const {
    return device.scratch<Moments>(channels * count_);
  }

  PK_DEVICE Part part() const {
    const int channel = first_channel() + (threadIdx.x & (across() - 1)) * kPerChunk<T>;
    const int64_t first = slab() * length_;
    const int64_t end = channel < channels ? min(rows, first + length_) : 0;
    return {first + (threadIdx.x >> lane_bits_), end, kBlockSize >> lane_bits_, channel, channels - channel};
  }

  // The whole block adds up its threads' sums, which are `sum_of(i)` for channel i of each one's chunk.
  template <class SumOf>
  PK_DEVICE void store_sums(Moments* sums, const SumOf& sum_of) const {
    PK_SHARED(shared, Moments[kPerChunk<T>][kBlockSize + 1]);  // the padding spreads a chunk over the banks
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) shared[i][threadIdx.x] = sum_of(i);
    __syncthreads();
    const int chunk = threadIdx.x / kPerChunk<T>, channel = first_channel() + threadIdx.x;
    if (chunk >= across() || channel >= channels) return;
    Moments total = {};
    for (int thread = chunk; thread < kBlockSize; thread += across()) {
      total.add(shared[threadIdx.x % kPerChunk<T>][thread]);
    }
    sums[int64_t{channel} * count_ + slab()] = total;
  }

  // The whole warp adds up one channel's slabs.
  PK_DEVICE Moments total(const Moments* sums, int64_t channel) const {
    Moments own = {};
    for (int slab = lane(); slab < count_; slab += kWarpSize) own.add(sums[channel * count_ + slab]);
    return {warp_sum(own.sum), warp_sum(own.squares)};
  }

  const int64_t rows;
  const int channels;

 private:
  PK_DEVICE int across() const { return 1 << lane_bits_; }
  PK_DEVICE int64_t slab() const { return blockIdx.x / column_blocks_; }
  PK_DEVICE int first_channel() const { return blockIdx.x % column_blocks_ * across() * kPerChunk<T>; }

  int lane_bits_, column_blocks_, count_;
  int64_t length_;
};

// A thread's deviations are from its own first row, so that its short sums do not cancel. They are then moved
// to the first row of all.
template <class T>
__global__ void __launch_bounds__(kBlockSize)
    moments_kernel(Slabs<T> slabs, Matrix<const T> x, Ptr<Moments> sums) {
  using S = Sum<T>;
  const auto part = slabs.part();
  const auto load = [&](int64_t row) { return x.load(row, part.channel, part.count); };
  const bool has_rows = part.first_row < part.end_row;
  const Chunk<T> centre = has_rows ? load(0) : Chunk<T>{};
  const Chunk<T> own_centre = has_rows ? load(part.first_row) : Chunk<T>{};
  S sum[kPerChunk<T>] = {}, squares[kPerChunk<T>] = {};
  int rows = 0;
  part.for_each_row(load, [&](int64_t, const Chunk<T>& chunk) {
    ++rows;
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      const S deviation = S(chunk.at[i]) - S(own_centre.at[i]);
      sum[i] += deviation;
      squares[i] = fma(deviation, deviation, squares[i]);
    }
  });
  slabs.store_sums(sums, [&](int i) {
    return Moments{sum[i], squares[i]}.recentred(double{S(own_centre.at[i])} - S(centre.at[i]), rows);
  });
}

template <class S>
struct StatisticsTargets {
  Ptr<S> mean, variance, running_mean, running_variance;
  Ptr<int64_t> batches;
  double momentum;
};

template <class T>
__global__ void statistics_kernel(Slabs<T> slabs, Ptr<const Moments> sums, Ptr<const T> x,
                                  StatisticsTargets<Sum<T>> to) {
  if (thread_number() == 0 && to.batches) ++to.batches[0];
  const int64_t channel = warp_number();
  if (channel >= slabs.channels) return;
  const Moments total = slabs.total(sums, channel);
  const Statistics<Sum<T>> statistics = {to.mean, to.variance, to.running_mean, to.running_variance,
                                         to.momentum};
  if (lane() == 0) statistics.record(channel, Sum<T>(x[channel]), total, slabs.rows);
}

std::tuple<Tensor, Tensor> batch_statistics(Tensor x, OptionalTensor running_mean,
                                            OptionalTensor running_variance, OptionalTensor batches,
                                            double momentum) {
  return dispatch_features("batch_statistics", x, [&]<class T>() {
    const StatisticsArgs<T> args(x, running_mean, running_variance, batches);
    const Device device(args);
    const Slabs<T> slabs(device, args.rows, args.channels);
    const auto sums = slabs.allocate_sums(device);
    slabs.launch(device, moments_kernel<T>, Matrix<const T>(args.x, args.channels, args.channels), sums);
    device.launch_threads(
        statistics_kernel<T>, max<int64_t>(1, args.channels) * kWarpSize, slabs, sums, args.x,
        {args.mean, args.variance, args.running_mean, args.running_variance, args.batches, momentum});
    return std::tuple(args.mean.tensor(), args.variance.tensor());
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockSize)
    normalise_kernel(Slabs<T> slabs, Matrix<const T> x, Epilogue<T> epilogue, Matrix<T> out) {
  const auto part = slabs.part();
  const auto columns = epilogue.columns(part.channel, part.count);
  const auto finished = [&](int64_t row) {
    const Chunk<T> chunk = x.load(row, part.channel, part.count);
    return epilogue.finish(columns, row, [&](int i) { return Sum<T>(chunk.at[i]); });
  };
  part.for_each_row(
      finished, [&](int64_t row, const Chunk<T>& chunk) { out.store(row, part.channel, part.count, chunk); });
}

Tensor normalise(Tensor x, OptionalTensor mean, OptionalTensor variance, OptionalTensor weight,
                 OptionalTensor bias, double eps, OptionalTensor residual, bool relu) {
  return dispatch_features("normalise", x, [&]<class T>() {
    const NormaliseArgs<T> args(x, {mean, variance, weight, bias, eps, residual, relu});
    const Device device(args);
    const int64_t width = args.channels;
    Slabs<T>(device, args.rows, width)
        .launch(device, normalise_kernel<T>, Matrix<const T>(args.x, width, width),
                Epilogue<T>(args.epilogue, width, width), Matrix<T>(args.out, width, width));
    return args.out.tensor();
  });
}

// With g the gradient behind the ReLU and d a row's deviation from the mean,
//   grad_x = scale * (g - mean(g) - d * mean(g * d) / (variance + eps)).
template <class T>
struct NormGradient {
  using S = Sum<T>;
  using Columns = typename Epilogue<T>::Columns;

  struct Row {
    Chunk<T> grad, x, result;
  };

  Matrix<const T> grad, x, result;
  Epilogue<T> epilogue;
  Matrix<T> grad_x, grad_residual;
  Ptr<S> grad_weight, grad_bias;

  PK_DEVICE Row load(const Columns& own, int64_t row) const {
    return {grad.load(row, own.first, own.count), x.load(row, own.first, own.count),
            result.values ? result.load(row, own.first, own.count) : Chunk<T>{}};
  }

  PK_DEVICE S behind_relu(const Columns& own, const Row& row, int i) const {
    const T out = result.values ? row.result.at[i] : T(epilogue.normalised(row.x.at[i], own.affine[i]));
    return epilogue.relu && S(out) <= 0 ? 0 : S(row.grad.at[i]);
  }
};

template <class T>
__global__ void __launch_bounds__(kBlockSize)
    norm_grad_sums_kernel(Slabs<T> slabs, NormGradient<T> job, Ptr<Moments> sums) {
  using S = Sum<T>;
  const auto part = slabs.part();
  const auto own = job.epilogue.columns(part.channel, part.count);
  S sum[kPerChunk<T>] = {}, products[kPerChunk<T>] = {};
  const auto load = [&](int64_t row) { return job.load(own, row); };
  part.for_each_row(load, [&](int64_t, const auto& values) {
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      const S grad = job.behind_relu(own, values, i);
      sum[i] += grad;
      products[i] = fma(grad, S(values.x.at[i]) - own.affine[i].mean, products[i]);
    }
  });
  slabs.store_sums(sums, [&](int i) { return Moments{sum[i], products[i]}; });
}

template <class T>
__global__ void norm_parameter_grad_kernel(Slabs<T> slabs, NormGradient<T> job, Ptr<const Moments> sums) {
  const int64_t channel = warp_number();
  if (channel >= slabs.channels) return;
  const Moments total = slabs.total(sums, channel);
  if (lane() > 0) return;
  job.grad_bias[channel] = total.sum;
  job.grad_weight[channel] = total.squares * job.epilogue.terms().inverse_deviation(channel);
}

template <class T>
__global__ void __launch_bounds__(kBlockSize) norm_input_grad_kernel(Slabs<T> slabs, NormGradient<T> job) {
  using S = Sum<T>;
  const auto part = slabs.part();
  const auto own = job.epilogue.columns(part.channel, part.count);
  const S share = S{1} / slabs.rows;
  S offsets[kPerChunk<T>] = {}, slopes[kPerChunk<T>] = {};
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    if (i >= part.count) continue;
    const int channel = part.channel + i;
    offsets[i] = job.grad_bias[channel] * share;
    slopes[i] = job.grad_weight[channel] * share * job.epilogue.terms().inverse_deviation(channel);
  }
  const auto load = [&](int64_t row) { return job.load(own, row); };
  part.for_each_row(load, [&](int64_t row, const auto& values) {
    Chunk<T> grad_x, grad_residual;
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      const S grad = job.behind_relu(own, values, i);
      const S deviation = S(values.x.at[i]) - own.affine[i].mean;
      grad_x.at[i] = T((grad - fma(deviation, slopes[i], offsets[i])) * own.affine[i].scale);
      grad_residual.at[i] = T(grad);
    }
    job.grad_x.store(row, part.channel, part.count, grad_x);
    if (job.result.values) job.grad_residual.store(row, part.channel, part.count, grad_residual);
  });
}

NormGrads batch_norm_grad(Tensor grad, Tensor x, Tensor mean, Tensor variance, OptionalTensor weight,
                          OptionalTensor bias, double eps, OptionalTensor result, bool relu) {
  return dispatch_features("batch_norm_grad", x, [&]<class T>() {
    const NormGradArgs<T> args(grad, x, {mean, variance, weight, bias, eps, std::nullopt, relu}, result);
    const Device device(args);
    const int64_t width = args.channels;
    const NormGradient<T> job = {.grad = {args.grad, width, width},
                                 .x = {args.x, width, width},
                                 .result = {args.result, width, width},
                                 .epilogue = {args.epilogue, width, width},
                                 .grad_x = {args.grad_x, width, width},
                                 .grad_residual = {args.grad_residual, width, width},
                                 .grad_weight = args.grad_weight,
                                 .grad_bias = args.grad_bias};
    const Slabs<T> slabs(device, args.rows, width);
    const auto sums = slabs.allocate_sums(device);
    slabs.launch(device, norm_grad_sums_kernel<T>, job, sums);
    device.launch_threads(norm_parameter_grad_kernel<T>, width * kWarpSize, slabs, job, sums);
    slabs.launch(device, norm_input_grad_kernel<T>, job);
    return args.results();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(batch_statistics);
  PK_CUDA_OP(normalise);
  PK_CUDA_OP(batch_norm_grad);
}
