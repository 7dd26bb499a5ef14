// What a search keeps for a packet of centres, one per lane. Collectors are interchangeable:
//
//   reset()            starts a new packet
//   wants(dist2, id)   whether any lane would take such a point; given a node's bounds, whether to enter
//   offer(dist2, id)   keeps the point in the lanes that want it
//   finish()           ends the packet
//   drain(lane, keep)  calls keep(id, dist2), or keep(id) if it holds no distances, best first
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "../runtime/simd.h"

namespace pk {

// Orders (dist2, id) pairs. It is baseline code so that the standard algorithms can inline it.
template <bool NearestFirst>
struct HitOrder {
  bool operator()(const auto& a, const auto& b) const { return NearestFirst ? a < b : a.second < b.second; }
};

}  // namespace pk

PK_ISA_BEGIN

inline constexpr int32_t kNoId = INT32_MAX;

// Up to this many slots, a branch-free pass over a sorted list beats per-lane selection.
inline constexpr int kMaxListSlots = 128;

// A (distance, id) pair in every lane, ordered by distance and then id.
template <class T>
struct Ranked {
  Vec<T> dist2;
  Vec<IntLike<T>> id;

  PK_INLINE static Ranked pack(const Ranked& pair) { return pair; }
  PK_INLINE Ranked unpack() const { return *this; }
  PK_INLINE auto before(const Ranked& other) const {
    return (dist2 < other.dist2) | ((dist2 == other.dist2) & (id < other.id));
  }

  // The entry that belongs between `previous` and this one once `candidate` has joined the list.
  PK_INLINE Ranked shifted(const Ranked& previous, const Ranked& candidate) const {
    const auto moves = candidate.before(previous);
    const auto lands = candidate.before(*this);
    return {moves   ? previous.dist2
            : lands ? candidate.dist2
                    : dist2,
            moves   ? previous.id
            : lands ? candidate.id
                    : id};
  }
};

// In float32 the pair fits 64 bits that sort as a double, so one min or max orders both parts.
struct RankedKeys {
  Vec<double> half[2];

  // Keeps the keys normal, in case denormals are flushed. An infinite distance still gives a finite key.
  static constexpr int32_t kExponentBias = 1 << 20;

  // Both patterns stay within 128-bit blocks, where shuffles are cheapest.
  template <int Half>
  struct Interleave {
    static constexpr int source(int lane, int lanes) {
      return lane / 4 * 4 + 2 * Half + lane % 4 / 2 + lane % 2 * lanes;
    }
  };
  template <int Word>
  struct Extract {
    static constexpr int source(int lane, int lanes) {
      return lane / 4 * 4 + lane % 2 * 2 + Word + lane % 4 / 2 * lanes;
    }
  };

  PK_INLINE static RankedKeys pack(const Ranked<float>& pair) {
    const Vec<int32_t> high = Vec<int32_t>(pair.dist2) + kExponentBias;
    return {{Vec<double>(shuffle<Interleave<0>>(pair.id, high)),
             Vec<double>(shuffle<Interleave<1>>(pair.id, high))}};
  }

  PK_INLINE Ranked<float> unpack() const {
    const auto a = Vec<float>(half[0]);
    const auto b = Vec<float>(half[1]);
    return {Vec<float>(Vec<int32_t>(shuffle<Extract<1>>(a, b)) - kExponentBias),
            Vec<int32_t>(shuffle<Extract<0>>(a, b))};
  }

  PK_INLINE RankedKeys shifted(const RankedKeys& previous, const RankedKeys& candidate) const {
    return {{max(previous.half[0], min(half[0], candidate.half[0])),
             max(previous.half[1], min(half[1], candidate.half[1]))}};
  }
};

// The nearest points within a radius, as a sorted list in every lane.
template <class T>
class NearestList {
 public:
  using Id = IntLike<T>;
  static constexpr bool kNearestFirst = true;

  NearestList(int64_t slots, T radius2) : slots_(static_cast<int>(slots)), radius2_(radius2) {
    list_[0] = Entry::pack({splat(T{0}), splat(Id{0})});
  }

