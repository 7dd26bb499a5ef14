// Outputs are sorted by their masks' places in the Gray code, along which few bits change at a time.
#include "plan.cuh"

namespace pk::gpu {
namespace {

constexpr int kMaskBits = 31;  // more taps than this share bits with their neighbours

__global__ void list_links_kernel(PairLists map, Ptr<const int64_t> by_target, Ptr<int32_t> words) {
  const int64_t index = thread_number();
  if (index >= map.pairs) return;
  const int64_t pair = by_target[index];
  checked_below(map.targets[pair], map.outputs);
  int32_t* link = words + 3 * map.outputs + 2 * index;
  link[0] = map.tap_of(pair);
  link[1] = map.source_row(pair);
}

// Rare taps take the high bits, since a tile that has one pays for it in all its rows.
PK_DEVICE int bit_of_tap(const PairLists& map, int tap) {
  const int64_t own = map.pairs_of(tap).size();
  int commoner = 0;
  for (int other = 0; other < map.taps; ++other) {
    const int64_t size = map.pairs_of(other).size();
    commoner += size > own || (size == own && other < tap);
  }
  return commoner;
}

__global__ void tap_mask_kernel(PairLists map, LinkPlan plan, Ptr<const int32_t> sorted_targets,
                                Ptr<int32_t> starts, Ptr<int32_t> keys) {
  PK_SHARED(bits, int[kMaskBits]);
  if (plan.taps <= kMaskBits && threadIdx.x < plan.taps) bits[threadIdx.x] = bit_of_tap(map, threadIdx.x);
  __syncthreads();
  const int64_t rank = thread_number();
  if (rank > plan.outputs) return;
  int64_t index = starts[rank] =
      partition_point(0, plan.pairs, [&](int64_t i) { return sorted_targets[i] < rank; });
  if (rank == plan.outputs) return;
  uint32_t mask = 0;
  for (; index < plan.pairs && sorted_targets[index] == rank; ++index) {
    const int64_t tap = plan.link(index).tap;
    mask |= 1u << (plan.taps <= kMaskBits ? bits[tap] : tap * kMaskBits / plan.taps);
  }
#pragma unroll
  for (int shift = 1; shift < 32; shift *= 2) mask ^= mask >> shift;
  keys[rank] = mask;
}

__global__ void list_outputs_kernel(PairLists map, Ptr<const int64_t> by_mask, Ptr<const int32_t> starts,
                                    Ptr<int32_t> words) {
  const int64_t position = thread_number();
  if (position >= map.outputs) return;
  const int64_t rank = by_mask[position];
  int32_t* output = words + 3 * position;
  output[0] = map.target_rows[rank];
  output[1] = starts[rank];
  output[2] = starts[rank + 1];
}

View<int32_t> make_link_plan(const Device& device, const KernelMapView& map) {
  const PairLists lists(map);
  const auto words = device.call.output<int32_t>(LinkPlan::shape_for(map));
  const auto by_target = sort<int32_t>(device, map.targets.tensor());  // stable, so taps still ascend
  device.launch_threads(list_links_kernel, map.pairs, lists, by_target.origins, words);

  const auto starts = device.call.output<int32_t>({map.outputs + 1});
  const auto keys = device.call.output<int32_t>({map.outputs});
  device.launch_threads(tap_mask_kernel, map.outputs + 1, lists,
                        {words, map.pairs, map.taps, map.inputs, map.outputs}, by_target.keys, starts, keys);
  const auto by_mask = sort<int32_t>(device, keys.tensor()).origins;
  device.launch_threads(list_outputs_kernel, map.outputs, lists, by_mask, starts, words);
  return words;
}

// A mask's place in the Gray code is the exclusive or of its bits' places, so each pair can add its own.
__global__ void mask_key_kernel(PairLists map, Ptr<int32_t> keys) {
  PK_SHARED(bits, int[kMaskBits]);
  if (threadIdx.x < map.taps) bits[threadIdx.x] = bit_of_tap(map, threadIdx.x);
  __syncthreads();
  const int64_t pair = thread_number();
  if (pair >= map.pairs) return;
  const int bit = bits[map.tap_of(pair)];
  const int32_t before = atomicXor(&keys[checked_below(map.targets[pair], map.outputs)], (2u << bit) - 1);
  PK_DEVICE_REQUIRE(!((before ^ before >> 1) >> bit & 1), "the kernel map gives an output one tap twice");
}

// Without `order`, the outputs stay in the order of their ranks.
__global__ void start_table_kernel(PairLists map, Ptr<const int32_t> keys, Ptr<const int64_t> order,
                                   Ptr<int32_t> positions, Ptr<int32_t> words) {
  PK_SHARED(bits, int[kMaskBits]);
  if (threadIdx.x < map.taps) bits[threadIdx.x] = bit_of_tap(map, threadIdx.x);
  __syncthreads();
  const int64_t position = thread_number();
  if (position >= map.outputs) return;
  const int64_t rank = order ? order[position] : position;
  const uint32_t by_bit = keys[rank] ^ keys[rank] >> 1;
  uint32_t by_tap = 0;
  for (int tap = 0; tap < map.taps; ++tap) {
    by_tap |= (by_bit >> bits[tap] & 1) << tap;
    words[(TablePlan::kHeaderRows + tap) * map.outputs + position] = -1;
  }
  positions[rank] = position;
  words[position] = map.target_rows[rank];
  words[map.outputs + position] = by_tap;
}

__global__ void fill_table_kernel(PairLists map, Ptr<const int32_t> positions, Ptr<int32_t> words) {
  const int64_t pair = thread_number();
  if (pair >= map.pairs) return;
  const int64_t position = positions[map.targets[pair]];
  words[(TablePlan::kHeaderRows + map.tap_of(pair)) * map.outputs + position] = map.source_row(pair);
}

View<int32_t> make_table_plan(const Device& device, const KernelMapView& map) {
  static_assert(TablePlan::kMaxTaps <= kMaskBits);
  const PairLists lists(map);
  const auto keys = device.call.output<int32_t>({map.outputs});
  device.zero(keys);
  device.launch_threads(mask_key_kernel, map.pairs, lists, keys);
  const auto order = map.taps > 1 ? sort<int32_t>(device, keys.tensor()).origins : View<const int64_t>();
  const auto positions = device.call.output<int32_t>({map.outputs});
  const auto words = device.call.output<int32_t>(TablePlan::shape_for(map));
  device.launch_threads(start_table_kernel, map.outputs, lists, keys, order, positions, words);
  device.launch_threads(fill_table_kernel, map.pairs, lists, positions, words);
  return words;
}

}  // namespace

View<const int32_t> make_plan(const Device& device, const KernelMapView& map, bool one_per_tap) {
  require_rows(map.pairs, device.call.op, "on CUDA, the kernel map's list of pairs");
  const bool tabled = one_per_tap && map.taps <= TablePlan::kMaxTaps;
  return View<const int32_t>((tabled ? make_table_plan : make_link_plan)(device, map).tensor());
}

View<const int32_t> input_plan(const Call& call, const Tensor& plan, const KernelMapView& map) {
  const bool tabled = plan.dim() == 2 && map.taps <= TablePlan::kMaxTaps;
  return call.input<int32_t>("plan", plan, tabled ? TablePlan::shape_for(map) : LinkPlan::shape_for(map));
}

}  // namespace pk::gpu
