// A collector for searches that skip no points, and so can do with a bound that lags.
//
// Where a SortedList inserts each key at once, this one queues them, and merges 32 at a time through a
// bitonic network. That takes a fraction of the instructions.
#pragma once

#include "spatial.cuh"

namespace pk::gpu {

// The `length` least keys from `floor` up. Entry i of lane l is number 32 i + l, and a short list is padded
// at the front, so that its bound is always the last lane's last entry.
template <class T, int PerLane>
class MergedList {
 public:
  static constexpr int kCapacity = PerLane * kWarpSize;

  using Queue = Key<T>[kWarpSize];  // in shared memory

  PK_DEVICE MergedList(int length, Key<T> floor, Queue& queue)
      : first_rank_(lane() - (kCapacity - length)), floor_(floor), queue_(queue) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      entries_[i] = rank(i) < 0 ? Key<T>{} : Key<T>::none();
    }
  }

  // As of the last merge.
  PK_DEVICE Key<T> bound() const { return bound_; }

  PK_DEVICE void offer(Key<T> key) {
    const bool wanted = key < bound_ && !(key < floor_);
    const uint32_t lanes = ballot(wanted);
    const int slot = wanted ? queued_ + count_below_lane(lanes) : -1;
    if (0 <= slot && slot < kWarpSize) {
      queue_[slot] = key;
    }
    queued_ += __popc(lanes);
    if (queued_ >= kWarpSize) {
      merge_queue();
      if (slot >= kWarpSize) {
        queue_[slot - kWarpSize] = key;
      }
    }
  }

  // Takes up to 32 keys off the queue. Call it once more after the last offer.
  PK_DEVICE void merge_queue() {
    __syncwarp();
    Key<T> lesser = lane() < queued_ ? queue_[lane()] : Key<T>::none();
    __syncwarp();
    queued_ = max(0, queued_ - kWarpSize);

    // The lesser half of each merge goes on to the entries below, and the greatest 32 keys drop out.
    lesser = sort(lesser);
#pragma unroll
    for (int i = PerLane - 1; i >= 0; --i) {
      const Key<T> opposite = from_lane(lesser, kWarpSize - 1 - lane());
      if (i + 1 < PerLane) {
        entries_[i + 1] = sort_bitonic(max(entries_[i], opposite));
      }
      lesser = sort_bitonic(min(entries_[i], opposite));
    }
    entries_[0] = lesser;
    bound_ = from_lane(entries_[PerLane - 1], kWarpSize - 1);
  }

  // Calls `keep(rank, key)` on this lane's entries, and returns how many the warp has.
  template <class Keep>
  PK_DEVICE int drain(const Keep& keep) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const bool real = rank(i) >= 0 && entries_[i].exists();
      if (real) {
        keep(rank(i), entries_[i]);
      }
      count += __popc(ballot(real));
    }
    return count;
  }

 private:
  PK_DEVICE int rank(int i) const { return first_rank_ + i * kWarpSize; }

  // Of two lanes whose numbers differ in `bits`, the lower gets the lesser key.
  PK_DEVICE static Key<T> exchange(Key<T> key, int bits, int highest_bit) {
    const Key<T> other = from_lane(key, lane() ^ bits);
    return (other < key) == ((lane() & highest_bit) == 0) ? other : key;
  }

  // Sorts each run of `width` lanes, whose keys rise and then fall, or fall and then rise.
  PK_DEVICE static Key<T> sort_bitonic(Key<T> key, int width = kWarpSize) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance < width) {
        key = exchange(key, distance, distance);
      }
    }
    return key;
  }

  PK_DEVICE static Key<T> sort(Key<T> key) {
#pragma unroll
    for (int sorted = 1; sorted < kWarpSize; sorted *= 2) {
      key = sort_bitonic(exchange(key, 2 * sorted - 1, sorted), sorted);
    }
    return key;
  }

  int first_rank_;
  Key<T> floor_;
  Key<T>* queue_;
  int queued_ = 0;
  Key<T> bound_ = Key<T>::none();
  Key<T> entries_[PerLane];
};

}  // namespace pk::gpu
