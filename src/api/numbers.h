// C++ numbers that must fit a tensor's type.
#pragma once

#include <string_view>

#include "api/tensor_impl.h"

namespace rabbet::detail {

/// Whether an integer type has this integer among its values.
inline bool holds(DType dtype, Scalar integer) {
  const Value value = to_value(integer, dtype);
  return value.whole == integer.as<int64_t>() && (to_double(value, dtype) < 0) == (integer.as<double>() < 0);
}

/// A number to fill elements with. As in arithmetic, an integer that would wrap around is an error.
inline Tensor fill_value(std::string_view operation, Scalar value, DType dtype) {
  if (is_integer(dtype) && is_integer(value.dtype()) && !holds(dtype, value))
    fail(operation, ": ", value.as<double>(), " is out of range for ", dtype);
  return number_tensor(value, dtype);
}

}  // namespace rabbet::detail
