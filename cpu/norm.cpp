// Batch normalisation of rows, with the residual and the ReLU that follow it, and their gradients.
//
// A channel is summed in short blocks of rows, and the blocks in float64.
#include "args/norm.h"
#include "gemm/norm_sums.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kBlockRows = 32;  // few enough that a block's channels, taken in turn, stay in cache
constexpr int64_t kSlabRows = 32 * kBlockRows;

// Totals each channel's two sums. `add_block(first row, end row, first channel, sums)` adds a block's to the
// sums of one vector of channels.
template <class Acc, class AddBlock>
std::vector<Moments> sum_rows(int64_t rows, int64_t channels, const AddBlock& add_block) {
  return sum_slabs<Acc>(rows, kSlabRows, channels, [&](int64_t, int64_t first, int64_t last, Moments* sums) {
    for (int64_t block = first; block < last; block += kBlockRows) {
      for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
        add_block(block, min(last, block + kBlockRows), c, sums + c);
      }
    }
  });
}

// Calls `body(first row, end row)`, last slab first: after a pass over the rows, those are still in cache.
template <class Body>
void revisit_slabs(int64_t rows, const Body& body) {
  const int64_t slabs = ceil_divide(rows, kSlabRows);
  parallel_tasks(slabs, [&](int64_t task) {
    const int64_t first = (slabs - 1 - task) * kSlabRows;
    body(first, min(rows, first + kSlabRows));
  });
}

// A block's deviations are from its own first row, so that its short sums do not cancel.
template <class T>
void record_statistics(const RowArgs<T>& args, const StatisticsArgs<T>& found) {
  using Acc = acc_t<T>;
  const int64_t channels = args.channels;
  const T* x = args.x.cpu_data();
  const auto add_block = [&](int64_t first, int64_t last, int64_t c, Moments* sums) {
    const Vec<Acc> centre = load_wide(x + c, channels - c);
    const Vec<Acc> own_centre = load_wide(x + first * channels + c, channels - c);
    Vec<Acc> sum = {};
    Vec<Acc> squares = {};
    for (int64_t row = first; row < last; ++row) {
      prefetch(x + min(row + kBlockRows, args.rows - 1) * channels + c);
      const Vec<Acc> deviation = load_wide(x + row * channels + c, channels - c) - own_centre;
      sum += deviation;
      squares = multiply_add(deviation, deviation, squares);
    }
    for (int lane = 0; lane < kLanes<Acc>; ++lane) {
      const double distance = double{own_centre[lane]} - centre[lane];
      sums[lane].add(Moments{sum[lane], squares[lane]}.recentred(distance, last - first));
    }
  };
  const auto totals = sum_rows<Acc>(args.rows, channels, add_block);
  const Statistics<Acc> statistics = {.mean = found.mean.cpu_data(),
                                      .variance = found.variance.cpu_data(),
                                      .running_mean = found.running_mean.cpu_data(),
                                      .running_variance = found.running_variance.cpu_data(),
                                      .momentum = found.momentum};
  for (int64_t c = 0; c < channels; ++c) {
    statistics.record(c, totals[c].mean_variance(Acc(x[c]), args.rows), args.rows);
  }
  if (found.batches) {
    *found.batches.cpu_data() = next_batch_count(*found.batches.cpu_data());
  }
}

template <class T>
void write_rows(const NormaliseArgs<T>& args, const EpilogueArgs<T>& terms) {
  const Epilogue<T> epilogue(terms, args.channels);
  T* out = writable(args.out);
  revisit_slabs(args.rows, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      epilogue.store_row(args.x.cpu_data() + row * args.channels, row, 0, args.channels, out);
    }
  });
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
    write_rows(args, args.epilogue);
    return args.out.tensor();
  });
}

