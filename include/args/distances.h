// Checked arguments and results of the ops that turn a search's results into distances and weights.
#pragma once

#include <limits>

#include "geometry.h"
#include "tensor.h"

namespace pk {

template <class T>
struct NeighbourDist2Args : Call {
  NeighbourDist2Args(const Tensor& x_in, const Tensor& y_in, const Tensor& idx_in)
      : Call("neighbour_dist2", x_in),
        x(input<T>("x", x_in, {kAny, kAny})),
        dims(x.size(1)),
        y(input<T>("y", y_in, {kAny, dims})),
        idx(input<int64_t>("idx", idx_in, {y.size(0), kAny})),
        slots(idx.size(1)),
        out(output<T>({y.size(0), slots})) {}

  View<const T> x;
  int64_t dims;
  View<const T> y;
  View<const int64_t> idx;
  int64_t slots;
  View<T> out;
};

// Without a neighbour a centre is measured against itself, which gives 0, or NaN if it is not finite.
template <class T>
PK_HOST_DEVICE T dist2_to_row(const T* centre, const T* x, int64_t row, int64_t dims) {
  return squared_distance(centre, row < 0 ? centre : x + row * dims, dims);
}

template <class T>
struct InverseDistanceArgs : Call {
  explicit InverseDistanceArgs(const Tensor& dist2_in)
      : Call("inverse_distance_weights", dist2_in),
        dist2(input<T>("dist2", dist2_in, {kAny, kAny})),
        centres(dist2.size(0)),
        slots(dist2.size(1)),
        out(output<T>({centres, slots})) {}

  View<const T> dist2;
  int64_t centres;
  int64_t slots;
  View<T> out;
};

template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();

// One centre's weights. They add up to 1, and a spare slot's is 0.
template <class T>
PK_HOST_DEVICE void weigh_by_inverse_distance(const T* dist2, int64_t slots, T* weights) {
  const auto inverse = [](T value) { return value < 0 ? 0 : 1 / fmin(fmax(value, T(1e-16)), kLargest<T>); };
  T total = 0;
  for (int64_t slot = 0; slot < slots; ++slot) {
    total += inverse(dist2[slot]);
  }
  for (int64_t slot = 0; slot < slots; ++slot) {
    weights[slot] = total > 0 ? inverse(dist2[slot]) / total : 0;
  }
}

}  // namespace pk
