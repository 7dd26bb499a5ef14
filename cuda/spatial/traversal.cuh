// Two ways for a warp to meet the points near its centre, 32 at a time.
//
// Every search keeps the least keys under some rule, so a traversal needs only two things from a collector:
//   bound()      keys from this one up are no longer wanted
//   offer(key)   takes one candidate from each lane
#pragma once

#include "curve.cuh"

namespace pk::gpu {

template <class T>
struct Ranking {
  T radius2;
  bool nearest_first;  // otherwise lowest row first

  // Given lower bounds on both arguments, this gives a lower bound.
  PK_DEVICE Key<T> key(T dist2, uint32_t row) const {
    return dist2 <= radius2 ? Key<T>{row, nearest_first ? bits_as<Bits<T>>(dist2) : 0} : Key<T>::none();
  }
};

// Visits a cloud tile by tile, in row order, in any dimension.
template <class T>
struct Scan {
  static constexpr int kPerLane = 4;  // points that share each load of the centre

  Ptr<const T> planes;  // [dims][rows], with NaN for anything not finite
  int64_t rows;
  int64_t dims;

  template <class Collector>
  PK_DEVICE void walk(const T* centre, Range cloud, Ranking<T> ranking, Collector& collector) const {
    for (int64_t tile = cloud.begin; tile < cloud.end; tile += kPerLane * kWarpSize) {
      if (!(ranking.key(0, tile) < collector.bound())) {
        return;
      }
      const int64_t first = tile + lane();
      const int left = min<int64_t>(cloud.end - first, kPerLane * kWarpSize);
      const T* plane = planes + first;
      T dist2[kPerLane] = {};
#pragma unroll 3
      for (int64_t axis = 0; axis < dims; ++axis, plane += rows) {
        const T own = centre[axis];
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          const T difference = own - (i * kWarpSize < left ? plane[i * kWarpSize] : kNaN<T>);
          dist2[i] += difference * difference;
        }
      }
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        collector.offer(ranking.key(dist2[i], first + i * kWarpSize));
      }
    }
  }
};

// A tree with a child per lane, over all clouds at once. Level 0 is the points, in curve order, and node n of
// each higher level bounds items 32n to 32n + 31 of the one below. A cloud is a range of it at every level.
// Boxes cover the first three axes. Any others only add to a distance, so the boxes still bound it.
template <class T>
struct Tree {
  static constexpr int kBitsPerLevel = 5;
  static constexpr int kMaxLevel = 6;  // two nodes of this level span 2^31 points

  struct alignas(16) Node {
    Aabb<T> box;
    Bits<T> lowest_row;
    Bits<T> unused;
  };

  Ptr<const Point<T>> points;
  Ptr<Node> nodes;
  uint32_t last_row;
  Ptr<const T> x;  // for the other axes
  int dims;

  PK_HOST_DEVICE uint32_t count(int level) const { return (last_row >> kBitsPerLevel * level) + 1; }

  // Where a level lies in `nodes`. The higher levels come first. Together they have fewer nodes than this
  // offset, so no level needs the sum of the others' sizes.
  PK_HOST_DEVICE uint32_t start(int level) const { return count(level) + kMaxLevel - level; }

  // Depth first, and the most promising child first.
  template <class Collector>
  PK_DEVICE void walk(const T* centre_in, Range cloud, Ranking<T> ranking, Collector& collector) const {
    PK_SHARED(unvisited, Key<T>[kMaxLevel][kBlockSize]);  // each lane's child, on each level of the path
    if (cloud.size() <= 0) {
      return;
    }
    const T centre[3] = {centre_in[0], centre_in[1], centre_in[2]};
    const uint32_t first = cloud.begin;
    const uint32_t last = cloud.end - 1;

    const auto key_of_child = [&](int level, uint32_t parent) {
      const uint32_t child = parent * kWarpSize + lane();
      const int shift = kBitsPerLevel * level;
      if (child < first >> shift || child > last >> shift) {
        return Key<T>::none();
      }
      if (level == 0) {
        const Point<T> point = points[child];
        T dist2 = squared_distance(centre, point.at);
        if (dims > 3 && point.row != kNoRow) {
          dist2 = squared_distance<T>(centre_in + 3, x + dims * int64_t(point.row) + 3, dims - 3, dist2);
        }
        return ranking.key(dist2, point.row);
      }
      const Node node = nodes[start(level) + child];
      return ranking.key(node.box.squared_distance_to(centre), node.lowest_row);
    };

    // The lowest level at which the whole cloud has one parent.
    const int top = max(1, (31 - __clz(first ^ last)) / kBitsPerLevel);
    int level = top;
    uint32_t parent = first >> kBitsPerLevel * top >> kBitsPerLevel;
    Key<T> own = key_of_child(level, parent);
    while (true) {
      const Key<T> best = warp_min(own);
      if (!(best < collector.bound())) {
        if (level == top) {
          return;
        }
        ++level;
        parent /= kWarpSize;
        own = unvisited[level - 1][threadIdx.x];
        continue;
      }
      const int owner = lowest_bit(ballot(!(best < own)));
      if (lane() == owner) {
        own = Key<T>::none();
      }
      if (level == 1) {
        collector.offer(key_of_child(0, parent * kWarpSize + owner));
      } else {
        --level;
        unvisited[level][threadIdx.x] = own;
        parent = parent * kWarpSize + owner;
        own = key_of_child(level, parent);
      }
    }
  }
};

}  // namespace pk::gpu
