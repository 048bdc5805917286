#include "formats/onnx/packing.h"

#include <algorithm>

#include "api/quantization.h"
#include "formats/onnx/operators/common.h"
#include "formats/onnx/tensor_reader.h"

namespace rabbet::detail::onnx {
namespace {

bool keeps_rows(const Shape& shape, std::int64_t bits) { return !shape.empty() && shape.back() % (8 / bits) == 0; }

template <class T>
const T* attribute_of(const Node& node, std::string_view name) {
  const auto found = std::ranges::find(node.attributes, name, &Attribute::name);
  return found != node.attributes.end() ? std::get_if<T>(&found->value) : nullptr;
}

std::int64_t stated_bits(const Node& node, std::string_view name) {
  const auto* code = attribute_of<std::int64_t>(node, name);
  return code != nullptr && is_supported_type(*code) ? element_type(*code).bits : 8;
}

std::int64_t result_bits(const ModelImpl& model, const Node& node) {
  constexpr std::string_view movers[] = {"Concat", "Expand", "Flatten", "Gather", "Identity",  "Pad",      "Reshape",
                                         "Slice",  "Split",  "Squeeze", "Tile",   "Transpose", "Unsqueeze"};
  const auto of_input = [&](std::size_t i) {
    return i < node.inputs.size() && node.reads[i] != no_value ? model.sources[node.reads[i]].packing.bits : 8;
  };
  if (const PackedTensor* packed = packed_value(node)) return packed->packing.bits;
  if (node.type == "Cast") return stated_bits(node, "to");
  if (node.type == "CastLike") return of_input(1);
  if (node.type == "QuantizeLinear") return std::min(of_input(2), stated_bits(node, "output_dtype"));
  return std::ranges::count(movers, node.type) > 0 ? of_input(0) : 8;
}

/// A subgraph's ports and its node's line up at their ends.
void hand_on(ModelImpl& model, std::span<const ValueId> from, std::span<const ValueId> to) {
  for (auto a = from.rbegin(), b = to.rbegin(); a != from.rend() && b != to.rend(); ++a, ++b) {
    if (*a != no_value && *b != no_value) model.sources[*b].packing.bits = model.sources[*a].packing.bits;
  }
}

}  // namespace

std::int64_t bytes_for(std::int64_t count, std::int64_t bits) { return count == 0 ? 0 : (count - 1) / (8 / bits) + 1; }

Shape packed_shape(const Shape& shape, std::int64_t bits) {
  Shape bytes = keeps_rows(shape, bits) ? shape : Shape{product(shape)};
  bytes.back() = bytes_for(bytes.back(), bits);
  return bytes;
}

Tensor values_of(const Tensor& stored, const Packing& packing) {
  if (!packing.shape) return stored;
  const Shape& shape = *packing.shape;
  const Tensor fields = unpacked(stored, packing.bits);
  return keeps_rows(shape, packing.bits) ? fields : reshape(slice(fields, 0, 0, product(shape)), shape);
}

const PackedTensor* packed_value(const Node& node) { return attribute_of<PackedTensor>(node, "value"); }

Tensor take_packed(Call& call, std::size_t index, const Tensor& indices, std::int64_t axis) {
  const Tensor& x = call.input(index);
  const Source& source = call.source(index);
  const auto& [bits, shape] = source.packing;
  if (!source.weight.defined() || !shape || !keeps_rows(*shape, bits) || normal_axis(axis, x.rank()) == x.rank() - 1)
    return take(x, indices, axis);
  return unpacked(take(source.weight, indices, axis), bits);
}

void follow_bits(ModelImpl& model, const Graph& graph) {
  for (const Node& node : graph.nodes) {
    const std::int64_t bits = result_bits(model, node);
    for (const ValueId id : node.writes) {
      if (id != no_value) model.sources[id].packing.bits = bits;
    }
    for (const Attribute& attribute : node.attributes) {
      const auto* subgraph = subgraph_of(attribute);
      if (subgraph == nullptr) continue;
      hand_on(model, std::span(node.reads).first(node.inputs.size()), (*subgraph)->parameters);
      follow_bits(model, **subgraph);
      hand_on(model, (*subgraph)->results, node.writes);
    }
  }
}

}  // namespace rabbet::detail::onnx
