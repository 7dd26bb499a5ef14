// The auction of include/auction.h. A thread takes each pair of clouds, and a vector holds a leaf's objects.
#include "args/matching.h"

#include <cmath>
#include <numeric>

#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/parallel.h"
#include "runtime/simd.h"

PK_ISA_BEGIN
namespace {

class Auction {
 public:
  // `match` also remembers what each bidder last bid for, which is where its next search starts.
  Auction(const int32_t* bidders, const int32_t* objects, int32_t points, int64_t* match)
      : bidders_(bidders),
        points_(points),
        leaves_(round_up(ceil_divide(points, kLeafSize), kLanes<float>)),
        prices_(leaves_ * kLeafSize),
        floors_(leaves_),
        owners_(points),
        match_(match) {
    for (int axis = 0; axis < 3; ++axis) {
      at_[axis] = Buffer<float>(leaves_ * kLeafSize);
      lo_[axis] = Buffer<float>(leaves_);
      hi_[axis] = Buffer<float>(leaves_);
      for (int32_t object = 0; object < leaves_ * kLeafSize; ++object) {
        at_[axis][object] = auction::coordinate(objects[3 * min(object, points - 1) + axis]);
      }
      for (int32_t leaf = 0; leaf < leaves_; ++leaf) {
        const float* first = &at_[axis][leaf * kLeafSize];
        lo_[axis][leaf] = *std::min_element(first, first + kLeafSize);
        hi_[axis][leaf] = *std::max_element(first, first + kLeafSize);
      }
    }
    for (int32_t object = 0; object < leaves_ * kLeafSize; ++object) {
      prices_[object] = object < points ? 0 : auction::kPaddingPrice;
    }
    for (int32_t leaf = 0; leaf < leaves_; ++leaf) {
      raise_floor(leaf);
    }
  }

  void run(const auction::Phase& phase) {
    std::fill_n(owners_.get(), points_, auction::kNobody);
    int32_t seats[auction::kSeats];
    int seated = 0;
    for (int32_t turn = 0; seated > 0 || turn < points_;) {
      for (; seated < auction::kSeats && turn < points_; ++seated, ++turn) {
        seats[seated] = auction::bidder_in_turn(turn, points_);
      }
      int32_t offers[auction::kSeats];
      for (int seat = 0; seat < seated; ++seat) {
        offers[seat] = bid(seats[seat], phase);
      }
      int staying = 0;
      for (int seat = 0; seat < seated; ++seat) {
        const int64_t object = match_[seats[seat]];
        seats[staying] = seats[seat];
        if (offers[seat] > prices_[object]) {
          prices_[object] = offers[seat];
          std::swap(seats[staying], owners_[object]);
        }
        staying += seats[staying] != auction::kNobody;
      }
      seated = staying;
    }
  }

 private:
  static constexpr int kLeafSize = auction::kLeafSize;
  using Ints = Vec<int32_t>;

  // The two lowest keys that each lane has seen. Objects must come in ascending order.
  struct BestTwo {
    PK_INLINE void add(Ints keys, Ints candidates) {
      objects = keys < best ? candidates : objects;
      second = min(second, max(best, keys));
      best = min(best, keys);
    }

    PK_INLINE int32_t best_object() const { return least(best == least(best) ? objects : splat(INT32_MAX)); }
    PK_INLINE int32_t second_key() const { return least(objects == best_object() ? second : best); }

    Ints best;
    Ints second;
    Ints objects;
  };

  PK_INLINE static BestTwo nothing_yet() { return {splat(INT32_MAX), splat(INT32_MAX), splat(INT32_MAX)}; }
  PK_INLINE static int32_t least(Ints values) { return ~max_of_lanes(~values)[0]; }

  PK_INLINE static Ints lengths(Vec<float> dx, Vec<float> dy, Vec<float> dz) {
    Vec<float> values = (dx * dx + dy * dy) + dz * dz;
#if defined(PK_ISA_AVX512)
    values = _mm512_maskz_sqrt_ps(0xffff, values);
#else
    PK_UNROLL
    for (int lane = 0; lane < kLanes<float>; ++lane) {
      values[lane] = std::sqrt(values[lane]);
    }
#endif
    return __builtin_convertvector(values, Ints);
  }

