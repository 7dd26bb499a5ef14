// Checked arguments and results of batch normalisation, for every device.
#pragma once

#include "epilogue.h"

namespace pk {

template <class T>
struct RowArgs : Call {
  RowArgs(const char* op, const Tensor& x_in)
      : Call(op, x_in), x(input<T>("x", x_in, {kAny, kAny})), rows(x.size(0)), channels(x.size(1)) {
    require_rows(rows, op, "x");
    require_channels(channels, op);
  }

  View<const T> x;
  int64_t rows;
  int64_t channels;
};

template <class T>
struct NormaliseArgs : RowArgs<T> {
  NormaliseArgs(const char* op, const Tensor& x_in, const EpilogueTensors& given)
      : RowArgs<T>(op, x_in),
        epilogue(*this, given, this->rows, this->channels),
        out(this->template output<T>({this->rows, this->channels})) {}

  EpilogueArgs<T> epilogue;
  View<T> out;
};

// The statistics that an op finds for its rows, and the running ones that it updates.
template <class T>
struct StatisticsArgs {
  using Acc = acc_t<T>;

  StatisticsArgs(const RowArgs<T>& call, const OptionalTensor& running_mean_in,
                 const OptionalTensor& running_variance_in, const OptionalTensor& batches_in, double momentum)
      : running_mean(call.template updated<Acc>("running_mean", running_mean_in, {call.channels})),
        running_variance(call.template updated<Acc>("running_var", running_variance_in, {call.channels})),
        batches(call.template updated<int64_t>("num_batches_tracked", batches_in, {})),
        momentum(momentum),
        mean(call.template output<Acc>({call.channels})),
        variance(call.template output<Acc>({call.channels})) {
    require(call.rows > 1 && call.channels > 0, call.op, "x must have at least two rows and a channel");
    require(bool(running_mean) == bool(running_variance), call.op, "give both running statistics or neither");
  }

  View<Acc> running_mean;
  View<Acc> running_variance;
  View<int64_t> batches;
  double momentum;
  View<Acc> mean;
  View<Acc> variance;
};

using NormResults = std::tuple<Tensor, Tensor, Tensor>;  // the result, and the input's mean and variance
using NormGrads = std::tuple<Tensor, Tensor, Tensor, Tensor>;  // of x, weight, bias and residual

// The gradients of a norm by its batch's own statistics, and of the ReLU after it. That needs the `result`
// only where a residual went into it; otherwise the norm is simply applied again.
template <class T>
struct NormGradArgs : RowArgs<T> {
  NormGradArgs(const Tensor& grad_in, const Tensor& x_in, const EpilogueTensors& given,
               const OptionalTensor& result_in)
      : RowArgs<T>("batch_norm_grad", x_in),
        epilogue(*this, given, this->rows, this->channels),
        grad(this->template input<T>("grad", grad_in, {this->rows, this->channels})),
        result(this->template input<T>("result", result_in, {this->rows, this->channels})),
        grad_x(this->template output<T>({this->rows, this->channels})),
        grad_residual(this->template output<T>(result ? Shape{this->rows, this->channels} : Shape{0})),
        grad_weight(this->template output<acc_t<T>>({this->channels})),
        grad_bias(this->template output<acc_t<T>>({this->channels})) {
    require(this->rows > 0, this->op, "x must have at least one row");
  }

  NormGrads results() const {
    return {grad_x.tensor(), grad_weight.tensor(), grad_bias.tensor(), grad_residual.tensor()};
  }

  EpilogueArgs<T> epilogue;
  View<const T> grad;
  View<const T> result;
  View<T> grad_x;
  View<T> grad_residual;
  View<acc_t<T>> grad_weight;
  View<acc_t<T>> grad_bias;
};

}  // namespace pk
