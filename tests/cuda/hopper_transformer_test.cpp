// Norms and attention within the GEMMs of a transformer, over seeded random shapes.
#include <limits>

#include "cuda/tensor_cores.h"

namespace rabbet::test::tensor_cores {
namespace {

using namespace detail;
using testing::ContainsRegex;

/// Values that the narrow type holds exactly, so that the reference can stay in f32.
Tensor exact(TensorDice& dice, const Shape& shape, DType dtype, double deviation = 1) {
  return cast(dice.normal(shape, dtype, deviation), DType::f32);
}

KernelCase case_of(Function::Body body, Tensors arguments, Tensors constants, DType dtype) {
  KernelCase item{"hopper", std::move(body), std::move(arguments), std::move(constants)};
  item.precision = dtype == DType::f16 ? Precision::f16 : Precision::bf16;
  item.has_f32_reference = true;
  return item;
}

/// Of [sequences, tokens, 3 * width]. `first` is the third that holds the queries.
Tensor self_attention(const Tensor& projected, int64_t size, int64_t first, const Tensor& mask) {
  const Shape& shape = projected.shape();
  const Tensor thirds = permute(reshape(projected, {shape[0], shape[1], 3, -1, size}), {2, 0, 3, 1, 4});
  const auto third = [&](int64_t i) { return select(thirds, 0, (first + i) % 3); };
  const Tensor scores = matmul(third(0), transpose(third(1))) / std::sqrt(size);
  const Tensor heads = matmul(softmax(mask.defined() ? scores + mask : scores), third(2));
  return relu(reshape(permute(heads, {0, 2, 1, 3}), {shape[0], shape[1], -1}));
}

TEST_F(CudaOwnKernelsHopper, ANormBetweenTwoGemmsHasNoPassOfItsOwn) {
  int64_t form = 0;
  for_seeds(shape_count(6), [&](TensorDice& dice, DType dtype) {
    const int64_t rows = 12 * device.properties().processors + dice.between(0, 150);
    const int64_t depth = 8 * dice.between(1, 12);
    const int64_t width = 64 * dice.between(1, 5);
    const int64_t columns = 64 * dice.between(1, 5);
    const int64_t kind = form++ % 6;
    const bool has_other_reader = dice.one_in(2);
    const auto body = [&](const Tensors& in) {
      const Tensor x = matmul(in[0], in[1]) + in[2];
      const NormOptions both{.scale = in[3], .bias = in[4]};
      const Tensor normal = kind == 0   ? rms_norm(x, {.scale = in[3]})
                            : kind == 1 ? layer_norm(x)
                            : kind == 2 ? x / sqrt(mean(x * x, {-1}, {.keep_dims = true}) + 1e-6) * in[3]
                                        : layer_norm(x, both);
      const Tensor y = kind < 2 ? matmul(normal, in[5]) : gelu(matmul(normal, in[5]) + in[6]);
      const Tensor back = matmul(y, in[7]);
      return Tensors{has_other_reader ? back + normal : back + x};
    };
    // One gain takes its products with the weights far past f16's range, and the next far below it.
    const double gain = kind == 4 ? 300 : kind == 5 ? 1e-2 : 1;
    const double weight = kind == 4 ? 1 : kind == 5 ? 0x1p-8 : 1 / std::sqrt(width);
    const KernelCase item =
        case_of(body, {with_nan(exact(dice, {rows, depth}, dtype), dice)},
                {exact(dice, {depth, width}, dtype, 1 / std::sqrt(depth)), exact(dice, {width}, dtype),
                 exact(dice, {width}, dtype, gain), exact(dice, {width}, dtype, gain),
                 exact(dice, {width, columns}, dtype, weight), exact(dice, {columns}, dtype),
                 exact(dice, {columns, width}, dtype, 1 / std::sqrt(columns))},
                dtype);
    EXPECT_THAT(check_kernels(item, device, dice), ContainsRegex("matmul[^,]*sum[^,]*matmul"));
  });
}

TEST_F(CudaOwnKernelsHopper, ADeferredNormOfAConstantRowIsItsShift) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) {
    const Tensor x = matmul(in[0], in[1]);
    return Tensors{matmul(layer_norm(x, {.scale = in[2], .bias = in[3], .epsilon = 1e-12}), in[4])};
  };
  const Tensor steps = cast(reshape(remainder(arange(0, 12 * device.properties().processors), 9), {-1, 1}), DType::f32);
  const KernelCase item = case_of(body, {steps * ones({1, 8})},
                                  {ones({8, 128}), exact(dice, {128}, DType::f16), exact(dice, {128}, DType::f16),
                                   exact(dice, {128, 64}, DType::f16, 0.1)},
                                  DType::f16);
  EXPECT_THAT(check_kernels(item, device, dice), ContainsRegex("matmul[^,]*sum[^,]*matmul"));
}

