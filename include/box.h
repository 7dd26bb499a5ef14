// An upright box, and the points in it. The geometry is float64 whatever the input, since a thin box far from
// the origin has no digits to spare. A cheap float32 test of bounds comes first, and spares most pairs that.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "geometry.h"
#include "sincos.h"

namespace pk {

inline constexpr int kBoxColumns = 7;  // cx, cy, cz, dx, dy, dz, heading

struct Point2 {
  double x;
  double y;
};

PK_HOST_DEVICE inline Point2 turned(Point2 point, Direction by) {
  return {by.cos * point.x - by.sin * point.y, by.sin * point.x + by.cos * point.y};
}

PK_HOST_DEVICE inline double clamped(double value, double low, double high) {
  const double raised = value < low ? low : value;
  return raised > high ? high : raised;
}

// An axis-aligned rectangle. Rounding keeps order, so two that meet still do in float32.
struct alignas(16) Bounds {
  static constexpr float kNowhere = std::numeric_limits<float>::quiet_NaN();  // meets nothing

  float low_x = kNowhere;
  float low_y = kNowhere;
  float high_x = kNowhere;
  float high_y = kNowhere;

  template <class T>
  PK_HOST_DEVICE static Bounds of_point(const T* point) {
    const float x = point[0];
    const float y = point[1];
    return {x, y, x, y};
  }

  PK_HOST_DEVICE bool meets(const Bounds& other) const {
    return (low_x <= other.high_x) & (other.low_x <= high_x) & (low_y <= other.high_y) &
           (other.low_y <= high_y);
  }
};

// The cells that a box is cut into, along its own axes.
struct BoxGrid {
  int64_t x;
  int64_t y;
  int64_t z;
};

struct alignas(16) Box {
  Point2 centre = {};
  Point2 half = {};  // of the length and the width
  double z = 0;
  double half_height = 0;
  Direction heading = {};

  // `margin` moves the four sides outwards. A box that is not finite, or has no footprint, comes out empty.
  template <class T>
  PK_HOST_DEVICE static Box from_row(const T* row, double margin = 0) {
    Box box = {.centre = {row[0], row[1]},
               .half = {0.5 * row[3] + margin, 0.5 * row[4] + margin},
               .z = row[2],
               .half_height = 0.5 * row[5]};
    const double volume = box.volume();
    if (!is_finite(row, kBoxColumns) || !is_finite(&volume, 1) || box.half.x <= 0 || box.area() <= 0) {
      return {};
    }
    box.heading = sincos(row[6]);
    return box;
  }

  PK_HOST_DEVICE double area() const { return 4 * half.x * half.y; }
  PK_HOST_DEVICE double volume() const { return area() * (2 * half_height); }

  // Every test of a box starts with these. An empty box's meet nothing, so no later step sees one.
  PK_HOST_DEVICE Bounds bounds() const {
    if (half.x == 0) {
      return {};
    }
    const Point2 span = reach(heading);
    return {static_cast<float>(centre.x - span.x), static_cast<float>(centre.y - span.y),
            static_cast<float>(centre.x + span.x), static_cast<float>(centre.y + span.y)};
  }

  // How far the footprint extends from its centre along each axis, if it points in `direction`.
  PK_HOST_DEVICE Point2 reach(Direction direction) const {
    const double cos = fabs(direction.cos);
    const double sin = fabs(direction.sin);
    return {cos * half.x + sin * half.y, sin * half.x + cos * half.y};
  }

  // In the box's own frame, where x runs from its centre along its heading.
  PK_HOST_DEVICE Point2 local(Point2 point) const {
    return turned({point.x - centre.x, point.y - centre.y}, {heading.cos, -heading.sin});
  }

  // Its faces count as inside.
  template <class T>
  PK_HOST_DEVICE bool holds(const T* point) const {
    const Point2 at = local({point[0], point[1]});
    return (fabs(point[2] - z) <= half_height) & (fabs(at.x) <= half.x) & (fabs(at.y) <= half.y);
  }
};

// The cell of a point that a box holds, with x slowest. The grid divides `row`, the box without any margin.
template <class T>
PK_HOST_DEVICE int64_t cell_in_box(const Box& box, const T* row, const T* point, BoxGrid grid) {
  const auto along = [](double offset, double length, int64_t cells) -> int64_t {
    return length > 0 ? clamped((offset + length / 2) * cells / length, 0, cells - 1) : 0;
  };
  const Point2 at = box.local({point[0], point[1]});
  const int64_t column = along(at.x, row[3], grid.x) * grid.y + along(at.y, row[4], grid.y);
  return column * grid.z + along(point[2] - box.z, row[5], grid.z);
}

}  // namespace pk
