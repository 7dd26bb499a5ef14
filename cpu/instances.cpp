// Grows clusters over a neighbour table, depth first. A capped table is a directed graph, so the clusters
// depend on the order of the walk, which therefore has no parallel form.
#include "runtime/indices.h"
#include "runtime/isa.h"
#include "tensor.h"

PK_ISA_BEGIN
namespace {

Tensor copied_to_tensor(const Call& call, const std::vector<int64_t>& values) {
  const auto out = call.output<int64_t>({std::ssize(values)});
  std::ranges::copy(values, writable(out));
  return out.tensor();
}

std::tuple<Tensor, Tensor> grow_clusters(Tensor neighbours, int64_t min_size) {
  const Call call("grow_clusters", neighbours);
  const auto table = call.input<int64_t>("neighbours", neighbours, {kAny, kAny});
  const int64_t rows = table.size(0);
  const int64_t slots = table.size(1);
  check_indices(call.op, "neighbours", table.cpu_data(), table.numel(), rows);

  std::vector<bool> visited(rows);
  std::vector<int64_t> members;
  std::vector<int64_t> sizes;
  std::vector<int64_t> pending;
  const auto visit = [&](int64_t row) {
    if (row < 0 || visited[row]) {
      return;
    }
    visited[row] = true;
    members.push_back(row);
    pending.push_back(row);
  };
  for (int64_t seed = 0; seed < rows && slots > 0; ++seed) {
    if (visited[seed] || table.cpu_data()[seed * slots] < 0) {
      continue;  // only a non-finite point finds nothing
    }
    const int64_t begin = members.size();
    visit(seed);
    while (!pending.empty()) {
      const int64_t* row = table.cpu_data() + pending.back() * slots;
      pending.pop_back();
      std::for_each(row, row + slots, visit);
    }
    if (const int64_t size = std::ssize(members) - begin; size >= min_size) {
      sizes.push_back(size);
    } else {
      members.resize(begin);
    }
  }
  return {copied_to_tensor(call, members), copied_to_tensor(call, sizes)};
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(grow_clusters); }
