#include "backends/cpu/loops/vector_loops.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/loops/vector_loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "backends/cpu/loops/float_math.h"

HWY_BEFORE_NAMESPACE();
namespace rabbet::detail::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using namespace math;

constexpr hn::ScalableTag<float> floats;
constexpr auto lanes = static_cast<int64_t>(hn::MaxLanes(floats));

// The table's rows once more, here where `exp` and its kin mean those of float_math.h.
#define RABBET_OP(name, operands, types, kind, expression)                                        \
  struct name##_row : name##_op {                                                                 \
    template <class T>                                                                            \
    RABBET_INLINE static result::kind<T> apply(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) { \
      return static_cast<result::kind<T>>(expression);                                            \
    }                                                                                             \
  };
#include "graph/elementwise.def"
#undef RABBET_OP

/// Its bounds are never NaN, which leaves the processor's own maximum and minimum.
template <>
RABBET_INLINE float round_within_row::apply(float a, float b, float c) {
  return small_rint(std::min(std::max(a, b), c));
}

template <class Row, class T = float>
void apply_row(const void* first, const void* second, const void* third, void* to, int64_t count) {
  if constexpr (Row::template takes<T>) {
    const auto* a = static_cast<const T*>(first);
    const auto* b = static_cast<const T*>(Row::operands > 1 ? second : first);
    const auto* c = static_cast<const T*>(Row::operands > 2 ? third : first);
    auto* results = static_cast<decltype(Row::apply(*a, *b, *c))*>(to);
    // Several vectors at once hide the latency of a long formula.
#pragma omp simd simdlen(32)
    for (int64_t i = 0; i < count; ++i) results[i] = Row::apply(a[i], b[i], c[i]);
  }
}

Loop elementwise(Fn fn) {
  static constexpr std::array<Loop, 256> table{
#define RABBET_OP(name, ...) &apply_row<name##_row>,
#include "graph/elementwise.def"
#undef RABBET_OP
  };
  return table[static_cast<size_t>(fn)];
}

Loop i32_arithmetic(Fn fn) {
  switch (fn) {
    case Fn::add: return apply_row<add_op, std::int32_t>;
    case Fn::subtract: return apply_row<subtract_op, std::int32_t>;
    case Fn::multiply: return apply_row<multiply_op, std::int32_t>;
    case Fn::fma: return apply_row<fma_op, std::int32_t>;
    default: return nullptr;
  }
}

template <class From, class To, auto function>
void convert_each(const void* from, const void* /*b*/, const void* /*c*/, void* to, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = function(static_cast<const From*>(from)[i]);
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
/// By the processor's own instructions. Where Highway emulates those, it leaves out infinity and NaN.
void from_f16(const void* from, const void* /*b*/, const void* /*c*/, void* to, int64_t count) {
  constexpr hn::Rebind<hwy::float16_t, decltype(floats)> halves;
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto stored = hn::LoadU(halves, static_cast<const hwy::float16_t*>(from) + i);
    hn::StoreU(hn::PromoteTo(floats, stored), floats, static_cast<float*>(to) + i);
  }
  for (; i < count; ++i) static_cast<float*>(to)[i] = f16_to_f32(static_cast<const std::uint16_t*>(from)[i]);
}

void to_f16(const void* from, const void* /*b*/, const void* /*c*/, void* to, int64_t count) {
  constexpr hn::Rebind<hwy::float16_t, decltype(floats)> halves;
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto wide = hn::LoadU(floats, static_cast<const float*>(from) + i);
    hn::StoreU(hn::DemoteTo(halves, wide), halves, static_cast<hwy::float16_t*>(to) + i);
  }
  for (; i < count; ++i) static_cast<std::uint16_t*>(to)[i] = round_to_f16(static_cast<const float*>(from)[i]);
}
#else
constexpr Loop from_f16 = convert_each<std::uint16_t, float, f16_to_f32>;
constexpr Loop to_f16 = convert_each<float, std::uint16_t, round_to_f16>;
#endif

