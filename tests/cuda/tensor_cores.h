// What the tests of the kernels on tensor cores share.
#pragma once

#include <cmath>

#include "core/shapes.h"
#include "core/text.h"
#include "cuda/own_kernels.h"

namespace rabbet::test::tensor_cores {

using detail::cat;

/// For what both `hopper` and `ampere` do.
class CudaOwnKernelsGemm : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (device.properties().compute_capability < 80) GTEST_SKIP() << "it needs sm_80";
  }

  std::string provider() const { return device.properties().compute_capability == 90 ? "hopper" : "ampere"; }

  /// Calls `make` with fresh dice for each seed.
  void for_seeds(int count, const std::function<void(TensorDice&, DType)>& make) {
    for (int seed = 0; seed < count && !HasFailure(); ++seed) {
      SCOPED_TRACE(cat("seed ", seed));
      TensorDice dice(seed);
      make(dice, dice.one_in(4) ? DType::bf16 : DType::f16);
    }
  }
};

class CudaOwnKernelsHopper : public CudaOwnKernelsGemm {
 protected:
  void SetUp() override {
    CudaOwnKernelsGemm::SetUp();
    if (provider() != "hopper") GTEST_SKIP() << "no Hopper GPU";
  }
};

inline Tensor weights(TensorDice& dice, const Shape& shape, DType dtype, int64_t depth) {
  return dice.normal(shape, dtype, 1 / std::sqrt(depth));
}

inline Tensor image(TensorDice& dice, const Shape& shape, DType dtype) {
  const Tensor x = dice.normal(shape, dtype);
  return channels_last(dice.one_in(2) ? with_nan(x, dice) : x);
}

constexpr int64_t epilogue_kinds = 9;

/// `vector` and `factors` run along the columns, `whole` has the product's shape, and `scales` has one value a row.
inline Tensor finish(int64_t kind, const Tensor& y, const Tensor& vector, const Tensor& factors, const Tensor& whole,
                     const Tensor& scales) {
  switch (kind) {
    case 0: return y;
    case 1: return relu(y + vector);
    case 2: return relu(y + vector + whole);
    case 3: return gelu(y + vector);
    case 4: return silu(y) * whole;
    case 5: return cast(y + vector, DType::f32);
    case 6: return clip(y * factors + vector, 0, 6);
    case 7: return tanh(y * scales) + whole;
    default: return cast(y + whole, DType::f32) * 0.5;
  }
}

}  // namespace rabbet::test::tensor_cores
