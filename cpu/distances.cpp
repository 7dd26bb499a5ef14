// Distances to known neighbours, and the weights that interpolation gives them.
#include "args/distances.h"

#include "runtime/indices.h"
#include "runtime/isa.h"

PK_ISA_BEGIN
namespace {

Tensor neighbour_dist2(Tensor x, Tensor y, Tensor idx) {
  return dispatch_positions("neighbour_dist2", x, [&]<class T>() {
    const NeighbourDist2Args<T> args(x, y, idx);
    const int64_t* rows = args.idx.cpu_data();
    check_indices(args.op, "idx", rows, args.idx.numel(), args.x.size(0));
    T* out = writable(args.out);
    parallel_ranges(args.y.size(0), grain_for(args.slots * args.dims), [&](int64_t begin, int64_t end) {
      for (int64_t centre = begin; centre < end; ++centre) {
        const T* own = args.y.cpu_data() + centre * args.dims;
        for (int64_t at = centre * args.slots; at < (centre + 1) * args.slots; ++at) {
          out[at] = dist2_to_row(own, args.x.cpu_data(), rows[at], args.dims);
        }
      }
    });
    return args.out.tensor();
  });
}

Tensor inverse_distance_weights(Tensor dist2) {
  return dispatch_positions("inverse_distance_weights", dist2, [&]<class T>() {
    const InverseDistanceArgs<T> args(dist2);
    T* out = writable(args.out);
    parallel_ranges(args.centres, grain_for(4 * args.slots), [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * args.slots; at < end * args.slots; at += args.slots) {
        weigh_by_inverse_distance(args.dist2.cpu_data() + at, args.slots, out + at);
      }
    });
    return args.out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(neighbour_dist2);
  PK_CPU_OP(inverse_distance_weights);
}
