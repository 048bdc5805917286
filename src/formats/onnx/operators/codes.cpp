#include "formats/onnx/operators/codes.h"

namespace rabbet::detail::onnx {

Codes byte_codes(const Tensor& values, const Tensor& scale, const Tensor& zero, std::string_view role) {
  if (!is_byte_integer(values.dtype())) fail("its {} must hold i8 or u8, but is {}", role, to_string(values.spec()));
  within(fmt::format("its {}", role), [&] {
    check_zero_type(values, zero);
    if (scale.defined()) with_floats(scale, "scale");
  });
  return {values, scale, zero};
}

Codes byte_codes(Call& call, std::size_t first, std::string_view role) {
  return byte_codes(call.input(first), call.input(first + 1), call.optional_input(first + 2), role);
}

Codes dynamic_codes(const Tensor& x) {
  const bool is_empty = product_of(followed_shape(with_floats(x, "input"))) == 0;
  const Tensor seen = is_empty ? zeros({}, x.dtype()) : x;
  const Tensor low = minimum(to_compute(min(seen)), 0);
  const Tensor range = maximum(to_compute(max(seen)), 0) - low;
  const Tensor scale = where(range == 0, 1, range / 255);
  const Tensor zero = cast(round(-low / scale), DType::u8);
  return {quantized(x, scale, zero), scale, zero};
}

void check_zero_type(const Tensor& values, const Tensor& zero) {
  if (zero.defined() && zero.dtype() != values.dtype())
    fail("its zero point is {}, but its codes are {}", to_string(zero.dtype()), to_string(values.dtype()));
}

Tensor with_floats(const Tensor& x, std::string_view role) {
  if (!is_floating(x.dtype())) fail("its {} must hold floats, but is {}", role, to_string(x.spec()));
  return x;
}

bool is_single(const Tensor& parameter) { return product_of(followed_shape(parameter)) == 1; }

Tensor single(const Tensor& parameter, std::string_view role) {
  if (!is_single(parameter)) fail("its {} {} should be one number", role, to_string(parameter.shape()));
  return reshape(parameter, {});
}

Tensor per_axis(const Tensor& parameter, const Tensor& x, std::int64_t axis, std::string_view role) {
  if (is_single(parameter)) return reshape(parameter, {});
  axis = normal_axis(axis, x.rank());
  if (followed_shape(parameter) != Sizes{followed_dim(x, axis)}) {
    fail("its {} {} should be one number, or a list of {} for axis {} of {}", role, to_string(parameter.shape()),
         x.dim(axis), axis, to_string(x.shape()));
  }
  return along(parameter, axis, x.rank());
}

Sizes blocks_of(const Tensor& x, std::int64_t axis, std::int64_t block) {
  Sizes shape = followed_shape(x);
  Size& size = shape[normal_axis(axis, x.rank())];
  if (size != 0) size = (size - 1) / positive(block, "block_size") + 1;
  return shape;
}

ElementType type_of(Call& call, std::size_t index) {
  return {call.input(index).dtype(), call.source(index).packing.bits};
}

Tensor clipped(const Tensor& x, ElementType type) {
  const std::int64_t lowest = type.dtype == DType::i8 ? -(1 << (type.bits - 1)) : 0;
  return clip(x, lowest, lowest + (1 << type.bits) - 1);
}

Tensor converted(const Tensor& x, ElementType type, bool saturates) {
  if (type.bits < 8 && !is_floating(x.dtype())) return cast(x, type.dtype) << (8 - type.bits) >> (8 - type.bits);
  if (type.bits < 8) {
    // ONNX leaves a float that is out of range undefined. Its reference implementation gives 0.
    const Tensor whole = round(x);
    return cast(where(clipped(whole, type) == whole, whole, 0), type.dtype);
  }
  // Rabbet's own cast saturates to E4M3, and overflows to E5M2. From halfway past 448, E4M3 would round to NaN.
  if (type.dtype == DType::f8e5m2 && saturates) return cast(clip(cast(x, DType::f32), -57344, 57344), type.dtype);
  if (type.dtype != DType::f8e4m3 || saturates) return cast(x, type.dtype);
  const Tensor wide = cast(x, DType::f32);
  return cast(where(abs(wide) > 464, std::numeric_limits<double>::quiet_NaN(), wide), type.dtype);
}

}  // namespace rabbet::detail::onnx
