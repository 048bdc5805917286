// How large a constant's elements are.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>

#include "graph/graph.h"

namespace rabbet::detail {

struct Bounds {
  double low = std::numeric_limits<double>::infinity();  ///< Of the finite elements. Above `high` if there are none.
  double high = -std::numeric_limits<double>::infinity();
  bool all_finite = true;

  double magnitude() const { return std::max({0.0, -low, high}); }
  void include(const Bounds& other) {
    *this = {std::min(low, other.low), std::max(high, other.high), all_finite && other.all_finite};
  }
};

/// For a value that depends on no input. Nothing if finding out would take long. A stored one is read once.
std::optional<Bounds> bounds_of(const Graph& graph, NodeId constant);

/// The number that all its elements are, if that is known.
std::optional<double> uniform_value(const Graph& graph, NodeId constant);

/// For a literal or an input that stands for one, under any views.
std::optional<Bounds> bounds_of_number(const Graph& graph, NodeId id);

/// No element of a constant is larger. Infinite if one may not be finite.
double largest_magnitude(const Graph& graph, NodeId constant);

}  // namespace rabbet::detail
