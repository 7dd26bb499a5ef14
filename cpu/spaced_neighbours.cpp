// The neighbours at evenly spaced ranks by distance. One counting pass deals a list into buckets of equal
// width, and only the buckets that hold a wanted rank are put in order. On a surface squared distances
// spread evenly, so a bucket has about one entry.
#include "args/spaced_neighbours.h"

#include <bit>
#include <numeric>

#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/parallel.h"
#include "runtime/simd.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kWorkPerEntry = 4;
constexpr int64_t kPrefetchedEntries = 256;  // of a list's indices, which are then read out of order

// Which of up to a vector's worth of keys has this rank. Counting, unlike sorting, does not branch on them.
PK_INLINE int lane_of_rank(const uint32_t* keys, int32_t count, int32_t rank) {
  constexpr int kStep = 4;  // most buckets then take one turn of the loop
  const Vec<uint32_t> own = load(keys);
  const Vec<int32_t> lanes = lane_numbers<int32_t>();
  Vec<int32_t> ranks = {};
  for (int32_t first = 0; first < count; first += kStep) {
    PK_UNROLL
    for (int32_t other = first; other < first + kStep; ++other) {
      const uint32_t key = other < count ? keys[other] : UINT32_MAX;
      ranks -= lanes > other ? own >= key : own > key;
    }
  }
  return std::countr_zero(bits(ranks == rank));
}

// Ranks one list at a time, by distance and then by place.
class Ranking {
 public:
  void start(const float* dist2, int32_t count) {
    if (std::ssize(buckets_) < count) {
      keys_.resize(count + kLanes<uint32_t>);
      places_.resize(count);
      buckets_.resize(count);
      ends_.resize(count);
    }
    choose_buckets(dist2, count);
    std::fill_n(ends_.begin(), count, 0);
    for (int32_t place = 0; place < count; ++place) {
      ++ends_[buckets_[place]];
    }
    std::exclusive_scan(ends_.begin(), ends_.begin() + count, ends_.begin(), 0);
    for (int32_t place = 0; place < count; ++place) {
      const int32_t at = ends_[buckets_[place]];
      ends_[buckets_[place]] = at + 1;
      keys_[at] = std::bit_cast<uint32_t>(dist2[place]);
      places_[at] = place;
    }
    dist2_ = dist2;
    sorted_end_ = 0;
  }

  // Ranks must not fall from one call to the next.
  int32_t place_of(int64_t rank) {
    const int32_t bucket = buckets_[places_[rank]];
    const int32_t begin = bucket > 0 ? ends_[bucket - 1] : 0;
    const int32_t end = ends_[bucket];
    if (end - begin <= kLanes<uint32_t>) {
      return places_[begin + lane_of_rank(&keys_[begin], end - begin, rank - begin)];
    }
    if (sorted_end_ < end) {
      std::stable_sort(&places_[begin], places_.data() + end, [&](int32_t a, int32_t b) {
        return std::bit_cast<uint32_t>(dist2_[a]) < std::bit_cast<uint32_t>(dist2_[b]);
      });
      sorted_end_ = end;
    }
    return places_[rank];
  }

 private:
  void choose_buckets(const float* dist2, int32_t count) {
    uint32_t farthest = 0;  // a non-negative float's bits sort as it does
    for (int32_t place = 0; place < count; ++place) {
      farthest = std::max(farthest, std::bit_cast<uint32_t>(dist2[place]));
    }
    constexpr int32_t kExactInFloat = 1 << 24;
    const float last = std::min(count - 1, kExactInFloat);
    const float scale = last / std::bit_cast<float>(farthest);
    for (int32_t place = 0; place < count; ++place) {
      const float bucket = dist2[place] * scale;
      // NaN, from an infinite distance or scale, goes to the end that its distance is at.
      const float at_an_end = dist2[place] > 0 ? last : 0;
      const bool in_range = (bucket >= 0) & (bucket <= last);
      buckets_[place] = static_cast<int32_t>(in_range ? bucket : at_an_end);
    }
  }

  const float* dist2_ = nullptr;
  std::vector<uint32_t> keys_;    // the distances' bits, bucket after bucket
  std::vector<int32_t> places_;   // of those
  std::vector<int32_t> buckets_;  // of each place
  std::vector<int32_t> ends_;     // of each bucket, in `keys_`
  int32_t sorted_end_ = 0;        // of the last large bucket that was sorted
};

void thin_list(const SpacedNeighboursArgs& args, int64_t list, Ranking& ranking) {
  const int64_t begin = args.offsets.cpu_data()[list];
  const int64_t end = args.offsets.cpu_data()[list + 1];
  require(0 <= begin && begin <= end && end <= args.entries, args.op, "offsets must ascend within 0 to ",
          args.entries, ", got ", begin, " and then ", end);
  const int64_t* idx = args.idx.cpu_data() + begin;
  const float* dist2 = args.dist2.cpu_data() + begin;
  const int64_t slots = args.slots;
  int64_t* kept_idx = args.kept_idx.cpu_data() + list * slots;
  float* kept_dist2 = args.kept_dist2.cpu_data() + list * slots;

  const int64_t count = end - begin;
  const int64_t filled = std::min(count, slots);
  prefetch_row(idx, std::min(count, kPrefetchedEntries));
  ranking.start(dist2, count);
  for (int64_t slot = 0; slot < filled; ++slot) {
    const int32_t place = ranking.place_of(spaced_rank(slot, count, slots));
    kept_idx[slot] = idx[place];
    kept_dist2[slot] = dist2[place];
  }
  std::fill(kept_idx + filled, kept_idx + slots, -1);
  std::fill(kept_dist2 + filled, kept_dist2 + slots, -1);
}

std::tuple<Tensor, Tensor> spaced_neighbours(Tensor offsets, Tensor idx, Tensor dist2, int64_t nsample) {
  const SpacedNeighboursArgs args(offsets, idx, dist2, nsample);
  writable(args.kept_idx);
  writable(args.kept_dist2);
  const int64_t work_per_list = kWorkPerEntry * args.entries / std::max<int64_t>(args.lists, 1) + args.slots;
  parallel_ranges(args.lists, grain_for(work_per_list), [&](int64_t begin, int64_t end) {
    Ranking ranking;
    for (int64_t list = begin; list < end; ++list) {
      thin_list(args, list, ranking);
    }
  });
  return {args.kept_idx.tensor(), args.kept_dist2.tensor()};
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(spaced_neighbours); }
