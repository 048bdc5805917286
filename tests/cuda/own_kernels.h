// Checks Rabbet's own GPU kernels against the reference, over seeded random shapes.
#pragma once

#include "support/dice.h"
#include "support/support.h"

namespace rabbet::test {

/// $RABBET_TEST_SHAPES, or else `usual`.
int shape_count(int usual);

class TensorDice : public Dice {
 public:
  /// $RABBET_TEST_SEED is added to the seed.
  explicit TensorDice(unsigned seed);

  /// On the CPU, with this standard deviation.
  Tensor normal(const Shape& shape, DType dtype, double deviation = 1);
};

/// Makes one element of a row-major tensor NaN.
Tensor with_nan(const Tensor& x, Dice& dice);

/// A function of `arguments` and then `constants`, which are all on the CPU.
struct KernelCase {
  std::string provider;
  Function::Body body;
  std::vector<Tensor> arguments;
  std::vector<Tensor> constants;
  Precision precision = Precision::f32;
  /// How many of the provider's candidates to try for each of its steps, from a random place in its full list on.
  size_t candidates = 1;
  std::string candidate;           ///< If not empty, the one to try in their place.
  bool has_f32_reference = false;  ///< For a kernel that rounds less than the steps which it replaces.
};

/// Compares each result with that of `reference` on the CPU: NaN where that has it, and otherwise within the rounding
/// of the narrowest type. Fails the test if the provider takes no step. Returns the steps, as in "conv+add, relu".
std::string check_kernels(const KernelCase& item, Device device, Dice& dice);

}  // namespace rabbet::test
