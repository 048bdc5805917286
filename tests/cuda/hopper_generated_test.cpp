// The generated norms, gathers and activations, as Hopper runs them.
#include <limits>
#include <numbers>

#include "cuda/tensor_cores.h"

namespace rabbet::test::tensor_cores {
namespace {

using namespace detail;
using testing::HasSubstr;

TEST_F(CudaOwnKernelsGemm, GeluIsAsCloseAsItsRoundingAtEveryF16) {
  std::vector<double> values{std::numeric_limits<double>::infinity()};
  for (int exponent = -14; exponent < 16; ++exponent) {
    for (int i = 0; i < 2048; ++i)
      values.push_back(std::ldexp((i % 2 == 0 ? 1 : -1) * (2048 + i / 2 * 2), exponent - 11));
  }
  const Tensor x = cast(from_host(values, {std::ssize(values)}), DType::f16).to(device);
  const std::vector<double> got = cast(gelu(x), DType::f64).to_vector<double>();
  EXPECT_EQ(got[0], values[0]);
  for (size_t i = 1; i < values.size(); ++i) {
    const double exact = values[i] * std::erfc(-values[i] / std::numbers::sqrt2) / 2;
    ASSERT_NEAR(got[i], exact, 0x1.08p-11 * std::abs(exact) + 0x1p-22 * std::abs(values[i]) + 0x1p-25) << values[i];
  }
}

TEST_F(CudaOwnKernelsHopper, NormsSweepTheirRows) {
  for_seeds(shape_count(16) / 4, [&](TensorDice& dice, DType dtype) {
    const Shape x{dice.between(2, 3), dice.between(1, 300), 8 * dice.between(1, dice.one_in(2) ? 128 : 24)};
    const int64_t kind = dice.between(0, 2);
    const auto body = [&](const Tensors& in) {
      const Tensor total = in[0] + in[1];
      if (kind == 0) return Tensors{layer_norm(in[0], {in[2], in[3]})};
      return kind == 1 ? Tensors{total, rms_norm(total, {in[2]})} : Tensors{softmax(total * in[2])};
    };
    KernelCase item{"generated",
                    body,
                    {with_nan(dice.normal(x, dtype), dice), dice.normal({x[1], x[2]}, dtype)},
                    {dice.normal({x[2]}, dtype, 0.2), dice.normal({x[2]}, dtype)}};
    item.candidate = "persistent2";
    check_kernels(item, device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, EmbeddingsAreLookedUpByTheirNorm) {
  for_seeds(shape_count(24) / 2, [&](TensorDice& dice, DType dtype) {
    const bool sweeps = dice.one_in(2);
    const Shape tokens{dice.between(1, 3), dice.between(2, 40)};
    const int64_t width = sweeps ? 8 * dice.between(1, 128) : dice.between(2, dice.one_in(4) ? 40'000 : 2000);
    const int64_t words = dice.between(1, 30);
    const auto ids = [&](int64_t size, DType type) {  // negative ones count from the end
      return cast(floor((uniform(tokens, dice.between(0, 1000)) * 2 - 1) * size), type);
    };
    const int64_t kind = dice.between(0, sweeps ? 2 : 3);
    const auto body = [&](const Tensors& in) {
      const Tensor word = take(kind == 2 ? transpose(in[0]) : in[0], in[1], 0);
      if (kind == 0) return Tensors{layer_norm(word + take(in[3], in[2], 0) + in[4], {in[5], in[5]})};
      return kind == 3 ? Tensors{sum(word * in[4], {-1})} : Tensors{word, rms_norm(word, {in[5]})};
    };
    KernelCase item{
        "generated",
        body,
        {with_nan(dice.normal(kind == 2 ? Shape{width, words} : Shape{words, width}, dtype), dice),
         ids(words, DType::i64), ids(2, DType::i32)},
        {dice.normal({2, width}, dtype), dice.normal({tokens[1], width}, dtype), dice.normal({width}, dtype)}};
    item.candidate = sweeps ? "persistent2" : "default";
    item.has_f32_reference = true;
    EXPECT_THAT(check_kernels(item, device, dice), testing::Not(HasSubstr(",")));
  });
}

TEST_F(CudaOwnKernelsGemm, AGatherIgnoresWhatLiesPastItsIndices) {
  const Tensor table = from_host(std::vector<float>{10, 11, 12}, {3}, device);
  const Tensor indices = from_host(std::vector<int32_t>{2, 0, -2, 1, 0, 99, 99, 99}, {8}, device);
  EXPECT_THAT(take(table, slice(indices, 0, 0, 5), 0).to_vector<float>(), testing::ElementsAre(12, 10, 11, 11, 10));
  EXPECT_THAT(error_of([&] { take(table, indices, 0).to_vector<float>(); }), HasSubstr("out of range"));
}

TEST_F(CudaOwnKernelsHopper, ANormReportsABadTokenAndTheNextCallWorks) {
  const Tensor table = from_host(std::vector<float>{1, 3, 4, 0}, {2, 2}, device);
  const Function embed =
      compile([&](const Tensor& ids) { return layer_norm(take(table, ids, 0)); }, {.tune = Tune::off});
  const auto result = [&](int64_t id) {
    return embed(from_host(std::vector<int64_t>{0, id}, {2}, device)).to_vector<float>();
  };
  for (const int64_t id : {2, -3}) EXPECT_THAT(error_of([&] { result(id); }), HasSubstr("out of range"));
  EXPECT_THAT(result(1), testing::Pointwise(testing::FloatNear(1e-4), {-1, 1, 1, -1}));
}

}  // namespace
}  // namespace rabbet::test::tensor_cores
