#include <algorithm>
#include <unordered_map>

#include "core/key.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

NodeId filled(Graph& out, const Node& node, int value) {
  return out.add(Broadcast{node.shape}, {out.add_literal(to_value(value, node.dtype), node.dtype)});
}

/// The result of an operation on an empty operand, or no_node if it still has work to do.
NodeId without_empty_operands(Graph& out, Node& node) {
  const auto is_empty = [&](NodeId id) { return out[id].size() == 0; };
  if (node.role() == Role::source || has_several_results(node.op)) return no_node;
  if (node.size() == 0) return filled(out, node, 0);
  if (node.is<Pick>() || std::ranges::none_of(node.operands, is_empty)) return no_node;
  if (node.is<Concat>()) {
    std::erase_if(node.operands, is_empty);
    return no_node;
  }
  if (node.is<Scatter>()) return node.operands[0];
  if (node.is<Pad>()) return out.add(Broadcast{node.shape}, {out.add_cast(node.operands[1], node.dtype)});
  const bool starts_at_one =
      node.is<Reduce>() && (node.as<Reduce>().kind == Reduction::prod || node.as<Reduce>().kind == Reduction::all);
  return filled(out, node, starts_at_one ? 1 : 0);
}

/// Merges a view with a view of its kind before it.
void merge_views(const Graph& out, Node& node) {
  const Node& source = out.operand(node, 0);
  if (node.is<Permute>() && source.is<Permute>()) {
    node.op = Permute{permuted(source.as<Permute>().order, node.as<Permute>().order)};
    node.operands = source.operands;
  } else if (node.is<Reshape>() && source.is<Reshape>()) {
    node.operands = source.operands;
  }
}

bool does_nothing(const Graph& out, const Node& node) {
  if (node.operands.empty() || out.operand(node, 0).spec() != node.spec()) return false;
  if (node.is<Permute>()) return std::ranges::is_sorted(node.as<Permute>().order);
  if (node.is<Slice>()) return node.as<Slice>().step > 0;
  return node.is<Reshape>() || node.is<Broadcast>() || node.is<Concat>() || node.is<Pad>() || node.is(Fn::cast) ||
         (node.is(Fn::copy) && node.strides.empty());
}

/// An equal value that costs less, or no_node.
NodeId cheaper(Graph& out, Node& node) {
  if (const NodeId result = without_empty_operands(out, node); result != no_node) return result;
  if (node.role() == Role::view) merge_views(out, node);
  if (does_nothing(out, node)) return node.operands[0];
  if (node.is<Reduce>() && out.operand(node, 0).shape == node.shape) {
    const Reduction kind = node.as<Reduce>().kind;
    if (kind == Reduction::argmin || kind == Reduction::argmax) return filled(out, node, 0);
    return out.add_cast(node.operands[0], node.dtype, node.label);
  }
  // An outer product. As a product of elements it fuses, and keeps f32 where positions meet rotary frequencies.
  if (node.is<MatMul>() && out.operand(node, 0).shape.back() == 1) node.op = Elementwise{Fn::multiply, node.dtype};
  if (node.is(Fn::pow) && out.literal_value(node.operands[1]) == 2.0) {
    node.op = Elementwise{Fn::square, node.as<Elementwise>().operand_type};
    node.operands = {out[node.operands[0]].shape == node.shape ? node.operands[0]
                                                               : out.add(Broadcast{node.shape}, {node.operands[0]})};
  }
  return no_node;
}

}  // namespace

Graph simplify(const Graph& graph) {
  std::unordered_map<std::string, NodeId> seen;
  return rewrite(graph, [&](Graph& out, Node& node, NodeId /*old*/) {
    if (const NodeId result = cheaper(out, node); result != no_node) return result;
    if (node.is<Input>() || node.is<Custom>()) return out.append(std::move(node));
    Key key;
    add_to_key(key, node);
    const auto [entry, is_new] = seen.try_emplace(key.add(node.operands).bytes(), out.size());
    if (is_new) out.append(std::move(node));
    return entry->second;
  });
}

}  // namespace rabbet::detail