Loop widening(DType from) {
  if (from == DType::f8e4m3) return convert_each<std::uint8_t, float, E4M3::decode>;
  if (from == DType::f8e5m2) return convert_each<std::uint8_t, float, E5M2::decode>;
  return from == DType::f16 ? from_f16 : convert_each<std::uint16_t, float, bf16_to_f32>;
}

Loop narrowing(DType to) {
  if (to == DType::f8e4m3) return convert_each<float, std::uint8_t, E4M3::encode>;
  if (to == DType::f8e5m2) return convert_each<float, std::uint8_t, E5M2::encode>;
  return to == DType::f16 ? to_f16 : convert_each<float, std::uint16_t, round_to_bf16>;
}

/// Compilers vectorise these two poorly.
template <class Byte, class To>
void from_bytes(const void* from, const void* /*b*/, const void* /*c*/, void* to, int64_t count) {
  constexpr hn::ScalableTag<To> wide;
  constexpr auto step = static_cast<int64_t>(hn::MaxLanes(wide));
  const auto* bytes = static_cast<const Byte*>(from);
  auto* results = static_cast<To*>(to);
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + step <= count; i += step) {
    const auto whole =
        hn::PromoteTo(hn::RebindToSigned<decltype(wide)>(), hn::LoadU(hn::Rebind<Byte, decltype(wide)>(), bytes + i));
    if constexpr (is_float<To>) {
      hn::StoreU(hn::ConvertTo(wide, whole), wide, results + i);
    } else {
      hn::StoreU(whole, wide, results + i);
    }
  }
  for (; i < count; ++i) results[i] = convert<To>(bytes[i]);
}

template <class Byte>
void to_bytes(const void* from, const void* /*b*/, const void* /*c*/, void* to, int64_t count) {
  constexpr hn::Rebind<Byte, decltype(floats)> narrow;
  const auto* values = static_cast<const float*>(from);
  auto* results = static_cast<Byte*>(to);
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + lanes <= count; i += lanes) {
    auto value = hn::LoadU(floats, values + i);
    value = hn::IfThenElseZero(hn::Eq(value, value), value);
    // Highway 1.0 does not saturate every large word on its way to u8.
    value = hn::Min(value, hn::Set(floats, highest_integer<Byte>));
    const auto whole = hn::ConvertTo(hn::RebindToSigned<decltype(floats)>(), value);
    hn::StoreU(hn::DemoteTo(narrow, whole), narrow, results + i);
  }
  for (; i < count; ++i) results[i] = convert<Byte>(values[i]);
}

template <class Byte>
Loop widening_of(DType to) {
  switch (to) {
    case DType::i16: return from_bytes<Byte, std::int16_t>;
    case DType::i32: return from_bytes<Byte, std::int32_t>;
    case DType::f32: return from_bytes<Byte, float>;
    default: return nullptr;
  }
}

Loop integer_conversion(DType from, DType to) {
  if (from == DType::i8) return widening_of<std::int8_t>(to);
  if (from == DType::u8) return widening_of<std::uint8_t>(to);
  if (from == DType::i32 && to == DType::f32) return convert_each<std::int32_t, float, convert<float, std::int32_t>>;
  if (from == DType::f32 && to == DType::i8) return to_bytes<std::int8_t>;
  return from == DType::f32 && to == DType::u8 ? to_bytes<std::uint8_t> : nullptr;
}

