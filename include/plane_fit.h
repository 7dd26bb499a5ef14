// The normal of the plane that best fits a few points. It takes only arithmetic and square roots, in float64,
// so every device gives the same bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "host_device.h"

namespace pk {

// A symmetric 3x3 matrix, and its eigenvectors by Jacobi's rotations.
struct Eigen3 {
  double matrix[3][3] = {};                                  // afterwards diagonal, with the eigenvalues
  double vectors[3][3] = {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}};  // one to a row

  PK_HOST_DEVICE void diagonalise() {
    constexpr int kMaxSweeps = 8;  // convergence is quadratic, and usually takes three or four
    for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
      rotate<0, 1>();
      rotate<0, 2>();
      rotate<1, 2>();
    }
    order<0, 1>();
    order<1, 2>();
    order<0, 1>();
  }

 private:
  // Clears entry (P, Q).
  template <int P, int Q>
  PK_HOST_DEVICE void rotate() {
    constexpr int kOther = 3 - P - Q;
    const double coupling = matrix[P][Q];
    if (!(fabs(coupling) > 0x1p-60 * (matrix[P][P] + matrix[Q][Q]))) {
      return;
    }
    const double cotangent = (matrix[Q][Q] - matrix[P][P]) / (2 * coupling);  // of twice the angle
    const double tangent = (cotangent < 0 ? -1 : 1) / (fabs(cotangent) + sqrt(cotangent * cotangent + 1));
    const double cosine = 1 / sqrt(tangent * tangent + 1);
    const double sine = tangent * cosine;
    const auto turn = [=](double& p, double& q) {
      const double turned = cosine * p - sine * q;
      q = sine * p + cosine * q;
      p = turned;
    };
    matrix[P][P] -= tangent * coupling;
    matrix[Q][Q] += tangent * coupling;
    matrix[P][Q] = 0;
    matrix[Q][P] = 0;
    turn(matrix[kOther][P], matrix[kOther][Q]);
    turn(matrix[P][kOther], matrix[Q][kOther]);
    for (int axis = 0; axis < 3; ++axis) {
      turn(vectors[P][axis], vectors[Q][axis]);
    }
  }

  // Puts the lesser eigenvalue first.
  template <int P, int Q>
  PK_HOST_DEVICE void order() {
    const auto exchange = [](double& p, double& q) {
      const double held = p;
      p = q;
      q = held;
    };
    if (matrix[Q][Q] < matrix[P][P]) {
      exchange(matrix[P][P], matrix[Q][Q]);
      for (int axis = 0; axis < 3; ++axis) {
        exchange(vectors[P][axis], vectors[Q][axis]);
      }
    }
  }
};

template <class T>
inline constexpr double kEpsilon = std::numeric_limits<T>::epsilon();

// Fits rows `idx[0..slots)` of `xyz`, up to the first -1. The normal's largest component is positive. It is
// zero if the points lie on a line, as nearly as their own rounding can tell.
template <class T>
PK_HOST_DEVICE void fit_normal(const T* xyz, const int64_t* idx, int64_t slots, T* normal) {
  for (int axis = 0; axis < 3; ++axis) {
    normal[axis] = 0;
  }
  if (slots < 3 || idx[0] < 0) {
    return;
  }

  // Offsets are from the first point, so that map coordinates do not cancel.
  const double first[3] = {xyz[3 * idx[0]], xyz[3 * idx[0] + 1], xyz[3 * idx[0] + 2]};
  double sum[3] = {};
  Eigen3 covariance;
  int64_t count = 0;
  for (; count < slots && idx[count] >= 0; ++count) {
    const T* point = xyz + 3 * idx[count];
    const double offset[3] = {point[0] - first[0], point[1] - first[1], point[2] - first[2]};
    for (int row = 0; row < 3; ++row) {
      sum[row] += offset[row];
      for (int column = 0; column < 3; ++column) {
        covariance.matrix[row][column] += offset[row] * offset[column];
      }
    }
  }
  const double share = 1.0 / count;
  for (int row = 0; row < 3; ++row) {
    for (int column = 0; column < 3; ++column) {
      covariance.matrix[row][column] =
          (covariance.matrix[row][column] - sum[row] * sum[column] * share) * share;
    }
  }
  covariance.diagonalise();

  // A line has no width but that of the roundings: of its coordinates, and of sums along its length.
  double rounding = 0;
  for (int axis = 0; axis < 3; ++axis) {
    rounding += fabs(covariance.vectors[1][axis] * first[axis]) * kEpsilon<T> / 2;
  }
  const double along =
      (64 * kEpsilon<double> + 4 * kEpsilon<T> * kEpsilon<T>)*count * covariance.matrix[2][2];
  if (!(covariance.matrix[1][1] > rounding * rounding + along)) {
    return;
  }

  T largest = 0;
  for (const T component : covariance.vectors[0]) {
    largest = fabs(component) > fabs(largest) ? component : largest;
  }
  for (int axis = 0; axis < 3; ++axis) {
    normal[axis] = largest < 0 ? -covariance.vectors[0][axis] : covariance.vectors[0][axis];
  }
}

}  // namespace pk
