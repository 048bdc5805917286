// Interval arithmetic: all that a right plan may give for one element, however it rounds and in whatever order it sums.
#pragma once

#include <cmath>
#include <limits>
#include <span>

#include "graphs/sample.h"

namespace rabbet::test::graphs {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

struct Range {
  Value value;  ///< The reference's.
  double low = infinity;
  double high = -infinity;
  bool may_be_nan = false;

  static Range exactly(Value value, DType dtype);
  /// Allows any value of its type.
  void open(DType dtype);
  void include(double number);

  bool has_numbers() const { return low <= high; }
  bool is_exact() const { return may_be_nan ? !has_numbers() : low == high; }
  bool is_finite() const { return !may_be_nan && std::isfinite(low) && std::isfinite(high); }
  double magnitude() const { return has_numbers() ? std::fmax(-low, high) : 0; }
  bool allows(Value result, DType dtype) const;
};

/// How a float type rounds.
struct Format {
  explicit Format(DType type);
  DType dtype;
  double unit;  ///< The largest relative error of one rounding.
  double tiny;  ///< The largest absolute error of an underflow.
  double largest;
};

/// Allows for an absolute error, and for the overflow that may follow.
void widen(Range& range, double error, const Format& stored);
/// Allows for the value to be rounded, or not.
void round_or_not(Range& range, const Format& stored);

/// Sets the bounds of one result of an elementwise node, which may be stored as `stored`.
void bound_elementwise(const Graph& graph, const Node& node, std::span<const Range* const> operands, DType stored,
                       Range& result);

}  // namespace rabbet::test::graphs
