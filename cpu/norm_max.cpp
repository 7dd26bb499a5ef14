// A norm and a ReLU, and then a maximum over each centre's neighbours; and the gradient of that.
//
// Both are monotonic, so the winner is the largest input, or the least where the norm's scale is negative.
// Only it is normalised. The first of equals wins, and a NaN beats everything.
#include "args/norm_max.h"

#include "gemm/norm_sums.h"

PK_ISA_BEGIN
namespace {

template <class T>
void write_maxima(const NormaliseMaxArgs<T>& args) {
  using Acc = acc_t<T>;
  const int64_t channels = args.channels;
  const int64_t slots = args.slots;
  const Epilogue<T> epilogue(args.epilogue, channels);
  T* out = writable(args.out);
  T* winners = writable(args.winners);
  parallel_ranges(args.centres, grain_for(slots * channels), [&](int64_t begin, int64_t end) {
    for (int64_t centre = begin; centre < end; ++centre) {
      const T* rows = args.x.cpu_data() + centre * slots * channels;
      const int64_t ahead = centre + 1 < args.centres ? slots * channels : 0;
      epilogue.store_computed(centre, 0, channels, out, [&](int64_t c) {
        const Vec<Acc> sign = epilogue.scale(c) < 0 ? splat(Acc{-1}) : splat(Acc{1});
        const Vec<Acc> first = load_wide(rows + c, channels - c);
        Vec<Acc> largest = first * sign;
        auto has_nan = first != first;
        for (int64_t at = channels + c; at < slots * channels; at += channels) {
          prefetch(rows + ahead + at);
          const Vec<Acc> value = load_wide(rows + at, channels - c) * sign;
          largest = max(value, largest);
          has_nan |= value != value;
        }
        Vec<Acc> winner = epilogue.scale(c) == 0 ? first : largest * sign;
        winner = has_nan ? splat(std::numeric_limits<Acc>::quiet_NaN()) : winner;
        store_narrow(winners + centre * channels + c, winner, channels - c);
        return winner;
      });
    }
  });
}

std::tuple<Tensor, Tensor> normalise_max(Tensor x, OptionalTensor mean, OptionalTensor variance,
                                         OptionalTensor weight, OptionalTensor bias, double eps,
                                         OptionalTensor residual, bool relu) {
  return dispatch_features("normalise_max", x, [&]<class T>() {
    const NormaliseMaxArgs<T> args(x, {mean, variance, weight, bias, eps, residual, relu});
    write_maxima(args);
    return std::tuple(args.out.tensor(), args.winners.tensor());
  });
}

// The gradient of the norm's result, g, is zero in every row that lost.
template <class T>
void write_gradient(const NormaliseMaxGradArgs<T>& args) {
  using Acc = acc_t<T>;
  const int64_t channels = args.channels;
  const int64_t slots = args.slots;
  const Epilogue<T> epilogue(args.epilogue, channels);
  const GradientMeans<Acc> means(epilogue.terms, channels, args.centres * slots, args.grad_weight.cpu_data(),
                                 args.grad_bias.cpu_data());
  const T* x = args.x.cpu_data();
  T* grad_x = writable(args.grad_x);
  parallel_ranges(args.centres, grain_for(slots * channels), [&](int64_t begin, int64_t end) {
    const Buffer<Acc> unclaimed(round_up(channels, kLanes<Acc>));  // g, until its winner's row is met
    for (int64_t centre = begin; centre < end; ++centre) {
      const T* winners = args.winners.cpu_data() + centre * channels;
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        const Vec<Acc> result = rounded_to<T>(epilogue.normalised(load_wide(winners + c, channels - c), c));
        const Vec<Acc> grad = load_wide(args.grad.cpu_data() + centre * channels + c, channels - c);
        store(&unclaimed[c], result <= 0 ? Vec<Acc>{} : grad);
      }
      for (int64_t row = centre * slots; row < (centre + 1) * slots; ++row) {
        for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
          const Vec<Acc> value = load_wide(x + row * channels + c, channels - c);
          const auto wins = value == load_wide(winners + c, channels - c);
          const Vec<Acc> grad = load(&unclaimed[c]);
          store(&unclaimed[c], wins ? Vec<Acc>{} : grad);
          const Vec<Acc> shared = means.at(value - epilogue.mean(c), c);
          store_narrow(grad_x + row * channels + c, ((wins ? grad : Vec<Acc>{}) - shared) * epilogue.scale(c),
                       channels - c);
        }
      }
    }
  });
}

Tensor normalise_max_grad(Tensor grad, Tensor x, Tensor winners, Tensor mean, Tensor variance,
                          OptionalTensor weight, OptionalTensor bias, double eps, Tensor grad_weight,
                          Tensor grad_bias) {
  return dispatch_features("normalise_max_grad", x, [&]<class T>() {
    const EpilogueTensors epilogue = {
        .mean = mean, .variance = variance, .weight = weight, .bias = bias, .eps = eps};
    const NormaliseMaxGradArgs<T> args(grad, x, winners, epilogue, grad_weight, grad_bias);
    write_gradient(args);
    return args.grad_x.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(normalise_max);
  PK_CPU_OP(normalise_max_grad);
}
