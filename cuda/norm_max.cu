// A norm and a ReLU, and then a maximum over each centre's neighbours; and the gradient of that.
//
// Both are monotonic, so the winner is the largest input, or the least where the norm's scale is negative.
// Only it is normalised. The first of equals wins, and a NaN beats everything. The slabs are of centres, and
// a thread walks down one chunk of channels of each one's rows.
#include "args/norm_max.h"
#include "gemm/slab_columns.cuh"

namespace pk::gpu {
namespace {

constexpr int kSlotsInFlight = 4;

template <class T>
struct NeighbourRows {
  explicit NeighbourRows(const NeighbourRowArgs<T>& args)
      : x(args.x, args.channels, args.channels),
        slots(args.slots),
        epilogue(args.epilogue, args.channels, args.channels) {}

  // Calls `use(row, chunk)` for each row of one centre, in order.
  template <class Use>
  PK_DEVICE void for_each_row(int64_t centre, int channel, int count, const Use& use) const {
    const typename Slabs<T>::Part rows = {centre * slots, (centre + 1) * slots, 1, channel, count};
    rows.template for_each_row<kSlotsInFlight>([&](int64_t row) { return x.load(row, channel, count); }, use);
  }

  Matrix<const T> x;
  int64_t slots;
  Epilogue<T> epilogue;
};

template <class T>
__global__ void __launch_bounds__(kSlabThreads, 1)
    normalise_max_kernel(Slabs<T> slabs, NeighbourRows<T> job, Matrix<T> out, Matrix<T> winners) {
  using Acc = acc_t<T>;
  PK_SHARED(affine, BlockTerms<T>);
  const auto own = load_columns(slabs, affine, job.epilogue);
  const auto part = slabs.part();
  for (int64_t centre = part.first_row; centre < part.end_row; centre += part.step) {
    Chunk<T> best = job.x.load(centre * job.slots, own.first, own.count);
    job.for_each_row(centre, own.first, own.count, [&](int64_t, const Chunk<T>& chunk) {
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        const Acc value = chunk.at[i];
        const Acc scale = own.affine[i].scale;
        if (value != value || (scale > 0 && value > Acc(best.at[i])) ||
            (scale < 0 && value < Acc(best.at[i]))) {
          best.at[i] = chunk.at[i];
        }
      }
    });
    winners.store(centre, own.first, own.count, best);
    out.store(centre, own.first, own.count,
              job.epilogue.finish(own, centre, [&](int i) { return Acc(best.at[i]); }));
  }
}

std::tuple<Tensor, Tensor> normalise_max(Tensor x, OptionalTensor mean, OptionalTensor variance,
                                         OptionalTensor weight, OptionalTensor bias, double eps,
                                         OptionalTensor residual, bool relu) {
  return dispatch_features("normalise_max", x, [&]<class T>() {
    const NormaliseMaxArgs<T> args(x, {mean, variance, weight, bias, eps, residual, relu});
    const Device device(args);
    const int64_t width = args.channels;
    Slabs<T>(device, args.centres, width)
        .launch(device, normalise_max_kernel<T>, NeighbourRows<T>(args), Matrix<T>(args.out, width, width),
                Matrix<T>(args.winners, width, width));
    return std::tuple(args.out.tensor(), args.winners.tensor());
  });
}

template <class T>
struct MaxGradient {
  Matrix<const T> grad;
  Matrix<const T> winners;
  Ptr<const acc_t<T>> grad_weight;
  Ptr<const acc_t<T>> grad_bias;
  Matrix<T> grad_x;
};

// As in norm.cu, grad_x = scale * (g - mean(g) - d * mean(g * d) / (variance + eps)), but g is zero in every
// row that lost.
template <class T>
__global__ void __launch_bounds__(kSlabThreads, 1)
    normalise_max_grad_kernel(Slabs<T> slabs, NeighbourRows<T> job, MaxGradient<T> io) {
  using Acc = acc_t<T>;
  PK_SHARED(affine, BlockTerms<T>);
  PK_SHARED(offsets, Acc[kSlabChannels]);
  PK_SHARED(slopes, Acc[kSlabChannels]);
  if (threadIdx.x < kSlabChannels) {
    const int channel = slabs.led_channel();
    const Acc rows = slabs.rows * job.slots;
    offsets[threadIdx.x] = channel < 0 ? 0 : io.grad_bias[channel] / rows;
    slopes[threadIdx.x] =
        channel < 0 ? 0 : io.grad_weight[channel] / rows * job.epilogue.terms().inverse_deviation(channel);
  }
  // The barrier in load_columns also publishes the offsets and slopes.
  const auto own = load_columns(slabs, affine, job.epilogue);
  const auto part = slabs.part();
  for (int64_t centre = part.first_row; centre < part.end_row; centre += part.step) {
    const Chunk<T> winners = io.winners.load(centre, own.first, own.count);
    Chunk<T> unclaimed = io.grad.load(centre, own.first, own.count);  // g, until its winner's row is met
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      if (Acc(T(job.epilogue.normalised(winners.at[i], own.affine[i]))) <= 0) {
        unclaimed.at[i] = T{};
      }
    }
    job.for_each_row(centre, own.first, own.count, [&](int64_t row, const Chunk<T>& chunk) {
      Chunk<T> grad_x;
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) {
        const int at = part.channel_in_block() + i;
        const bool wins = Acc(chunk.at[i]) == Acc(winners.at[i]);
        const Acc shared = fma(Acc(chunk.at[i]) - own.affine[i].mean, slopes[at], offsets[at]);
        grad_x.at[i] = T(((wins ? Acc(unclaimed.at[i]) : 0) - shared) * own.affine[i].scale);
        unclaimed.at[i] = wins ? T{} : unclaimed.at[i];
      }
      io.grad_x.store(row, own.first, own.count, grad_x);
    });
  }
}

Tensor normalise_max_grad(Tensor grad, Tensor x, Tensor winners, Tensor mean, Tensor variance,
                          OptionalTensor weight, OptionalTensor bias, double eps, Tensor grad_weight,
                          Tensor grad_bias) {
  return dispatch_features("normalise_max_grad", x, [&]<class T>() {
    const EpilogueTensors epilogue = {
        .mean = mean, .variance = variance, .weight = weight, .bias = bias, .eps = eps};
    const NormaliseMaxGradArgs<T> args(grad, x, winners, epilogue, grad_weight, grad_bias);
    const Device device(args);
    const int64_t width = args.channels;
    const MaxGradient<T> io = {.grad = {args.grad, width, width},
                               .winners = {args.winners, width, width},
                               .grad_weight = args.grad_weight,
                               .grad_bias = args.grad_bias,
                               .grad_x = {args.grad_x, width, width}};
    Slabs<T>(device, args.centres, width)
        .launch(device, normalise_max_grad_kernel<T>, NeighbourRows<T>(args), io);
    return args.grad_x.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(normalise_max);
  PK_CUDA_OP(normalise_max_grad);
}