std::tuple<Tensor, Tensor> batch_statistics(Tensor x, OptionalTensor running_mean,
                                            OptionalTensor running_variance, OptionalTensor batches,
                                            double momentum) {
  return dispatch_features("batch_statistics", x, [&]<class T>() {
    const RowArgs<T> args("batch_statistics", x);
    const StatisticsArgs<T> found(args, running_mean, running_variance, batches, momentum);
    record_statistics(args, found);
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
    record_statistics(args, found);
    EpilogueArgs<T> terms = args.epilogue;
    terms.mean = View<const acc_t<T>>(found.mean.tensor());
    terms.variance = View<const acc_t<T>>(found.variance.tensor());
    write_rows(args, terms);
    return NormResults(args.out.tensor(), found.mean.tensor(), found.variance.tensor());
  });
}

template <class T>
class NormGradient {
 public:
  explicit NormGradient(const NormGradArgs<T>& args)
      : args_(args), channels_(args.channels), epilogue_(args.epilogue, args.channels) {}

  void run() const {
    const auto totals = sum_rows<Acc>(args_.rows, channels_, [this](auto... block) { add_block(block...); });
    const auto means =
        GradientMeans<Acc>::from_totals(epilogue_.terms, channels_, args_.rows, totals.data(),
                                        args_.grad_weight.cpu_data(), args_.grad_bias.cpu_data());
    T* grad_x = writable(args_.grad_x);
    T* grad_residual = args_.result ? writable(args_.grad_residual) : nullptr;
    revisit_slabs(args_.rows, [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        for (int64_t c = 0; c < channels_; c += kLanes<Acc>) {
          const int64_t at = row * channels_ + c;
          const auto [grad, deviation] = read(at, c);
          store_narrow(grad_x + at, (grad - means.at(deviation, c)) * epilogue_.scale(c), channels_ - c);
          if (grad_residual) {
            store_narrow(grad_residual + at, grad, channels_ - c);
          }
        }
      }
    });
  }

 private:
  using Acc = acc_t<T>;

  struct Values {
    Vec<Acc> grad;
    Vec<Acc> deviation;
  };

  PK_INLINE Values read(int64_t at, int64_t c) const {
    const Vec<Acc> x = load_wide(args_.x.cpu_data() + at, channels_ - c);
    Vec<Acc> grad = load_wide(args_.grad.cpu_data() + at, channels_ - c);
    if (args_.epilogue.relu) {
      const Vec<Acc> result = args_.result ? load_wide(args_.result.cpu_data() + at, channels_ - c)
                                           : rounded_to<T>(epilogue_.normalised(x, c));
      grad = result <= 0 ? Vec<Acc>{} : grad;
    }
    return {grad, x - epilogue_.mean(c)};
  }

  PK_INLINE void add_block(int64_t first, int64_t last, int64_t c, Moments* sums) const {
    Vec<Acc> sum = {};
    Vec<Acc> products = {};
    for (int64_t row = first; row < last; ++row) {
      const int64_t ahead = min(row + kBlockRows, args_.rows - 1) * channels_ + c;
      prefetch(args_.x.cpu_data() + ahead);
      prefetch(args_.grad.cpu_data() + ahead);
      if (args_.result) {
        prefetch(args_.result.cpu_data() + ahead);
      }
      const auto [grad, deviation] = read(row * channels_ + c, c);
      sum += grad;
      products = multiply_add(grad, deviation, products);
    }
    for (int lane = 0; lane < kLanes<Acc>; ++lane) {
      sums[lane].add({sum[lane], products[lane]});
    }
  }

  const NormGradArgs<T>& args_;
  int64_t channels_;
  Epilogue<T> epilogue_;
};

NormGrads batch_norm_grad(Tensor grad, Tensor x, Tensor mean, Tensor variance, OptionalTensor weight,
                          OptionalTensor bias, double eps, OptionalTensor result, bool relu) {
  return dispatch_features("batch_norm_grad", x, [&]<class T>() {
    const EpilogueTensors epilogue = {
        .mean = mean, .variance = variance, .weight = weight, .bias = bias, .eps = eps, .relu = relu};
    const NormGradArgs<T> args(grad, x, epilogue, result);
    NormGradient<T>(args).run();
    return args.results();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(normalise);
  PK_CPU_OP(batch_statistics);
  PK_CPU_OP(batch_norm);
  PK_CPU_OP(batch_norm_grad);
}
