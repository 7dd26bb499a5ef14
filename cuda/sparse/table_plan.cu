// Sorts a neighbour table's columns by their masks of taps, and turns their ranks into rows.
//
// Masks of up to eight bits take one pass of a counting sort, and longer ones take torch's sort. Both are
// stable, so a map always gets the same plan.
#include "neighbour_table.cuh"

namespace pk::gpu {
namespace {

constexpr int kCountedBits = 8;
static_assert(1 << kCountedBits == kBlockSize, "each thread of a block counts one key");

// The whole block finds the mask and the sort key of each thread's output. Past the last they are zero.
struct KeyedMask {
  using TapKeys = uint32_t[kWarpSize];

  PK_DEVICE KeyedMask(const NeighbourTable& table, TapKeys& tap_keys) {
    if (warp_in_block() == 0) {
      tap_keys[lane()] = gray_index(1u << bit_of_lanes_tap(table.tap_starts, table.taps));
    }
    __syncthreads();
    if (thread_number() >= table.outputs) {
      return;
    }
    table.for_each_neighbour(thread_number(), [&](int tap, int32_t) {
      mask |= 1u << tap;
      key ^= tap_keys[tap];  // a mask's place is the exclusive or of its bits' places
    });
  }

  uint32_t mask = 0;
  uint32_t key = 0;
};

// Writes one output's column of the plan. A rank past the last output writes a column of padding.
PK_DEVICE void write_column(const NeighbourTable& table, int64_t rank, uint32_t mask, int32_t* word) {
  const int64_t columns = TablePlan::columns_for(table.outputs);
  word[0] = rank < table.outputs ? checked_below(table.target_rows[rank], table.outputs) : -1;
  word[columns] = mask;
  word += TablePlan::kHeaderRows * columns;
  for (int tap = 0; tap < table.taps; ++tap, word += columns) {
    *word = mask >> tap & 1 ? table.source_rows[table.ranks[tap * table.outputs + rank]] : -1;
  }
}

PK_DEVICE void pad_plan(const NeighbourTable& table, int32_t* words) {
  static_assert(kBlockSize % TablePlan::kMaxTileRows == 0);
  const int64_t position = thread_number();
  if (position < TablePlan::columns_for(table.outputs)) {
    write_column(table, position, 0, words + position);
  }
}

__global__ void mask_key_kernel(NeighbourTable table, Ptr<uint32_t> masks, Ptr<int32_t> keys) {
  PK_SHARED(tap_keys, KeyedMask::TapKeys);
  const KeyedMask own(table, tap_keys);
  if (thread_number() >= table.outputs) {
    return;
  }
  masks[thread_number()] = own.mask;
  keys[thread_number()] = own.key;
}

__global__ void gather_columns_kernel(NeighbourTable table, Ptr<const uint32_t> masks,
                                      Ptr<const int64_t> order, Ptr<int32_t> words) {
  const int64_t position = thread_number();
  if (position >= table.outputs) {
    return pad_plan(table, words);
  }
  const int64_t rank = order[position];
  write_column(table, rank, masks[rank], words + position);
}

// What the counting sort's first kernel tells its second about an output.
struct Counted {
  uint8_t mask;
  uint8_t key;
  uint16_t equal_before;  // outputs of the same block and key
};

// `counts` are [key][block].
__global__ void count_keys_kernel(NeighbourTable table, Ptr<Counted> counted, Ptr<int64_t> counts) {
  constexpr int kWarps = kBlockSize / kWarpSize;
  PK_SHARED(by_warp, int[kWarps][kBlockSize]);
  for (int warp = 0; warp < kWarps; ++warp) {
    by_warp[warp][threadIdx.x] = 0;
  }
  PK_SHARED(tap_keys, KeyedMask::TapKeys);
  const KeyedMask own(table, tap_keys);  // its barrier also publishes the zeros above
  const bool exists = thread_number() < table.outputs;
  uint32_t equal = ballot(exists);
#pragma unroll
  for (int bit = 0; bit < kCountedBits; ++bit) {
    const bool set = own.key >> bit & 1;
    const uint32_t lanes = ballot(set);
    equal &= set ? lanes : ~lanes;
  }
  int before = count_below_lane(equal);
  if (exists && before == 0) {
    by_warp[warp_in_block()][own.key] = __popc(equal);
  }
  __syncthreads();

  int total = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    total += by_warp[warp][threadIdx.x];
    if (warp < warp_in_block()) {
      before += by_warp[warp][own.key];
    }
  }
  counts[int64_t{threadIdx.x} * gridDim.x + blockIdx.x] = total;
  if (exists) {
    counted[thread_number()] = {uint8_t(own.mask), uint8_t(own.key), uint16_t(before)};
  }
}

__global__ void place_columns_kernel(NeighbourTable table, Ptr<const Counted> counted,
                                     Ptr<const int64_t> ends, Ptr<int32_t> words) {
  const int64_t rank = thread_number();
  if (rank >= table.outputs) {
    return pad_plan(table, words);
  }
  const Counted own = counted[rank];
  const int64_t cell = int64_t{own.key} * gridDim.x + blockIdx.x;
  write_column(table, rank, own.mask, words + (cell > 0 ? ends[cell - 1] : 0) + own.equal_before);
}

__global__ void tabulate_pairs_kernel(PairLists map, Ptr<int32_t> ranks) {
  const int64_t pair = thread_number();
  if (pair >= map.used()) {
    return;
  }
  const int64_t cell = map.tap_of(pair) * map.outputs + checked_below(map.targets[pair], map.outputs);
  const int32_t before = atomicMax(&ranks[cell], checked_below(map.sources[pair], map.inputs));
  PK_DEVICE_REQUIRE(before < 0, "the kernel map gives an output one tap twice");
}

}  // namespace

View<int32_t> make_table_plan(const Device& device, const NeighbourTable& table) {
  const int64_t outputs = table.outputs;
  const auto words = device.call.output<int32_t>({TablePlan::length_for(table.taps, outputs)});
  if (table.taps <= kCountedBits) {
    const auto counted = device.scratch<Counted>(outputs);
    const auto counts = device.call.output<int64_t>({round_up(outputs, kBlockSize)});
    device.launch_threads(count_keys_kernel, outputs, table, counted, counts);
    const auto ends = running_sums(device, counts.tensor());
    device.launch_threads(place_columns_kernel, outputs, table, counted, ends, words);
  } else {
    const auto masks = device.scratch<uint32_t>(outputs);
    const auto keys = device.call.output<int32_t>({outputs});
    device.launch_threads(mask_key_kernel, outputs, table, masks, keys);
    const auto order = sort<int32_t>(device, keys.tensor()).origins;
    device.launch_threads(gather_columns_kernel, outputs, table, masks, order, words);
  }
  return words;
}

View<int32_t> make_table_plan(const Device& device, const KernelMapView& map) {
  const auto ranks = device.call.output<int32_t>({map.taps, map.outputs});
  device.fill_bytes(ranks, 0xff);
  device.launch_threads(tabulate_pairs_kernel, map.pairs, PairLists(map), ranks);
  const NeighbourTable table = {.ranks = ranks,
                                .source_rows = map.source_rows,
                                .target_rows = map.target_rows,
                                .tap_starts = map.tap_starts,
                                .outputs = map.outputs,
                                .taps = static_cast<int>(map.taps)};
  return make_table_plan(device, table);
}

}  // namespace pk::gpu
