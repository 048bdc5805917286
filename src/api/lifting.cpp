#include "api/lifting.h"

#include <cmath>

#include "core/key.h"
#include "graph/host_constant.h"
#include "passes/magnitude.h"
#include "passes/passes.h"

namespace rabbet::detail {
namespace {

constexpr int64_t longest_list = 1024;

/// To the end of its class: a class holds the magnitudes above one power of 16, up to the next.
double rounded_up(double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  const double exponent = std::ceil(std::log2(std::abs(value)) / 4);
  return value > 0 ? std::pow(16, exponent) : -std::pow(16, exponent - 1);
}

/// Enough for the passes to tell which values stay in the range of a 16-bit float.
std::vector<double> coarse_bounds(const Graph& graph, NodeId id) {
  const Bounds bounds = graph[id].is<Literal>() ? *bounds_of_number(graph, id) : *bounds_of(graph, id);
  if (bounds.low > bounds.high) return {0, 0};
  return {-rounded_up(-bounds.low), rounded_up(bounds.high)};
}

}  // namespace

Numbers::Numbers(const Graph& graph, std::uint64_t moment, Precision precision) {
  const bool range_matters =
      std::ranges::any_of(graph.nodes, [&](const Node& node) { return will_be_16bit(node.dtype, precision); });
  Key key;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool is_made_here = node.is<Constant>() && node.as<Constant>().buffer_id > moment && node.size() > 0;
    key.add(is_made_here, node.is<Literal>(), node.operands, node.label, node.dtype, node.shape);
    if (is_made_here && (node.size() > longest_list || !is_row_major(node.shape, node.strides))) {
      key.add(node.strides, digest(HostConstant(node).bytes()));
    } else if (is_made_here || node.is<Literal>()) {
      std::string bytes =
          is_made_here ? std::string(HostConstant(node).bytes())
                       : std::string(reinterpret_cast<const char*>(&node.as<Literal>().word), size_of(node.dtype));
      numbers_.push_back(
          {id, node.spec(), std::move(bytes), range_matters ? coarse_bounds(graph, id) : std::vector<double>()});
      key.add(numbers_.back().bounds);
    } else {
      add_to_key(key, node);
    }
  }
  structure_ = digest(key.add(graph.outputs).view());
}

bool Numbers::lift_as(const Numbers& earlier) {
  bool is_enough = true;
  for (size_t i = 0; i < numbers_.size(); ++i) {
    const Number& before = earlier.numbers_[i];
    numbers_[i].is_lifted = before.is_lifted || numbers_[i].bytes != before.bytes;
    is_enough &= numbers_[i].is_lifted == before.is_lifted;
  }
  return is_enough;
}

void Numbers::lift(Graph& graph) const {
  for (const Number& number : numbers_) {
    if (!number.is_lifted) continue;
    Node& node = graph[number.node];
    node = {.op = Input{.bounds = number.bounds},
            .dtype = node.dtype,
            .shape = number.spec.shape,
            .strides = row_major_strides(node.shape)};
    graph.inputs.push_back(number.node);
  }
}

/// In device memory, since a CUDA graph would freeze a number that is passed by value.
std::vector<Tensor> Numbers::arguments(DeviceImpl& device) const {
  std::vector<Tensor> tensors;
  for (const auto& [node, spec, bytes, bounds, is_lifted] : numbers_) {
    if (is_lifted)
      tensors.push_back(from_bytes(std::as_bytes(std::span(bytes)), spec.shape, spec.dtype, Access::device(device)));
  }
  return tensors;
}

}  // namespace rabbet::detail
