// The normal of each neighbourhood, a thread to each.
#include "args/normals.h"
#include "runtime/indices.cuh"

namespace pk::gpu {
namespace {

template <class T>
__global__ void fit_normals_kernel(Ptr<const T> xyz, int64_t rows, Ptr<const int64_t> idx, int64_t centres,
                                   int64_t slots, Ptr<T> normals) {
  const int64_t centre = thread_number();
  if (centre >= centres) {
    return;
  }
  const int64_t* own = idx + centre * slots;
  for (int64_t slot = 0; slot < slots; ++slot) {
    checked_index(own[slot], rows);
  }
  fit_normal<T>(xyz, own, slots, normals + 3 * centre);
}

Tensor fit_normals(Tensor xyz, Tensor idx) {
  return dispatch_positions("estimate_normals", xyz, [&]<class T>() {
    const NormalsArgs<T> args(xyz, idx);
    Device(args).launch_threads(fit_normals_kernel<T>, args.centres, args.xyz, args.xyz.size(0), args.idx,
                                args.centres, args.slots, args.out);
    return args.out.tensor();
  });
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(fit_normals); }
