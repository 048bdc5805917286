// A GPU that applied updates with atomics would give other bits on every run. With the indices sorted, each element of
// the result finds its own updates by bisection, and applies them in order.
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {

Graph sort_scatters(Graph graph) {
  return rewrite(std::move(graph), [](Graph& out, Node& node, NodeId /*old*/) {
    if (const auto* scatter = std::get_if<Scatter>(&node.op)) {
      const auto number = [&](int64_t value) { return out.add_literal({.whole = value}, DType::i64); };
      NodeId indices = node.operands[1];
      if (is_signed_integer(out[indices].dtype)) {
        // Wraps only the valid negative indices, so that the kernel still sees the others as negative.
        const NodeId wrapped = out.add(Fn::add, {indices, number(node.shape[scatter->axis])}, node.label);
        const NodeId negative = out.add(Fn::less, {indices, number(0)}, node.label);
        indices = out.add(Fn::where, {negative, wrapped, indices}, node.label);
      }
      node.operands[1] = indices;
      node.operands.push_back(out.add(ArgSort{scatter->axis}, {indices}, node.label));
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
