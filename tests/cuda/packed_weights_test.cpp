// The kernels that read weights of 2, 4 or 8 bits.
#include <limits>

#include "core/text.h"
#include "cuda/own_kernels.h"
#include "support/quantized_weights.h"

namespace rabbet::test {
namespace {

using detail::cat;
using testing::HasSubstr;
using testing::Not;

class CudaOwnKernelsForPackedWeights : public CudaTest {};

/// Neighbouring cases go through the widths and the types.
struct Case {
  Case(int i, TensorDice& dice)
      : dtype(std::array{DType::f16, DType::bf16, DType::f32}.at(i % 3)),
        format{std::array{4, 8, 2}.at(i / 3 % 3), dice.one_of({16, 32, 32, 64, 256}), std::nullopt,
               dice.one_in(2) ? dtype : DType::f32} {
    if (dice.one_in(2)) format.zeros = dtype != DType::f32 && dice.one_in(3) ? dtype : DType::u8;
  }

  std::string name(int64_t m, int64_t k, int64_t n) const {
    return cat(m, 'x', k, 'x', n, ' ', dtype, ", ", format.bits, " bits in blocks of ", format.block, ", scales ",
               format.scales, ", zeros ", format.zeros ? cat(*format.zeros) : "none");
  }

  DType dtype;
  QuantizedWeights::Format format;
};

TEST_F(CudaOwnKernelsForPackedWeights, AGemvTakesItsNormAndItsGate) {
  TensorDice dice(51);
  for (int i = 0; i < shape_count(9); ++i) {
    const Case one(i, dice);
    const bool is_gated = i % 2 == 0;
    const int64_t m = dice.one_of({1, 1, 2, 3, 8});
    const int64_t k = 8 * dice.one_of({2, 9, 72, 163});
    const int64_t n = is_gated ? 8 * dice.between(1, 40) : dice.between(8, 300);
    SCOPED_TRACE(one.name(m, k, n));
    const QuantizedWeights gate(k, n, one.format, i);
    const QuantizedWeights up(k, n, one.format, i + 100);
    const auto body = [&](const Tensors& in) {
      const Tensor rows = rms_norm(in[0], {.scale = in[2]});
      return Tensors{is_gated ? silu(gate(rows)) * up(rows) : gate(rows) + in[1]};
    };
    const Tensor x = dice.normal({1, m, k}, one.dtype);
    const std::string steps =
        check_kernels({.provider = "few_rows",
                       .body = body,
                       .arguments = {m > 1 ? with_nan(x, dice) : x, dice.normal({1, m, n}, one.dtype)},
                       .constants = {dice.normal({k}, one.dtype)}},
                      device, dice);
    EXPECT_THAT(steps, testing::AllOf(HasSubstr("packed_matmul"), Not(HasSubstr(","))));
  }
}

TEST_F(CudaOwnKernelsForPackedWeights, AGemvTakesLongRowsInChunks) {
  TensorDice dice(52);
  for (int i = 0; i < shape_count(6); ++i) {
    const Case one(i, dice);
    const int64_t k = 8 * dice.between(520, 1100);
    const int64_t n = dice.between(100, 200);
    SCOPED_TRACE(one.name(1, k, n));
    const QuantizedWeights weights(k, n, one.format, i);
    check_kernels({.provider = "few_rows",
                   .body = [&](const Tensors& in) { return Tensors{weights(in[0])}; },
                   .arguments = {dice.normal({1, k}, one.dtype)},
                   .candidate = "gemv"},
                  device, dice);
  }
}

TEST_F(CudaOwnKernelsForPackedWeights, UpTo48RowsReadThemPacked) {
  TensorDice dice(53);
  for (int i = 0; i < shape_count(9); ++i) {
    const Case one(i, dice);
    const Shape rows{dice.between(1, 2), dice.one_of({1, 5, 9, 17, 24}), 8 * dice.one_of({1, 9, 40, 163, 300})};
    const int64_t n = dice.between(1, 70);
    SCOPED_TRACE(one.name(rows[0] * rows[1], rows[2], n));
    const QuantizedWeights weights(rows[2], n, one.format, i);
    const Tensor x = dice.normal(rows, one.dtype);
    const std::string steps = check_kernels(
        {.provider = "few_rows",
         .body = [&](const Tensors& in) { return Tensors{relu(weights(in[0]) + in[2]) + in[1]}; },
         .arguments = {rows[1] > 1 ? with_nan(x, dice) : x, dice.normal({rows[0], rows[1], n}, one.dtype)},
         .constants = {dice.normal({n}, one.dtype)},
         .candidates = 2},
        device, dice);
    EXPECT_EQ(steps, "packed_matmul+add+relu+add");
  }
}

TEST_F(CudaOwnKernelsForPackedWeights, MoreRowsAndOddDepthsHaveThemUnpacked) {
  TensorDice dice(54);
  for (int i = 0; i < shape_count(9); ++i) {
    Case one(i, dice);
    if (dice.one_in(3)) one.format.zeros = DType::f32;
    const int64_t m = i % 2 == 0 ? dice.between(49, 80) : 2;
    const int64_t k = 8 * dice.between(1, 40) + (i % 2 == 0 ? 0 : dice.between(1, 7));
    const int64_t n = dice.between(1, 50);
    SCOPED_TRACE(one.name(m, k, n));
    const QuantizedWeights weights(k, n, one.format, i);
    const std::string steps = check_kernels({.provider = "few_rows",
                                             .body = [&](const Tensors& in) { return Tensors{weights(in[0])}; },
                                             .arguments = {with_nan(dice.normal({m, k}, one.dtype), dice)}},
                                            device, dice);
    EXPECT_EQ(steps, "unpack, matmul");
  }
}

TEST_F(CudaOwnKernelsForPackedWeights, KeepInfinitiesAndSpoilOnlyTheColumnOfABadScale) {
  TensorDice dice(55);
  for (int i = 0; i < shape_count(3); ++i) {
    const Case one(i, dice);
    QuantizedWeights weights(200, 19, one.format, i);
    weights.scales = with_nan(weights.scales, dice);
    const Tensor is_infinite = reshape(arange(0, 3 * 200), {3, 200}) == dice.between(0, 599);
    const Tensor x = where(is_infinite, std::numeric_limits<double>::infinity(), dice.normal({3, 200}, one.dtype));
    SCOPED_TRACE(one.name(3, 200, 19));
    for (const char* candidate : {"gemv", "n16-k256"}) {
      check_kernels({.provider = "few_rows",
                     .body = [&](const Tensors& in) { return Tensors{weights(in[0])}; },
                     .arguments = {x},
                     .candidate = candidate},
                    device, dice);
    }
  }
}

TEST_F(CudaOwnKernelsForPackedWeights, ProductsThatAreJoinedByRowsStillHaveAKernel) {
  TensorDice dice(56);
  const QuantizedWeights weights(64, 16, {.scales = DType::f16});
  check_kernels({.provider = "few_rows",
                 .body = [&](const Tensors& in) { return Tensors{concat({weights(in[0]), weights(in[1])}, 1)}; },
                 .arguments = {dice.normal({2, 3, 64}, DType::f16), dice.normal({2, 2, 64}, DType::f16)}},
                device, dice);
}

TEST_F(CudaOwnKernelsForPackedWeights, PlansForFewAndManyRowsShareOneCopy) {
  const QuantizedWeights weights(1024, 512, {.scales = DType::f16});
  const Function layer([&](const Tensors& in) { return Tensors{weights(in[0])}; },
                       {.tune = Tune::off, .device = device});
  const auto in_use_after = [&](int64_t rows) {
    layer.explain({zeros({rows, 1024}, DType::f16, device)});
    device.synchronize();
    return device.memory().in_use;
  };
  device.synchronize();
  const size_t before = device.memory().in_use;
  const size_t one_copy = weights.bytes.size() + 2 * weights.scales.size();
  const auto is_one_copy = testing::AllOf(testing::Ge(one_copy), testing::Le(one_copy + one_copy / 20));
  EXPECT_THAT(in_use_after(1) - before, is_one_copy);
  in_use_after(12);
  EXPECT_THAT(in_use_after(70) - before, is_one_copy);
}

}  // namespace
}  // namespace rabbet::test
