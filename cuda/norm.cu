// Batch normalisation of rows, with the residual and the ReLU that follow it, and their gradients.
//
// Each direction takes two kernels over the same slabs: one sums each channel, and one applies those sums.
// What depends on a channel alone is worked out once in a block, by the thread that leads it.
#include "args/norm.h"
#include "gemm/slab_columns.cuh"

namespace pk::gpu {
namespace {

// The rows that each thread loads at once. The gradient takes fewer, since it loads three chunks for each.
constexpr int kRowsInFlight = 4;
constexpr int kGradRowsInFlight = 2;

template <class T>
struct Normalisation {
  Matrix<const T> x;
  Epilogue<T> epilogue;
  Matrix<T> out;

  explicit Normalisation(const NormaliseArgs<T>& args)
      : x(args.x, args.channels, args.channels),
        epilogue(args.epilogue, args.channels, args.channels),
        out(args.out, args.channels, args.channels) {}

  PK_DEVICE void write(const Slabs<T>& slabs, const typename Epilogue<T>::Columns& own) const {
    const auto finished = [&](int64_t row) {
      const Chunk<T> chunk = x.load(row, own.first, own.count);
      return epilogue.finish(own, row, [&](int i) { return acc_t<T>(chunk.at[i]); });
    };
    slabs.part().template for_each_row<kRowsInFlight>(
        finished, [&](int64_t row, const Chunk<T>& chunk) { out.store(row, own.first, own.count, chunk); });
  }
};

template <class T>
__global__ void __launch_bounds__(kSlabThreads) normalise_kernel(Slabs<T> slabs, Normalisation<T> job) {
  PK_SHARED(affine, BlockTerms<T>);
  job.write(slabs, load_columns(slabs, affine, job.epilogue));
}

Tensor normalise(Tensor x, OptionalTensor mean, OptionalTensor variance, OptionalTensor weight,
                 OptionalTensor bias, double eps, OptionalTensor residual, bool relu) {
  return dispatch_features("normalise", x, [&]<class T>() {
    const EpilogueTensors epilogue = {.mean = mean,
                                      .variance = variance,
                                      .weight = weight,
                                      .bias = bias,
                                      .eps = eps,
                                      .residual = residual,
                                      .relu = relu};
    const NormaliseArgs<T> args("normalise", x, epilogue);
    const Device device(args);
    Slabs<T>(device, args.rows, args.channels).launch(device, normalise_kernel<T>, Normalisation<T>(args));
    return args.out.tensor();
  });
}

// A thread's deviations are from its own first row, so that its short sums do not cancel. They are then moved
// to the first row of all.
template <class T>
__global__ void __launch_bounds__(kSlabThreads)
    moments_kernel(Slabs<T> slabs, Matrix<const T> x, Ptr<Moments> sums) {
  using Acc = acc_t<T>;
  PK_SHARED(by_warp, WarpSums);
  const auto part = slabs.part();
  const auto load = [&](int64_t row) { return x.load(row, part.channel, part.count); };
  const bool has_rows = part.first_row < part.end_row;
  const Chunk<T> centre = has_rows ? load(0) : Chunk<T>{};
  const Chunk<T> own_centre = has_rows ? load(part.first_row) : Chunk<T>{};
  Acc sum[kPerChunk<T>] = {};
  Acc squares[kPerChunk<T>] = {};
  int rows = 0;
  part.template for_each_row<kRowsInFlight>(load, [&](int64_t, const Chunk<T>& chunk) {
    ++rows;
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      const Acc deviation = Acc(chunk.at[i]) - Acc(own_centre.at[i]);
      sum[i] += deviation;
      squares[i] = fma(deviation, deviation, squares[i]);
    }
  });
  slabs.store_sums(sums, by_warp, [&](int i) {
    return Moments{sum[i], squares[i]}.recentred(double{Acc(own_centre.at[i])} - Acc(centre.at[i]), rows);
  });
}

template <class T>
struct StatisticsTargets {
  using Acc = acc_t<T>;

  explicit StatisticsTargets(const StatisticsArgs<T>& args)
      : mean(args.mean),
        variance(args.variance),
        running_mean(args.running_mean),
        running_variance(args.running_variance),
        batches(args.batches),
        momentum(args.momentum) {}

