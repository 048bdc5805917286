#pragma once

#include "formats/onnx/call.h"

namespace rabbet::detail::onnx {

/// `take` from a node's first input. If that is a quantised weight, only what is taken is unpacked and dequantised.
Tensor take_from_table(Call& call, const Tensor& indices, std::int64_t axis);

}  // namespace rabbet::detail::onnx
