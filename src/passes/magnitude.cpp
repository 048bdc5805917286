#include "passes/magnitude.h"

#include <cmath>
#include <mutex>

#include "core/key.h"
#include "core/lru.h"
#include "core/parallel.h"
#include "graph/evaluator.h"
#include "graph/host_constant.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

template <class T, class Element>
Bounds bounds_among(int64_t begin, int64_t end, const Element& element) {
  constexpr T infinity = std::numeric_limits<T>::infinity();
  Bounds bounds;
  for (int64_t i = begin; i < end; ++i) {
    const T value = element(i);
    bounds.include(std::abs(value) < infinity ? Bounds{value, value} : Bounds{.all_finite = false});
  }
  return bounds;
}

/// Weights are nearly all of the work, and nearly always finite.
Bounds bounds_of_floats(const float* values, int64_t begin, int64_t end) {
  float low = values[begin];
  float high = low;
  float spoiled = 0;  // NaN once any is not finite
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : spoiled)
  for (int64_t i = begin; i < end; ++i) {
    low = values[i] < low ? values[i] : low;
    high = values[i] > high ? values[i] : high;
    spoiled += values[i] * 0;
  }
  return spoiled == 0 ? Bounds{low, high} : bounds_among<float>(begin, end, [&](int64_t i) { return values[i]; });
}

Bounds read_bounds(const Node& node) {
  const HostConstant constant(node);
  const char* const first = constant.bytes().data();
  const auto element = static_cast<int64_t>(size_of(node.dtype));
  const auto value = [&](int64_t i) { return to_double(load_value(node.dtype, first + i * element), node.dtype); };
  std::mutex mutex;
  Bounds bounds;
  parallel_ranges(std::ssize(constant.bytes()) / element, 1 << 18, [&](int64_t begin, int64_t end) {
    const Bounds part = node.dtype == DType::f32 ? bounds_of_floats(reinterpret_cast<const float*>(first), begin, end)
                                                 : bounds_among<double>(begin, end, value);
    const std::scoped_lock lock(mutex);
    bounds.include(part);
  });
  return bounds;
}

/// Each new input shape asks again for every weight.
Bounds stored_bounds(const Node& node) {
  static std::mutex mutex;
  static auto* const known = new LruCache<Bounds>(1 << 14);
  Key key;
  add_to_key(key, node);
  std::unique_lock lock(mutex);
  if (const Bounds* bounds = known->find(key.view())) return *bounds;
  lock.unlock();
  const Bounds bounds = read_bounds(node);
  lock.lock();
  return known->put(key.view(), bounds);
}

std::optional<Bounds> computed_bounds(Group formula) {
  Graph& graph = formula.graph;
  std::vector<HostConstant> constants;
  constants.reserve(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph[id];
    // The others cost too much for each element, or may meet a bad index.
    const bool is_plain = node.role() <= Role::elementwise || node.is<Iota>() || node.is<Concat>() || node.is<Reduce>();
    if (!is_plain || node.size() == 0 || node.size() > 1 << 16) return std::nullopt;
    if (!node.is<Constant>()) continue;
    constants.emplace_back(node);
    node.op = Input{};
    graph.inputs.push_back(id);
  }
  Evaluator evaluator(formula, [&](size_t input, int64_t offset) { return constants[input].at(offset); });
  const Node& result = formula.output(0);
  return bounds_among<double>(0, result.size(), [&](int64_t i) {
    return to_double(evaluator.at(graph.outputs[0], Evaluator::index_at(i, result.shape)), result.dtype);
  });
}

}  // namespace

std::optional<Bounds> bounds_of(const Graph& graph, NodeId constant) {
  const NodeId root = graph.root_of(constant);
  if (graph[root].size() == 0) return Bounds{};
  return graph[root].is<Constant>() ? stored_bounds(graph[root]) : computed_bounds({ancestry(graph, root)});
}

std::optional<double> uniform_value(const Graph& graph, NodeId constant) {
  const std::optional<Bounds> bounds = bounds_of(graph, constant);
  return bounds && bounds->all_finite && bounds->low == bounds->high ? std::optional(bounds->low) : std::nullopt;
}

std::optional<Bounds> bounds_of_number(const Graph& graph, NodeId id) {
  if (const std::optional<double> number = graph.literal_value(id)) return Bounds{*number, *number};
  const auto* input = std::get_if<Input>(&graph[graph.root_of(id)].op);
  if (input == nullptr || input->bounds.empty()) return std::nullopt;
  return Bounds{input->bounds[0], input->bounds[1]};
}

double largest_magnitude(const Graph& graph, NodeId constant) {
  const Node& root = graph[graph.root_of(constant)];
  if (root.is(Fn::cast) && is_floating(graph.operand(root, 0).dtype)) return largest_magnitude(graph, root.operands[0]);
  const std::optional<Bounds> bounds = bounds_of(graph, constant);
  return bounds && bounds->all_finite ? bounds->magnitude() : std::numeric_limits<double>::infinity();
}

}  // namespace rabbet::detail
