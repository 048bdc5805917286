#include "graph/graph.h"

#include <algorithm>

#include "core/key.h"
#include "graph/shape_rules.h"

namespace rabbet::detail {

std::vector<TensorSpec> Graph::specs_of(const std::vector<NodeId>& ids) const {
  std::vector<TensorSpec> specs;
  specs.reserve(ids.size());
  for (const NodeId id : ids) specs.push_back(nodes[id].spec());
  return specs;
}

NodeId Graph::append(Node node) {
  if (node.is<Input>()) inputs.push_back(size());
  nodes.push_back(std::move(node));
  return size() - 1;
}

NodeId Graph::add(Op op, std::vector<NodeId> operands, std::string label) {
  TensorSpec spec;
  if (const auto* pick = std::get_if<Pick>(&op)) {
    const Node& source = nodes[operands[0]];
    spec = result_specs(source.op, specs_of(source.operands)).at(pick->index);
  } else {
    spec = result_spec(op, specs_of(operands));
  }
  return append({.op = std::move(op),
                 .operands = std::move(operands),
                 .dtype = spec.dtype,
                 .shape = std::move(spec.shape),
                 .label = std::move(label)});
}

NodeId Graph::add(Fn fn, std::vector<NodeId> operands, std::string label) {
  DType common = DType::boolean;
  for (const NodeId id : operands) common = promote(common, nodes[id].dtype);
  return add(Elementwise{fn, operand_type_for(fn, common)}, std::move(operands), std::move(label));
}

NodeId Graph::add_literal(Value value, DType dtype) {
  return append({.op = Literal{Word::of(value, dtype)}, .dtype = dtype});
}

NodeId Graph::add_cast(NodeId value, DType dtype, std::string label) {
  return nodes[value].dtype == dtype ? value : add(Elementwise{Fn::cast, dtype}, {value}, std::move(label));
}

NodeId Graph::add_reshape(NodeId value, const Shape& shape) {
  return nodes[value].shape == shape ? value : add(Reshape{shape}, {value});
}

NodeId Graph::add_copy(NodeId value, Strides strides, std::string label) {
  const NodeId copy = add(Fn::copy, {value}, std::move(label));
  nodes[copy].strides = std::move(strides);
  return copy;
}

NodeId Graph::root_of(NodeId id) const {
  while (nodes[id].role() == Role::view) id = nodes[id].operands[0];
  return id;
}

std::optional<double> Graph::literal_value(NodeId id) const {
  const Node& root = nodes[root_of(id)];
  if (!root.is<Literal>()) return std::nullopt;
  return to_double(root.as<Literal>().word.value(root.dtype), root.dtype);
}

bool Graph::takes_indices() const {
  return std::ranges::any_of(nodes, [](const Node& node) {
    return node.is<Gather>() || node.is<Scatter>() || (node.is<Attention>() && node.spans() != no_node);
  });
}

bool Graph::trains() const {
  return std::ranges::any_of(inputs, [&](NodeId id) { return nodes[id].as<Input>().trains; });
}

std::vector<Update> Graph::updates() const {
  std::vector<Update> found;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const int output = nodes[inputs[i]].as<Input>().updated_by; output >= 0)
      found.push_back({i, static_cast<size_t>(output)});
  }
  return found;
}

std::vector<bool> Graph::update_nodes() const {
  std::vector<int> other_uses = use_counts();
  for (const Update& update : updates()) --other_uses[outputs[update.output]];
  std::vector<bool> found(nodes.size());
  for (NodeId id = size(); id-- > 0;) {
    if (other_uses[id] > 0 || !(nodes[id].is<Elementwise>() || nodes[id].role() == Role::view)) continue;
    found[id] = true;
    for (const NodeId operand : nodes[id].operands) --other_uses[operand];
  }
  return found;
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(nodes.size());
  for (const Node& node : nodes) {
    for (const NodeId operand : node.operands) ++counts[operand];
  }
  for (const NodeId output : outputs) ++counts[output];
  return counts;
}

std::vector<bool> Graph::constant_nodes() const {
  std::vector<bool> constant(nodes.size());
  for (NodeId id = 0; id < size(); ++id) {
    const Node& node = nodes[id];
    // A custom kernel may read a clock or a counter of its own.
    constant[id] = !node.is<Input>() && !node.is<Custom>() && !node.is<Unpack>() &&
                   std::ranges::all_of(node.operands, [&](NodeId operand) -> bool { return constant[operand]; });
  }
  return constant;
}

void add_to_key(Key& key, const Node& node) {
  add_to_key(key, node.op);
  key.add(node.dtype, node.shape, node.alignment, node.strides.empty());
  for (size_t axis = 0; axis < node.strides.size(); ++axis) key.add(node.shape[axis] == 1 ? 0 : node.strides[axis]);
}

}  // namespace rabbet::detail
