#include "graphs/sample.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "api/backends.h"
#include "api/trace.h"
#include "core/buffer.h"
#include "passes/passes.h"
#include "support/tracing.h"

namespace rabbet::test::graphs {
namespace {

Tensor recorded(const Node& node, const Tensors& operands) {
  if (node.is<Literal>()) return Access::tensor({.dtype = node.dtype, .number = node.as<Literal>().word});
  if (node.is<Constant>()) return constant_of(node);
  if (node.is(Fn::copy) && !node.strides.empty()) return Trace::current()->record_copy(operands[0], node.strides);
  return Trace::current()->record(node.op, operands);
}

template <class T>
std::string spelled(const T& field) {
  if constexpr (requires { field.fields(); }) {
    return std::apply([](const auto&... parts) { return cat(cat(spelled(parts), ' ')...); }, field.fields());
  } else if constexpr (std::is_enum_v<T> && !std::is_same_v<T, DType>) {
    return cat('#', static_cast<int>(field));
  } else if constexpr (std::is_same_v<T, std::vector<double>>) {
    return join(field, ", ");
  } else {
    return cat(field);
  }
}

std::string values_of(const Tensor& tensor) {
  constexpr int64_t most = 24;
  std::vector<double> values = tensor.to_vector<double>();
  values.resize(std::min(most, tensor.size()));
  return cat("strides ", tensor.strides(), " aligned ", impl_of(tensor).alignment(), " {", join(values, ", "),
             tensor.size() > most ? ", ...}" : "}");
}

std::string details_of(const Sample& sample, NodeId id) {
  const Graph& graph = sample.graph;
  const Node& node = graph[id];
  if (node.is<Input>()) return values_of(sample.arguments[std::ranges::find(graph.inputs, id) - graph.inputs.begin()]);
  if (node.is<Constant>()) return values_of(constant_of(node));
  if (node.is<Literal>()) return cat(graph.literal_value(id).value_or(0));
  if (node.is<Elementwise>()) return node.strides.empty() ? "" : cat("strides ", node.strides);
  return std::visit([](const auto& op) { return spelled(op); }, node.op);
}

}  // namespace

Sample sample_of(const Function::Body& body, const Tensors& arguments, Precision precision) {
  return {.graph = inline_composites(traced(body, arguments, cpu_device()), {.decompose = decompose}, {}),
          .arguments = arguments,
          .precision = precision};
}

Function::Body body_of(const Sample& sample) {
  return [&sample](const Tensors& arguments) {
    Tensors values;
    auto argument = arguments.begin();
    for (const Node& node : sample.graph.nodes) {
      Tensors operands;
      for (const NodeId id : node.operands) operands.push_back(values[id]);
      values.push_back(node.is<Input>() ? *argument++ : recorded(node, operands));
    }
    if (sample.graph.trains()) Trace::current()->begin_backward(0);
    // A result may be an argument or a view of one, and must not follow a write to it.
    Tensors results;
    for (const NodeId id : sample.graph.outputs) {
      const Tensor& value = values[id];
      results.push_back(Trace::current()->record(Reshape{value.shape()}, {&value, 1}));
      impl_of(results.back()).base = nullptr;
    }
    for (const auto& [target, output] : sample.writes) arguments[target].copy_from(std::exchange(results[output], {}));
    std::erase_if(results, [](const Tensor& result) { return !result.defined(); });
    return results;
  };
}

Tensor constant_of(const Node& node) {
  const auto& constant = node.as<Constant>();
  Buffer& buffer = *constant.buffer;
  return Access::tensor(
      {node.dtype, node.shape, node.strides, &buffer.device(), constant.buffer, buffer.data() + constant.byte_offset});
}

Tensor copy_in_place(const Tensor& tensor, Device device) {
  TensorImpl view = impl_of(tensor);
  const auto width = static_cast<int64_t>(size_of(view.dtype));
  const int64_t offset = view.data - view.buffer->data();
  const int64_t bytes = tensor.size() == 0 ? 0 : offset + extent_of(view.shape, view.strides).end * width;
  const Tensor whole =
      from_bytes({view.buffer->data(), static_cast<size_t>(bytes)}, {bytes / width}, view.dtype, device);
  view.device = impl_of(whole).device;
  view.buffer = impl_of(whole).buffer;
  view.data = impl_of(whole).data + (bytes == 0 ? 0 : offset);
  return Access::tensor(std::move(view));
}

std::string describe(const Sample& sample) {
  constexpr std::array precisions{"f32", "tf32", "f16", "bf16"};
  std::string text = cat("seed ", sample.seed, ", precision ", precisions.at(static_cast<size_t>(sample.precision)));
  for (NodeId id = 0; id < sample.graph.size(); ++id) {
    const Node& node = sample.graph[id];
    text += cat("\n  %", id, ' ', node.spec(), " = ", name_of(node.op), node.operands.empty() ? "" : " %",
                join(node.operands, " %"), ' ', details_of(sample, id));
  }
  text += cat("\n  outputs %", join(sample.graph.outputs, " %"));
  for (const auto& [target, output] : sample.writes)
    text += cat("\n  output ", output, " is written to argument ", target);
  return text;
}

}  // namespace rabbet::test::graphs
