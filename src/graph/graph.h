#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/ops.h"

namespace rabbet::detail {

using NodeId = std::int32_t;
constexpr NodeId no_node = -1;

/// One operation and its value.
struct Node {
  Op op;
  std::vector<NodeId> operands;
  DType dtype = DType::f32;
  Shape shape;
  /// Inputs, constants and copies come with their strides; the layout pass gives the others theirs.
  Strides strides;
  /// Of the first element, in bytes, for a value in memory.
  int alignment = vector_bytes;
  std::string label;

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(op);
  }
  template <class T>
  const T& as() const {
    return std::get<T>(op);
  }
  bool is(Fn fn) const { return is<Elementwise>() && as<Elementwise>().fn == fn; }
  Role role() const { return role_of(op); }
  TensorSpec spec() const { return {shape, dtype}; }
  int64_t size() const { return element_count(shape); }
  /// Of attention: those operands, or no_node.
  NodeId bias() const { return as<Attention>().has_bias(operands.size()) ? operands[3] : no_node; }
  NodeId spans() const { return as<Attention>().has_spans ? operands[4] : no_node; }
  NodeId key_count() const { return as<Attention>().has_count ? operands.back() : no_node; }
  /// Whether kernels take it by value.
  bool is_immediate() const { return is<Literal>() || (is<Input>() && as<Input>().on_host); }
};

/// Positions in a graph's lists: of an input, and of the output that is its new value.
struct Update {
  size_t input = 0;
  size_t output = 0;
};

/// A pure dataflow graph. A node's operands come before it.
struct Graph {
  std::vector<Node> nodes;
  std::vector<NodeId> inputs;
  std::vector<NodeId> outputs;

  const Node& operator[](NodeId id) const { return nodes[id]; }
  Node& operator[](NodeId id) { return nodes[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes.size()); }
  const Node& operand(const Node& node, size_t i) const { return nodes[node.operands[i]]; }

  std::vector<TensorSpec> specs_of(const std::vector<NodeId>& ids) const;

  /// Appends a node as it is.
  NodeId append(Node node);
  /// Appends an operation, after its shape rule.
  NodeId add(Op op, std::vector<NodeId> operands, std::string label = {});
  /// With the operands' promoted type.
  NodeId add(Fn fn, std::vector<NodeId> operands, std::string label = {});
  NodeId add_literal(Value value, DType dtype);
  /// These two return `value` itself if it needs no change.
  NodeId add_cast(NodeId value, DType dtype, std::string label = {});
  NodeId add_reshape(NodeId value, const Shape& shape);
  NodeId add_copy(NodeId value, Strides strides, std::string label = {});

  /// The value under a chain of views.
  NodeId root_of(NodeId id) const;
  /// The number that a literal, or a view of one, holds.
  std::optional<double> literal_value(NodeId id) const;

  /// For each node, how often nodes and the list of outputs name it.
  std::vector<int> use_counts() const;
  /// For each node, whether it depends on no input.
  std::vector<bool> constant_nodes() const;
  /// Whether it holds a gather, a scatter or attention's spans.
  bool takes_indices() const;
  /// Whether a gradient was taken in it.
  bool trains() const;
  /// The inputs that are updated in place.
  std::vector<Update> updates() const;
  /// For each node, whether it is elementwise work or a view that leads to nothing but the new values of inputs, as an
  /// optimiser's does.
  std::vector<bool> update_nodes() const;
};

/// Everything about a node but its operands and its label.
void add_to_key(Key& key, const Node& node);

}  // namespace rabbet::detail
