// What a warp keeps of the points that a traversal offers it. traversal.cuh describes their interface.
#pragma once

#include "spatial.cuh"

namespace pk::gpu {

// The `length` least keys from `floor` up. Lane l holds entries l * PerLane onwards, and a short list is
// padded at the front, so that its bound is always the last lane's last entry.
template <class T, int PerLane>
class SortedList {
 public:
  static constexpr int kCapacity = PerLane * kWarpSize;

  PK_DEVICE SortedList(int length, Key<T> floor)
      : first_rank_(lane() * PerLane - (kCapacity - length)), floor_(floor), bound_(Key<T>::none()) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      entries_[i] = first_rank_ + i < 0 ? Key<T>{} : Key<T>::none();
    }
  }

  PK_DEVICE Key<T> bound() const { return bound_; }

  PK_DEVICE void offer(Key<T> key) {
    for (uint32_t wanted = ballot(key < bound_ && !(key < floor_)); wanted;) {
      insert(from_lane(key, lowest_bit(wanted)));
      wanted &= (wanted - 1) & ballot(key < bound_);
    }
  }

  // Calls `keep(rank, key)` on this lane's entries, and returns how many the warp has.
  template <class Keep>
  PK_DEVICE int drain(const Keep& keep) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const bool real = first_rank_ + i >= 0 && entries_[i].exists();
      if (real) {
        keep(first_rank_ + i, entries_[i]);
      }
      count += __popc(ballot(real));
    }
    return count;
  }

 private:
  PK_DEVICE void insert(Key<T> key) {
    Key<T> previous = from_lane(entries_[PerLane - 1], lane() - 1);
    if (lane() == 0) {
      previous = {};
    }
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const Key<T> own = entries_[i];
      entries_[i] = max(previous, min(own, key));
      previous = own;
    }
    bound_ = from_lane(entries_[PerLane - 1], kWarpSize - 1);
  }

  int first_rank_;
  Key<T> floor_;
  Key<T> bound_;
  Key<T> entries_[PerLane];
};

// Writes hits as they come, until the slots are full.
template <class T, class Query>
struct Appender {
  const Query& query;
  int found = 0;
  Key<T> least = Key<T>::none();

  PK_DEVICE Key<T> bound() const { return found < query.slots ? Key<T>::none() : Key<T>{}; }

  PK_DEVICE void offer(Key<T> key) {
    const uint32_t hits = ballot(key.exists());
    const int slot = found + count_below_lane(hits);
    if (key.exists() && slot < query.slots) {
      query.write(slot, key);
    }
    least = min(least, key);
    found += __popc(hits);
  }
};

template <class T>
struct Counter {
  int found = 0;

  PK_DEVICE Key<T> bound() const { return Key<T>::none(); }
  PK_DEVICE void offer(Key<T> key) { found += __popc(ballot(key.exists())); }
};

}  // namespace pk::gpu
