// Distances to known neighbours, a thread to a slot, and the weights that interpolation gives them.
#include "args/distances.h"
#include "runtime/indices.cuh"

namespace pk::gpu {
namespace {

template <class T>
__global__ void neighbour_dist2_kernel(Ptr<const T> x, int64_t rows, int64_t dims, Ptr<const T> y,
                                       Ptr<const int64_t> idx, int64_t slots, int64_t count, Ptr<T> out) {
  const int64_t at = thread_number();
  if (at < count) {
    out[at] = dist2_to_row<T>(y + at / slots * dims, x, checked_index(idx[at], rows), dims);
  }
}

template <class T>
__global__ void inverse_distance_kernel(Ptr<const T> dist2, int64_t centres, int64_t slots, Ptr<T> out) {
  const int64_t centre = thread_number();
  if (centre < centres) {
    weigh_by_inverse_distance<T>(dist2 + centre * slots, slots, out + centre * slots);
  }
}

Tensor neighbour_dist2(Tensor x, Tensor y, Tensor idx) {
  return dispatch_positions("neighbour_dist2", x, [&]<class T>() {
    const NeighbourDist2Args<T> args(x, y, idx);
    const int64_t count = args.idx.numel();
    Device(args).launch_threads(neighbour_dist2_kernel<T>, count, args.x, args.x.size(0), args.dims, args.y,
                                args.idx, args.slots, count, args.out);
    return args.out.tensor();
  });
}

Tensor inverse_distance_weights(Tensor dist2) {
  return dispatch_positions("inverse_distance_weights", dist2, [&]<class T>() {
    const InverseDistanceArgs<T> args(dist2);
    Device(args).launch_threads(inverse_distance_kernel<T>, args.centres, args.dist2, args.centres,
                                args.slots, args.out);
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS {
  PK_CUDA_OP(neighbour_dist2);
  PK_CUDA_OP(inverse_distance_weights);
}
