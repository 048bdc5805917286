// ONNX asks for sorted nodes, but tools that edit graphs often append theirs at the end.
#include <cstddef>
#include <limits>
#include <unordered_map>

#include "formats/onnx/graph.h"

namespace rabbet::detail::onnx {
namespace {

/// From each value's name to the index of the node that computes it.
using Sources = std::unordered_map<std::string_view, std::size_t>;
constexpr std::size_t no_node = std::numeric_limits<std::size_t>::max();

Sources find_sources(const Graph& graph) {
  Sources sources;
  const auto define = [&](std::string_view name, std::size_t node) {
    if (!name.empty() && !sources.emplace(name, node).second) fail("the value '", name, "' is defined twice");
  };
  for (const Port& input : graph.inputs) define(input.name, no_node);
  for (const auto& initializer : graph.initializers) define(initializer.first, no_node);
  for (std::size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const std::string_view output : graph.nodes[node].outputs) define(output, node);
  }
  for (const Port& output : graph.outputs) {
    if (!sources.contains(output.name)) fail("nothing computes the output '", output.name, "'");
  }
  return sources;
}

}  // namespace

// Depth first, which leaves a sorted graph as it is, and on a stack of its own, which a long chain cannot overflow.
void sort_nodes(Graph& graph) {
  enum class State : std::uint8_t { unseen, waiting, placed };
  struct Visit {
    std::size_t node;
    std::size_t next_input = 0;
  };
  const Sources sources = find_sources(graph);
  std::vector<State> states(graph.nodes.size(), State::unseen);
  std::vector<Visit> stack;
  const auto visit = [&](std::size_t node) {
    if (node == no_node || states[node] == State::placed) return;
    if (states[node] == State::waiting) fail(graph.nodes[node].description(), " depends on its own result");
    states[node] = State::waiting;
    stack.push_back({node});
  };

  std::vector<Node> sorted;
  sorted.reserve(graph.nodes.size());
  for (std::size_t root = 0; root < graph.nodes.size(); ++root) {
    for (visit(root); !stack.empty();) {
      Visit& top = stack.back();
      Node& node = graph.nodes[top.node];
      if (top.next_input == node.inputs.size()) {
        states[top.node] = State::placed;
        sorted.push_back(std::move(node));
        stack.pop_back();
      } else if (const std::string_view input = node.inputs[top.next_input++]; !input.empty()) {
        const auto source = sources.find(input);
        if (source == sources.end()) fail(node.description(), " reads '", input, "', which nothing defines");
        visit(source->second);
      }
    }
  }
  graph.nodes = std::move(sorted);
}

}  // namespace rabbet::detail::onnx
