#include <algorithm>
#include <map>
#include <utility>

#include "passes/packed_weights.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr size_t most_siblings = 16;
/// About one large tile for each SM.
constexpr int64_t fills_a_gpu = 1 << 21;

/// A product with a constant matrix, and the bias that is added to it, if that is all that reads it.
struct Sibling {
  NodeId product = no_node;
  NodeId bias = no_node;
  NodeId result = no_node;
};

bool is_dequantized(const Graph& graph, NodeId id) {
  for (NodeId last = no_node; id != last;) id = graph.root_of(before_float_casts(graph, last = id));
  return graph[id].is(Fn::dequantize);
}

/// Such weights are there to save memory, so they are merged alike for any rows, and all plans share them.
bool has_only_weights_quantized(const Graph& graph, const Node& product) {
  return is_dequantized(graph, product.operands[1]) && !is_dequantized(graph, product.operands[0]);
}

/// Products that are multiplied together, as in a gated SiLU. Merged, they need a pass over both results. Apart, one's
/// epilogue does that work, which is better if each is large.
std::vector<bool> large_gates(const Graph& graph) {
  std::vector<bool> gates(graph.nodes.size());
  std::vector<NodeId> product(graph.nodes.size(), no_node);  // in whose epilogue a value could be
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<MatMul>() && node.size() >= fills_a_gpu && !has_only_weights_quantized(graph, node)) product[id] = id;
    if (!node.is<Elementwise>()) continue;
    for (const NodeId operand : node.operands) {
      if (product[operand] == no_node || product[operand] == product[id] || graph[operand].shape != node.shape)
        continue;
      if (product[id] != no_node && node.is(Fn::multiply)) gates[product[id]] = gates[product[operand]] = true;
      product[id] = product[operand];
    }
  }
  return gates;
}

/// By the operand that they share. Only those that have a sibling.
std::map<NodeId, std::vector<Sibling>> families_in(const Graph& graph, const std::vector<std::string>& kept) {
  const std::vector<bool> constant = graph.constant_nodes();
  const std::vector<int> uses = graph.use_counts();
  const std::vector<bool> gates = large_gates(graph);
  std::map<NodeId, std::vector<Sibling>> families;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    // Widths that are multiples of 8 keep every part aligned.
    if (node.is<MatMul>() && !constant[id] && constant[node.operands[1]] && graph.operand(node, 1).shape.size() == 2 &&
        node.shape.back() % 8 == 0 && !gates[id] && !contains(kept, node.label) &&
        families[node.operands[0]].size() < most_siblings) {
      families[node.operands[0]].push_back({id, no_node, id});
    }
    for (size_t side = 0; side < 2 && node.is(Fn::add); ++side) {
      const Node& product = graph.operand(node, side);
      const Node& bias = graph.operand(node, 1 - side);
      if (!product.is<MatMul>() || uses[node.operands[side]] != 1 || product.spec() != node.spec() ||
          !constant[node.operands[1 - side]] || bias.dtype != node.dtype || bias.shape.empty() ||
          bias.size() != node.shape.back() || bias.shape.back() != bias.size()) {
        continue;
      }
      for (Sibling& sibling : families[product.operands[0]]) {
        if (sibling.product == node.operands[side]) sibling = {sibling.product, node.operands[1 - side], id};
      }
    }
  }
  std::erase_if(families, [](const auto& family) { return family.second.size() < 2; });
  return families;
}

/// Constants keep their ids in `out`, since they come first. Returns each sibling's columns of the wide product.
std::vector<NodeId> merged(Graph& out, const Graph& graph, NodeId operand, const std::vector<Sibling>& family) {
  const DType dtype = out[operand].dtype;
  std::vector<NodeId> weights;
  std::vector<NodeId> biases;
  for (const Sibling& sibling : family) {
    const Shape width{graph[sibling.product].shape.back()};
    weights.push_back(graph[sibling.product].operands[1]);
    biases.push_back(sibling.bias != no_node ? out.add_reshape(sibling.bias, width)
                                             : out.add(Broadcast{width}, {out.add_literal({}, dtype)}));
  }
  NodeId wide = out.add(MatMul{}, {operand, out.add(Concat{1}, weights)}, graph[family[0].product].label);
  if (std::ranges::any_of(family, [](const Sibling& sibling) { return sibling.bias != no_node; }))
    wide = out.add(Fn::add, {wide, out.add(Concat{0}, biases)}, graph[family[0].result].label);
  std::vector<NodeId> parts;
  Slice columns{std::ssize(out[wide].shape) - 1};
  for (const Sibling& sibling : family) {
    columns.start += std::exchange(columns.count, graph[sibling.product].shape.back());
    parts.push_back(out.add(columns, {wide}));
  }
  return parts;
}

}  // namespace

Graph merge_matmuls(Graph graph, const std::vector<std::string>& kept) {
  if (families_in(graph, kept).empty()) return graph;
  graph = moved_first(graph, graph.constant_nodes());
  const auto families = families_in(graph, kept);
  std::map<NodeId, NodeId> replacements;
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    const auto family = node.is<MatMul>() ? families.find(graph[old].operands[0]) : families.end();
    if (family != families.end() && family->second[0].product == old) {
      const std::vector<NodeId> parts = merged(out, graph, node.operands[0], family->second);
      for (size_t i = 0; i < parts.size(); ++i) replacements[family->second[i].result] = parts[i];
    }
    return replacements.contains(old) ? replacements[old] : out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
