// A whole MLP, with the grouping before it and the maximum after it if there are balls.
//
// In evaluation a task takes a tile of rows through every layer before it reads the next tile, so what lies
// between the layers never leaves the cache. In training a norm needs the statistics of all the rows, so
// there is one pass a layer: it applies the norm and ReLU before, multiplies, and sums the moments of the
// product.
#include "mlp/layers.h"

PK_ISA_BEGIN
namespace {

// Takes the last layer's activations, a tile at a time and in order, and writes the results.
template <class T>
class ResultWriter {
 public:
  using Acc = acc_t<T>;

  // `winners`, if given, gets the number within its ball of the row that gave each maximum.
  ResultWriter(const MlpArgs<T>& args, const InputRows<T>& input, T* out, Acc* winners)
      : input_(input),
        pools_(args.idx),
        channels_(args.layers.back().out),
        out_(out),
        winners_(winners),
        largest_(channels_ + kLanes<Acc>),
        winner_(channels_ + kLanes<Acc>) {}

  template <class ValuesAt>
  void add(RowSpan span, ValuesAt values_at) const {
    const int64_t channels = channels_;
    if (!pools_) {
      return write_rows_of(out_, span, channels, values_at);
    }
    const int64_t last_ball = input_.ball_of(span.first + span.count - 1);
    for (int64_t ball = input_.ball_of(span.first); ball <= last_ball; ++ball) {
      const int64_t begin = input_.first_of(ball) - span.first;
      const int64_t end = input_.first_of(ball + 1) - span.first;
      raise_maxima(begin, min<int64_t>(end, span.count), values_at);
      if (end <= span.count) {
        narrow_row(largest_.get(), channels, out_ + ball * channels);
        if (winners_) {
          narrow_row(winner_.get(), channels, winners_ + ball * channels);
        }
      }
    }
  }

 private:
  // A negative `begin` continues a ball from the tile before. The first of equals wins, and a NaN beats all.
  template <class ValuesAt>
  PK_INLINE void raise_maxima(int64_t begin, int end, const ValuesAt& values_at) const {
    const int first = max<int64_t>(begin, 0);
    for (int64_t c = 0; c < channels_; c += kLanes<Acc>) {
      Vec<Acc> largest = begin < 0 ? load(&largest_[c]) : Vec<Acc>{};
      Vec<Acc> winner = begin < 0 ? load(&winner_[c]) : Vec<Acc>{};
      Vec<Acc> number = splat(Acc(first - begin));
      Vec<Acc> total = {};  // of values that are not negative, so it is NaN only if one of them is
      for (int at = first; at < end; ++at, number += 1) {
        const Vec<Acc> value = values_at(at, c);
        winner = value > largest ? number : winner;
        largest = max(value, largest);
        total += value;
      }
      store(&largest_[c], total != total ? total : largest);
      store(&winner_[c], winner);
    }
  }

  const InputRows<T>& input_;
  bool pools_;
  int64_t channels_;
  T* out_;
  Acc* winners_;
  Buffer<Acc> largest_;
  Buffer<Acc> winner_;
};

// Results for each task: enough tasks to share out evenly, but none too small to be worth a thread.
template <class T>
int64_t results_per_task(const MlpArgs<T>& args, int64_t products) {
  constexpr int64_t kTasksPerThread = 16;
  const int64_t even_share = ceil_divide(args.results, kTasksPerThread * available_threads());
  return max(even_share, ceil_divide(least_rows(products), args.slots));
}

template <class T, class Product>
void evaluate_mlp(const MlpArgs<T>& args, T* out) {
  const int depth = args.layers.size();
  const MlpLayers<T, Product> layers(args, depth);
  const LayerArgs<T>& last = args.layers.back();
  parallel_ranges(args.results, results_per_task(args, last.in * last.out), [&](int64_t begin, int64_t end) {
    const InputRows<T> input(args, begin, end);
    const ResultWriter<T> writer(args, input, out + begin * last.out, nullptr);
    auto tile = layers.new_tile();
    for_each_span(0, input.count(), [&](RowSpan span) {
      layers.first_product(input, span, tile);
      for (int layer = 1; layer < depth; ++layer) {
        layers.next_product(layer, span.count, tile);
      }
      writer.add(span, layers.activations(depth - 1, tile));
    });
  });
}

template <class T, class Product>
class MlpTraining {
 public:
  using Acc = acc_t<T>;

  explicit MlpTraining(const MlpArgs<T>& args)
      : args_(args),
        layers_(args, args.layers.size()),
        input_(args, 0, args.results),
        products_(args, input_.count()),
        kept_(args.template output<T>({products_.size()})),
        statistics_(args.template output<Acc>({2, args.all_channels})) {}

  std::tuple<Tensor, Tensor, Tensor, Tensor> run() {
    writable(kept_);
    const int depth = args_.layers.size();
    for (int layer = 0; layer < depth; ++layer) {
      find_statistics(layer);
    }
    const int64_t channels = args_.layers.back().out;
    const auto out = args_.template output<T>({args_.results, channels});
    const auto winners = args_.template output<Acc>({args_.idx ? args_.results : 0, channels});
    write_results(writable(out), writable(winners));
    return {out.tensor(), statistics_.tensor(), kept_.tensor(), winners.tensor()};
  }

 private:
  using Tile = RowTile<T, Product>;