  // The whole block adds up the moments of `x`, and the first slab's blocks record them. Each leading thread
  // gets its channel's statistics.
  PK_DEVICE MeanVariance settle(const Slabs<T>& slabs, const T* x, const Moments* sums,
                                WarpSums& by_warp) const {
    if (thread_number() == 0 && batches) {
      batches[0] = next_batch_count(batches[0]);
    }
    const Moments total = slabs.total(sums, by_warp);
    const int channel = slabs.led_channel();
    if (channel < 0) {
      return {};
    }
    const MeanVariance found = total.mean_variance(Acc(x[channel]), slabs.rows);
    if (slabs.in_first_slab()) {
      Statistics<Acc>{mean, variance, running_mean, running_variance, momentum}.record(channel, found,
                                                                                       slabs.rows);
    }
    return found;
  }

  Ptr<Acc> mean;
  Ptr<Acc> variance;
  Ptr<Acc> running_mean;
  Ptr<Acc> running_variance;
  Ptr<int64_t> batches;
  double momentum;
};

template <class T>
__global__ void __launch_bounds__(kSlabThreads)
    statistics_kernel(Slabs<T> slabs, Ptr<const T> x, Ptr<const Moments> sums, StatisticsTargets<T> to) {
  PK_SHARED(by_warp, WarpSums);
  if (slabs.in_first_slab()) {
    to.settle(slabs, x, sums, by_warp);
  }
}

template <class T>
__global__ void __launch_bounds__(kSlabThreads)
    batch_norm_kernel(Slabs<T> slabs, Normalisation<T> job, Ptr<const Moments> sums,
                      StatisticsTargets<T> to) {
  PK_SHARED(affine, BlockTerms<T>);
  PK_SHARED(by_warp, WarpSums);
  const MeanVariance found = to.settle(slabs, job.x.values, sums, by_warp);
  Affine<acc_t<T>> led = {};
  if (const int channel = slabs.led_channel(); channel >= 0) {
    led = job.epilogue.terms().normalising(channel, found.mean, found.variance);
  }
  job.write(slabs, share_columns(slabs, affine, led));
}

std::tuple<Tensor, Tensor> batch_statistics(Tensor x, OptionalTensor running_mean,
                                            OptionalTensor running_variance, OptionalTensor batches,
                                            double momentum) {
  return dispatch_features("batch_statistics", x, [&]<class T>() {
    const RowArgs<T> args("batch_statistics", x);
    const StatisticsArgs<T> found(args, running_mean, running_variance, batches, momentum);
    const Device device(args);
    const Slabs<T> slabs(device, args.rows, args.channels);
    const auto sums = slabs.allocate_sums(device);
    slabs.launch(device, moments_kernel<T>, Matrix<const T>(args.x, args.channels, args.channels), sums);
    slabs.launch(device, statistics_kernel<T>, args.x, sums, StatisticsTargets<T>(found));
    return std::tuple(found.mean.tensor(), found.variance.tensor());
  });
}

NormResults batch_norm(Tensor x, OptionalTensor running_mean, OptionalTensor running_variance,
                       OptionalTensor batches, double momentum, OptionalTensor weight, OptionalTensor bias,
                       double eps, OptionalTensor residual, bool relu) {
  return dispatch_features("batch_norm", x, [&]<class T>() {
    const EpilogueTensors epilogue = {
        .weight = weight, .bias = bias, .eps = eps, .residual = residual, .relu = relu};
    const NormaliseArgs<T> args("batch_norm", x, epilogue);
    const StatisticsArgs<T> found(args, running_mean, running_variance, batches, momentum);
    const Device device(args);
    const Slabs<T> slabs(device, args.rows, args.channels);
    const auto sums = slabs.allocate_sums(device);
    const Normalisation<T> job(args);
    slabs.launch(device, moments_kernel<T>, job.x, sums);
    slabs.launch(device, batch_norm_kernel<T>, job, sums, StatisticsTargets<T>(found));
    return NormResults(args.out.tensor(), found.mean.tensor(), found.variance.tensor());
  });
}

// With g the gradient behind the ReLU and d a row's deviation from the mean,
//   grad_x = scale * (g - mean(g) - d * mean(g * d) / (variance + eps)).
template <class T>
struct NormGradient {
  using Acc = acc_t<T>;
  using Columns = typename Epilogue<T>::Columns;

  struct Row {
    Chunk<T> grad;
    Chunk<T> x;
    Chunk<T> result;
  };

  Matrix<const T> grad;
  Matrix<const T> x;
  Matrix<const T> result;
  Epilogue<T> epilogue;
  Matrix<T> grad_x;
  Matrix<T> grad_residual;
  Ptr<Acc> grad_weight;
  Ptr<Acc> grad_bias;

