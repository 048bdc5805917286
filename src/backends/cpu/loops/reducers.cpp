#include <algorithm>
#include <limits>

#include "backends/cpu/loops/vector_loops.h"
#include "graph/scalar_math.h"

namespace rabbet::detail::cpu {
namespace {

template <class T, bool largest>
constexpr T worst_value() {
  using Limits = std::numeric_limits<T>;
  if constexpr (Limits::has_infinity) return largest ? -Limits::infinity() : Limits::infinity();
  return largest ? Limits::lowest() : Limits::max();
}

/// Sum, product, minimum or maximum.
template <class T, Reduction kind>
class Combiner final : public Reducer {
 public:
  using Total = std::conditional_t<math::is_float<T> && kind <= Reduction::prod, double, T>;

  Combiner() { value_type = result_type = dtype_of<T>(); }

  void start(void* totals, int64_t lanes) const override { std::fill_n(static_cast<Total*>(totals), lanes, identity); }

  void fold_rows(void* totals, const void* values, int64_t rows, int64_t columns, int64_t /*position*/) const override {
    for (int64_t row = 0; row < rows; ++row) {
      Total& total = static_cast<Total*>(totals)[row];
      total = combine(total, fold(static_cast<const T*>(values) + row * columns, columns));
    }
  }

  void fold_columns(void* totals, const void* values, int64_t rows, int64_t columns,
                    int64_t /*position*/) const override {
    for (int64_t row = 0; row < rows; ++row)
      combine_each(static_cast<Total*>(totals), static_cast<const T*>(values) + row * columns, columns);
  }

  void merge(void* totals, const void* later, int64_t lanes) const override {
    combine_each(static_cast<Total*>(totals), static_cast<const Total*>(later), lanes);
  }

  void finish(const void* totals, void* to, int64_t lanes) const override {
    std::copy_n(static_cast<const Total*>(totals), lanes, static_cast<T*>(to));
  }

 private:
  static constexpr Total identity = kind == Reduction::sum    ? 0
                                    : kind == Reduction::prod ? 1
                                                              : worst_value<Total, kind == Reduction::max>();

  static Total combine(Total a, Total b) {
    if constexpr (kind == Reduction::sum) return a + b;
    if constexpr (kind == Reduction::prod) return a * b;
    return kind == Reduction::min ? math::lesser(a, b) : math::greater(a, b);
  }

  template <class Next>
  void combine_each(Total* totals, const Next* values, int64_t count) const {
    if constexpr (std::is_same_v<Next, float> && kind == Reduction::sum) {
      if (count >= 16) return loops_.add_to_totals(totals, values, count);
    }
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) totals[i] = combine(totals[i], values[i]);
  }

  Total fold(const T* values, int64_t count) const {
    if constexpr (std::is_same_v<T, float> && kind != Reduction::prod) {
      return (kind == Reduction::sum ? loops_.sum : kind == Reduction::min ? loops_.min : loops_.max)(values, count);
    } else {
      constexpr int64_t width = 32 / sizeof(Total);
      Total total = identity;
      int64_t i = 0;
      if (count >= 2 * width) {
        std::array<Total, width> parts;
        parts.fill(identity);
        for (; i + width <= count; i += width) combine_each(parts.data(), values + i, width);
        for (const Total part : parts) total = combine(total, part);
      }
      for (; i < count; ++i) total = combine(total, values[i]);
      return total;
    }
  }

  const VectorLoops& loops_ = vector_loops();
};

/// The position of the first NaN, else of the first extreme.
template <class T, bool largest>
class Locator final : public Reducer {
 public:
  Locator() {
    value_type = dtype_of<T>();
    result_type = DType::i64;
  }

  void start(void* totals, int64_t lanes) const override { std::fill_n(static_cast<Best*>(totals), lanes, Best{}); }

  void fold_rows(void* totals, const void* values, int64_t rows, int64_t columns, int64_t position) const override {
    for (int64_t row = 0; row < rows; ++row) {
      Best best = static_cast<Best*>(totals)[row];
      for (int64_t i = 0; i < columns; ++i) best.offer(static_cast<const T*>(values)[row * columns + i], position + i);
      static_cast<Best*>(totals)[row] = best;
    }
  }

  void fold_columns(void* totals, const void* values, int64_t rows, int64_t columns, int64_t position) const override {
    for (int64_t row = 0; row < rows; ++row) {
      const T* next = static_cast<const T*>(values) + row * columns;
      for (int64_t i = 0; i < columns; ++i) static_cast<Best*>(totals)[i].offer(next[i], position + row);
    }
  }

  void merge(void* totals, const void* later, int64_t lanes) const override {
    const auto* next = static_cast<const Best*>(later);
    for (int64_t i = 0; i < lanes; ++i) static_cast<Best*>(totals)[i].offer(next[i].value, next[i].position);
  }

  void finish(const void* totals, void* to, int64_t lanes) const override {
    for (int64_t i = 0; i < lanes; ++i) static_cast<int64_t*>(to)[i] = static_cast<const Best*>(totals)[i].position;
  }

 private:
  struct Best {
    T value = worst_value<T, largest>();
    int64_t position = 0;

    void offer(T candidate, int64_t at) {
      if (!(largest ? candidate <= value : candidate >= value) && !math::is_nan(value)) *this = {candidate, at};
    }
  };
  static_assert(sizeof(Best) <= accumulator_bytes);
};

template <class T>
std::shared_ptr<const Reducer> reducer_on(Reduction kind) {
  const Reducer* reducer = nullptr;
  switch (kind) {
    case Reduction::sum: reducer = new Combiner<T, Reduction::sum>; break;
    case Reduction::prod: reducer = new Combiner<T, Reduction::prod>; break;
    case Reduction::all:
    case Reduction::min: reducer = new Combiner<T, Reduction::min>; break;
    case Reduction::any:
    case Reduction::max: reducer = new Combiner<T, Reduction::max>; break;
    case Reduction::argmin: reducer = new Locator<T, false>; break;
    case Reduction::argmax: reducer = new Locator<T, true>; break;
  }
  return std::shared_ptr<const Reducer>(reducer);
}

}  // namespace

std::shared_ptr<const Reducer> make_reducer(Reduction kind, DType type) {
  if (type == DType::boolean) return reducer_on<std::uint8_t>(kind == Reduction::sum ? Reduction::any : kind);
  if (is_floating(type)) return type == DType::f64 ? reducer_on<double>(kind) : reducer_on<float>(kind);
  // Smaller integers wrap around to the same result when it is cut down again.
  return type == DType::u64 ? reducer_on<std::uint64_t>(kind) : reducer_on<int64_t>(kind);
}

}  // namespace rabbet::detail::cpu
