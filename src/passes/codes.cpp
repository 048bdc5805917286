#include "passes/codes.h"

#include <algorithm>

#include "passes/packed_weights.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr int deepest_view = 12;

NodeId aligned(Graph& graph, NodeId parameter, size_t rank) {
  Shape shape = graph[parameter].shape;
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return graph.add_reshape(parameter, graph[parameter].size() == 1 ? Shape{} : shape);
}

/// What a parameter becomes under a view of its codes, or no_node.
NodeId viewed(Graph& graph, NodeId parameter, const Node& view) {
  if (graph[parameter].shape.empty()) return parameter;
  if (view.is<Reshape>()) return reshape_broadcast(graph, parameter, Shape(graph.operand(view, 0).shape), view.shape);
  if (view.is<Broadcast>()) return aligned(graph, parameter, view.shape.size());
  const bool is_shared = view.is<Slice>() && graph[parameter].shape[view.as<Slice>().axis] == 1;
  return is_shared ? parameter : graph.add(view.op, {parameter});
}

/// One member of a concat's parts, which may vary only along its axis. Else no_node.
NodeId joined(Graph& graph, const std::vector<Codes>& parts, NodeId Codes::* member, const Concat& op) {
  std::vector<NodeId> lists;
  for (const Codes& part : parts) {
    Shape along(graph[part.codes].shape.size(), 1);
    along[op.axis] = graph[part.codes].shape[op.axis];
    if (part.*member == no_node || broadcast_shapes(graph[part.*member].shape, along) != along) return no_node;
    lists.push_back(graph.add(Broadcast{along}, {graph.add_cast(part.*member, DType::f32)}));
  }
  return graph.add(op, lists);
}

std::optional<Codes> behind(Graph& graph, NodeId id, int depth) {
  if (const std::optional<Codes> codes = codes_in(graph, id); codes || depth == 0) return codes;
  const Node node = graph[before_float_casts(graph, id)];
  const bool scales = (node.is(Fn::multiply) || node.is(Fn::divide)) && graph.operand(node, 0).shape == node.shape;
  if (node.role() != Role::view && !node.is<Concat>() && !scales) return std::nullopt;
  std::vector<Codes> parts;
  std::vector<NodeId> codes;
  for (const NodeId operand : std::span(node.operands).first(scales ? 1 : node.operands.size())) {
    const std::optional<Codes> part = behind(graph, operand, node.is<Concat>() ? depth / 2 : depth - 1);
    if (!part || (!codes.empty() && graph[part->codes].dtype != graph[codes[0]].dtype)) return std::nullopt;
    parts.push_back(*part);
    codes.push_back(part->codes);
  }
  Codes result = parts[0];
  const bool has_scale = result.scale != no_node;
  if (scales) {
    if (!has_scale) return std::nullopt;
    const NodeId scale =
        graph.add(Elementwise{node.as<Elementwise>().fn, DType::f32}, {result.scale, node.operands[1]});
    return Codes{result.codes, result.zero, aligned(graph, scale, node.shape.size())};
  }
  for (NodeId Codes::* member : {&Codes::zero, &Codes::scale}) {
    if (member == &Codes::scale && !has_scale) break;
    result.*member =
        node.is<Concat>() ? joined(graph, parts, member, node.as<Concat>()) : viewed(graph, result.*member, node);
    if (result.*member == no_node) return std::nullopt;
  }
  result.codes = graph.add(node.op, codes, node.label);
  return result;
}

}  // namespace

std::optional<Codes> codes_in(Graph& graph, NodeId id) {
  const Node node = graph[before_float_casts(graph, id)];
  const bool centres = node.dtype == DType::i32 && (node.is(Fn::subtract) || node.is(Fn::cast));
  if (!centres && !node.is(Fn::dequantize)) return std::nullopt;
  const Node& codes = graph.operand(node, 0);
  if (codes.shape != node.shape || !(centres ? is_8bit_integer(codes.dtype) : is_8bit_number(codes.dtype)))
    return std::nullopt;
  // A wider zero point may be no code.
  if (!node.is(Fn::cast) && graph[node.operands.back()].dtype != codes.dtype) return std::nullopt;
  const size_t rank = node.shape.size();
  const NodeId zero = node.is(Fn::cast) ? graph.add_literal({}, codes.dtype) : node.operands.back();
  return Codes{node.operands[0], aligned(graph, zero, rank),
               centres ? no_node : aligned(graph, node.operands[1], rank)};
}

std::optional<Codes> codes_behind(Graph& graph, NodeId id) { return behind(graph, id, deepest_view); }

NodeId decoded(Graph& graph, const Codes& codes, DType dtype, const std::string& label) {
  if (codes.scale == no_node) return graph.add(Elementwise{Fn::subtract, dtype}, {codes.codes, codes.zero}, label);
  const NodeId values =
      graph.add(Elementwise{Fn::dequantize, DType::f32}, {codes.codes, codes.scale, codes.zero}, label);
  return graph.add_cast(values, dtype, label);
}

const std::vector<NodeId>* quantization_in(const Graph& graph, const Node& node) {
  if (!node.is(Fn::cast) || !is_8bit_number(node.dtype)) return nullptr;
  const Node& steps = graph.operand(node, 0);
  const bool fits = steps.is(is_floating(node.dtype) ? Fn::divide : Fn::quantize) && steps.dtype == DType::f32 &&
                    graph.operand(steps, 0).shape == node.shape;
  return fits ? &steps.operands : nullptr;
}

}  // namespace rabbet::detail
