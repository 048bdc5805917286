#include <algorithm>

#include "passes/passes.h"

namespace rabbet::detail {
namespace {

/// For each node, whether it may end up in a library's convolution. Libraries write those only to dense memory.
std::vector<bool> convolution_results(const Graph& graph, const PassHooks& hooks) {
  std::vector<bool> result(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    result[id] = (node.is<Conv>() && !hooks.takes_strided(graph, node)) ||
                 (node.is<Elementwise>() &&
                  std::ranges::any_of(node.operands, [&](NodeId from) -> bool { return result[from]; }));
  }
  return result;
}

}  // namespace

ConcatSlices eliminate_concats(Graph& graph, const PassHooks& hooks) {
  ConcatSlices slices;
  if (std::ranges::none_of(graph.nodes, &Node::is<Concat>)) return slices;
  const std::vector<int> uses = graph.use_counts();
  const std::vector<bool> constant = graph.constant_nodes();
  const std::vector<bool> from_convolution = convolution_results(graph, hooks);
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& whole = graph[id];
    if (!whole.is<Concat>()) continue;
    const int64_t axis = whole.as<Concat>().axis;
    const int64_t step = whole.strides[axis] * static_cast<int64_t>(size_of(whole.dtype));
    const auto can_move = [&](NodeId part) {
      const Node& node = graph[part];
      constexpr int64_t sector_bytes = 32;  // shorter runs would each cost a read as well
      return (node.is<Elementwise>() || node.is<MatMul>() || (node.role() == Role::fetch && !node.is<Concat>())) &&
             uses[part] == 1 && !constant[part] && !from_convolution[part] && node.shape[axis] * step >= sector_bytes &&
             same_layout(node.shape, node.strides, dense_strides(node.shape, memory_order(whole.shape, whole.strides)));
    };
    if (!std::ranges::all_of(whole.operands, can_move)) continue;
    int64_t offset = 0;
    for (const NodeId part : whole.operands) {
      graph[part].strides = whole.strides;
      graph[part].alignment = alignment_of(offset);
      slices[part] = {id, offset};
      offset += graph[part].shape[axis] * step;
    }
  }
  return slices;
}

}  // namespace rabbet::detail
