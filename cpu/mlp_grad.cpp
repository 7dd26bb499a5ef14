// The gradients of a whole MLP in training, in one pass over the rows for each layer.
//
// With g the gradient behind a layer's ReLU, and d its product's deviation from the mean, the product's is
//   scale * (g - copies * (mean(g) + d * mean(g * d) / (variance + eps))).
// A pass makes that for a tile, adds to the weight's gradient, and multiplies its way to the g of the layer
// before. It sums that g and g * d as it stores them, so the next pass starts with both means known.
#include "gemm/outer_products.h"
#include "mlp/layers.h"

PK_ISA_BEGIN
namespace {

using MlpGrads = std::tuple<Tensor, Tensor, Tensor, Tensor>;

template <class T, class Product>
class MlpGradient {
 public:
  using Acc = acc_t<T>;

  MlpGradient(const MlpArgs<T>& args, const Tensor& grad, const Tensor& kept, const Tensor& winners,
              bool wants_rows)
      : args_(args),
        wants_rows_(wants_rows),
        last_(args.layers.size() - 1),
        layers_(args, args.idx ? 1 : 0),
        input_(args, 0, args.results),
        products_(args, input_.count()),
        grad_(args.template input<T>("grad", grad, {args.results, args.layers[last_].out})),
        kept_(args.template input<T>("kept", kept, {products_.size()})),
        winners_(args.template input<Acc>("winners", winners, {args.idx ? args.results : 0, grad_.size(1)})) {
  }

  // points_kernels/ops/mlp.py describes the results.
  MlpGrads run() {
    int64_t weights = 0;
    for (const LayerArgs<T>& layer : args_.layers) {
      weights += layer.in * layer.out;
    }
    const auto weight_grads = args_.template output<Acc>({weights});
    const auto norm_grads = args_.template output<Acc>({2, args_.all_channels});
    std::vector<Moments> totals = sum_last_layer();
    for (int layer = last_; layer >= 0; --layer) {
      const LayerArgs<T>& own = args_.layers[layer];
      weights -= own.in * own.out;
      const Means means = through_norm(layer, totals, norm_grads.cpu_data() + own.first_channel);
      totals = through_layer(layer, means, weight_grads.cpu_data() + weights);
    }
    const auto points = args_.template output<int64_t>({args_.idx && wants_rows_ ? input_.count() : 0, 1});
    for (int64_t row = 0, rows = points.size(0); row < rows; ++row) {
      points.cpu_data()[row] = input_.point_of(row);
    }
    return {flowing_.tensor(), points.tensor(), weight_grads.tensor(), norm_grads.tensor()};
  }

 private:
  using Tile = RowTile<T, Product>;
  using Means = GradientMeans<Acc>;

  void read_products(int layer, RowSpan span, Tile& tile) const {
    products_.read(kept_.cpu_data(), layers_, input_, layer, span, tile);
  }

  // Fills `grads` with g, from the gradient of the layer's activations.
  template <class ValuesAt>
  void through_relu(int layer, int count, const Tile& products, ValuesAt values_at, Tile& grads) const {
    const auto activations = layers_.activations(layer, products);
    grads.fill(count, args_.layers[layer].out, [=](int at, int64_t c) {
      return rounded_to<T>(activations(at, c)) <= 0 ? Vec<Acc>{} : rounded_to<T>(values_at(at, c));
    });
  }

  void read_last_grads(RowSpan span, const Tile& products, Tile& grads) const {
    const int64_t channels = args_.layers[last_].out;
    if (!args_.idx) {
      return through_relu(last_, span.count, products, rows_of(grad_.cpu_data(), span, channels), grads);
    }
    const auto if_winner = [&, grad = grad_.cpu_data(), winners = winners_.cpu_data()](int at, int64_t c) {
      const int64_t ball = input_.ball_of(span.first + at);
      const Acc number = span.first + at - input_.first_of(ball);
      const Vec<Acc> winner = load_wide(winners + ball * channels + c, channels - c);
      return winner == number ? load_wide(grad + ball * channels + c, channels - c) : Vec<Acc>{};
    };
    through_relu(last_, span.count, products, if_winner, grads);
  }

  // Adds up g and g * d.
  void add_sums(int layer, int count, const Tile& products, const Tile& grads, Moments* sums) const {
    for (int64_t c = 0; c < args_.layers[layer].out; c += kLanes<Acc>) {
      const Vec<Acc> mean = layers_.norms[layer].mean(c);
      Vec<Acc> sum = {};
      Vec<Acc> weighted = {};
      for (int at = 0; at < count; ++at) {
        sum += grads.values()(at, c);
        weighted += grads.values()(at, c) * (products.values()(at, c) - mean);
      }
      for (int lane = 0; lane < kLanes<Acc>; ++lane) {
        sums[c + lane].add({sum[lane], weighted[lane]});
      }
    }
  }

  std::vector<Moments> sum_last_layer() const {
    const int64_t channels = args_.layers[last_].out;
    const Slabs slabs(input_.count(), least_rows(kLanes<Acc> * channels));
    return slabs.sum<Acc>(channels, [&](int64_t, int64_t begin, int64_t end, Moments* sums) {
      Tile products = layers_.new_tile();
      Tile grads = layers_.new_tile();
      for_each_span(begin, end, [&](RowSpan span) {
        read_products(last_, span, products);
        read_last_grads(span, products, grads);
        add_sums(last_, span.count, products, grads, sums);
      });
    });
  }

