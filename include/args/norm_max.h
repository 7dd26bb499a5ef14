// Checked arguments and results of a norm that is followed by a maximum over neighbours, for every device.
#pragma once

#include "epilogue.h"

namespace pk {

// `x` has `slots` rows for each centre. The epilogue applies to the one value that wins in each channel.
template <class T>
struct NeighbourRowArgs : Call {
  NeighbourRowArgs(const char* op, const Tensor& x_in, const EpilogueTensors& given)
      : Call(op, x_in),
        x(input<T>("x", x_in, {kAny, kAny, kAny})),
        centres(x.size(0)),
        slots(x.size(1)),
        channels(x.size(2)),
        epilogue(*this, given, centres, channels) {
    require(slots > 0, op, "x must have at least one row for each centre");
    require_channels(channels, op);
    require_rows(centres * slots, op, "x");
  }

  View<const T> x;
  int64_t centres;
  int64_t slots;
  int64_t channels;
  EpilogueArgs<T> epilogue;
};

template <class T>
struct NormaliseMaxArgs : NeighbourRowArgs<T> {
  NormaliseMaxArgs(const Tensor& x_in, const EpilogueTensors& given)
      : NeighbourRowArgs<T>("normalise_max", x_in, given),
        out(this->template output<T>({this->centres, this->channels})),
        winners(this->template output<T>({this->centres, this->channels})) {}

  View<T> out;
  View<T> winners;  // their values in `x`
};

// The norm is by the statistics of `x` itself, and a ReLU follows it. Only winners pass on a gradient, so the
// gradients of its weight and bias are known from those alone, and come in as arguments.
template <class T>
struct NormaliseMaxGradArgs : NeighbourRowArgs<T> {
  NormaliseMaxGradArgs(const Tensor& grad_in, const Tensor& x_in, const Tensor& winners_in,
                       const EpilogueTensors& given, const Tensor& grad_weight_in, const Tensor& grad_bias_in)
      : NeighbourRowArgs<T>("normalise_max_grad", x_in, given),
        grad(this->template input<T>("grad", grad_in, {this->centres, this->channels})),
        winners(this->template input<T>("winners", winners_in, {this->centres, this->channels})),
        grad_weight(this->template input<acc_t<T>>("grad_weight", grad_weight_in, {this->channels})),
        grad_bias(this->template input<acc_t<T>>("grad_bias", grad_bias_in, {this->channels})),
        grad_x(this->template output<T>({this->centres, this->slots, this->channels})) {}

  View<const T> grad;
  View<const T> winners;
  View<const acc_t<T>> grad_weight;
  View<const acc_t<T>> grad_bias;
  View<T> grad_x;
};

}  // namespace pk
