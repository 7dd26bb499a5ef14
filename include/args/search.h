// Checked arguments and results of the neighbour searches, for every device.
#pragma once

#include <cmath>
#include <limits>

#include "tensor.h"

namespace pk {

// What a search keeps for each centre. kNN is a nearest-first ball of infinite radius.
struct SearchRule {
  const char* op;
  int64_t slots;
  double radius;
  bool inclusive = true;  // whether a point at exactly that distance counts
  bool nearest_first;     // otherwise lowest index first
  bool repeat_first;      // what spare slots hold: the first hit, or -1

  static SearchRule knn(const char* op, int64_t k) {
    return {.op = op,
            .slots = k,
            .radius = std::numeric_limits<double>::infinity(),
            .nearest_first = true,
            .repeat_first = false};
  }

  // Its results have no fixed number of slots, so the kernel allocates them.
  static SearchRule uncapped(const Tensor& x, double radius, bool inclusive) {
    require(x.dim() == 2, "radius_search", "x must have shape [*, *], got ", to_string(x.sizes().vec()));
    return {.op = "radius_search",
            .slots = 0,
            .radius = radius,
            .inclusive = inclusive,
            .nearest_first = false,
            .repeat_first = false};
  }

  static SearchRule ball(const Tensor& x, double radius, int64_t nsample, bool sort, bool inclusive) {
    return {.op = "ball_query",
            .slots = nsample,
            .radius = radius,
            .inclusive = inclusive,
            .nearest_first = sort,
            .repeat_first = x.dim() == 3};
  }
};

inline constexpr char kFewerHits[] =
    "use a smaller radius, or ball_query, which keeps nsample for each centre";

inline void require_hits(int64_t hits) {
  require(hits <= kMaxPairs, "radius_search", "the result would hold about ", hits,
          " pairs, over the limit of ", kMaxPairs, "; ", kFewerHits);
}

template <class T>
struct SearchArgs : Call {
  SearchArgs(const SearchRule& rule, const Tensor& x_in, const Tensor& y_in, const OptionalTensor& batch_x_in,
             const OptionalTensor& batch_y_in)
      : Call(rule.op, x_in), rule(rule), dense(x_in.dim() == 3) {
    x = input<T>("x", x_in, shape(kAny, kAny, kAny));
    clouds = dense ? x.size(0) : 1;
    const int point_axis = dense ? 1 : 0;
    support = x.size(point_axis);
    dims = x.size(point_axis + 1);
    y = input<T>("y", y_in, shape(clouds, kAny, dims));
    centres = y.size(point_axis);
    require_rows(support, op, "x");
    require_rows(centres, op, "y");
    require_rows(rule.slots, op, "each neighbourhood");
    require(rule.radius >= 0, op, "radius must be at least 0, got ", rule.radius);
    require(!dense || !(batch_x_in || batch_y_in), op, "dense clouds take no batch vectors");
    batch_x = input<int64_t>("batch_x", batch_x_in, {support});
    batch_y = input<int64_t>("batch_y", batch_y_in, {centres});
    radius2 = static_cast<T>(rule.radius) * static_cast<T>(rule.radius);
    if (!rule.inclusive) {
      radius2 = radius2 > 0 ? std::nextafter(radius2, T{0}) : -1;
    }
    idx = output<int64_t>(shape(clouds, centres, rule.slots));
    dist2 = output<T>(shape(clouds, centres, rule.slots));
  }

  // A search matches clouds by id, and a side without a batch vector is all cloud 0. So a vector that comes
  // alone may hold no other id.
  int64_t max_batch_id() const { return bool(batch_x) == bool(batch_y) ? INT64_MAX : 0; }

  // For a device that can read the ids. A GPU asserts against max_batch_id() instead.
  void require_batch_id(int64_t id) const {
    require(id <= max_batch_id(), op, batch_x ? "batch_x" : "batch_y", " has ids above 0, so ",
            batch_x ? "batch_y" : "batch_x", " is needed too");
  }

  // The indices and squared distances of a radius search.
  std::pair<View<int64_t>, View<T>> output_hits(int64_t hits) const {
    require_hits(hits);
    try {
      return {output<int64_t>({hits}), output<T>({hits})};
    } catch (const OutOfMemory&) {
      out_of_memory(std::to_string(hits) + " pairs; " + kFewerHits);
    }
  }

  SearchRule rule;
  bool dense;
  int64_t clouds;  // packed input counts as one cloud here
  int64_t support;
  int64_t centres;
  int64_t dims;
  T radius2;  // the greatest squared distance that counts
  View<const T> x;
  View<const T> y;
  View<const int64_t> batch_x;
  View<const int64_t> batch_y;
  View<int64_t> idx;
  View<T> dist2;

 private:
  Shape shape(int64_t batch, int64_t rows, int64_t columns) const {
    return dense ? Shape{batch, rows, columns} : Shape{rows, columns};
  }
};

}  // namespace pk