/// Short runs, such as a pixel's channels, are not worth a call. The two ranges are equal or apart.
HWY_INLINE void copy_bytes(void* to, const void* from, int64_t count) {
  constexpr int64_t piece = 16;
  if (count < piece || count > 16 * piece || to == from) {
    std::memmove(to, from, count);
    return;
  }
  constexpr hn::CappedTag<std::uint8_t, piece> bytes;
  constexpr auto step = static_cast<int64_t>(hn::MaxLanes(bytes));
  auto* target = static_cast<std::uint8_t*>(to);
  const auto* source = static_cast<const std::uint8_t*>(from);
  for (int64_t i = 0; i < count - step; i += step) hn::StoreU(hn::LoadU(bytes, source + i), bytes, target + i);
  hn::StoreU(hn::LoadU(bytes, source + count - step), bytes, target + count - step);
}

HWY_INLINE void transpose_4x4(std::uint32_t* to, int64_t to_pitch, const std::uint32_t* from, int64_t from_pitch) {
#if HWY_TARGET == HWY_SCALAR
  for (int64_t i = 0; i < 16; ++i) to[i / 4 * to_pitch + i % 4] = from[i % 4 * from_pitch + i / 4];
#else
  constexpr hn::Full128<std::uint32_t> words;
  const auto a = hn::LoadU(words, from);
  const auto b = hn::LoadU(words, from + from_pitch);
  const auto c = hn::LoadU(words, from + 2 * from_pitch);
  const auto d = hn::LoadU(words, from + 3 * from_pitch);
  const auto low_ac = hn::InterleaveLower(words, a, c);
  const auto low_bd = hn::InterleaveLower(words, b, d);
  const auto high_ac = hn::InterleaveUpper(words, a, c);
  const auto high_bd = hn::InterleaveUpper(words, b, d);
  hn::StoreU(hn::InterleaveLower(words, low_ac, low_bd), words, to);
  hn::StoreU(hn::InterleaveUpper(words, low_ac, low_bd), words, to + to_pitch);
  hn::StoreU(hn::InterleaveLower(words, high_ac, high_bd), words, to + 2 * to_pitch);
  hn::StoreU(hn::InterleaveUpper(words, high_ac, high_bd), words, to + 3 * to_pitch);
#endif
}

/// Fills dense rows from dense columns. It walks along the side whose lines lie further apart.
void transpose_words(std::uint32_t* to, int64_t to_pitch, const std::uint32_t* from, int64_t from_pitch, int64_t rows,
                     int64_t columns) {
  const bool along_rows = std::abs(to_pitch) > std::abs(from_pitch);
  for (int64_t outer = 0; outer < (along_rows ? rows : columns); outer += 4) {
    for (int64_t inner = 0; inner < (along_rows ? columns : rows); inner += 4) {
      const int64_t row = along_rows ? outer : inner;
      const int64_t column = along_rows ? inner : outer;
      transpose_4x4(to + row * to_pitch + column, to_pitch, from + column * from_pitch + row, from_pitch);
    }
  }
}

template <class Bits>
void copy_rectangle(void* target, Steps to_steps, const void* source, Steps from_steps, int64_t rows, int64_t columns) {
  using T [[gnu::may_alias]] = Bits;
  constexpr int64_t short_run = 8;
  const bool rows_are_closer =
      std::abs(to_steps.row) + std::abs(from_steps.row) < std::abs(to_steps.column) + std::abs(from_steps.column);
  if (columns < short_run ? rows > columns : rows >= short_run && rows_are_closer && from_steps.column != 0) {
    std::swap(rows, columns);
    std::swap(to_steps.row, to_steps.column);
    std::swap(from_steps.row, from_steps.column);
  }
  for (int64_t row = 0; row < rows; ++row) {
    T* to = static_cast<T*>(target) + row * to_steps.row;
    const T* from = static_cast<const T*>(source) + row * from_steps.row;
    if (to_steps.column == 1 && from_steps.column == 1) {
      copy_bytes(to, from, columns * sizeof(T));
    } else if (to_steps.column == 1 && from_steps.column == 0) {
      const Bits value = *from;
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) to[i] = value;
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i) to[i * to_steps.column] = from[i * from_steps.column];
    }
  }
}

