#include "plan.cuh"

namespace pk::gpu {
namespace {

constexpr int kMaskBits = 31;  // more taps than this share bits with their neighbours

__global__ void list_links_kernel(PairLists map, Ptr<const int64_t> by_target, Ptr<int32_t> words) {
  const int64_t index = thread_number();
  if (index >= map.pairs) return;
  const int64_t pair = by_target[index];
  const int64_t tap = partition_point(1, map.taps, [&](int64_t t) { return map.tap_starts[t] <= pair; }) - 1;
  const Range own = map.pairs_of(tap);
  PK_DEVICE_REQUIRE(own.begin <= pair && pair < own.end, "the kernel map's tap_starts must cover its pairs");
  checked_below(map.targets[pair], map.outputs);
  int32_t* link = words + 3 * map.outputs + 2 * index;
  link[0] = tap;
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

// The key is the mask's place in the Gray code, along which few bits change at a time.
__global__ void tap_mask_kernel(PairLists map, Plan plan, Ptr<const int32_t> sorted_targets,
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

}  // namespace

View<const int32_t> make_plan(const Device& device, const KernelMapView& map) {
  require_rows(map.pairs, device.call.op, "on CUDA, the kernel map's list of pairs");
  const PairLists lists(map);
  const auto words = device.call.output<int32_t>({Plan::words_for(map)});
  const auto by_target = sort<int32_t>(device, map.targets.tensor());  // stable, so taps still ascend
  device.launch_threads(list_links_kernel, map.pairs, lists, by_target.origins, words);

  const auto starts = device.call.output<int32_t>({map.outputs + 1});
  const auto keys = device.call.output<int32_t>({map.outputs});
  device.launch_threads(tap_mask_kernel, map.outputs + 1, lists,
                        {words, map.pairs, map.taps, map.inputs, map.outputs}, by_target.keys, starts, keys);
  const auto by_mask = sort<int32_t>(device, keys.tensor()).origins;
  device.launch_threads(list_outputs_kernel, map.outputs, lists, by_mask, starts, words);
  return View<const int32_t>(words.tensor());
}

}  // namespace pk::gpu
