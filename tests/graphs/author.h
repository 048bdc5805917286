// Writes a random function through the public operations, while a trace records them.
#pragma once

#include "api/trace.h"
#include "graphs/sample.h"
#include "rabbet/rabbet.h"
#include "support/dice.h"

namespace rabbet::test::graphs {

class Author : Dice {
 public:
  explicit Author(std::uint64_t seed);
  Sample write();

 private:
  // Chance.
  /// Whether to miss a pattern by a little.
  bool strays() { return chance(0.08); }
  int64_t length();
  int64_t width();
  Shape any_shape();
  Shape broadcastable_to(Shape shape);
  Axes any_order(int64_t rank);
  int64_t axis_of(const Tensor& x) { return between(0, x.rank() - 1); }
  DType any_dtype() { return static_cast<DType>(between(0, static_cast<int64_t>(DType::f64))); }

  // Leaves.
  struct Spread {
    double low = -2;
    double high = 2;
    bool may_be_special = true;  ///< NaN, infinite or at the end of an integer's range.
  };
  Value draw(DType dtype, const Spread& spread, double special_share, bool is_coarse);
  Tensor stored(const TensorSpec& spec, const Spread& spread, bool is_plain);
  Tensor argument(const TensorSpec& spec, const Spread& spread);
  Tensor constant(const TensorSpec& spec, const Spread& spread);
  Tensor leaf(const TensorSpec& spec, const Spread& spread);
  Tensor weights(const Shape& shape, int64_t depth);
  Tensor indices(const Shape& shape, int64_t size);
  /// An earlier value, if there is one that can be given this shape and type.
  Tensor operand(const Shape& shape, DType dtype);
  Tensor operand(const Shape& shape) { return operand(shape, real_); }
  Tensor earlier();
  /// Notes a value that later operations and the outputs may share.
  Tensor kept(const Tensor& value) { return values_.emplace_back(value); }

  // Single operations.
  Tensor any_operation(const Tensor& x);
  Tensor map(const Tensor& x);
  Tensor view(const Tensor& x);
  Tensor reduce(const Tensor& x);
  Tensor fetch(const Tensor& x);
  Tensor pool(const Tensor& x);

  // What the passes and the GPU's mergers look for.
  Tensor any_pattern();
  Tensor rows();
  Tensor activation(const Tensor& x);
  Tensor per_channel(const Tensor& x, int64_t axis, const Spread& spread);
  Tensor epilogue(Tensor x, int64_t axis);
  Tensor linear(const Tensor& x, int64_t columns);
  Tensor convolved(const Tensor& x, int64_t channels, int64_t taps, const ConvOptions& options);
  Tensor product();
  Tensor convolution();
  Tensor quantized_product();
  Tensor block();
  Tensor norm(const Tensor& x);
  Tensor embedding();
  Tensor siblings();
  Tensor last_rows();
  Tensor joined();
  Tensor visible(const Shape& scores);
  Tensor masked(Tensor scores);
  Tensor attention();

  Sample sample_;
  DType real_;  ///< Of the patterns.
  bool has_specials_;
  double magnitude_;  ///< Of the float operands: now and then near an end of f16's range.
  Trace trace_;
  Tensors values_;
};

}  // namespace rabbet::test::graphs
