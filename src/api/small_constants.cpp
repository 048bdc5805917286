#include "api/small_constants.h"

#include <algorithm>
#include <cstring>

#include "api/backends.h"
#include "graph/evaluator.h"
#include "graph/host_constant.h"

namespace rabbet::detail {
namespace {

constexpr int64_t most_elements = 1024;

/// `element(index)` for each index of a shape, in row-major order.
template <class F>
std::vector<Value> tabulate(const Shape& shape, F element) {
  std::vector<Value> values(element_count(shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = element(Evaluator::index_at(i, shape));
  return values;
}

}  // namespace

std::optional<Tensor> SmallConstants::evaluate(NodeId value) {
  for (std::vector<NodeId> pending{value}; !known_.contains(value);) {
    const Node& node = graph_[pending.back()];
    if (!is_easy(node)) return std::nullopt;
    const auto unknown = std::ranges::find_if(node.operands, [&](NodeId id) { return !known_.contains(id); });
    if (unknown != node.operands.end()) {
      pending.push_back(*unknown);
    } else {
      known_[pending.back()] = compute(node);
      pending.pop_back();
    }
  }
  const Node& node = graph_[value];
  Tensor result = allocate_tensor(node.spec(), row_major_strides(node.shape), cpu_device());
  std::byte* next = impl_of(result).data;
  for (const Value element : known_[value]) {
    const Word word = Word::of(element, node.dtype);
    std::memcpy(next, &word, size_of(node.dtype));
    next += size_of(node.dtype);
  }
  return result;
}

bool SmallConstants::is_easy(const Node& node) const {
  if (node.is<Input>() || node.is<Pick>() || has_several_results(node.op) || node.role() == Role::contraction ||
      node.role() == Role::composite || node.is<Recurrence>() || node.is<Fft>())
    return false;
  if (node.is<Constant>() && !node.as<Constant>().buffer->device().is_cpu()) return false;
  // The evaluator leaves empty operands to the passes.
  const bool starved = node.size() > 0 && !node.is<Concat>() &&
                       std::ranges::any_of(node.operands, [&](NodeId id) { return graph_[id].size() == 0; });
  return node.size() <= most_elements && !starved;
}

SmallConstants::Elements SmallConstants::compute(const Node& node) const {
  if (node.size() == 0) return {};
  if (node.is<Literal>()) return {node.as<Literal>().word.value(node.dtype)};
  if (node.is<Reshape>()) return known_.at(node.operands[0]);
  if (node.is<Constant>()) {
    const HostConstant constant(node);
    return tabulate(node.shape, [&](const Evaluator::Index& index) {
      return constant.at(Evaluator::offset_of(index, node.strides));
    });
  }
  if (node.role() != Role::view) return interpret(node);
  const Shape& source = graph_.operand(node, 0).shape;
  const ViewLayout layout = view_layout(node.op, source, row_major_strides(source)).value_or(ViewLayout{});
  const Elements& elements = known_.at(node.operands[0]);
  return tabulate(node.shape, [&](const Evaluator::Index& index) {
    return elements[layout.offset + Evaluator::offset_of(index, layout.strides)];
  });
}

SmallConstants::Elements SmallConstants::interpret(const Node& node) const {
  Group group;
  Node alone{node.op, {}, node.dtype, node.shape};
  for (const NodeId id : node.operands) {
    const Node& operand = graph_[id];
    alone.operands.push_back(
        group.graph.append({Input{}, {}, operand.dtype, operand.shape, row_major_strides(operand.shape)}));
  }
  const NodeId result = group.graph.append(std::move(alone));
  group.graph.outputs = {result};
  Evaluator evaluator(group, [&](size_t input, int64_t offset) { return known_.at(node.operands[input])[offset]; });
  return tabulate(node.shape, [&](const Evaluator::Index& index) { return evaluator.at(result, index); });
}

}  // namespace rabbet::detail
