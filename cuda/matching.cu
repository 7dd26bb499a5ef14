// The auction of include/auction.h, in one launch. A block takes each pair of clouds.
//
// A round has two halves, with a barrier after each. In the first, every seat has a team of warps, which
// share out the leaves and visit them with an object in each lane. Most rounds of a phase have few bidders,
// and those then get larger teams. In the second half the first warp takes the bids, with a seat in each
// lane.
#include "args/matching.h"
#include "spatial/spatial.cuh"

namespace pk::gpu {
namespace {

static_assert(auction::kSeats == kWarpSize && auction::kLeafSize == kWarpSize);

struct alignas(16) PricedObject {
  float at[3];
  int32_t price;
};

// Of some of the objects, as one bidder sees them.
struct BestTwo {
  PK_DEVICE static BestTwo none() { return {INT32_MAX, INT32_MAX, INT32_MAX}; }

  PK_DEVICE BestTwo with(const BestTwo& other) const {
    const bool stays = best < other.best || (best == other.best && object < other.object);
    return stays ? BestTwo{best, min(second, other.best), object}
                 : BestTwo{other.best, min(other.second, best), other.object};
  }

  PK_DEVICE BestTwo across_warp() const {
    const int32_t lowest = warp_min(uint32_t(best));
    const int32_t winner = warp_min(uint32_t(best == lowest ? object : INT32_MAX));
    return {lowest, int32_t(warp_min(uint32_t(object == winner ? second : best))), winner};
  }

  int32_t best;
  int32_t second;
  int32_t object;
};

struct AuctionRoom {
  int32_t floors[auction::kMaxPoints / auction::kLeafSize];
  int32_t seats[auction::kSeats];
  int32_t home_floors[auction::kSeats];  // by seat: other warps are reading `floors` when these are found
  BestTwo found[auction::kSeats];        // by warp
  int seated;
  int turn;
  int clouds_differ;
};

// One block's pair of clouds. `match` also remembers what each bidder last bid for: its home.
struct Auction {
  PK_DEVICE static void locate(const int32_t* cells, int32_t row, float* point) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      point[axis] = auction::coordinate(cells[3 * row + axis]);
    }
  }

  PK_DEVICE static int warps() { return blockDim.x / kWarpSize; }

  PK_DEVICE void set_out(const int32_t* cells) const {
    bool differs = false;
    for (int leaf = warp_in_block(); leaf < leaves; leaf += warps()) {
      const int32_t row = leaf * kWarpSize + lane();
      PricedObject object;
      locate(cells, min(row, points - 1), object.at);
      object.price = row < points ? 0 : auction::kPaddingPrice;
      objects[row] = object;
      const Aabb<float> box = Aabb<float>::empty().with(object.at, object.at).across_warp();
      if (lane() == 0) {
        boxes[leaf] = box;
        room.floors[leaf] = 0;
      }
      if (row < points) {
        match[row] = row;
        for (int at = 3 * row; at < 3 * row + 3; ++at) {
          differs |= cells[at] != bidders[at];
        }
      }
    }
    if (differs) {
      atomicMax(&room.clouds_differ, 1);
    }
  }

  // The first half of a round.
  PK_DEVICE void search(const auction::Phase& phase, int seat, int member, int team) const {
    const int32_t bidder = room.seats[seat];
    float point[3];
    locate(bidders, bidder, point);
    const int32_t taste = auction::Phase::taste(bidder);
    const auto consider = [&](int32_t row) {
      const PricedObject object = objects[row];
      const int32_t value = auction::distance(point, object.at) + object.price;
      return BestTwo{(value & ~phase.tie_bits) | ((row ^ taste) & phase.tie_bits), INT32_MAX, row};
    };

    const int32_t at_home = int32_t(match[bidder]) / kWarpSize * kWarpSize + lane();
    const int32_t limit = consider(at_home).across_warp().second | phase.tie_bits;
    const int32_t home_floor = warp_min(uint32_t(objects[at_home].price));

    BestTwo found = BestTwo::none();
    for (int first = member; first < leaves; first += team * kWarpSize) {
      const int leaf = first + lane() * team;
      const bool may_hold =
          leaf < leaves &&
          int32_t(sqrtf(boxes[leaf].squared_distance_to(point))) + room.floors[leaf] <= limit;
      for (uint32_t open = ballot(may_hold); open != 0; open &= open - 1) {
        found = found.with(consider((first + lowest_bit(open) * team) * kWarpSize + lane()));
      }
    }
    found = found.across_warp();
    if (lane() == 0) {
      room.found[warp_in_block()] = found;
      if (member == 0) {
        room.home_floors[seat] = home_floor;
      }
    }
  }

