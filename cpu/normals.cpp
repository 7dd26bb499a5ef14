// The normal of each neighbourhood.
#include "args/normals.h"

#include "runtime/indices.h"
#include "runtime/isa.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kWorkPerFit = 128;

Tensor fit_normals(Tensor xyz, Tensor idx) {
  return dispatch_positions("estimate_normals", xyz, [&]<class T>() {
    const NormalsArgs<T> args(xyz, idx);
    const int64_t* rows = args.idx.cpu_data();
    check_indices(args.op, "idx", rows, args.idx.numel(), args.xyz.size(0));
    T* normals = writable(args.out);
    parallel_ranges(args.centres, grain_for(kWorkPerFit + args.slots), [&](int64_t begin, int64_t end) {
      for (int64_t centre = begin; centre < end; ++centre) {
        fit_normal(args.xyz.cpu_data(), rows + centre * args.slots, args.slots, normals + 3 * centre);
      }
    });
    return args.out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(fit_normals); }
