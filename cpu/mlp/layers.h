// An MLP's layers, ready to be applied to tiles. A layer's *product* is the input of its norm.
#pragma once

#include "../gemm/norm_sums.h"
#include "input_rows.h"
#include "tile.h"

PK_ISA_BEGIN

template <class T, class Product>
class MlpLayers {
 public:
  using Acc = acc_t<T>;
  using Tile = RowTile<T, Product>;

  // It packs the first `count` weights.
  PK_OUT_OF_LINE MlpLayers(const MlpArgs<T>& args, int count)
      : args_(args), widest_(args.layers[0].in), zeros_(args.layers[0].out, T(0)) {
    for (const LayerArgs<T>& layer : args.layers) {
      norms.emplace_back(terms_of(layer.norm), layer.out);
      widest_ = max(widest_, layer.out);
    }
    for (const LayerArgs<T>& layer : std::span(args.layers).first(count)) {
      weights_.push_back(packed({layer.weight.cpu_data(), 1, layer.in}, layer.in, layer.out));
    }
  }

  static PackedWeights<Product> packed(StoredMatrix<T> matrix, int64_t k_size, int64_t columns) {
    PackedWeights<Product> weights(1, k_size, columns);
    weights.pack(0, matrix, [](Vec<Acc> values) { return values; });
    return weights;
  }

  Tile new_tile() const { return Tile(widest_); }

  // What the layer makes of the products that the tile holds, as a `values_at`.
  auto activations(int layer, const Tile& tile) const {
    return [&norm = norms[layer], products = tile.values()](int at, int64_t c) {
      return rectified(norm.normalised(products(at, c), c));
    };
  }

  void first_product(const InputRows<T>& input, RowSpan span, Tile& tile) const {
    const LayerArgs<T>& layer = args_.layers[0];
    tile.multiply(span.count, weights_[0], rows_of(input.values(), span, layer.in));
    if (!args_.idx || !args_.x) {
      return;
    }
    const int64_t channels = layer.out;
    const T* rows[2 * kBatchRows];  // this tile's, and the next one's
    for (int at = 0; at < 2 * span.count; ++at) {
      const int64_t point = input.point_of(min(span.first + at, input.count() - 1));
      rows[at] = point < 0 ? zeros_.data() : args_.x.cpu_data() + point * channels;
    }
    tile.fill(span.count, channels, [&rows, channels, span, products = tile.values()](int at, int64_t c) {
      prefetch(rows[span.count + at] + c);
      return products(at, c) + load_wide(rows[at] + c, channels - c);
    });
  }

  // Replaces the products of the layer before with those of this one.
  void next_product(int layer, int count, Tile& tile) const {
    tile.multiply(count, weights_[layer], activations(layer - 1, tile));
  }

  std::vector<Normaliser<Acc>> norms;

 private:
  const MlpArgs<T>& args_;
  int64_t widest_;
  std::vector<T> zeros_;  // the features of index -1
  std::vector<PackedWeights<Product>> weights_;
};

// The products that training keeps for its backward pass, one layer's after another's. The first layer of a
// grouping is left out, since it is cheap to make again.
template <class T>
class KeptProducts {
 public:
  KeptProducts(const MlpArgs<T>& args, int64_t rows)
      : args_(args), rows_(rows), left_out_(args.idx ? args.layers[0].out : 0) {}

  int64_t size() const { return rows_ * (args_.all_channels - left_out_); }
  bool has(int layer) const { return layer > 0 || !args_.idx; }
  int64_t start_of(int layer) const { return rows_ * (args_.layers[layer].first_channel - left_out_); }

  template <class Product>
  void read(const T* kept, const MlpLayers<T, Product>& layers, const InputRows<T>& input, int layer,
            RowSpan span, RowTile<T, Product>& tile) const {
    const int64_t channels = args_.layers[layer].out;
    if (has(layer)) {
      tile.fill(span.count, channels, rows_of(kept + start_of(layer), span, channels));
    } else {
      layers.first_product(input, span, tile);
    }
  }

 private:
  const MlpArgs<T>& args_;
  int64_t rows_;
  int64_t left_out_;
};

// The slabs in which training sums over the rows. They depend on the sizes alone, and not on the threads.
class Slabs {
 public:
  Slabs(int64_t rows, int64_t least)
      : rows_(rows), size_(round_up(max(least, min(ceil_divide(rows, kEnough), kMostRows)), kBatchRows)) {}

  int64_t count() const { return ceil_divide(rows_, size_); }

  template <class Acc, class AddSlab>
  std::vector<Moments> sum(int64_t channels, const AddSlab& add_slab) const {
    return sum_slabs<Acc>(rows_, size_, channels, add_slab);
  }

 private:
  static constexpr int64_t kEnough = 64;      // slabs, to share out evenly
  static constexpr int64_t kMostRows = 8192;  // in a slab, so that a sum in float32 does not drift

  int64_t rows_;
  int64_t size_;
};

// The fewest rows that are worth a task, where each row takes this many products of two numbers.
inline int64_t least_rows(int64_t products) { return max<int64_t>(2 * kBatchRows, 32 * grain_for(products)); }

PK_ISA_END
