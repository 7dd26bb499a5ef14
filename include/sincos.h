// A sine and cosine with the same bits on every device. The host's library and CUDA's round differently, and
// an index that depended on them would differ too. Each step here is one that IEEE 754 defines exactly.
#pragma once

#include <cmath>
#include <cstdint>

#include "host_device.h"

namespace pk {

// A unit vector, or a turn by its angle.
struct Direction {
  double cos;
  double sin;
};

// Taylor's series, for up to a little over an eighth of a turn either way.
PK_HOST_DEVICE inline Direction small_angle_sincos(double angle) {
  constexpr int kTerms = 9;  // the next is below 1e-19
  const double square = angle * angle;
  double cos = 1;
  double sin = 1;
  for (int power = 2 * kTerms; power > 0; power -= 2) {
    cos = 1 - square * (1.0 / (power * (power - 1))) * cos;
    sin = 1 - square * (1.0 / (power * (power + 1))) * sin;
  }
  return {cos, angle * sin};
}

// Of a finite angle, to within a few 1e-16.
PK_HOST_DEVICE inline Direction sincos(double angle) {
  constexpr double kQuarterTurn = 0x1.921fb54442d18p+0;
  constexpr double kQuarterTurnTail = 0x1.1a62633145c07p-54;  // what that lacks of pi / 2
  // From here on, angles are 1/16 or more apart. Whole turns come off with less error than that.
  constexpr double kHugeAngle = 0x1p48;
  if (fabs(angle) >= kHugeAngle) {
    angle = fmod(angle, 4 * kQuarterTurn);
  }
  const double quarters = rint(angle * (1 / kQuarterTurn));
  const double rest = fma(-quarters, kQuarterTurnTail, fma(-quarters, kQuarterTurn, angle));
  const Direction small = small_angle_sincos(rest);
  const int64_t quadrant = static_cast<int64_t>(quarters);
  const Direction turned = quadrant & 1 ? Direction{-small.sin, small.cos} : small;
  return quadrant & 2 ? Direction{-turned.cos, -turned.sin} : turned;
}

}  // namespace pk
