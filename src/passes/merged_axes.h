// Reshapes at a capacity. An axis that merges [batch, length] has the tail of each row in its middle.
#pragma once

#include <optional>
#include <vector>

#include "graph/polynomial.h"
#include "graph/size.h"

namespace rabbet::detail {

/// One digit of a position along an axis: `size` divided by `divisor`.
struct Factor {
  Size size;
  std::int64_t divisor = 1;

  Polynomial polynomial() const { return size.polynomial().divided_by(divisor).value_or(0); }
  bool operator==(const Factor& other) const { return polynomial() == other.polynomial(); }
};

/// Outermost first.
using Factors = std::vector<Factor>;

/// Those of an axis whose tail is at its end.
Factors factors_of(const Size& size);
/// Whether one varies that is not the outermost.
bool has_gaps(const Factors& axis);

/// Deals out the factors of all of a value's axes to those of another shape. Nothing if it would have to cut a length
/// in two that vary.
std::optional<std::vector<Factors>> regroup(const Factors& all, const Sizes& shape,
                                            std::span<const std::int64_t> capacity);

}  // namespace rabbet::detail