  Means through_norm(int layer, const std::vector<Moments>& totals, Acc* norm_grads) const {
    return Means::from_totals(layers_.norms[layer].terms, args_.layers[layer].out,
                              args_.results * args_.slots, totals.data(), norm_grads,
                              norm_grads + args_.all_channels);
  }

  // Fills `grads` with the gradient of the layer's product.
  void product_grads(int layer, const Means& means, RowSpan span, Tile& products, Tile& grads) const {
    const int64_t channels = args_.layers[layer].out;
    read_products(layer, span, products);
    if (layer == last_) {
      read_last_grads(span, products, grads);
    } else {
      grads.fill(span.count, channels, rows_of<T>(flowing_.cpu_data(), span, channels));
    }
    Acc copies[kBatchRows];
    for (int at = 0; at < span.count; ++at) {
      copies[at] = input_.copies(span.first + at);
    }
    const Normaliser<Acc>& norm = layers_.norms[layer];
    const auto g = grads.values();
    const auto product = products.values();
    grads.fill(span.count, channels, [&](int at, int64_t c) {
      const Vec<Acc> shared = means.at(product(at, c) - norm.mean(c), c);
      return (g(at, c) - shared * copies[at]) * norm.scale(c);
    });
  }

  // One pass. It returns the sums of the layer before.
  std::vector<Moments> through_layer(int layer, const Means& means, Acc* weight_grad) {
    const LayerArgs<T>& own = args_.layers[layer];
    const int64_t size = own.in * own.out;
    const bool stops_at_product = layer == 0 && args_.idx;  // the offsets have no gradient
    const int64_t channels = stops_at_product ? own.out : own.in;
    const int64_t rows = layer > 0 || wants_rows_ ? input_.count() : 0;
    // A tile is read before it is written, so rows of the same width are replaced where they lie.
    const bool in_place = flowing_ && rows > 0 && channels == own.out;
    const View<T> next = in_place ? flowing_ : args_.template output<T>({rows, channels});
    T* out = writable(next);
    const auto weights = layers_.packed({own.weight.cpu_data(), own.in, 1}, own.out, own.in);
    // The slabs' partial sums take at most half of the operands' memory.
    const Slabs slabs(input_.count(), max(least_rows(size), 2 * size / (own.in + own.out)));
    const Buffer<Acc> partials((slabs.count() - 1) * size);

    const auto totals = slabs.sum<Acc>(own.in, [&](int64_t slab, int64_t begin, int64_t end, Moments* sums) {
      Acc* partial = slab == 0 ? weight_grad : &partials[(slab - 1) * size];
      std::fill_n(partial, size, Acc{0});
      Tile products = layers_.new_tile();
      Tile grads = layers_.new_tile();
      const OuterProducts<T, Product> outer(kBatchRows, own.in, own.out);
      for_each_span(begin, end, [&](RowSpan span) {
        product_grads(layer, means, span, products, grads);
        if (layer == 0) {
          outer.add(span.count, rows_of(input_.values(), span, own.in), grads.values(), partial);
        } else {
          read_products(layer - 1, span, products);
          outer.add(span.count, layers_.activations(layer - 1, products), grads.values(), partial);
        }
        if (rows == 0) {
          return;
        }
        if (!stops_at_product) {
          grads.multiply(span.count, weights, grads.values());
        }
        if (layer > 0) {
          through_relu(layer - 1, span.count, products, grads.values(), grads);
          add_sums(layer - 1, span.count, products, grads, sums);
        }
        write_rows_of(out, span, channels, grads.values());
      });
    });
    add_partials(partials.get(), slabs.count() - 1, size, weight_grad);
    flowing_ = next;
    return totals;
  }

  const MlpArgs<T>& args_;
  bool wants_rows_;
  int last_;
  MlpLayers<T, Product> layers_;
  InputRows<T> input_;
  KeptProducts<T> products_;
  View<const T> grad_;
  View<const T> kept_;
  View<const Acc> winners_;
  View<T> flowing_;  // what the last pass wrote
};

MlpGrads mlp_grad(Tensor grad, Tensor kept, Tensor winners, bool wants_rows, OptionalTensor x,
                  OptionalTensor xyz, OptionalTensor centres, OptionalTensor idx, double unit,
                  std::vector<Tensor> weights, std::vector<OptionalTensor> norms, std::vector<double> eps) {
  const MlpTensors given = {x, xyz, centres, idx, unit, weights, norms, eps};
  return dispatch_features("mlp_grad", given.first_weight("mlp_grad"), [&]<class T>() {
    const MlpArgs<T> args("mlp_grad", given);
    require(args.results > 0, args.op, "there must be at least one row");
    for (const LayerArgs<T>& layer : args.layers) {
      require(bool(layer.norm.mean), args.op, "every norm needs the statistics that training found");
    }
    return dispatch_product<T>(true, [&]<class Product>() {
      return MlpGradient<T, Product>(args, grad, kept, winners, wants_rows).run();
    });
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(mlp_grad); }
