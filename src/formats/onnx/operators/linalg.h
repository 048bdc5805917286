#pragma once

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {

inline Tensor scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }
/// From the inputs and attributes of a Gemm.
Tensor gemm(Call& call);

}  // namespace rabbet::detail::onnx
