// Which f32 values a 16-bit float may be unable to hold.
//
// Whoever asks for f16 vouches that the model's activations fit it, so the results of convolutions and matrix products,
// and the arguments that those read, count as lying between -1 and 1. Interval arithmetic from there shows where the
// graph's own numbers, such as a mask of -1e9, take a value out of range. Nothing is known of the other arguments.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace rabbet::detail {

enum class Range : std::uint8_t {
  fits,
  unknown,    ///< An argument that nobody vouched for takes part, such as a mask or a class number.
  unbounded,  ///< It comes from integer arguments, found positions or exponentials alone.
  exceeds,
};

struct Ranges {
  Ranges(const Graph& graph, DType storage);

  /// Whether the operands of a convolution or a matrix product must stay f32.
  bool needs_f32(const Node& product) const {
    const auto data = std::span(product.operands).first(product.is<Attention>() ? 3 : 2);
    return std::ranges::any_of(data, [&](NodeId id) { return of[id] >= Range::unbounded; });
  }

  std::vector<Range> of;  ///< For each node.
};

}  // namespace rabbet::detail
