// The rows of elementwise.def on every compute type. Those on f32 come from vector_loops.cpp.
#include "backends/cpu/loops/vector_loops.h"
#include "graph/scalar_math.h"

namespace rabbet::detail::cpu {
namespace {

template <class Row, class T>
void apply_row(const void* first, const void* second, const void* third, void* to, int64_t count) {
  // Compilers vectorise over bytes, but not over bools.
  using Stored = std::conditional_t<math::is_bool<T>, std::uint8_t, T>;
  const auto* a = static_cast<const Stored*>(first);
  const auto* b = static_cast<const Stored*>(Row::operands > 1 ? second : first);
  const auto* c = static_cast<const Stored*>(Row::operands > 2 ? third : first);
  auto* results = static_cast<decltype(Row::apply(T()))*>(to);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) results[i] = Row::apply(T(a[i]), T(b[i]), T(c[i]));
}

template <class Row, class T>
constexpr Loop loop_of() {
  if constexpr (Row::template takes<T>) {
    return apply_row<Row, T>;
  } else {
    return nullptr;
  }
}

template <class T>
constexpr std::array loops_on{
#define RABBET_OP(name, ...) loop_of<math::name##_op, T>(),
#include "graph/elementwise.def"
#undef RABBET_OP
};

}  // namespace

Loop elementwise_loop(Fn fn, DType type) {
  if (const Loop loop = type == DType::i32 ? vector_loops().i32_arithmetic(fn) : nullptr) return loop;
  return with_type(type, [&]<class T>(T) {
    if constexpr (std::is_same_v<T, float> || is_narrow_float_v<T>) {
      return vector_loops().elementwise(fn);
    } else {
      return loops_on<T>[static_cast<size_t>(fn)];
    }
  });
}

}  // namespace rabbet::detail::cpu
