// What two boxes share, and its gradient.
//
// In one box's frame, clamping x and y flattens the other's outline onto that of their intersection. So by
// Green's theorem the shared area is the integral of clamp(x) d clamp(y) around the other box. That is
// continuous in every corner, so shared edges and corners are no special cases, and there is no polygon to
// store or to sort.
#pragma once

#include "box.h"

namespace pk {

enum class Measure { kArea, kIouBev, kIou3d };

// Where one box stands in another's frame.
struct Pose {
  Point2 centre;
  Direction heading;
};

PK_HOST_DEVICE inline Pose pose_in(const Box& frame, const Box& box) {
  const Point2 axis = turned({box.heading.cos, box.heading.sin}, {frame.heading.cos, -frame.heading.sin});
  const double cos = axis.y == 0 ? copysign(1.0, axis.x) : axis.x;  // so that equal boxes give exactly 1
  return {frame.local(box.centre), {cos, axis.y}};
}

// Whether a side of either box separates them. The integral would give a rounding error there, and not 0.
PK_HOST_DEVICE inline bool are_apart(const Box& a, const Box& b, const Pose& b_in_a) {
  const Point2 a_in_b = b.local(a.centre);
  const Point2 reach_a = a.reach(b_in_a.heading);
  const Point2 reach_b = b.reach(b_in_a.heading);
  const bool meet = (fabs(b_in_a.centre.x) < a.half.x + reach_b.x) &
                    (fabs(b_in_a.centre.y) < a.half.y + reach_b.y) & (fabs(a_in_b.x) < b.half.x + reach_a.x) &
                    (fabs(a_in_b.y) < b.half.y + reach_a.y);
  return !meet;
}

// The mean of clamp(x) to within `limit`, as x runs evenly from `from` to `to`.
PK_HOST_DEVICE inline double mean_clamped(double from, double to, double limit) {
  const double first = clamped(from, -limit, limit);
  const double last = clamped(to, -limit, limit);
  if (first == last) {
    return first;
  }
  const double share_at_first = (first - from) / (to - from);
  const double share_at_last = (to - last) / (to - from);
  return (first + last) / 2 + (share_at_last - share_at_first) * (last - first) / 2;
}

// The integral of clamp(x) d clamp(y) along one edge.
PK_HOST_DEVICE inline double edge_integral(Point2 from, Point2 to, Point2 limit) {
  const double first = clamped(from.y, -limit.y, limit.y);
  const double last = clamped(to.y, -limit.y, limit.y);
  if (first == last) {
    return 0;
  }
  const auto x_at = [&](double y) { return from.x + (y - from.y) / (to.y - from.y) * (to.x - from.x); };
  return (last - first) * mean_clamped(x_at(first), x_at(last), limit.x);
}

PK_HOST_DEVICE inline double shared_area(const Box& a, const Box& b) {
  const Pose pose = pose_in(a, b);
  if (are_apart(a, b, pose)) {
    return 0;
  }
  const auto corner = [&](double x, double y) {
    const Point2 offset = turned({x, y}, pose.heading);
    return Point2{pose.centre.x + offset.x, pose.centre.y + offset.y};
  };
  const Point2 front_left = corner(b.half.x, b.half.y);
  const Point2 back_left = corner(-b.half.x, b.half.y);
  const Point2 back_right = corner(-b.half.x, -b.half.y);
  const Point2 front_right = corner(b.half.x, -b.half.y);
  const double area =
      edge_integral(front_left, back_left, a.half) + edge_integral(back_left, back_right, a.half) +
      edge_integral(back_right, front_right, a.half) + edge_integral(front_right, front_left, a.half);
  return clamped(area, 0, a.area() < b.area() ? a.area() : b.area());
}

PK_HOST_DEVICE inline double shared_height(const Box& a, const Box& b) {
  const double lesser = a.half_height < b.half_height ? a.half_height : b.half_height;
  return clamped(a.half_height + b.half_height - fabs(a.z - b.z), 0, 2 * lesser);
}

// Of two boxes whose bounds meet.
PK_HOST_DEVICE inline double overlap(const Box& a, const Box& b, Measure measure) {
  const bool solid = measure == Measure::kIou3d;
  const double height = solid ? shared_height(a, b) : 1;
  const double shared = height > 0 ? shared_area(a, b) * height : 0;
  if (shared == 0 || measure == Measure::kArea) {
    return shared;
  }
  const double total = solid ? a.volume() + b.volume() : a.area() + b.area();
  return shared / (total - shared);
}

// Derivatives by each of a box's columns. points_kernels/ops/box_slopes.py has the same formulas in torch.
struct BoxSlopes {
  double by[kBoxColumns] = {};

