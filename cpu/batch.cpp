// Turns a batch vector into the row at which each cloud starts, and dense indices into packed ones.
#include "args/batch.h"

#include "runtime/batch.h"
#include "runtime/indices.h"
#include "runtime/isa.h"

PK_ISA_BEGIN
namespace {

Tensor batch_offsets(Tensor batch, std::optional<int64_t> batch_size, StringArg caller) {
  const BatchOffsetsArgs args(caller.c_str(), batch, batch_size);
  const std::vector<CloudRows> present = split_batch(args.op, "batch", args.batch.cpu_data(), args.rows);
  const int64_t last_id = present.empty() ? -1 : present.back().id;
  const int64_t clouds = args.count_clouds([=] { return last_id; });
  require(last_id < clouds, args.op, "batch must stay below batch_size ", clouds, ", got ", last_id);

  const auto offsets = args.output<int64_t>({clouds + 1});
  int64_t* starts = offsets.cpu_data();
  int64_t id = 0;
  for (const CloudRows& cloud : present) {
    for (; id <= cloud.id; ++id) {
      starts[id] = cloud.begin;
    }
  }
  std::fill(starts + id, starts + clouds + 1, args.rows);
  return offsets.tensor();
}

Tensor packed_rows(Tensor idx, int64_t points, StringArg caller) {
  const PackedRowsArgs args(caller.c_str(), idx, points);
  const int64_t* from = args.idx.cpu_data();
  check_indices(args.op, "idx", from, args.idx.numel(), points);
  int64_t* rows = writable(args.out);
  parallel_ranges(args.idx.size(0), grain_for(args.per_cloud),
                  [=, each = args.per_cloud](int64_t begin, int64_t end) {
                    for (int64_t cloud = begin; cloud < end; ++cloud) {
                      for (int64_t at = cloud * each; at < (cloud + 1) * each; ++at) {
                        rows[at] = from[at] < 0 ? -1 : from[at] + cloud * points;
                      }
                    }
                  });
  return args.out.tensor();
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS {
  PK_CPU_OP(batch_offsets);
  PK_CPU_OP(packed_rows);
}
