// Conversions between types and layouts.
#include <algorithm>
#include <bit>

#include "backends/cpu/loops/vector_loops.h"
#include "core/convert.h"

namespace rabbet::detail::cpu {
namespace {

/// How many elements go through a buffer on the stack at a time.
constexpr int64_t chunk = 512;

template <class From, class To>
void convert_each(const void* from, const void* /*b*/, const void* /*c*/, void* to, int64_t count) {
  using Stored = std::conditional_t<math::is_bool<From>, std::uint8_t, From>;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    static_cast<To*>(to)[i] = math::convert<To>(static_cast<From>(static_cast<const Stored*>(from)[i]));
}

template <DType from_type, DType to_type>
void convert_through_f32(const void* from, const void* /*b*/, const void* /*c*/, void* to, int64_t count) {
  std::array<float, chunk> wide;
  for (int64_t i = 0; i < count; i += chunk) {
    const int64_t part = std::min(chunk, count - i);
    conversion_loop(from_type, DType::f32)(advance(from, i * size_of(from_type)), nullptr, nullptr, wide.data(), part);
    conversion_loop(DType::f32, to_type)(wide.data(), nullptr, nullptr, advance(to, i * size_of(to_type)), part);
  }
}

}  // namespace

Loop conversion_loop(DType from, DType to) {
  if (is_narrow_float(from) && to == DType::f32) return vector_loops().widening(from);
  if (from == DType::f32 && is_narrow_float(to)) return vector_loops().narrowing(to);
  if (const Loop loop = vector_loops().integer_conversion(from, to)) return loop;
  return with_type(from, [&]<class From>(From) {
    return with_type(to, []<class To>(To) -> Loop {
      if constexpr (is_narrow_float_v<From> || is_narrow_float_v<To>) {
        return convert_through_f32<dtype_of<From>(), dtype_of<To>()>;
      } else {
        return convert_each<From, To>;
      }
    });
  });
}

RectangleCopy rectangle_copy(size_t element_bytes) { return vector_loops().copies[std::countr_zero(element_bytes)]; }

Transfer::Transfer(DType from, DType to)
    : from_bytes_(static_cast<int64_t>(size_of(from))),
      to_bytes_(static_cast<int64_t>(size_of(to))),
      read_(rectangle_copy(from_bytes_)),
      convert_(from == to ? nullptr : conversion_loop(from, to)),
      write_(rectangle_copy(to_bytes_)) {}

void Transfer::operator()(void* to, Steps to_steps, const void* from, Steps from_steps, int64_t rows,
                          int64_t columns) const {
  if (convert_ == nullptr) {
    read_(to, to_steps, from, from_steps, rows, columns);
    return;
  }
  std::array<std::uint64_t, chunk> gathered;
  std::array<std::uint64_t, chunk> converted;
  // Short rows, such as the taps of a first layer, share one conversion.
  if (rows > 1 && columns > 0 && columns <= chunk / 16) {
    for (int64_t row = 0; row < rows; row += chunk / columns) {
      const int64_t count = std::min(chunk / columns, rows - row);
      read_(gathered.data(), {columns, 1}, advance(from, row * from_steps.row * from_bytes_), from_steps, count,
            columns);
      convert_(gathered.data(), nullptr, nullptr, converted.data(), count * columns);
      write_(advance(to, row * to_steps.row * to_bytes_), to_steps, converted.data(), {columns, 1}, count, columns);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += chunk) {
      const int64_t count = std::min(chunk, columns - column);
      const void* source = advance(from, (row * from_steps.row + column * from_steps.column) * from_bytes_);
      void* target = advance(to, (row * to_steps.row + column * to_steps.column) * to_bytes_);
      if (from_steps.column != 1) {
        read_(gathered.data(), {0, 1}, source, from_steps, 1, count);
        source = gathered.data();
      }
      convert_(source, nullptr, nullptr, to_steps.column == 1 ? target : converted.data(), count);
      if (to_steps.column != 1) write_(target, to_steps, converted.data(), {0, 1}, 1, count);
    }
  }
}

}  // namespace rabbet::detail::cpu
