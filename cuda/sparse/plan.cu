// Chooses a plan's form, and makes link plans. Each output's links come from a neighbour table, or else from
// a sort of the pairs. Another sort then orders the outputs by mask.
#include "neighbour_table.cuh"

namespace pk::gpu {
namespace {

constexpr int kMaskBits = 31;

// With more taps than a mask has bits, neighbours share one.
PK_DEVICE int shared_bit(int64_t tap, int64_t taps) { return tap * kMaskBits / taps; }

// Unused slots at the end of the pair lists get the largest key, and so sort last.
__global__ void target_key_kernel(PairLists map, Ptr<int32_t> keys) {
  const int64_t pair = thread_number();
  if (pair >= map.pairs) {
    return;
  }
  keys[pair] = pair < map.used() ? checked_below(map.targets[pair], map.outputs) : INT32_MAX;
}

__global__ void list_links_kernel(PairLists map, Ptr<const int64_t> by_target, Ptr<int32_t> words) {
  const int64_t index = thread_number();
  if (index >= map.used()) {
    return;
  }
  const int64_t pair = by_target[index];
  int32_t* link = words + 3 * map.outputs + 2 * index;
  link[0] = map.tap_of(pair);
  link[1] = map.source_row(pair);
}

__global__ void tap_mask_kernel(PairLists map, LinkPlan plan, Ptr<const int32_t> sorted_targets,
                                Ptr<int64_t> ends, Ptr<int32_t> keys) {
  PK_SHARED(bits, int[kWarpSize]);
  if (plan.taps <= kMaskBits && warp_in_block() == 0) {
    bits[lane()] = bit_of_lanes_tap(map.tap_starts, map.taps);
  }
  __syncthreads();
  const int64_t rank = thread_number();
  if (rank >= plan.outputs) {
    return;
  }
  int64_t index = partition_point(0, plan.pairs, [&](int64_t i) { return sorted_targets[i] < rank; });
  uint32_t mask = 0;
  for (; index < plan.pairs && sorted_targets[index] == rank; ++index) {
    const int64_t tap = plan.link(index).tap;
    mask |= 1u << (plan.taps <= kMaskBits ? bits[tap] : shared_bit(tap, plan.taps));
  }
  ends[rank] = index;
  keys[rank] = gray_index(mask);
}

__global__ void count_links_kernel(NeighbourTable table, Ptr<int64_t> counts, Ptr<int32_t> keys) {
  PK_SHARED(tap_bits, uint32_t[kBlockSize]);
  tap_bits[threadIdx.x] = threadIdx.x < table.taps ? 1u << shared_bit(threadIdx.x, table.taps) : 0;
  __syncthreads();
  const int64_t rank = thread_number();
  if (rank >= table.outputs) {
    return;
  }
  int count = 0;
  uint32_t mask = 0;
  table.for_each_neighbour(rank, [&](int tap, int32_t) {
    ++count;
    mask |= tap_bits[tap];
  });
  counts[rank] = count;
  keys[rank] = gray_index(mask);
}

__global__ void link_neighbours_kernel(NeighbourTable table, Ptr<const int64_t> ends, Ptr<int32_t> words) {
  const int64_t rank = thread_number();
  if (rank >= table.outputs) {
    return;
  }
  int32_t* link = words + 3 * table.outputs + 2 * (rank > 0 ? ends[rank - 1] : 0);
  table.for_each_neighbour(rank, [&](int tap, int32_t source_rank) {
    link[0] = tap;
    link[1] = table.source_rows[source_rank];
    link += 2;
  });
}

__global__ void list_outputs_kernel(int64_t outputs, Ptr<const int32_t> target_rows,
                                    Ptr<const int64_t> by_mask, Ptr<const int64_t> ends, Ptr<int32_t> words) {
  const int64_t position = thread_number();
  if (position >= outputs) {
    return;
  }
  const int64_t rank = by_mask[position];
  int32_t* output = words + 3 * position;
  output[0] = target_rows[rank];
  output[1] = rank > 0 ? ends[rank - 1] : 0;
  output[2] = ends[rank];
}

// Writes the plan's first part. By rank, `keys` order the outputs and `ends` say where their links end.
void list_outputs(const Device& device, Ptr<const int32_t> target_rows, const View<int32_t>& keys,
                  const View<const int64_t>& ends, const View<int32_t>& words) {
  const auto by_mask = sort<int32_t>(device, keys.tensor()).origins;
  device.launch_threads(list_outputs_kernel, keys.numel(), keys.numel(), target_rows, by_mask, ends, words);
}

View<int32_t> make_link_plan(const Device& device, const KernelMapView& map) {
  require_rows(map.pairs, device.call.op, "on CUDA, the kernel map's list of pairs");
  const PairLists lists(map);
  const auto words = device.call.output<int32_t>({LinkPlan::length_for(map)});
  device.zero(words);  // the spare room too, so that equal maps have equal plans
  const auto targets = device.call.output<int32_t>({map.pairs});
  device.launch_threads(target_key_kernel, map.pairs, lists, targets);
  const auto by_target = sort<int32_t>(device, targets.tensor());  // stable, so taps still ascend
  device.launch_threads(list_links_kernel, map.pairs, lists, by_target.origins, words);

  const auto ends = device.call.output<int64_t>({map.outputs});
  const auto keys = device.call.output<int32_t>({map.outputs});
  const LinkPlan plan(map, words);
  device.launch_threads(tap_mask_kernel, map.outputs, lists, plan, by_target.keys, ends, keys);
  list_outputs(device, map.target_rows, keys, View<const int64_t>(ends.tensor()), words);
  return words;
}

}  // namespace

View<int32_t> make_link_plan(const Device& device, const NeighbourTable& table, int64_t pairs) {
  const int64_t outputs = table.outputs;
  const auto words = device.call.output<int32_t>({LinkPlan::length_for(table.taps, outputs, pairs)});
  device.zero(words);
  const auto counts = device.call.output<int64_t>({outputs});
  const auto keys = device.call.output<int32_t>({outputs});
  device.launch_threads(count_links_kernel, outputs, table, counts, keys);
  const auto ends = running_sums(device, counts.tensor());
  device.launch_threads(link_neighbours_kernel, outputs, table, ends, words);
  list_outputs(device, table.target_rows, keys, ends, words);
  return words;
}

View<const int32_t> make_plan(const Device& device, const KernelMapView& map, bool one_per_tap) {
  const bool tabled = one_per_tap && map.taps <= TablePlan::kMaxTaps;
  return View<const int32_t>((tabled ? make_table_plan(device, map) : make_link_plan(device, map)).tensor());
}

View<const int32_t> plan_for(const Device& device, const OptionalTensor& plan, const KernelMapView& map) {
  if (!plan) {
    return make_plan(device, map, /*one_per_tap=*/false);
  }
  const auto words = device.call.input<int32_t>("plan", plan, {kAny});
  const int64_t length = words.numel();
  const bool identity = length == 0 && map.taps == 1 && map.inputs == map.outputs;
  const bool table =
      length == TablePlan::length_for(map.taps, map.outputs) && map.taps <= TablePlan::kMaxTaps;
  require(identity || table || length == LinkPlan::length_for(map), device.call.op,
          "plan is not that of this kernel map on this device");
  return words;
}

}  // namespace pk::gpu
