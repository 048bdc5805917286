#include <map>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

std::vector<NodeId> inlined_results(Graph& out, const Node& composite, const PassHooks& hooks,
                                    const CompileOptions& options) {
  Graph body = hooks.decompose(composite.op, out.specs_of(composite.operands));
  std::vector<NodeId> place = composite.operands;  // the inputs come first
  for (Node& node : std::span(body.nodes).subspan(place.size())) {
    for (NodeId& operand : node.operands) operand = place[operand];
    node.label = composite.label.empty() ? name_of(composite.op) : composite.label;
    const bool stays = is_kept(out, node, hooks, options);
    place.push_back(stays ? out.append(std::move(node)) : inline_composite(out, node, hooks, options));
  }
  for (NodeId& output : body.outputs) output = place[output];
  return body.outputs;
}

}  // namespace

bool is_kept(const Graph& graph, const Node& node, const PassHooks& hooks, const CompileOptions& options) {
  if (node.role() != Role::composite) return true;
  std::vector<TensorSpec> specs = graph.specs_of(node.operands);
  for (TensorSpec& spec : specs) spec.dtype = stored_type(spec.dtype, options.precision);
  return hooks.keeps && !contains(options.keep_f32, node.label) && hooks.keeps(node.op, specs);
}

NodeId inline_composite(Graph& out, const Node& composite, const PassHooks& hooks, const CompileOptions& options) {
  return inlined_results(out, composite, hooks, options)[0];
}

Graph inline_composites(Graph graph, const PassHooks& hooks, const CompileOptions& options, bool spare_attention) {
  if (!contains(graph.nodes, Role::composite, &Node::role)) return graph;
  std::map<NodeId, std::vector<NodeId>> several;  // by the first
  return rewrite(std::move(graph), [&](Graph& out, Node& node, NodeId /*old*/) {
    if (node.is<Pick>() && several.contains(node.operands[0])) return several[node.operands[0]][node.as<Pick>().index];
    const bool may_attend = node.is<Attention>() || (node.is<Softmax>() && !node.as<Softmax>().logarithm);
    if ((spare_attention && may_attend) || is_kept(out, node, hooks, options)) return out.append(std::move(node));
    const std::vector<NodeId> results = inlined_results(out, node, hooks, options);
    if (results.size() > 1) several[results[0]] = results;
    return results[0];
  });
}

}  // namespace rabbet::detail
