// From a DType to its C++ type, and single values of any type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "rabbet/dtype.h"

namespace rabbet::detail {

inline bool is_16bit_float(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
inline bool is_8bit_float(DType dtype) { return dtype >= DType::f8e4m3; }
/// Only stored: arithmetic on it is in f32.
inline bool is_narrow_float(DType dtype) { return is_16bit_float(dtype) || is_8bit_float(dtype); }
inline bool is_8bit_integer(DType dtype) { return dtype == DType::i8 || dtype == DType::u8; }
inline bool is_8bit_number(DType dtype) { return is_8bit_integer(dtype) || is_8bit_float(dtype); }
inline bool is_signed_integer(DType dtype) { return dtype >= DType::i8 && dtype <= DType::i64; }
/// The type that arithmetic on `dtype` is done in.
inline DType compute_type(DType dtype) { return is_narrow_float(dtype) ? DType::f32 : dtype; }
/// 0 for bool, 1 for integers, 2 for floats.
inline int kind_of(DType dtype) { return is_floating(dtype) ? 2 : static_cast<int>(is_integer(dtype)); }

template <class T>
constexpr bool is_narrow_float_v = std::is_class_v<T>;

/// Calls `f(T{})` with the element type of `dtype`.
template <class F>
decltype(auto) with_type(DType dtype, F&& f) {
  switch (dtype) {
    case DType::boolean: return f(bool{});
    case DType::i8: return f(std::int8_t{});
    case DType::i16: return f(std::int16_t{});
    case DType::i32: return f(std::int32_t{});
    case DType::i64: return f(std::int64_t{});
    case DType::u8: return f(std::uint8_t{});
    case DType::u16: return f(std::uint16_t{});
    case DType::u32: return f(std::uint32_t{});
    case DType::u64: return f(std::uint64_t{});
    case DType::f16: return f(Half{});
    case DType::bf16: return f(BFloat16{});
    case DType::f32: return f(float{});
    case DType::f8e4m3: return f(Float8E4M3{});
    case DType::f8e5m2: return f(Float8E5M2{});
    case DType::f64: break;
  }
  return f(double{});
}

/// One value of a type that its holder knows: a double if that type is a float, else its integer, sign-extended.
union Value {
  std::int64_t whole = 0;
  double real;
};

Value load_value(DType dtype, const void* from);
/// Rounds a float to `dtype`.
void store_value(DType dtype, Value value, void* to);
/// What `cast` gives.
Value convert_value(Value value, DType from, DType to);
Value to_value(Scalar scalar, DType dtype);
double to_double(Value value, DType dtype);
/// The smallest and the largest value; infinite for floats that can be.
Value lowest_value(DType dtype);
Value highest_value(DType dtype);

/// The bytes of one element, as a tensor would hold them.
struct Word {
  std::uint64_t bits = 0;

  static Word of(Value value, DType dtype) {
    Word word;
    store_value(dtype, value, &word.bits);
    return word;
  }
  Value value(DType dtype) const { return load_value(dtype, &bits); }
};

}  // namespace rabbet::detail
