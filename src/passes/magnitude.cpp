#include "passes/magnitude.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/buffer.h"
#include "core/device.h"
#include "graph/evaluator.h"
#include "graph/host_constant.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr double unknown = std::numeric_limits<double>::infinity();

template <class Element>
double largest_of(int64_t count, const Element& element) {
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double magnitude = std::abs(element(i));
    if (!(magnitude <= largest)) largest = std::isnan(magnitude) ? unknown : magnitude;
  }
  return largest;
}

double largest_stored(const Node& node) {
  const HostConstant values(node);
  if (node.dtype != DType::f32) return largest_of(node.size(), [&](int64_t i) { return values.at(i).real; });
  return largest_of(node.size(), [&](int64_t i) { return reinterpret_cast<const float*>(values.first())[i]; });
}

double largest_computed(Group formula) {
  Graph& graph = formula.graph;
  std::vector<HostConstant> constants;
  constants.reserve(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph[id];
    // The others cost too much for each element, or may meet a bad index.
    const bool is_plain = node.role() <= Role::elementwise || node.is<Iota>() || node.is<Concat>() || node.is<Reduce>();
    if (!is_plain || node.size() == 0 || node.size() > 1 << 16) return unknown;
    if (!node.is<Constant>()) continue;
    constants.emplace_back(node);
    node.op = Input{};
    graph.inputs.push_back(id);
  }
  Evaluator evaluator(formula, [&](size_t input, int64_t offset) { return constants[input].at(offset); });
  const Node& result = formula.output(0);
  return largest_of(result.size(), [&](int64_t i) {
    return evaluator.at(graph.outputs[0], Evaluator::index_at(i, result.shape)).real;
  });
}

}  // namespace

double largest_magnitude(const Graph& graph, NodeId constant) {
  const Node& root = graph[graph.root_of(constant)];
  if (root.is(Fn::cast) && is_floating(graph.operand(root, 0).dtype)) return largest_magnitude(graph, root.operands[0]);
  if (root.is<Constant>() && is_dense(root.shape, root.strides) && extent_of(root.shape, root.strides).begin == 0)
    return largest_stored(root);
  return largest_computed({ancestry(graph, graph.root_of(constant))});
}

}  // namespace rabbet::detail