void copy_words(void* target, Steps to_steps, const void* source, Steps from_steps, int64_t rows, int64_t columns) {
  if (to_steps.row == 1 && to_steps.column != 1) {
    std::swap(rows, columns);
    std::swap(to_steps.row, to_steps.column);
    std::swap(from_steps.row, from_steps.column);
  }
  const auto rest = copy_rectangle<std::uint32_t>;
  if (rows < 4 || columns < 4 || to_steps.column != 1 || from_steps.row != 1 || std::abs(from_steps.column) <= 1) {
    rest(target, to_steps, source, from_steps, rows, columns);
    return;
  }
  auto* to = static_cast<std::uint32_t*>(target);
  const auto* from = static_cast<const std::uint32_t*>(source);
  const int64_t tall = rows / 4 * 4;
  const int64_t wide = columns / 4 * 4;
  transpose_words(to, to_steps.row, from, from_steps.column, tall, wide);
  if (wide < columns) rest(to + wide, to_steps, from + wide * from_steps.column, from_steps, tall, columns - wide);
  if (tall < rows) rest(to + tall * to_steps.row, to_steps, from + tall, from_steps, rows - tall, columns);
}

void add_to_totals(double* totals, const float* values, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) totals[i] += values[i];
}

float sum_of(const float* values, int64_t count) {
  int64_t i = 0;
  float sum = 0;
  if (count >= lanes) {
    auto a = hn::Zero(floats), b = a, c = a, d = a;
    for (; i + 4 * lanes <= count; i += 4 * lanes) {
      a += hn::LoadU(floats, values + i);
      b += hn::LoadU(floats, values + i + lanes);
      c += hn::LoadU(floats, values + i + 2 * lanes);
      d += hn::LoadU(floats, values + i + 3 * lanes);
    }
    for (; i + lanes <= count; i += lanes) a += hn::LoadU(floats, values + i);
    sum = hn::GetLane(hn::SumOfLanes(floats, (a + b) + (c + d)));
  }
  for (; i < count; ++i) sum += values[i];
  return sum;
}

template <bool largest>
float extreme_of(const float* values, int64_t count) {
  if (count < lanes) {
    float best = values[0];
    for (int64_t i = 1; i < count; ++i) best = largest ? greater(best, values[i]) : lesser(best, values[i]);
    return best;
  }
  // The processor's own minimum and maximum drop NaN, so it is looked for on the side.
  auto best = hn::LoadU(floats, values + count - lanes);
  auto ordered = hn::Eq(best, best);
  for (int64_t i = 0; i + lanes <= count; i += lanes) {
    const auto next = hn::LoadU(floats, values + i);
    best = largest ? hn::Max(best, next) : hn::Min(best, next);
    ordered = hn::And(ordered, hn::Eq(next, next));
  }
  if (!hn::AllTrue(floats, ordered)) return __builtin_nanf("");
  return hn::GetLane(largest ? hn::MaxOfLanes(floats, best) : hn::MinOfLanes(floats, best));
}

}  // namespace

const VectorLoops* loop_table() {
  static constexpr VectorLoops table{.elementwise = elementwise,
                                     .widening = widening,
                                     .narrowing = narrowing,
                                     .integer_conversion = integer_conversion,
                                     .i32_arithmetic = i32_arithmetic,
                                     .copies = {copy_rectangle<std::uint8_t>, copy_rectangle<std::uint16_t>, copy_words,
                                                copy_rectangle<std::uint64_t>},
                                     .add_to_totals = add_to_totals,
                                     .sum = sum_of,
                                     .min = extreme_of<false>,
                                     .max = extreme_of<true>};
  return &table;
}

}  // namespace rabbet::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rabbet::detail::cpu {

HWY_EXPORT(loop_table);

const VectorLoops& vector_loops() { return *HWY_DYNAMIC_DISPATCH(loop_table)(); }

}  // namespace rabbet::detail::cpu
#endif