  void reset() {
    worst_ = {splat(radius2_), splat(Id{kNoId})};
    filled_ = 0;
  }

  PK_INLINE bool wants(Vec<T> dist2, Id id) const { return bits(Ranked<T>{dist2, splat(id)}.before(worst_)); }

  PK_INLINE void offer(Vec<T> dist2, Id id) {
    if (!wants(dist2, id)) {
      return;
    }
    if (filled_ < slots_) {
      ++filled_;
      list_[filled_] = Entry::pack(worst_);
    }
    const Entry candidate = Entry::pack({dist2, splat(id)});
    for (int slot = filled_; slot > 0; --slot) {
      list_[slot] = list_[slot].shifted(list_[slot - 1], candidate);
    }
    if (filled_ == slots_) {
      worst_ = list_[slots_].unpack();
    }
  }

  void finish() {
    for (int slot = 0; slot < filled_; ++slot) {
      result_[slot] = list_[slot + 1].unpack();
    }
  }

  template <class Keep>
  PK_INLINE void drain(int lane, Keep& keep) const {
    for (int slot = 0; slot < filled_ && result_[slot].id[lane] != kNoId; ++slot) {
      keep(result_[slot].id[lane], result_[slot].dist2[lane]);
    }
  }

 private:
  using Entry = std::conditional_t<std::is_same_v<T, float>, RankedKeys, Ranked<T>>;

  int slots_;
  int filled_;
  T radius2_;
  Ranked<T> worst_;
  Entry list_[kMaxListSlots + 1];  // entry 0 comes before any point
  Ranked<T> result_[kMaxListSlots];
};

// The one nearest point within a radius. With no list to update, taking an offer needs no branch.
template <class T>
class Nearest {
 public:
  using Id = IntLike<T>;
  static constexpr bool kNearestFirst = true;

  Nearest(int64_t /*slots*/, T radius2) : radius2_(radius2) {}

  PK_INLINE void reset() { best_ = {splat(radius2_), splat(Id{kNoId})}; }
  PK_INLINE bool wants(Vec<T> dist2, Id id) const { return bits(Ranked<T>{dist2, splat(id)}.before(best_)); }

  PK_INLINE void offer(Vec<T> dist2, Id id) {
    best_.id = Ranked<T>{dist2, splat(id)}.before(best_) ? splat(id) : best_.id;
    best_.dist2 = min(dist2, best_.dist2);
  }

  void finish() {}

  template <class Keep>
  PK_INLINE void drain(int lane, Keep& keep) const {
    if (best_.id[lane] != kNoId) {
      keep(best_.id[lane], best_.dist2[lane]);
    }
  }

 private:
  T radius2_;
  Ranked<T> best_;
};

// The lowest ids within a radius, as a sorted list in every lane.
template <class T>
class LowestList {
 public:
  using Id = IntLike<T>;
  static constexpr bool kNearestFirst = false;

  LowestList(int64_t slots, T radius2) : slots_(static_cast<int>(slots)), radius2_(radius2) {
    list_[0] = splat(Id{0});
  }

  void reset() {
    list_[slots_] = splat(Id{kNoId});
    filled_ = 0;
  }

  PK_INLINE bool wants(Vec<T> dist2, Id id) const { return bits((dist2 <= radius2_) & (id < list_[slots_])); }

  PK_INLINE void offer(Vec<T> dist2, Id id) {
    if (!wants(dist2, id)) {
      return;
    }
    if (filled_ < slots_) {
      ++filled_;
      list_[filled_] = splat(Id{kNoId});
    }
    const Vec<Id> candidate = dist2 <= radius2_ ? splat(id) : splat(Id{kNoId});
    for (int slot = filled_; slot > 0; --slot) {
      list_[slot] = max(list_[slot - 1], min(list_[slot], candidate));
    }
  }

  void finish() {}

  template <class Keep>
  PK_INLINE void drain(int lane, Keep& keep) const {
    for (int slot = 1; slot <= filled_ && list_[slot][lane] != kNoId; ++slot) {
      keep(list_[slot][lane]);
    }
  }

 private:
  int slots_;
  int filled_;
  T radius2_;
  Vec<Id> list_[kMaxListSlots + 1];  // entry 0 comes before any point
};

