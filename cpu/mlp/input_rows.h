// The rows that enter an MLP: those of `x`, or the offsets of each ball's neighbours from its centre.
//
// A ball's spare slots repeat its first neighbour, and in a real scan most slots are spare. They get no rows.
// The first row stands for them all, and its number of `copies` is its weight in every sum over the rows.
#pragma once

#include "../runtime/indices.h"
#include "../runtime/simd.h"
#include "args/grouped.h"
#include "args/mlp.h"

PK_ISA_BEGIN

template <class T>
class InputRows {
 public:
  // Those behind the results from `begin` to `end`. Rows and balls are numbered from there.
  InputRows(const MlpArgs<T>& args, int64_t begin, int64_t end) : slots_(args.slots), count_(end - begin) {
    if (!args.idx) {
      values_ = args.x.cpu_data() + begin * args.layers[0].in;
      return;
    }
    const int64_t* idx = args.idx.cpu_data() + begin * slots_;
    check_indices(args.op, "idx", idx, (end - begin) * slots_, args.xyz.size(0));
    count_rows(idx, end - begin);
    dispatch_positions(args.op, args.xyz.tensor(), [&]<class P>() {
      const P* centres = static_cast<const P*>(args.centres.cpu_data()) + 3 * begin;
      list_rows(idx, end - begin, static_cast<const P*>(args.xyz.cpu_data()), centres, P(args.unit));
    });
  }

  int64_t count() const { return count_; }
  const T* values() const { return values_; }

  // Only for balls.
  int64_t point_of(int64_t row) const { return points_[row]; }
  int64_t ball_of(int64_t row) const { return balls_[row]; }
  int64_t first_of(int64_t ball) const { return starts_[ball]; }

  PK_INLINE int64_t copies(int64_t row) const {
    if (starts_.empty() || row != starts_[balls_[row]]) {
      return 1;
    }
    return slots_ + 1 - (starts_[balls_[row] + 1] - row);
  }

 private:
  void count_rows(const int64_t* idx, int64_t balls) {
    starts_.resize(balls + 1);
    parallel_ranges(balls, grain_for(slots_), [&](int64_t begin, int64_t end) {
      for (int64_t ball = begin; ball < end; ++ball) {
        const int64_t* points = idx + ball * slots_;
        starts_[ball + 1] = slots_ + 1 - std::count(points, points + slots_, points[0]);
      }
    });
    for (int64_t ball = 0; ball < balls; ++ball) {
      starts_[ball + 1] += starts_[ball];
    }
    count_ = starts_[balls];
  }

  template <class P>
  void list_rows(const int64_t* idx, int64_t balls, const P* xyz, const P* centres, P unit) {
    points_ = Buffer<int64_t>(count_);
    balls_ = Buffer<int32_t>(count_);
    offsets_ = Buffer<T>(3 * count_);
    values_ = offsets_.get();
    parallel_ranges(balls, grain_for(4 * slots_), [&](int64_t begin, int64_t end) {
      for (int64_t ball = begin; ball < end; ++ball) {
        const int64_t* point = idx + ball * slots_;
        const int64_t first = *point;
        for (int64_t row = starts_[ball]; row < starts_[ball + 1]; ++row, ++point) {
          while (row > starts_[ball] && *point == first) {
            ++point;
          }
          points_[row] = *point;
          balls_[row] = ball;
          for (int axis = 0; axis < 3; ++axis) {
            offsets_[3 * row + axis] = offset_in_units<T>(xyz, *point, centres + 3 * ball, unit, axis);
          }
        }
      }
    });
  }

  int64_t slots_;
  int64_t count_;
  const T* values_;
  std::vector<int64_t> starts_;  // each ball's first row, and then the end
  Buffer<int64_t> points_;
  Buffer<int32_t> balls_;
  Buffer<T> offsets_;
};

PK_ISA_END
