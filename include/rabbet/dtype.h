#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

namespace rabbet {

enum class DType : std::uint8_t { boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, f8e4m3, f8e5m2 };

/// Bytes in one element.
std::size_t size_of(DType dtype);
bool is_floating(DType dtype);
/// Signed or unsigned; bool is neither.
bool is_integer(DType dtype);
/// "bool", "i8", ... "f8e5m2".
std::string to_string(DType dtype);
/// The type of an operation on both, by NumPy's rules. f16 with bf16 gives f32, and an 8-bit float with
/// any other number counts as f16.
DType promote(DType a, DType b);

/// IEEE binary16, for storage. Conversion rounds to nearest, ties to even.
struct Half {
  Half() = default;
  explicit Half(double value);
  explicit operator float() const;
  std::uint16_t bits = 0;
};

/// bfloat16, for storage. Conversion rounds to nearest, ties to even.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(double value);
  explicit operator float() const;
  std::uint16_t bits = 0;
};

/// FP8 with 3 bits of mantissa, ONNX's E4M3FN. It has no infinity, so conversion saturates at 448.
struct Float8E4M3 {
  Float8E4M3() = default;
  explicit Float8E4M3(double value);
  explicit operator float() const;
  std::uint8_t bits = 0;
};

/// FP8 with 2 bits of mantissa. Past 57,344 it overflows to infinity.
struct Float8E5M2 {
  Float8E5M2() = default;
  explicit Float8E5M2(double value);
  explicit operator float() const;
  std::uint8_t bits = 0;
};

/// A C++ type that a tensor can hold.
template <class T>
concept Element = (std::is_arithmetic_v<T> && sizeof(T) <= 8) || std::same_as<T, Half> || std::same_as<T, BFloat16> ||
                  std::same_as<T, Float8E4M3> || std::same_as<T, Float8E5M2>;

template <Element T>
constexpr DType dtype_of() {
  if constexpr (std::same_as<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::same_as<T, Half>) {
    return DType::f16;
  } else if constexpr (std::same_as<T, BFloat16>) {
    return DType::bf16;
  } else if constexpr (std::is_class_v<T>) {
    return std::same_as<T, Float8E4M3> ? DType::f8e4m3 : DType::f8e5m2;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::f32 : DType::f64;
  } else {
    constexpr int doublings = (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4);
    return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::i8 : DType::u8) + doublings);
  }
}

/// A C++ number as an operand. As in NumPy it takes the tensor's type: an f16 tensor times 0.5 is f16.
class Scalar {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  Scalar(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      real_ = static_cast<double>(value);
    } else {
      dtype_ = std::same_as<T, bool> ? DType::boolean : std::is_signed_v<T> ? DType::i64 : DType::u64;
      whole_ = static_cast<std::int64_t>(+value);
    }
  }

  /// bool, i64, u64 or f64: the widest type of the number's kind.
  DType dtype() const { return dtype_; }

  template <class T>
    requires std::is_arithmetic_v<T>
  T as() const {
    if (dtype_ == DType::f64) return static_cast<T>(real_);
    return dtype_ == DType::u64 ? static_cast<T>(static_cast<std::uint64_t>(whole_)) : static_cast<T>(whole_);
  }

 private:
  DType dtype_ = DType::f64;
  std::int64_t whole_ = 0;
  double real_ = 0;
};

}  // namespace rabbet
