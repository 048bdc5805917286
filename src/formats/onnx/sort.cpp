// The order of a graph's nodes, and how long its values live.
#include <cstddef>
#include <unordered_map>

#include "formats/onnx/graph.h"

namespace rabbet::detail::onnx {
namespace {

/// From each value that a graph's nodes compute to the index of its node.
std::unordered_map<ValueId, std::size_t> find_writers(const Graph& graph) {
  std::unordered_map<ValueId, std::size_t> writers;
  for (std::size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const ValueId id : graph.nodes[node].writes) writers[id] = node;
  }
  writers.erase(no_value);
  return writers;
}

}  // namespace

// ONNX asks for sorted nodes, but tools that edit graphs often append theirs at the end.
// Depth first, which leaves a sorted graph as it is, and on a stack of its own, which a long chain cannot overflow.
void sort_nodes(Graph& graph) {
  enum class State : std::uint8_t { unseen, waiting, placed };
  struct Visit {
    std::size_t node;
    std::size_t next_read = 0;
  };
  const auto writers = find_writers(graph);
  std::vector<State> states(graph.nodes.size(), State::unseen);
  std::vector<Visit> stack;
  const auto visit = [&](std::size_t node) {
    if (states[node] == State::placed) return;
    if (states[node] == State::waiting) fail("{} depends on its own result", graph.nodes[node].description());
    states[node] = State::waiting;
    stack.push_back({node});
  };

  std::vector<Node> sorted;
  sorted.reserve(graph.nodes.size());
  for (std::size_t root = 0; root < graph.nodes.size(); ++root) {
    for (visit(root); !stack.empty();) {
      Visit& top = stack.back();
      Node& node = graph.nodes[top.node];
      if (top.next_read == node.reads.size()) {
        states[top.node] = State::placed;
        sorted.push_back(std::move(node));
        stack.pop_back();
      } else if (const auto writer = writers.find(node.reads[top.next_read++]); writer != writers.end()) {
        visit(writer->second);
      }
    }
  }
  graph.nodes = std::move(sorted);
}

void plan_releases(Graph& graph) {
  auto last_users = find_writers(graph);
  for (std::size_t node = 0; node < graph.nodes.size(); ++node) {
    graph.nodes[node].releases.clear();
    for (const ValueId id : graph.nodes[node].reads) {
      if (const auto user = last_users.find(id); user != last_users.end()) user->second = node;
    }
  }
  for (const ValueId id : graph.results) last_users.erase(id);
  for (const auto& [id, node] : last_users) graph.nodes[node].releases.push_back(id);
}

}  // namespace rabbet::detail::onnx
