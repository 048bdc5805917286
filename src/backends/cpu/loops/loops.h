// The inner loops that the CPU kernels are put together from. Each is chosen once, for its types and this processor.
#pragma once

#include "graph/ops.h"

namespace rabbet::detail::cpu {

/// Over dense arrays. `to` may be an operand of its own type, and unused operands may be null.
using Loop = void (*)(const void* a, const void* b, const void* c, void* to, int64_t count);

/// A row of elementwise.def, on a compute type in its domain.
Loop elementwise_loop(Fn fn, DType type);
Loop conversion_loop(DType from, DType to);

/// The distances between a rectangle's rows and between its columns, in elements.
struct Steps {
  int64_t row = 0;
  int64_t column = 0;
};

using RectangleCopy = void (*)(void* to, Steps to_steps, const void* from, Steps from_steps, int64_t rows,
                               int64_t columns);

RectangleCopy rectangle_copy(size_t element_bytes);

inline const void* advance(const void* address, int64_t bytes) { return static_cast<const char*>(address) + bytes; }
inline void* advance(void* address, int64_t bytes) { return static_cast<char*>(address) + bytes; }

/// Copies a rectangle from one layout and type to another.
class Transfer {
 public:
  Transfer(DType from, DType to);
  void operator()(void* to, Steps to_steps, const void* from, Steps from_steps, int64_t rows, int64_t columns) const;
  /// One strided row as a dense one: where it lies if it is that already, else in `buffer`.
  const void* dense(const void* from, int64_t step, int64_t count, void* buffer) const {
    if (convert_ == nullptr && step == 1) return from;
    (*this)(buffer, {0, 1}, from, {0, step}, 1, count);
    return buffer;
  }

  int64_t from_bytes() const { return from_bytes_; }
  int64_t to_bytes() const { return to_bytes_; }

 private:
  int64_t from_bytes_;
  int64_t to_bytes_;
  RectangleCopy read_;
  Loop convert_;
  RectangleCopy write_;
};

/// Folds dense values of one compute type into accumulators, one for each lane. A float sum is f64 between tiles.
class Reducer {
 public:
  /// The most bytes that an accumulator takes.
  static constexpr int64_t accumulator_bytes = 16;

  virtual ~Reducer() = default;
  virtual void start(void* totals, int64_t lanes) const = 0;
  /// Each row, or each column, is a lane. `position` is how far along their lanes the values begin.
  virtual void fold_rows(void* totals, const void* values, int64_t rows, int64_t columns, int64_t position) const = 0;
  virtual void fold_columns(void* totals, const void* values, int64_t rows, int64_t columns,
                            int64_t position) const = 0;
  /// Takes in the totals of a later part of the same lanes.
  virtual void merge(void* totals, const void* later, int64_t lanes) const = 0;
  virtual void finish(const void* totals, void* to, int64_t lanes) const = 0;

  DType value_type = DType::f32;
  DType result_type = DType::f32;
};

/// Its `value_type` may be wider than `type`.
std::shared_ptr<const Reducer> make_reducer(Reduction kind, DType type);

}  // namespace rabbet::detail::cpu
