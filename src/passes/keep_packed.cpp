#include <algorithm>

#include "passes/packed_weights.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// `product` with other weights, which stay packed. Else no_node.
NodeId packed_product(Graph& out, const Node& product, NodeId matrix, const PassHooks& hooks) {
  const std::optional<PackedWeights> weights = packed_weights(out, matrix);
  if (!weights) return no_node;
  const NodeId rows = product.operands[0];
  std::vector<NodeId> operands = weights->operands();
  const Unpack unpack{weights->format, out[rows].shape.back(), product.dtype};
  const bool unpacks = hooks.keeps(unpack, out.specs_of(operands));
  operands.insert(operands.begin(), rows);
  if (const PackedMatMul op{weights->format}; hooks.keeps(op, out.specs_of(operands)))
    return out.add(op, operands, product.label);
  if (!unpacks) return no_node;
  const NodeId floats = out.add(unpack, weights->operands(), product.label);
  return out.add(MatMul{}, {rows, out.add(last_two_swapped(2), {floats})}, product.label);
}

/// Merged weights that share no format are multiplied apart again, if any of them then stays packed. Else no_node.
NodeId product_by_parts(Graph& out, const Node& product, const PassHooks& hooks) {
  const Node whole = out[before_float_casts(out, product.operands[1])];
  if (!whole.is<Concat>() || whole.as<Concat>().axis != 1) return no_node;
  std::vector<NodeId> parts;
  bool gains = false;
  for (const NodeId matrix : whole.operands) {
    const NodeId packed = packed_product(out, product, matrix, hooks);
    gains = gains || packed != no_node;
    parts.push_back(packed != no_node
                        ? packed
                        : out.add(MatMul{}, {product.operands[0], out.add_cast(matrix, product.dtype)}, product.label));
  }
  return gains ? out.add(Concat{std::ssize(product.shape) - 1}, parts, product.label) : no_node;
}

}  // namespace

Graph keep_packed(Graph graph, const PassHooks& hooks) {
  if (!hooks.keeps || std::ranges::none_of(graph.nodes, [](const Node& node) { return node.is(Fn::dequantize); }))
    return graph;
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    const bool has_weights = node.is<MatMul>() && !widens(node.op) && !constant[old] &&
                             constant[graph[old].operands[1]] && out.operand(node, 1).shape.size() == 2;
    if (!has_weights || (node.dtype != DType::f32 && !is_16bit_float(node.dtype))) return out.append(std::move(node));
    NodeId result = packed_product(out, node, node.operands[1], hooks);
    if (result == no_node) result = product_by_parts(out, node, hooks);
    return result != no_node ? result : out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
