// What the quantised operators share. A code stands for (code - zero point) * scale.
#pragma once

#include "api/quantization.h"
#include "formats/onnx/operators/common.h"
#include "formats/onnx/tensor_reader.h"

namespace rabbet::detail::onnx {

inline bool is_byte_integer(DType dtype) { return is_integer(dtype) && size_of(dtype) == 1; }
inline bool is_byte_float(DType dtype) { return is_floating(dtype) && size_of(dtype) == 1; }

struct Codes {
  Tensor values;
  Tensor scale;  ///< Undefined for the operators whose results are sums.
  Tensor zero;   ///< Undefined for 0.

  /// With `lay` applied to the scale and the zero point, which also gets the name of each.
  template <class Lay>
  Codes laid_out(Lay lay) const {
    return {values, scale.defined() ? lay(scale, "scale") : scale, zero.defined() ? lay(zero, "zero point") : zero};
  }
  Tensor real() const { return dequantized(values, scale, zero); }
  Tensor whole() const { return centred(values, zero); }
};

/// Checks the types of 8-bit integer codes and their parameters. `role` names them in errors.
Codes byte_codes(const Tensor& values, const Tensor& scale, const Tensor& zero, std::string_view role);
/// The same for the three inputs from `first` on.
Codes byte_codes(Call& call, std::size_t first, std::string_view role);
/// As DynamicQuantizeLinear gives them.
Codes dynamic_codes(const Tensor& x);

/// Checks that the zero point, if there is one, has the type of the codes.
void check_zero_type(const Tensor& values, const Tensor& zero);
Tensor with_floats(const Tensor& x, std::string_view role);
bool is_single(const Tensor& parameter);
/// A parameter that must be one number, with no axes.
Tensor single(const Tensor& parameter, std::string_view role);
/// A parameter that serves all of x, or each position of an axis, made to broadcast against x.
Tensor per_axis(const Tensor& parameter, const Tensor& x, std::int64_t axis, std::string_view role);
/// x's shape with an element for each block of an axis.
Sizes blocks_of(const Tensor& x, std::int64_t axis, std::int64_t block);

ElementType type_of(Call& call, std::size_t index);
/// To the range of an integer that is smaller than a byte.
Tensor clipped(const Tensor& x, ElementType type);
/// ONNX's Cast. `saturates` bears only on the 8-bit floats.
Tensor converted(const Tensor& x, ElementType type, bool saturates);

}  // namespace rabbet::detail::onnx
