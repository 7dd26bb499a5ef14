// The rules of Bertsekas's auction, by which two clouds are matched. Both devices follow them to the bit.
//
// The points of one cloud bid for those of the other, the objects. An object's value to a bidder is its
// distance plus its price, and less is better. A bidder takes its best object from whoever holds it, and
// raises its price until it is `slack` worse than the second best. Prices only rise, so once each bidder
// holds an object, the mean distance is within `slack` of the least possible.
//
// A small slack moves prices slowly. So the auction runs in phases, each with a quarter of the slack of the
// one before, and each keeping only its prices. A phase is made of rounds. In a round, the bidders in up to
// kSeats seats bid at the same prices, and their bids are then taken in the order of the seats. Whoever is
// turned down or displaced sits in the next round, and bidders who have not had a turn fill the other seats.
//
// Distances and prices are whole numbers of cells. A phase adds at most twice the longest distance and twice
// its slack to the highest price, and there are at most 12 phases, so no value reaches 2^30.
#pragma once

#include <cstdint>

#include "geometry.h"

namespace pk::auction {

inline constexpr int32_t kSide = 1 << 24;  // of the grid, whose cells float32 can number exactly
inline constexpr int32_t kMaxPoints = 1 << 16;
inline constexpr int kSeats = 32;

// Objects that are neighbours in memory form a leaf, with a bounding box and a floor under their prices. A
// bid passes over the leaves that cannot hold its best two objects, which changes its speed alone.
inline constexpr int kLeafSize = 32;
inline constexpr int32_t kPaddingPrice = 1 << 30;
inline constexpr int32_t kNobody = -1;

// The mask keeps the bound on values for any input.
PK_HOST_DEVICE inline float coordinate(int32_t cell) { return static_cast<float>(cell & (kSide - 1)); }

PK_HOST_DEVICE inline int32_t distance(const float* a, const float* b) {
  return static_cast<int32_t>(sqrtf(squared_distance(a, b)));
}

// Neighbours want the same objects, so turns are scattered. A prime above kMaxPoints gives each point one.
PK_HOST_DEVICE inline int32_t bidder_in_turn(uint64_t turn, uint32_t points) {
  return turn * 2654435761u % points;
}

struct Phase {
  static constexpr int32_t kShrink = 4;

  PK_HOST_DEVICE static Phase first(int32_t last_slack) {
    int32_t slack = last_slack;
    while (slack * kShrink < kSide) {
      slack *= kShrink;
    }
    return Phase(slack);
  }

  PK_HOST_DEVICE explicit Phase(int32_t slack) : slack(slack) {
    while (8 * (tie_bits + 1) <= slack) {
      tie_bits = 2 * tie_bits + 1;
    }
  }

  PK_HOST_DEVICE Phase next() const { return Phase(slack / kShrink); }

  // A bidder prefers the lowest key, and then the lowest object. A key is a value whose `tie_bits` are those
  // of `object ^ taste(bidder)`. Without that, coincident bidders would all go for one object in each round.
  PK_HOST_DEVICE static int32_t taste(uint32_t bidder) { return bidder * 2654435761u >> 8; }

  // What a bidder offers for its best object. It is always above the price at which it chose.
  PK_HOST_DEVICE int32_t offer(int32_t best_distance, int32_t second_key) const {
    return (second_key & ~tie_bits) + slack - best_distance;
  }

  int32_t slack;
  int32_t tie_bits = 0;  // they span an eighth to a quarter of the slack, which took the fewest bids
};

}  // namespace pk::auction