  PK_INLINE Ints distances(const float* point, int32_t first) const {
    return lengths(load(&at_[0][first]) - point[0], load(&at_[1][first]) - point[1],
                   load(&at_[2][first]) - point[2]);
  }

  // Rounding is monotonic, so no object of these leaves has a lower value.
  PK_INLINE Ints lowest_values(const float* point, int32_t first_leaf) const {
    Vec<float> gaps[3];
    for (int axis = 0; axis < 3; ++axis) {
      const Vec<float> above_lo = max(splat(point[axis]), load(&lo_[axis][first_leaf]));
      gaps[axis] = min(above_lo, load(&hi_[axis][first_leaf])) - point[axis];
    }
    return lengths(gaps[0], gaps[1], gaps[2]) + load(&floors_[first_leaf]);
  }

  PK_INLINE void raise_floor(int32_t leaf) {
    Ints lowest = splat(INT32_MAX);
    for (int at = 0; at < kLeafSize; at += kLanes<float>) {
      lowest = min(lowest, load(&prices_[leaf * kLeafSize + at]));
    }
    floors_[leaf] = least(lowest);
  }

  PK_INLINE void visit(int32_t leaf, const float* point, int32_t taste, int32_t tie_bits,
                       BestTwo& found) const {
    PK_UNROLL
    for (int at = 0; at < kLeafSize; at += kLanes<float>) {
      const int32_t first = leaf * kLeafSize + at;
      const Ints objects = lane_numbers<int32_t>() + first;
      const Ints values = distances(point, first) + load(&prices_[first]);
      found.add((values & ~tie_bits) | ((objects ^ taste) & tie_bits), objects);
    }
  }

  // Notes the bidder's best object in `match_`, and returns its offer.
  int32_t bid(int32_t bidder, const auction::Phase& phase) {
    float point[3];
    for (int axis = 0; axis < 3; ++axis) {
      point[axis] = auction::coordinate(bidders_[3 * bidder + axis]);
    }
    const int32_t taste = auction::Phase::taste(bidder);
    const int32_t home = match_[bidder] / kLeafSize;
    raise_floor(home);  // a displaced bidder's is the leaf in which a price has just risen
    BestTwo found = nothing_yet();
    visit(home, point, taste, phase.tie_bits, found);
    const int32_t limit = found.second_key() | phase.tie_bits;

    found = nothing_yet();
    for (int32_t first = 0; first < leaves_; first += kLanes<float>) {
      for (uint32_t open = bits(lowest_values(point, first) <= limit); open != 0; open &= open - 1) {
        visit(first + __builtin_ctz(open), point, taste, phase.tie_bits, found);
      }
    }
    const int32_t object = found.best_object();
    match_[bidder] = object;
    const float there[3] = {at_[0][object], at_[1][object], at_[2][object]};
    return phase.offer(auction::distance(point, there), found.second_key());
  }

  const int32_t* bidders_;
  int32_t points_;
  int32_t leaves_;  // a whole number of vectors
  Buffer<float> at_[3];
  Buffer<float> lo_[3];
  Buffer<float> hi_[3];
  Buffer<int32_t> prices_;
  Buffer<int32_t> floors_;
  Buffer<int32_t> owners_;
  int64_t* match_;
};

Tensor match_cells(Tensor bidders, Tensor objects, int64_t slack) {
  const MatchingArgs args(bidders, objects, slack);
  int64_t* matches = writable(args.match);
  parallel_tasks(args.points > 0 ? args.clouds : 0, [&](int64_t cloud) {
    const int32_t* from = args.bidders.cpu_data() + cloud * args.points * 3;
    const int32_t* to = args.objects.cpu_data() + cloud * args.points * 3;
    int64_t* match = matches + cloud * args.points;
    std::iota(match, match + args.points, 0);
    if (args.points == 1 || std::equal(from, from + args.points * 3, to)) {
      return;  // equal clouds are at exactly zero
    }
    Auction sale(from, to, args.points, match);
    for (auto phase = auction::Phase::first(args.slack); phase.slack >= args.slack; phase = phase.next()) {
      sale.run(phase);
    }
  });
  return args.match.tensor();
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(match_cells); }
