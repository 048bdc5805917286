#include "api/lifting.h"

#include "core/key.h"
#include "graph/host_constant.h"

namespace rabbet::detail {
namespace {

bool is_short_list(const Node& node, std::uint64_t moment) {
  constexpr int64_t longest = 1024;
  return node.is<Constant>() && node.as<Constant>().buffer_id > moment && node.size() > 0 && node.size() <= longest &&
         is_row_major(node.shape, node.strides);
}

}  // namespace

Numbers::Numbers(const Graph& graph, std::uint64_t moment) {
  Key key;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool is_number = node.is<Literal>() || is_short_list(node, moment);
    key.add(is_number, node.operands, node.label, node.dtype, node.shape);
    if (!is_number) {
      add_to_key(key, node);
    } else if (node.is<Literal>()) {
      numbers_.push_back(
          {id, node.spec(), {reinterpret_cast<const char*>(&node.as<Literal>().word), size_of(node.dtype)}});
    } else {
      numbers_.push_back({id, node.spec(), std::string(HostConstant(node).bytes())});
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
    node = {.op = Input{}, .dtype = node.dtype, .shape = number.spec.shape, .strides = row_major_strides(node.shape)};
    graph.inputs.push_back(number.node);
  }
}

/// In device memory, since a CUDA graph would freeze a number that is passed by value.
std::vector<Tensor> Numbers::arguments(DeviceImpl& device) const {
  std::vector<Tensor> tensors;
  for (const auto& [node, spec, bytes, is_lifted] : numbers_) {
    if (is_lifted)
      tensors.push_back(from_bytes(std::as_bytes(std::span(bytes)), spec.shape, spec.dtype, Access::device(device)));
  }
  return tensors;
}

}  // namespace rabbet::detail
