// Grows clusters over lists of neighbours. Capped lists make a directed graph, so the clusters depend on the
// order of their seeds, and the walk has no parallel form.
#include <deque>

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

std::tuple<Tensor, Tensor> grow_clusters(Tensor idx_in, Tensor spans_in, OptionalTensor labels_in,
                                         int64_t min_size, bool breadth_first) {
  const Call call("grow_clusters", idx_in);
  const auto idx = call.input<int64_t>("idx", idx_in, {kAny});
  const auto spans = call.input<int64_t>("spans", spans_in, {kAny, 2});
  const int64_t rows = spans.size(0);
  const auto labels = call.input<int64_t>("labels", labels_in, {rows});
  const int64_t entries = idx.numel();
  check_indices(call.op, "idx", idx.cpu_data(), entries, rows);
  const auto neighbours_of = [&](int64_t row) {
    const int64_t start = spans.cpu_data()[2 * row];
    const int64_t length = spans.cpu_data()[2 * row + 1];
    require(0 <= start && 0 <= length && length <= entries - start, call.op, "each list must lie within the ",
            entries, " indices, got ", length, " from ", start);
    return std::span(idx.cpu_data() + start, length);
  };

  std::vector<bool> visited(rows);
  std::vector<int64_t> members;
  std::vector<int64_t> sizes;
  std::deque<int64_t> pending;
  for (int64_t seed = 0; seed < rows; ++seed) {
    if (visited[seed] || (!neighbours_of(seed).empty() && neighbours_of(seed).front() < 0)) {
      continue;  // a padded list is all -1 only for a non-finite point
    }
    const auto visit = [&](int64_t row) {
      if (row < 0 || visited[row] || (labels && labels.cpu_data()[row] != labels.cpu_data()[seed])) {
        return;
      }
      visited[row] = true;
      members.push_back(row);
      pending.push_back(row);
    };
    const int64_t begin = members.size();
    visit(seed);
    while (!pending.empty()) {
      const int64_t row = breadth_first ? pending.front() : pending.back();
      breadth_first ? pending.pop_front() : pending.pop_back();
      std::ranges::for_each(neighbours_of(row), visit);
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
