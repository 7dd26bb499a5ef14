// A search's arguments, and how a warp fills the slots of one centre.
#pragma once

#include "traversal.cuh"

namespace pk::gpu {

template <class T>
struct Search {
  Ptr<const T> x;
  Ptr<const T> y;
  RaggedBatch support;
  RaggedBatch centres;
  int64_t dims;
  Ranking<T> ranking;
  bool dense;
  bool repeat_first;
  int64_t slots;               // for each centre, if there are no `offsets`
  Ptr<const int64_t> offsets;  // where each centre's slots start, in a radius search
  Ptr<int64_t> idx;
  Ptr<T> dist2;
};

// One warp's centre and slots.
template <class T>
class Query {
 public:
  PK_DEVICE Query(const Search<T>& search, int64_t centre)
      : Query(search, centre, [&](const T* point) {
          return is_finite(point, search.dims) ? search.support.rows_of(search.centres.id_of(centre))
                                               : Range{};
        }) {}

  // `cloud_of` takes the centre's position, and gives the rows to search.
  template <class CloudOf>
  PK_DEVICE Query(const Search<T>& search, int64_t centre, const CloudOf& cloud_of)
      : search_(search),
        centre_(search.y + centre * search.dims),
        cloud_(cloud_of(centre_)),
        first_slot_(search.offsets ? search.offsets[centre] : centre * search.slots),
        slots(search.offsets ? search.offsets[centre + 1] - first_slot_ : search.slots) {}

  template <class Traversal, class Collector>
  PK_DEVICE void walk(const Traversal& traversal, Collector& collector) const {
    traversal.walk(centre_, cloud_, search_.ranking, collector);
  }

  PK_DEVICE void write(int slot, Key<T> key) const {
    search_.idx[first_slot_ + slot] = index_of(key);
    const T* point = search_.x + search_.dims * int64_t(key.row);
    search_.dist2[first_slot_ + slot] = search_.ranking.nearest_first
                                            ? bits_as<T>(key.major)
                                            : squared_distance(centre_, point, search_.dims);
  }

  // `least` is the least key that this lane wrote.
  PK_DEVICE void pad(int found, Key<T> least) const {
    if (found >= slots) {
      return;
    }
    const int64_t filler = search_.repeat_first && found > 0 ? index_of(warp_min(least)) : -1;
    for (int64_t slot = int64_t{found} + lane(); slot < slots; slot += kWarpSize) {
      search_.idx[first_slot_ + slot] = filler;
      search_.dist2[first_slot_ + slot] = -1;
    }
  }

 private:
  PK_DEVICE int64_t index_of(Key<T> key) const { return key.row - (search_.dense ? cloud_.begin : 0); }

  const Search<T>& search_;
  const T* centre_;
  Range cloud_;
  int64_t first_slot_;

 public:
  const int slots;
};

// How far a centre's slots are filled. More slots than a list holds take more walks, each resuming
// after the last key of the one before.
template <class T>
struct Progress {
  Key<T> floor = {};
  Key<T> least = Key<T>::none();  // of the keys that this lane wrote
  int found = 0;

  // Writes the list of one walk, and returns how many keys it had.
  template <class List>
  PK_DEVICE int write(const Query<T>& query, const List& list) {
    const int count = list.drain([&](int rank, Key<T> key) {
      query.write(found + rank, key);
      least = min(least, key);
    });
    found += count;
    return count;
  }

  PK_DEVICE void resume_after(Key<T> last) { floor = {last.row + 1, last.major}; }
};

}  // namespace pk::gpu
