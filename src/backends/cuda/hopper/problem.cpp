#include "backends/cuda/hopper/problem.h"

#include "backends/cuda/hopper/attention_epilogue.h"
#include "backends/cuda/hopper/codes.h"

namespace rabbet::detail::cuda::hopper {

Group part_of(Group group, std::vector<NodeId> outputs) {
  Graph& graph = group.graph;
  std::vector<bool> needed(graph.nodes.size());
  for (const NodeId output : outputs) needed[output] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!needed[id] && !graph[id].is<Input>()) graph[id] = {Input{}};
    for (const NodeId operand : graph[id].operands) needed[operand] = true;
  }
  graph.outputs = std::move(outputs);
  return group;
}

Problem problem_of(const Group& group) {
  const Graph& graph = group.graph;
  const bool attends = graph.outputs.size() == 1 && group.output(0).is<Attention>();
  Problem problem{gemm_chain_of(group, attends ? graph.root_of(group.output(0).operands[0]) : graph.outputs.back())};
  if (attends) add_attention(problem, graph);
  pair_pixels(problem, graph);
  return problem;
}

}  // namespace rabbet::detail::cuda::hopper
