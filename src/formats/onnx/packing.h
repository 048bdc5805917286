// Integers smaller than a byte. A file's tensors stay packed, and every other value takes an i8 or a u8.
#pragma once

#include "formats/onnx/call.h"

namespace rabbet::detail::onnx {

std::int64_t bytes_for(std::int64_t count, std::int64_t bits);
/// Of the bytes that hold values of this shape. They keep its rows if each starts a byte, and are else one list.
Shape packed_shape(const Shape& shape, std::int64_t bits);
/// A file's tensor with an element for each value.
Tensor values_of(const Tensor& stored, const Packing& packing);
/// The attribute `value`, or null unless that is packed.
const PackedTensor* packed_value(const Node& node);
/// `take` from an input. Of a packed weight, only what is taken is unpacked.
Tensor take_packed(Call& call, std::size_t index, const Tensor& indices, std::int64_t axis);

/// Notes the bits of what the nodes compute in the model's sources, since a tensor's dtype does not tell them.
void follow_bits(ModelImpl& model, const Graph& graph);

}  // namespace rabbet::detail::onnx