  // Also keeps the product. The tile is left as `read` will find it, so that both passes see the same values.
  void make_product(int layer, RowSpan span, Tile& tile) const {
    if (layer == 0) {
      layers_.first_product(input_, span, tile);
    } else {
      read(layer - 1, span, tile);
      layers_.next_product(layer, span.count, tile);
    }
    if (products_.has(layer)) {
      write_rows_of(kept_.cpu_data() + products_.start_of(layer), span, args_.layers[layer].out,
                    tile.values());
      if constexpr (!std::is_same_v<T, Acc>) {
        read(layer, span, tile);
      }
    }
  }

  void read(int layer, RowSpan span, Tile& tile) const {
    products_.read(kept_.cpu_data(), layers_, input_, layer, span, tile);
  }

  void find_statistics(int layer) {
    const LayerArgs<T>& own = args_.layers[layer];
    Tile centres = layers_.new_tile();  // moments are about the first row, so that they do not cancel
    make_product(layer, {0, 1}, centres);
    const auto add_slab = [&](int64_t, int64_t begin, int64_t end, Moments* sums) {
      Tile tile = layers_.new_tile();
      for_each_span(begin, end, [&](RowSpan span) {
        make_product(layer, span, tile);
        add_moments(span, own.out, tile, centres, sums);
      });
    };
    const auto totals = Slabs(input_.count(), least_rows(own.in * own.out)).sum<Acc>(own.out, add_slab);

    ChannelTerms<Acc> terms = terms_of(own.norm);
    Acc* mean = statistics_.cpu_data() + own.first_channel;
    Acc* variance = mean + args_.all_channels;
    for (int64_t c = 0; c < own.out; ++c) {
      const Acc centre = centres.values()(0, c - c % kLanes<Acc>)[c % kLanes<Acc>];
      const MeanVariance found = totals[c].mean_variance(centre, args_.results * args_.slots);
      mean[c] = found.mean;
      variance[c] = found.variance;
    }
    terms.mean = mean;
    terms.variance = variance;
    layers_.norms[layer] = Normaliser<Acc>(terms, own.out);
  }

  // A tile's short sums are about its own first row.
  void add_moments(RowSpan span, int64_t channels, const Tile& tile, const Tile& centres,
                   Moments* sums) const {
    Acc copies[kBatchRows];
    double rows = 0;
    for (int at = 0; at < span.count; ++at) {
      copies[at] = input_.copies(span.first + at);
      rows += copies[at];
    }
    const auto products = tile.values();
    for (int64_t c = 0; c < channels; c += kLanes<Acc>) {
      const Vec<Acc> own_centre = products(0, c);
      Vec<Acc> sum = {};
      Vec<Acc> squares = {};
      for (int at = 0; at < span.count; ++at) {
        const Vec<Acc> deviation = products(at, c) - own_centre;
        sum += deviation * copies[at];
        squares += deviation * copies[at] * deviation;
      }
      const Vec<Acc> centre = centres.values()(0, c);
      for (int lane = 0; lane < kLanes<Acc>; ++lane) {
        const double distance = double{own_centre[lane]} - centre[lane];
        sums[c + lane].add(Moments{sum[lane], squares[lane]}.recentred(distance, rows));
      }
    }
  }

  void write_results(T* out, Acc* winners) const {
    const int last = args_.layers.size() - 1;
    const auto first_row = [&](int64_t result) { return args_.idx ? input_.first_of(result) : result; };
    const int64_t grain = results_per_task(args_, kLanes<Acc> * args_.layers[last].out);
    parallel_ranges(args_.results, grain, [&](int64_t begin, int64_t end) {
      const ResultWriter<T> writer(args_, input_, out, winners);
      Tile tile = layers_.new_tile();
      for_each_span(first_row(begin), first_row(end), [&](RowSpan span) {
        read(last, span, tile);
        writer.add(span, layers_.activations(last, tile));
      });
    });
  }

  const MlpArgs<T>& args_;
  MlpLayers<T, Product> layers_;
  InputRows<T> input_;
  KeptProducts<T> products_;
  View<T> kept_;
  View<Acc> statistics_;  // the means of all the layers, and then their variances
};

Tensor mlp(OptionalTensor x, OptionalTensor xyz, OptionalTensor centres, OptionalTensor idx, double unit,
           std::vector<Tensor> weights, std::vector<OptionalTensor> norms, std::vector<double> eps) {
  const MlpTensors given = {x, xyz, centres, idx, unit, weights, norms, eps};
  return dispatch_features("mlp", given.first_weight("mlp"), [&]<class T>() {
    const MlpArgs<T> args("mlp", given);
    const auto out = args.template output<T>({args.results, args.layers.back().out});
    dispatch_product<T>(true, [&]<class Product>() { evaluate_mlp<T, Product>(args, writable(out)); });
    return out.tensor();
  });
}

std::tuple<Tensor, Tensor, Tensor, Tensor> train_mlp(OptionalTensor x, OptionalTensor xyz,
                                                     OptionalTensor centres, OptionalTensor idx, double unit,
                                                     std::vector<Tensor> weights,
                                                     std::vector<OptionalTensor> norms,
                                                     std::vector<double> eps) {
  const MlpTensors given = {x, xyz, centres, idx, unit, weights, norms, eps};
  return dispatch_features("train_mlp", given.first_weight("train_mlp"), [&]<class T>() {
    const MlpArgs<T> args("train_mlp", given);
    require(args.results > 0, args.op, "there must be at least one row");
    return dispatch_product<T>(true, [&]<class Product>() { return MlpTraining<T, Product>(args).run(); });
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(mlp);
  PK_CPU_OP(train_mlp);
}