  PK_DEVICE Row load(const Columns& own, int64_t row) const {
    return {grad.load(row, own.first, own.count), x.load(row, own.first, own.count),
            result.values ? result.load(row, own.first, own.count) : Chunk<T>{}};
  }

  PK_DEVICE Acc behind_relu(const Columns& own, const Row& row, int i) const {
    const T out = result.values ? row.result.at[i] : T(epilogue.normalised(row.x.at[i], own.affine[i]));
    return epilogue.relu && Acc(out) <= 0 ? 0 : Acc(row.grad.at[i]);
  }
};

template <class T>
__global__ void __launch_bounds__(kSlabThreads)
    norm_grad_sums_kernel(Slabs<T> slabs, NormGradient<T> job, Ptr<Moments> sums) {
  using Acc = acc_t<T>;
  PK_SHARED(affine, BlockTerms<T>);
  PK_SHARED(by_warp, WarpSums);
  const auto own = load_columns(slabs, affine, job.epilogue);
  Acc sum[kPerChunk<T>] = {};
  Acc products[kPerChunk<T>] = {};
  const auto load = [&](int64_t row) { return job.load(own, row); };
  slabs.part().template for_each_row<kGradRowsInFlight>(load, [&](int64_t, const auto& values) {
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      const Acc grad = job.behind_relu(own, values, i);
      sum[i] += grad;
      products[i] = fma(grad, Acc(values.x.at[i]) - own.affine[i].mean, products[i]);
    }
  });
  slabs.store_sums(sums, by_warp, [&](int i) { return Moments{sum[i], products[i]}; });
}

template <class T>
__global__ void __launch_bounds__(kSlabThreads)
    norm_grad_kernel(Slabs<T> slabs, NormGradient<T> job, Ptr<const Moments> sums) {
  using Acc = acc_t<T>;
  PK_SHARED(affine, BlockTerms<T>);
  PK_SHARED(by_warp, WarpSums);
  PK_SHARED(offsets, Acc[kSlabChannels]);
  PK_SHARED(slopes, Acc[kSlabChannels]);
  const Moments total = slabs.total(sums, by_warp);
  const int channel = slabs.led_channel();
  const double inverse_deviation = channel >= 0 ? job.epilogue.terms().inverse_deviation(channel) : 0;
  if (threadIdx.x < kSlabChannels) {
    offsets[threadIdx.x] = total.sum / slabs.rows;
    slopes[threadIdx.x] = total.squares / slabs.rows * inverse_deviation * inverse_deviation;
  }
  if (channel >= 0 && slabs.in_first_slab()) {
    job.grad_bias[channel] = total.sum;
    job.grad_weight[channel] = total.squares * inverse_deviation;
  }
  // The barrier in load_columns also publishes the offsets and slopes.
  const auto own = load_columns(slabs, affine, job.epilogue);

  const auto part = slabs.part();
  const auto load = [&](int64_t row) { return job.load(own, row); };
  part.template for_each_row<kGradRowsInFlight>(load, [&](int64_t row, const auto& values) {
    Chunk<T> grad_x;
    Chunk<T> grad_residual;
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      const int at = part.channel_in_block() + i;
      const Acc grad = job.behind_relu(own, values, i);
      const Acc deviation = Acc(values.x.at[i]) - own.affine[i].mean;
      grad_x.at[i] = T((grad - fma(deviation, slopes[at], offsets[at])) * own.affine[i].scale);
      grad_residual.at[i] = T(grad);
    }
    job.grad_x.store(row, own.first, own.count, grad_x);
    if (job.result.values) {
      job.grad_residual.store(row, own.first, own.count, grad_residual);
    }
  });
}

NormGrads batch_norm_grad(Tensor grad, Tensor x, Tensor mean, Tensor variance, OptionalTensor weight,
                          OptionalTensor bias, double eps, OptionalTensor result, bool relu) {
  return dispatch_features("batch_norm_grad", x, [&]<class T>() {
    const EpilogueTensors epilogue = {
        .mean = mean, .variance = variance, .weight = weight, .bias = bias, .eps = eps, .relu = relu};
    const NormGradArgs<T> args(grad, x, epilogue, result);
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
    slabs.launch(device, norm_grad_kernel<T>, job, sums);
    return args.results();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(normalise);
  PK_CUDA_OP(batch_statistics);
  PK_CUDA_OP(batch_norm);
  PK_CUDA_OP(batch_norm_grad);
}