// The nearest points or the lowest ids, for any number of slots. Each lane piles up twice as many hits as it
// needs, and then keeps the better half.
template <class T, bool NearestFirst>
class Selection {
 public:
  using Id = IntLike<T>;
  static constexpr bool kNearestFirst = NearestFirst;

  Selection(int64_t slots, T radius2) : slots_(slots), radius2_(radius2) {}

  void reset() {
    worst_ = {splat(radius2_), splat(Id{kNoId})};
    for (auto& pile : piles_) {
      pile.clear();
    }
  }

  // Bit i says whether lane i wants the point.
  PK_INLINE uint32_t wants(Vec<T> dist2, Id id) const {
    if constexpr (NearestFirst) {
      return bits(Ranked<T>{dist2, splat(id)}.before(worst_));
    }
    return bits((dist2 <= radius2_) & (id < worst_.id));
  }

  PK_INLINE void offer(Vec<T> dist2, Id id) {
    for (uint32_t lanes = wants(dist2, id); lanes; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      piles_[lane].push_back({T{dist2[lane]}, id});  // clang binds no reference to a lane
      if (piles_[lane].size() == 2 * slots_) {
        prune(lane);
      }
    }
  }

  void finish() {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (piles_[lane].size() > slots_) {
        prune(lane);
      }
      std::sort(piles_[lane].begin(), piles_[lane].end(), HitOrder<NearestFirst>());
    }
  }

  template <class Keep>
  void drain(int lane, Keep& keep) const {
    for (const auto& [dist2, id] : piles_[lane]) {
      keep(id, dist2);
    }
  }

 private:
  void prune(int lane) {
    auto& pile = piles_[lane];
    std::nth_element(pile.begin(), pile.begin() + (slots_ - 1), pile.end(), HitOrder<NearestFirst>());
    pile.resize(slots_);
    worst_.dist2[lane] = pile.back().first;
    worst_.id[lane] = pile.back().second;
  }

  size_t slots_;
  T radius2_;
  Ranked<T> worst_;
  std::array<std::vector<std::pair<T, Id>>, kLanes<T>> piles_;
};

// Every id within a radius, ascending. A packet's balls overlap, so they share one list and one sort.
template <class T>
class WholeBall {
 public:
  using Id = IntLike<T>;
  static constexpr bool kNearestFirst = false;

  WholeBall(int64_t /*slots*/, T radius2) : radius2_(radius2) {}

  void reset() { hits_.clear(); }

  // Bit i says whether lane i wants the point.
  PK_INLINE uint32_t wants(Vec<T> dist2, Id) const { return bits(dist2 <= radius2_); }

  PK_INLINE void offer(Vec<T> dist2, Id id) {
    if (const uint32_t lanes = wants(dist2, id)) {
      hits_.push_back(int64_t{id} << 32 | lanes);
    }
  }

  void finish() { std::sort(hits_.begin(), hits_.end()); }

  template <class Keep>
  PK_INLINE void drain(int lane, Keep& keep) const {
    for (const int64_t hit : hits_) {
      if (hit >> lane & 1) {
        keep(hit >> 32);
      }
    }
  }

 private:
  T radius2_;
  std::vector<int64_t> hits_;  // high half: an id; low half: a bit for each lane whose ball holds it
};

// How many points lie within a radius. It drains that number in place of ids.
template <class T>
class BallSize {
 public:
  using Id = IntLike<T>;
  static constexpr bool kNearestFirst = false;

  BallSize(int64_t /*slots*/, T radius2) : radius2_(radius2) {}

  PK_INLINE void reset() { sizes_ = Vec<Id>{}; }
  PK_INLINE uint32_t wants(Vec<T> dist2, Id) const { return bits(dist2 <= radius2_); }
  PK_INLINE void offer(Vec<T> dist2, Id) { sizes_ -= dist2 <= radius2_; }  // true is -1
  void finish() {}

  template <class Keep>
  PK_INLINE void drain(int lane, Keep& keep) const {
    keep(sizes_[lane]);
  }

 private:
  T radius2_;
  Vec<Id> sizes_;
};

PK_ISA_END