  PK_HOST_DEVICE void add(const BoxSlopes& other, double weight) {
    for (int column = 0; column < kBoxColumns; ++column) {
      by[column] += weight * other.by[column];
    }
  }
};

// A face that lies on the other box's counts half, which gives equal boxes a gradient of zero.
PK_HOST_DEVICE inline double share_inside(double depth) { return depth > 0 ? 1 : depth == 0 ? 0.5 : 0; }

// The part of a side that lies within the other box, measured anticlockwise from the side's middle.
struct SidePart {
  double begin;
  double end;
  double share = 1;

  // Keeps the part where |middle + distance * step| <= limit.
  PK_HOST_DEVICE void clip(double middle, double step, double limit) {
    if (step == 0) {
      share *= share_inside(limit - fabs(middle));
      return;
    }
    const double enters = (-copysign(limit, step) - middle) / step;
    const double leaves = (copysign(limit, step) - middle) / step;
    begin = clamped(enters, begin, end);
    end = clamped(leaves, begin, end);
  }

  PK_HOST_DEVICE double length() const { return share * (end - begin); }
  PK_HOST_DEVICE double moment() const { return length() * (begin + end) / 2; }
};

// The shared area grows as fast as the parts of a's sides that are within b move outwards.
PK_HOST_DEVICE inline BoxSlopes shared_area_slopes(const Box& a, const Box& b) {
  const Pose pose = pose_in(b, a);
  const auto side = [&](Point2 normal, double distance, double half_length) {
    SidePart part = {-half_length, half_length};
    part.clip(pose.centre.x + distance * normal.x, -normal.y, b.half.x);
    part.clip(pose.centre.y + distance * normal.y, normal.x, b.half.y);
    return part;
  };
  const double cos = pose.heading.cos;
  const double sin = pose.heading.sin;
  const SidePart front = side({cos, sin}, a.half.x, a.half.y);
  const SidePart left = side({-sin, cos}, a.half.y, a.half.x);
  const SidePart back = side({-cos, -sin}, a.half.x, a.half.y);
  const SidePart right = side({sin, -cos}, a.half.y, a.half.x);
  const Point2 by_centre =
      turned({front.length() - back.length(), left.length() - right.length()}, a.heading);
  const double by_length = (front.length() + back.length()) / 2;
  const double by_width = (left.length() + right.length()) / 2;
  const double by_heading = -(front.moment() + left.moment() + back.moment() + right.moment());
  return {{by_centre.x, by_centre.y, 0, by_length, by_width, 0, by_heading}};
}

// The derivatives of `overlap` by a's columns. Every measure is symmetric, so a swap gives those by b's.
PK_HOST_DEVICE inline BoxSlopes overlap_slopes(const Box& a, const Box& b, Measure measure) {
  const bool solid = measure == Measure::kIou3d;
  const double height = solid ? shared_height(a, b) : 1;
  const double area = height > 0 ? shared_area(a, b) : 0;
  const double shared = area * height;
  if (shared == 0) {
    return {};
  }
  BoxSlopes of_shared;
  of_shared.add(shared_area_slopes(a, b), height);
  if (measure == Measure::kArea) {
    return of_shared;
  }

  const double own_height = solid ? 2 * a.half_height : 1;
  BoxSlopes of_own_size = {{0, 0, 0, 2 * a.half.y * own_height, 2 * a.half.x * own_height, 0, 0}};
  if (solid) {
    const double spare = b.half_height - a.half_height;
    const double top = share_inside(spare - (a.z - b.z));
    const double bottom = share_inside(spare + (a.z - b.z));
    of_shared.by[2] = area * (top - bottom);
    of_shared.by[5] = area * (top + bottom) / 2;
    of_own_size.by[5] = a.area();
  }
  const double total = solid ? a.volume() + b.volume() : a.area() + b.area();
  const double united = total - shared;
  BoxSlopes slopes;
  slopes.add(of_shared, total / united / united);
  slopes.add(of_own_size, -shared / united / united);
  return slopes;
}

}  // namespace pk