TEST_F(CudaOwnKernelsHopper, ADeferredNormKeepsASmallVarianceBesideALargeMean) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) { return Tensors{matmul(layer_norm(matmul(in[0], in[1])), in[2])}; };
  const int64_t rows = 12 * device.properties().processors;
  const Tensor identity = cast(reshape(arange(0, 320), {320, 1}) == arange(0, 320), DType::f32);
  // Some rows have one huge element instead, which is their first.
  const Tensor noise = dice.normal({rows, 320}, DType::f32);
  const Tensor x =
      where(dice.normal({rows, 1}, DType::f32) > 0, 100 + noise / 5, noise + 3000 * select(identity, 0, 0));
  const KernelCase item = case_of(body, {cast(cast(x, DType::f16), DType::f32)},
                                  {identity, exact(dice, {320, 64}, DType::f16, 0.1)}, DType::f16);
  EXPECT_THAT(check_kernels(item, device, dice), ContainsRegex("matmul[^,]*sum[^,]*matmul"));
}

TEST_F(CudaOwnKernelsHopper, AttentionOverShortSequencesIsItsProjectionsEpilogue) {
  int64_t form = 0;
  for_seeds(shape_count(6), [&](TensorDice& dice, DType dtype) {
    const int64_t tokens = dice.one_of({dice.between(43, 64), dice.between(86, 127), int64_t{128}});
    const int64_t sequences = device.properties().processors / 2 + dice.between(1, 2);
    const int64_t width = 64 * dice.between(1, 2);
    const int64_t size = dice.one_of({32, 64});
    const int64_t first = dice.between(0, 2);
    const int64_t masking = form % 3;  // none, by key, or a bias for each head and query
    const bool follows_norm = form++ % 2 == 1;
    Tensor mask =
        dice.normal(masking == 1 ? Shape{sequences, 1, 1, tokens} : Shape{width / size, tokens, tokens}, dtype);
    mask = where(mask > 1, std::numeric_limits<float>::lowest(), cast(mask, DType::f32));
    const auto body = [&](const Tensors& in) {
      const Tensor x = follows_norm ? layer_norm(matmul(in[0], in[2]), {.bias = in[3]}) : in[0];
      return Tensors{self_attention(matmul(x, in[4]) + in[5], size, first, masking > 0 ? in[1] : Tensor())};
    };
    const double deviation = 0.7 / std::sqrt(width);
    const KernelCase item =
        case_of(body, {with_nan(exact(dice, {sequences, tokens, width}, dtype), dice), mask},
                {exact(dice, {width, width}, dtype, deviation), exact(dice, {width}, dtype, 0.3),
                 exact(dice, {width, 3 * width}, dtype, deviation), exact(dice, {3 * width}, dtype, 0.3)},
                dtype);
    EXPECT_THAT(check_kernels(item, device, dice), ContainsRegex("matmul[^,]*attention"));
  });
}

}  // namespace
}  // namespace rabbet::test::tensor_cores
