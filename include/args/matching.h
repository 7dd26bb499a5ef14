// Checked arguments and results of the matching of two clouds, for every device.
#pragma once

#include "auction.h"
#include "tensor.h"

namespace pk {

// Both clouds are given as cells of the auction's grid. They are matched faster if sorted along a curve.
struct MatchingArgs : Call {
  MatchingArgs(const Tensor& bidders_in, const Tensor& objects_in, int64_t slack)
      : Call("earth_movers_distance", bidders_in),
        bidders(input<int32_t>("bidders", bidders_in, {kAny, kAny, 3})),
        clouds(bidders.size(0)),
        points(bidders.size(1)),
        objects(input<int32_t>("objects", objects_in, {clouds, points, 3})),
        slack(slack),
        match(output<int64_t>({clouds, points})) {
    require(points <= auction::kMaxPoints, op, "a cloud must have at most ", auction::kMaxPoints,
            " points, got ", points);
    require(1 <= slack && slack < auction::kSide, op, "slack must be from 1 to 2^24 - 1, got ", slack);
  }

  View<const int32_t> bidders;
  int64_t clouds;
  int64_t points;
  View<const int32_t> objects;
  int32_t slack;
  View<int64_t> match;  // each bidder's object
};

}  // namespace pk
