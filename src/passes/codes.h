// Values that are 8-bit codes with a zero point, and perhaps a scale.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace rabbet::detail {

/// (codes - zero) * scale. The parameters broadcast to the codes' shape, and have its rank unless they are one number.
struct Codes {
  NodeId codes = no_node;
  NodeId zero = no_node;
  NodeId scale = no_node;  ///< no_node for integers in i32.
};

/// Of a node that dequantises or centres codes, or casts what one gives to another float.
std::optional<Codes> codes_in(Graph& graph, NodeId id);
/// Also through views, concats and factors. It may leave unused nodes in the graph.
std::optional<Codes> codes_behind(Graph& graph, NodeId id);
/// The other way, as a value of this type.
NodeId decoded(Graph& graph, const Codes& codes, DType dtype, const std::string& label);

/// A cast to 8 bits of what `quantize` gives, or for FP8 of a quotient. Its operands, or null.
const std::vector<NodeId>* quantization_in(const Graph& graph, const Node& node);

}  // namespace rabbet::detail
