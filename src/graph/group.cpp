#include "graph/group.h"

#include <algorithm>

#include "core/key.h"

namespace rabbet::detail {
namespace {

/// Whether a small change in an operand can change the result a lot.
bool is_stepped(const Node& node) {
  if (!is_floating(node.dtype)) return true;
  return node.is<Elementwise>() && info_of(node.as<Elementwise>().fn).result != ResultKind::smooth;
}

}  // namespace

size_t Group::input_index(NodeId id) const { return std::ranges::find(graph.inputs, id) - graph.inputs.begin(); }

const Node* Group::anchor() const {
  for (const Node& node : graph.nodes) {
    if (node.role() == Role::source || node.role() == Role::elementwise) continue;
    if (merged || !node.is<Gather>()) return &node;
    const auto reduction = std::ranges::find(graph.nodes, Role::reduction, &Node::role);
    return reduction != graph.nodes.end() ? &*reduction : &node;
  }
  return nullptr;
}

bool Group::has_packable_weights() const {
  const NodeId weights = anchor()->operands[1];
  return graph[weights].as<Input>().constant && graph.use_counts()[weights] == 1;
}

bool Group::finds_position() const {
  return std::ranges::any_of(graph.nodes,
                             [](const Node& node) { return node.is<Reduce>() && node.as<Reduce>().finds_position(); });
}

std::vector<int> Group::reduction_levels() const {
  std::vector<int> levels;
  for (const Node& node : graph.nodes) {
    int level = 0;
    for (const NodeId operand : node.operands) level = std::max(level, levels[operand]);
    levels.push_back(level + static_cast<int>(node.is<Reduce>()));
  }
  return levels;
}

std::vector<bool> Group::rounded_nodes() const {
  std::vector<bool> rounded(graph.nodes.size());
  for (const NodeId output : graph.outputs) rounded[output] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    // A value that is cast up was meant to be 16-bit.
    if (is_stepped(node) || node.is(Fn::cast) || node.role() >= Role::contraction || node.role() == Role::view) {
      for (const NodeId operand : node.operands) rounded[operand] = true;
    }
    rounded[id] = (rounded[id] || node.is(Fn::cast)) && is_narrow_float(node.dtype) && node.role() != Role::source;
  }
  return rounded;
}

std::string Group::key() const {
  Key key;
  for (const Node& node : graph.nodes) {
    add_to_key(key, node);
    key.add(node.operands);
  }
  return key.add(graph.outputs, allow_tf32).bytes();
}

std::string Group::family_key() const {
  Key key;
  for (const Node& node : graph.nodes) {
    if (const auto* input = std::get_if<Input>(&node.op)) {
      key.add(input->on_host, input->constant, input->bounds.size());
    } else if (!node.is<Reshape>() && !node.is<Broadcast>()) {
      add_to_key(key, node.op);
    }
    key.add(node.dtype, node.shape.size(), node.operands);
    if (node.is<Conv>()) key.add(graph.operand(node, 1).shape, is_channels_last(output(0).shape, output(0).strides));
    const bool multiplies = node.is<MatMul>() || node.is<PackedMatMul>();
    const auto* matrix = multiplies ? std::get_if<Input>(&graph.operand(node, 1).op) : nullptr;
    if (matrix != nullptr && matrix->constant) key.add(graph.operand(node, 1).shape);
  }
  return key.add(graph.outputs, allow_tf32).bytes();
}

double Group::volume() const {
  double volume = 0;
  for (const NodeId id : graph.inputs) volume += static_cast<double>(graph[id].size());
  for (const NodeId id : graph.outputs) volume += static_cast<double>(graph[id].size());
  return volume;
}

}  // namespace rabbet::detail
