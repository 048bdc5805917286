#include "core/dtypes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/float8.h"

namespace rabbet {
namespace {

/// Rounds to a 16-bit float in one step: going through f32 would round twice.
std::uint16_t encode_16bit(double value, int mantissa_bits) {
  const int exponent_bits = 15 - mantissa_bits;
  const int min_exponent = 2 - (1 << (exponent_bits - 1));
  const int infinity = ((1 << exponent_bits) - 1) << mantissa_bits;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  int bits = infinity;
  if (std::isnan(value)) {
    bits |= 1 << (mantissa_bits - 1);
  } else if (std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value), min_exponent);
    const auto mantissa = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), mantissa_bits - exponent)));
    bits = std::min(((exponent - min_exponent) << mantissa_bits) + mantissa, infinity);  // the leading 1 carries
  }
  return static_cast<std::uint16_t>(sign | bits);
}

/// The smallest float that NumPy pairs with a bool or an integer.
DType float_that_holds(DType dtype) {
  return size_of(dtype) == 1 ? DType::f16 : size_of(dtype) == 2 ? DType::f32 : DType::f64;
}

}  // namespace

Half::Half(double value) : bits(encode_16bit(value, 10)) {}

Half::operator float() const {
  const std::uint32_t magnitude = (bits & 0x7fffU) << 13;
  const float value = (bits & 0x7c00) == 0x7c00 ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -value : value;
}

BFloat16::BFloat16(double value) : bits(encode_16bit(value, 7)) {}
BFloat16::operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

Float8E4M3::Float8E4M3(double value) : bits(detail::math::E4M3::encode(static_cast<float>(value))) {}
Float8E4M3::operator float() const { return detail::math::E4M3::decode(bits); }
Float8E5M2::Float8E5M2(double value) : bits(detail::math::E5M2::encode(static_cast<float>(value))) {}
Float8E5M2::operator float() const { return detail::math::E5M2::decode(bits); }

std::size_t size_of(DType dtype) {
  return detail::with_type(dtype, [](auto element) { return sizeof element; });
}

bool is_floating(DType dtype) { return dtype >= DType::f16; }
bool is_integer(DType dtype) { return dtype >= DType::i8 && dtype <= DType::u64; }

std::string to_string(DType dtype) {
  constexpr std::array names{"bool", "i8",  "i16",  "i32", "i64", "u8",     "u16",   "u32",
                             "u64",  "f16", "bf16", "f32", "f64", "f8e4m3", "f8e5m2"};
  return names.at(static_cast<std::size_t>(dtype));
}

DType promote(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == b || a == DType::boolean) return b;
  if (detail::is_8bit_float(b)) return promote(a, DType::f16);
  if (is_floating(a)) return b == DType::bf16 ? DType::f32 : b;
  if (is_floating(b)) return size_of(b) >= size_of(float_that_holds(a)) ? b : float_that_holds(a);
  if (detail::is_signed_integer(a) == detail::is_signed_integer(b)) return b;
  if (size_of(a) > size_of(b)) return a;
  return b == DType::u8 ? DType::i16 : b == DType::u16 ? DType::i32 : b == DType::u32 ? DType::i64 : DType::f64;
}

namespace detail {
namespace {

template <class T>
Value value_of(T element) {
  if constexpr (std::is_integral_v<T>) {
    return {.whole = static_cast<std::int64_t>(+element)};
  } else if constexpr (is_narrow_float_v<T>) {
    return {.real = static_cast<float>(element)};
  } else {
    return {.real = element};
  }
}

template <class T>
T element_of(Value value, DType from) {
  if constexpr (is_narrow_float_v<T>) {
    return T(to_double(value, from));
  } else {
    if (is_floating(from)) return math::convert<T>(value.real);
    return from == DType::u64 ? static_cast<T>(static_cast<std::uint64_t>(value.whole)) : static_cast<T>(value.whole);
  }
}

}  // namespace

Value load_value(DType dtype, const void* from) {
  if (dtype == DType::boolean) return value_of(*static_cast<const std::uint8_t*>(from) != 0);
  return with_type(dtype, [&](auto element) {
    std::memcpy(&element, from, sizeof element);
    return value_of(element);
  });
}

void store_value(DType dtype, Value value, void* to) {
  with_type(dtype, [&]<class T>(T element) {
    element = element_of<T>(value, dtype);
    std::memcpy(to, &element, sizeof element);
  });
}

Value convert_value(Value value, DType from, DType to) {
  return with_type(to, [&]<class T>(T) { return value_of(element_of<T>(value, from)); });
}

Value to_value(Scalar scalar, DType dtype) {
  const Value value =
      scalar.dtype() == DType::f64 ? value_of(scalar.as<double>()) : value_of(scalar.as<std::int64_t>());
  return convert_value(value, scalar.dtype(), dtype);
}

double to_double(Value value, DType dtype) {
  if (is_floating(dtype)) return value.real;
  return dtype == DType::u64 ? static_cast<double>(static_cast<std::uint64_t>(value.whole))
                             : static_cast<double>(value.whole);
}

Value lowest_value(DType dtype) {
  return dtype == DType::boolean ? Value{} : to_value(-std::numeric_limits<double>::infinity(), dtype);
}

Value highest_value(DType dtype) { return to_value(std::numeric_limits<double>::infinity(), dtype); }

}  // namespace detail
}  // namespace rabbet
