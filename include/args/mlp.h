// Checked arguments and results of a whole MLP. Only the CPU has such kernels; a GPU runs the layers one by
// one.
#pragma once

#include "epilogue.h"

namespace pk {

// The arguments that the ops share. Each layer is a product, a norm and a ReLU.
//
// Without `idx`, the layers' input is the rows of `x`. With it, each slot of a ball is a row: the neighbour's
// offset from its centre, as in args/grouped.h. The neighbour's row of `x`, if there is an `x`, is then added
// to the first product, and the result is the maximum over each ball.
struct MlpTensors {
  static constexpr size_t kPerNorm = 4;

  OptionalTensor x;
  OptionalTensor xyz;
  OptionalTensor centres;
  OptionalTensor idx;
  double unit;
  std::vector<Tensor> weights;        // each is [out, in]
  std::vector<OptionalTensor> norms;  // each layer's mean, variance, weight and bias
  std::vector<double> eps;

  const Tensor& first_weight(const char* op) const {
    require(!weights.empty() && eps.size() == weights.size() && norms.size() == kPerNorm * weights.size(), op,
            "weights, norms and eps must describe the same layers, and at least one");
    return weights[0];
  }
};

template <class T>
struct LayerArgs {
  View<const T> weight;
  int64_t in;
  int64_t out;
  int64_t first_channel;  // among those of all the layers
  EpilogueArgs<T> norm;
};

template <class T>
struct MlpArgs : Call {
  static constexpr int64_t kMaxSlots = 1 << 24;  // which float32 can number

  MlpArgs(const char* op, const MlpTensors& given) : Call(op, given.weights[0]), unit(given.unit) {
    require(given.idx ? given.xyz && given.centres : given.x.has_value(), op,
            "give x, or xyz, centres and idx");
    x = input<T>("x", given.x, {kAny, kAny});
    add_layers(given, given.idx ? 3 : x.size(1));
    if (given.idx) {
      add_balls(given);
    } else {
      results = x.size(0);
    }
    require_rows(results * slots, op, "the input");
  }

  View<const T> x;
  View<const void> xyz;
  View<const void> centres;
  View<const int64_t> idx;
  double unit;
  std::vector<LayerArgs<T>> layers;
  int64_t all_channels = 0;
  int64_t results = 0;  // rows
  int64_t slots = 1;    // for each of those

 private:
  void add_layers(const MlpTensors& given, int64_t in) {
    for (size_t at = 0; at < given.weights.size(); ++at) {
      const View<const T> weight = input<T>("weight", given.weights[at], {kAny, in});
      const int64_t out = weight.size(0);
      require(in > 0 && out > 0, op, "a layer must have at least one input and one output");
      require_channels(std::max(in, out), op);
      const OptionalTensor* terms = &given.norms[MlpTensors::kPerNorm * at];
      const EpilogueTensors norm = {
          .mean = terms[0], .variance = terms[1], .weight = terms[2], .bias = terms[3], .eps = given.eps[at]};
      layers.push_back({weight, in, out, all_channels, EpilogueArgs<T>(*this, norm, kAny, out)});
      all_channels += out;
      in = out;
    }
  }

  void add_balls(const MlpTensors& given) {
    dispatch_positions(op, *given.xyz, [&]<class P>() {
      xyz = View<const void>(input<P>("xyz", given.xyz, {kAny, 3}).tensor());
      centres = View<const void>(input<P>("centres", given.centres, {kAny, 3}).tensor());
    });
    results = centres.size(0);
    idx = input<int64_t>("idx", given.idx, {results, kAny});
    slots = idx.size(1);
    require(0 < slots && slots <= kMaxSlots, op, "idx must have 1 to ", kMaxSlots, " slots, got ", slots);
    require(!x || (x.size(0) == xyz.size(0) && x.size(1) == layers[0].out), op,
            "x must have a row for each point, as wide as the first layer");
  }
};

}  // namespace pk