  // The second half. Returns who leaves this lane's seat with no object.
  PK_DEVICE int32_t take_bids(const auction::Phase& phase, int seated, int team) const {
    BestTwo found = lane() < seated * team ? room.found[lane()] : BestTwo::none();
    found = warp_reduce(found, [](const BestTwo& a, const BestTwo& b) { return a.with(b); }, team);
    found = from_lane(found, lane() * team);

    struct Bid {
      int32_t bidder;
      int32_t object;
      int32_t price;
    };
    Bid bid = {auction::kNobody, -1, 0};
    Bid standing = bid;  // once the earlier seats' bids are taken
    if (lane() < seated) {
      const int32_t bidder = room.seats[lane()];
      float point[3];
      locate(bidders, bidder, point);
      const PricedObject object = objects[found.object];
      bid = {bidder, found.object, phase.offer(auction::distance(point, object.at), found.second)};
      standing = {owners[found.object], found.object, object.price};
      atomicMax(&room.floors[match[bidder] / kWarpSize], room.home_floors[lane()]);
      match[bidder] = found.object;
    }
    bool is_outbid = false;
    for (int seat = 0; seat < seated; ++seat) {
      const Bid rival = from_lane(bid, seat);
      if (rival.object == bid.object) {
        standing = seat < lane() && rival.price > standing.price ? rival : standing;
        is_outbid |= rival.price > bid.price;
      }
    }
    __syncwarp();  // every lane has read its object and its seat
    if (bid.price <= standing.price) {
      return bid.bidder;
    }
    if (!is_outbid) {
      objects[bid.object].price = bid.price;
      owners[bid.object] = bid.bidder;
    }
    return standing.bidder;
  }

  // By the first warp. Each lane brings a bidder who stays, or nobody.
  PK_DEVICE void fill_seats(int32_t bidder, int turn) const {
    const uint32_t staying = ballot(bidder != auction::kNobody);
    if (bidder != auction::kNobody) {
      room.seats[count_below_lane(staying)] = bidder;
    }
    const int arriving = min(auction::kSeats - __popc(staying), points - turn);
    if (lane() < arriving) {
      room.seats[__popc(staying) + lane()] = auction::bidder_in_turn(turn + lane(), points);
    }
    if (lane() == 0) {
      room.seated = __popc(staying) + arriving;
      room.turn = turn + arriving;
    }
  }

  PK_DEVICE void run(const auction::Phase& phase) const {
    for (int32_t row = threadIdx.x; row < points; row += blockDim.x) {
      owners[row] = auction::kNobody;
    }
    if (warp_in_block() == 0) {
      fill_seats(auction::kNobody, 0);
    }
    __syncthreads();
    while (const int seated = room.seated) {
      const int turn = room.turn;
      const int team_bits = 31 - __clz(min(warps() / seated, leaves));
      const int team = 1 << team_bits;
      if (const int seat = warp_in_block() >> team_bits; seat < seated) {
        search(phase, seat, warp_in_block() & (team - 1), team);
      }
      __syncthreads();
      if (warp_in_block() == 0) {
        fill_seats(take_bids(phase, seated, team), turn);
      }
      __syncthreads();
    }
    __syncthreads();  // every thread has seen that the seats are empty
  }

  AuctionRoom& room;
  int32_t points;
  int32_t leaves;
  const int32_t* bidders;
  PricedObject* objects;
  Aabb<float>* boxes;
  int32_t* owners;
  int64_t* match;
};

__global__ void __launch_bounds__(auction::kSeats* kWarpSize)
    auction_kernel(Ptr<const int32_t> bidders, Ptr<const int32_t> cells, int32_t points, int32_t slack,
                   Ptr<PricedObject> objects, Ptr<Aabb<float>> boxes, Ptr<int32_t> owners,
                   Ptr<int64_t> match) {
  PK_SHARED(room, AuctionRoom);
  const int32_t leaves = ceil_divide(points, kWarpSize);
  const int64_t first_row = int64_t{blockIdx.x} * points;
  const int64_t first_leaf = int64_t{blockIdx.x} * leaves;
  const Auction sale = {room,
                        points,
                        leaves,
                        bidders + 3 * first_row,
                        objects + first_leaf * kWarpSize,
                        boxes + first_leaf,
                        owners + first_row,
                        match + first_row};
  if (threadIdx.x == 0) {
    room.clouds_differ = 0;
  }
  __syncthreads();
  sale.set_out(cells + 3 * first_row);
  __syncthreads();
  if (points == 1 || !room.clouds_differ) {
    return;  // equal clouds are at exactly zero
  }
  for (auto phase = auction::Phase::first(slack); phase.slack >= slack; phase = phase.next()) {
    sale.run(phase);
  }
}

Tensor match_cells(Tensor bidders, Tensor objects, int64_t slack) {
  const MatchingArgs args(bidders, objects, slack);
  const Device device(args);
  const int64_t leaves = args.clouds * ceil_divide(args.points, kWarpSize);
  const auto priced = device.scratch<PricedObject>(leaves * kWarpSize);
  const auto boxes = device.scratch<Aabb<float>>(leaves);
  const auto owners = device.scratch<int32_t>(args.clouds * args.points);
  const int warps = min<int64_t>(args.points, auction::kSeats);
  device.launch(auction_kernel, warps > 0 ? args.clouds : 0, warps * kWarpSize, args.bidders, args.objects,
                args.points, args.slack, priced, boxes, owners, args.match);
  return args.match.tensor();
}

}  // namespace
}  // namespace pk::gpu

PK_REGISTER_CUDA_OPS { PK_CUDA_OP(match_cells); }
