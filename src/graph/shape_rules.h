#pragma once

#include <span>
#include <vector>

#include "graph/ops.h"

namespace rabbet::detail {

/// The result of an operation, or the error that the user sees. Not for sources and Pick.
TensorSpec result_spec(const Op& op, std::span<const TensorSpec> operands);

/// For the operations that have several.
std::vector<TensorSpec> result_specs(const Op& op, std::span<const TensorSpec> operands);

/// The error for an index of type `dtype` that a gather or a scatter found outside its axis.
[[noreturn]] void refuse_index(std::string_view operation, int64_t index, DType dtype, int64_t size);

}  // namespace rabbet::detail
