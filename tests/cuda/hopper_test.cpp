// The wgmma kernels, over seeded random shapes.
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numbers>

#include "api/backends.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/runtime/compiler.h"
#include "core/parallel.h"
#include "cuda/own_kernels.h"
#include "plan/harness.h"
#include "support/tracing.h"

namespace rabbet::test {
namespace {

using namespace detail;
using testing::HasSubstr;

class CudaOwnKernelsHopper : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (device.properties().compute_capability != 90) GTEST_SKIP() << "no Hopper GPU";
  }

  /// Calls `make` with fresh dice for each seed.
  void for_seeds(int count, const std::function<void(TensorDice&, DType)>& make) {
    for (int seed = 0; seed < count && !HasFailure(); ++seed) {
      SCOPED_TRACE(cat("seed ", seed));
      TensorDice dice(seed);
      make(dice, dice.one_in(4) ? DType::bf16 : DType::f16);
    }
  }
};

Tensor weights(TensorDice& dice, const Shape& shape, DType dtype, int64_t depth) {
  return dice.normal(shape, dtype, 1 / std::sqrt(depth));
}

Tensor image(TensorDice& dice, const Shape& shape, DType dtype) {
  const Tensor x = dice.normal(shape, dtype);
  return channels_last(dice.one_in(2) ? with_nan(x, dice) : x);
}

constexpr int64_t epilogue_kinds = 9;

/// `vector` and `factors` run along the columns, `whole` has the product's shape, and `scales` has one value a row.
Tensor finish(int64_t kind, const Tensor& y, const Tensor& vector, const Tensor& factors, const Tensor& whole,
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

struct ConvDraw {
  int64_t channels;  ///< Of a group, as are the filters.
  int64_t filters;
  int64_t groups = 1;
  int64_t rank = 2;
  bool pointwise = false;
  std::string halo;  ///< The candidate to try, which needs stride 1.
};

void check_convolution(const ConvDraw& draw, DType dtype, Device device, TensorDice& dice) {
  const int64_t filters = draw.filters * draw.groups;
  Shape x{dice.between(1, 3), draw.channels * draw.groups};
  Shape w{filters, draw.channels};
  ConvOptions options{Shape{}, Shape{}, Shape{}, draw.groups};
  for (int64_t axis = 3 - draw.rank; axis < 3; ++axis) {
    const bool slides_by_one = !draw.halo.empty() && axis > 0;
    const int64_t least = slides_by_one && axis == 2 ? 2 : 1;
    w.push_back(draw.pointwise ? 1 : dice.between(least, draw.halo.empty() && draw.rank < 3 && dice.one_in(4) ? 5 : 3));
    options.stride.values.push_back(!slides_by_one && dice.one_in(3) ? dice.between(2, 3) : 1);
    options.dilation.values.push_back(dice.one_in(4) && (draw.halo.empty() || draw.halo.starts_with("halo8x1")) ? 2
                                                                                                                : 1);
    for (int end = 0; end < 2; ++end) options.padding.values.push_back(draw.pointwise ? 0 : dice.between(0, 2));
    const int64_t most = draw.rank == 3                    ? 4
                         : slides_by_one && draw.rank == 1 ? 500
                         : slides_by_one && axis == 1      ? 36
                                                           : 12;
    x.push_back((w.back() - 1) * options.dilation.values.back() + dice.between(1, most));
  }
  const Shape y = conv_shape(x, w, options);
  Shape along_channels(y.size() - 1, 1);
  along_channels[0] = filters;
  Shape by_pixel = y;
  by_pixel[1] = 1;
  const int64_t kind = filters % 4 != 0 ? 1 + 2 * dice.between(0, 2) : dice.between(0, epilogue_kinds - 1);
  SCOPED_TRACE(cat(x, " by ", w, " with epilogue ", kind));
  const auto body = [&](const Tensors& in) {
    return Tensors{finish(kind, conv(in[0], in[3], options), in[4], in[5], in[1], in[2])};
  };
  Tensor pixels = image(dice, x, dtype);
  // An infinity in one group must not become a NaN in the next.
  if (draw.groups > 1 && kind < 3)
    pixels = channels_last(where(pixels > 3.7, std::numeric_limits<double>::infinity(), pixels));
  check_kernels({.provider = "hopper",
                 .body = body,
                 .arguments = {pixels, image(dice, y, dtype), dice.normal(by_pixel, dtype)},
                 .constants = {weights(dice, w, dtype, element_count(w) / filters), dice.normal(along_channels, dtype),
                               dice.normal(along_channels, dtype)},
                 .candidate = draw.halo},
                device, dice);
}

ConvDraw draw_groups(TensorDice& dice) {
  const auto [channels, filters, groups] = dice.one_of<std::array<int64_t, 3>>(
      {{4, 4, 20}, {2, 6, 12}, {24, 24, 3}, {12, 20, 4}, {64, 64, 2}, {72, 64, 2}, {64, 8, 3}});
  return {channels, filters, groups};
}

TEST_F(CudaOwnKernelsHopper, Convolutions) {
  for_seeds(shape_count(12), [&](TensorDice& dice, DType dtype) {
    check_convolution({8 * dice.between(1, dice.one_in(2) ? 8 : 24), 8 * dice.between(1, dice.one_in(3) ? 40 : 12), 1,
                       dice.one_of({1, 2, 2, 2, 3}), dice.one_in(4)},
                      dtype, device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, GroupedConvolutionsKeepTheirGroupsApart) {
  for_seeds(shape_count(6), [&](TensorDice& dice, DType dtype) {
    ConvDraw draw = draw_groups(dice);
    draw.rank = dice.one_of({1, 2, 2, 3});
    draw.pointwise = dice.one_in(6);
    check_convolution(draw, dtype, device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, PointwiseGroupsStayApartInEachPlaneOfEachVideo) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) { return Tensors{conv(in[0], in[1], {.groups = 2})}; };
  const Tensor x = dice.normal({4, 16, 3, 4, 4}, DType::f16);
  check_kernels({"hopper",
                 body,
                 {channels_last(where(x > 2.5, std::numeric_limits<double>::infinity(), x))},
                 {weights(dice, {16, 8, 1, 1, 1}, DType::f16, 8)}},
                device, dice);
}

TEST_F(CudaOwnKernelsHopper, ConvolutionsWithAHalo) {
  for_seeds(shape_count(9), [&](TensorDice& dice, DType dtype) {
    ConvDraw draw =
        dice.one_in(3) ? draw_groups(dice) : ConvDraw{8 * dice.between(1, 18), dice.one_of({3, 32, 40, 64, 136})};
    draw.rank = dice.one_of({1, 2, 2, 3});
    draw.halo = cat("halo8x", dice.one_of({draw.rank > 1 ? 32 : 8, 28, 24, 16, 14}));
    check_convolution(draw, dtype, device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, TransposedConvolutionsAreTheirPhases) {
  for_seeds(shape_count(6), [&](TensorDice& dice, DType dtype) {
    Shape x{dice.between(1, 2), 8 * dice.between(1, 9)};
    Shape w{x[1], dice.one_of({3, 16, 40})};
    ConvOptions options{.stride = Shape{}, .padding = Shape{}, .transposed = true, .output_padding = Shape{}};
    const int64_t rank = dice.one_of({1, 2, 2, 3});
    for (int64_t axis = 0; axis < rank; ++axis) {
      const int64_t stride = dice.between(1, rank == 1 ? 5 : 2);
      w.push_back(stride * dice.between(1, 2) + (dice.one_in(3) ? 1 : 0));
      x.push_back(dice.between(3, 7));
      options.stride.values.push_back(stride);
      options.padding.values.push_back((w.back() - stride) / 2);
      options.output_padding.values.push_back(dice.between(0, stride - 1));
    }
    const auto body = [&](const Tensors& in) { return Tensors{relu(conv(in[0], in[1], options))}; };
    check_kernels({"hopper", body, {image(dice, x, dtype)}, {weights(dice, w, dtype, x[1])}}, device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, AVideosFirstLayerFoldsItsTapsIntoChannels) {
  for_seeds(shape_count(3), [&](TensorDice& dice, DType dtype) {
    const Shape w{88, dice.between(1, 4), dice.between(1, 3), dice.between(1, 5), dice.between(2, 7)};
    const ConvOptions options{
        {dice.between(1, 2), 2, dice.between(1, 2)}, {1, dice.between(0, 2), 3}, {dice.between(1, 2), 1, 1}};
    const auto body = [&](const Tensors& in) { return Tensors{relu(conv(in[0], in[1], options))}; };
    check_kernels(
        {"hopper", body, {with_nan(dice.normal({2, w[1], 4, 9, 11}, dtype), dice)}, {weights(dice, w, dtype, 40)}},
        device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, SoDoesAWaveforms) {
  for_seeds(shape_count(3), [&](TensorDice& dice, DType dtype) {
    const Shape w{48, dice.between(1, 4), dice.between(2, 11)};
    const ConvOptions options{dice.between(1, 5), dice.between(0, 3), dice.between(1, 2)};
    const auto body = [&](const Tensors& in) { return Tensors{relu(conv(in[0], in[1], options))}; };
    check_kernels({"hopper", body, {with_nan(dice.normal({2, w[1], 203}, dtype), dice)}, {weights(dice, w, dtype, 20)}},
                  device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, NearestUpsamplingFoldsIntoItsConvolution) {
  for_seeds(shape_count(4), [&](TensorDice& dice, DType dtype) {
    const Shape x{dice.between(1, 2), 8 * dice.between(1, 5), dice.between(2, 7), dice.between(3, 7)};
    const Shape w{dice.one_of({3, 24}), x[1], 3, dice.one_of({3, 5})};
    const Shape sizes{x[2] * dice.between(1, 2), x[3] * dice.between(1, w[3] / 2) * 2};
    const ConvOptions options{.padding = {1, dice.between(0, 2), dice.between(1, 2), dice.between(0, 2)}};
    const auto body = [&](const Tensors& in) {
      return Tensors{leaky_relu(conv(resize(in[0], sizes, {Interpolation::nearest}), in[1], options))};
    };
    KernelCase item{"hopper", body, {image(dice, x, dtype)}, {weights(dice, w, dtype, 9 * x[1])}};
    item.has_f32_reference = true;
    EXPECT_THAT(check_kernels(item, device, dice), testing::StartsWith("conv"));
  });
}

TEST_F(CudaOwnKernelsHopper, WorkOnTheRowsIsTheProductsPrologue) {
  for_seeds(shape_count(8), [&](TensorDice& dice, DType dtype) {
    const Shape x{dice.between(1, 3), 8 * dice.between(1, 40), dice.between(9, 14), dice.between(8, 14)};
    const Shape w{8 * dice.between(2, 24), x[1], 1, 1};
    const int64_t kind = dice.between(0, 2);
    const auto body = [&](const Tensors& in) {
      // The last is infinite at 0, with which the tails are filled.
      const Tensor rows = kind == 0 ? relu(in[0] * in[3] + in[4]) : kind == 1 ? in[0] * in[1] : log(abs(in[0]));
      return Tensors{relu(conv(rows, in[2]))};
    };
    const Tensor pixels = image(dice, x, dtype);
    const KernelCase item{
        "hopper",
        body,
        {channels_last(where(pixels == 0, 1, pixels)), dice.normal({x[0], x[1], 1, 1}, dtype)},
        {weights(dice, w, dtype, x[1]), dice.normal({x[1], 1, 1}, dtype), dice.normal({x[1], 1, 1}, dtype)}};
    EXPECT_THAT(check_kernels(item, device, dice), testing::Not(HasSubstr(",")));
  });
}

TEST_F(CudaOwnKernelsHopper, AnOddCountOfChannelsBetweenTwoConvolutionsCostsNoCopy) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) {
    const Tensor first = sigmoid(conv(in[0], in[1]) + in[2]);
    const Tensor second = conv(max_pool(first, 3, {1, 1}) + first, in[4], {.padding = 1, .groups = 45});
    return Tensors{conv(second, in[3], {.padding = 1}), sum(first, {1})};
  };
  const Tensor pixels = dice.normal({2, 16, 9, 11}, DType::f16);
  const KernelCase item{"hopper",
                        body,
                        {channels_last(where(pixels > 3, std::numeric_limits<double>::infinity(), pixels))},
                        {weights(dice, {45, 16, 1, 1}, DType::f16, 16), dice.normal({45, 1, 1}, DType::f16),
                         weights(dice, {24, 45, 3, 3}, DType::f16, 400), weights(dice, {45, 1, 3, 3}, DType::f16, 9)}};
  EXPECT_THAT(check_kernels(item, device, dice), testing::Not(HasSubstr("pad")));
}

TEST_F(CudaOwnKernelsHopper, AProductOfOddDepthIsPadded) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) { return Tensors{relu(matmul(transpose(in[0]), in[1]))}; };
  check_kernels({"hopper",
                 body,
                 {with_nan(dice.normal({2, 13, 520}, DType::f16), dice)},
                 {weights(dice, {13, 256}, DType::f16, 13)}},
                device, dice);
}

TEST_F(CudaOwnKernelsHopper, MixingTokensTransposesNothing) {
  for_seeds(shape_count(2), [&](TensorDice& dice, DType dtype) {
    const int64_t tokens = dice.between(9, 90);
    const auto body = [](const Tensors& in) {
      const Tensor hidden = relu(matmul(transpose(rms_norm(in[0])), in[1]) + in[2]);
      return Tensors{in[0] + transpose(matmul(hidden, in[3]))};
    };
    const KernelCase item{
        "hopper",
        body,
        {with_nan(dice.normal({3, tokens, 128}, dtype), dice)},
        {weights(dice, {tokens, 40}, dtype, tokens), dice.normal({40}, dtype), weights(dice, {40, tokens}, dtype, 40)}};
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("[a-z+]*, matmul.add.relu, matmul.add"));
  });
}

TEST_F(CudaOwnKernelsHopper, GeluIsAsCloseAsItsRoundingAtEveryF16) {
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

TEST_F(CudaOwnKernelsHopper, ADenseBlockCopiesNothing) {
  TensorDice dice(7);
  const auto body = [](const Tensors& in) {
    Tensors features{conv(in[0], in[1], {.padding = 1})};
    for (size_t i = 2; i < 5; ++i) features.push_back(leaky_relu(conv(concat(features, 1), in[i], {.padding = 1})));
    return Tensors{conv(concat(features, 1), in[5], {.padding = 1}) * 0.2 + features[0]};
  };
  KernelCase item{"hopper", body, {channels_last(dice.normal({2, 16, 9, 11}, DType::f16))}};
  for (const auto& [filters, channels] : {std::pair(32, 16), {16, 32}, {16, 48}, {16, 64}, {32, 80}})
    item.constants.push_back(weights(dice, {filters, channels, 3, 3}, DType::f16, 9 * channels));
  item.candidates = 3;
  EXPECT_THAT(check_kernels(item, device, dice), testing::Not(HasSubstr("concat")));
}

TEST_F(CudaOwnKernelsHopper, ProductsWithWeights) {
  for_seeds(shape_count(10), [&](TensorDice& dice, DType dtype) {
    const bool tall = dice.one_in(4);
    const Shape x{dice.between(1, 2), tall ? dice.between(1025, 1300) : dice.between(1, 150),
                  8 * dice.between(1, tall ? 36 : 80)};
    const int64_t width = dice.one_in(3) ? dice.between(2, 300) : 8 * dice.between(1, 36);
    const int64_t kind = width % 4 != 0 ? 1 + 2 * dice.between(0, 2) : dice.between(0, epilogue_kinds - 1);
    const auto body = [&](const Tensors& in) {
      return Tensors{finish(kind, matmul(in[0], in[3]), in[4], in[5], in[1], in[2])};
    };
    check_kernels(
        {"hopper",
         body,
         {with_nan(dice.normal(x, dtype), dice), dice.normal({x[0], x[1], width}, dtype),
          dice.normal({x[1], 1}, dtype)},
         {weights(dice, {x[2], width}, dtype, x[2]), dice.normal({width}, dtype), dice.normal({width}, dtype)}},
        device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, NarrowResultsLeaveInWholeRows) {
  TensorDice dice(1);
  for (const auto& [width, tile] : {std::pair(144, "192x192"), {96, "256x128-m2"}, {16, "64x64-pingpong"}}) {
    const auto body = [](const Tensors& in) { return Tensors{relu(matmul(in[0], in[1]))}; };
    KernelCase item{
        "hopper", body, {dice.normal({2, 1001, 24}, DType::f16), weights(dice, {2, 24, width}, DType::f16, 24)}};
    item.candidate = tile;
    check_kernels(item, device, dice);
  }
}

TEST_F(CudaOwnKernelsHopper, ProductsOfActivations) {
  for_seeds(shape_count(6), [&](TensorDice& dice, DType dtype) {
    const int64_t planes = dice.between(1, 4);
    const int64_t depth = 8 * dice.between(1, 30);
    const int64_t width = 8 * dice.between(1, 30);
    const bool transposed = dice.one_in(2);
    const Shape left{dice.one_in(4) ? 1 : planes, dice.between(1, 200), depth};
    const Shape right{dice.one_in(4) ? 1 : planes, transposed ? width : depth, transposed ? depth : width};
    const auto body = [&](const Tensors& in) {
      return Tensors{matmul(in[0], transposed ? transpose(in[1]) : in[1]) * 2};
    };
    check_kernels({"hopper", body, {dice.normal(left, dtype), with_nan(weights(dice, right, dtype, depth), dice)}},
                  device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, AShortcutFoldsIntoTheLastConvolution) {
  for_seeds(shape_count(16) / 4, [&](TensorDice& dice, DType dtype) {
    const int64_t stride = dice.between(1, 2);
    const int64_t filters = 8 * dice.between(1, 24);
    const int64_t taps = dice.one_in(2) ? 3 : 1;
    const Shape inner{dice.between(1, 3), 8 * dice.between(1, 20), dice.between(1, 12), dice.between(1, 12)};
    const Shape outer{inner[0], 8 * dice.between(1, 20), inner[2] * stride, inner[3] * stride};
    const auto body = [&](const Tensors& in) {
      const Tensor shortcut = conv(in[1], in[3], {.stride = stride}) + in[4] * 2;
      return Tensors{relu(conv(in[0], in[2], {.padding = taps / 2}) + in[4] + shortcut)};
    };
    const KernelCase item{
        "hopper",
        body,
        {image(dice, inner, dtype), image(dice, outer, dtype)},
        {weights(dice, {filters, inner[1], taps, taps}, dtype, inner[1] * taps * taps),
         weights(dice, {filters, outer[1], 1, 1}, dtype, outer[1]), dice.normal({filters, 1, 1}, dtype)}};
    EXPECT_EQ(check_kernels(item, device, dice), "conv+conv+add+add+relu");
  });
}

TEST_F(CudaOwnKernelsHopper, TwoProductsRunBackToBack) {
  for_seeds(shape_count(64) / 16, [&](TensorDice& dice, DType dtype) {
    const int64_t rows = 64 * device.properties().processors + dice.between(0, 700);
    const int64_t depth = 8 * dice.between(1, 12);
    const int64_t middle = 64 * dice.between(1, 4);
    const int64_t width = 8 * dice.between(1, 20);
    const bool keeps_middle = dice.one_in(2);
    const auto body = [&](const Tensors& in) {
      const Tensor first = matmul(in[0], in[2]) + in[3];
      const Tensor hidden = keeps_middle ? relu(first + in[1]) : gelu(first);
      const Tensor second = matmul(hidden, in[4]) + in[5];
      return keeps_middle ? Tensors{hidden, relu(second)} : Tensors{second + in[1]};
    };
    const KernelCase item{
        "hopper",
        body,
        {with_nan(dice.normal({rows, depth}, dtype), dice), dice.normal({rows, keeps_middle ? middle : width}, dtype)},
        {weights(dice, {depth, middle}, dtype, depth), dice.normal({middle}, dtype),
         weights(dice, {middle, width}, dtype, middle), dice.normal({width}, dtype)},
        Precision::f32,
        2};
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("matmul[a-z+]*matmul[a-z+]*"));
  });
}

TEST_F(CudaOwnKernelsHopper, ResultsGoStraightIntoAConcat) {
  for_seeds(shape_count(32) / 16, [&](TensorDice& dice, DType dtype) {
    const auto body = [](const Tensors& in) {
      return Tensors{concat({relu(conv(in[0], in[1], {.padding = 1})), silu(conv(in[0], in[2]))}, 1)};
    };
    const KernelCase item{"hopper",
                          body,
                          {image(dice, {2, 24, 9, 11}, dtype)},
                          {weights(dice, {8 * dice.between(2, 12), 24, 3, 3}, dtype, 216),
                           weights(dice, {8 * dice.between(2, 12), 24, 1, 1}, dtype, 24)}};
    EXPECT_EQ(check_kernels(item, device, dice), "conv+relu, conv+silu");
  });
}

TEST_F(CudaOwnKernelsHopper, SomeOfAnImagesChannelsAreReadWhereTheyLie) {
  for_seeds(shape_count(32) / 16, [&](TensorDice& dice, DType dtype) {
    const int64_t half = 8 * dice.between(1, 10);
    const int64_t stride = dice.between(1, 2);
    const auto body = [&](const Tensors& in) {
      const Tensors halves = split(in[0], {half, half}, 1);
      return Tensors{conv(halves[0], in[1], {.stride = stride, .padding = 1}), conv(halves[1], in[2]) + halves[0]};
    };
    const KernelCase item{
        "hopper",
        body,
        {image(dice, {dice.between(1, 3), 2 * half, dice.between(1, 12), 11}, dtype)},
        {weights(dice, {40, half, 3, 3}, dtype, 9 * half), weights(dice, {half, half, 1, 1}, dtype, half)}};
    EXPECT_EQ(check_kernels(item, device, dice), "conv, conv+add");
  });
}

TEST_F(CudaOwnKernelsHopper, PatchesAreEmbeddedByAProduct) {
  TensorDice dice(1);
  for (const int64_t side : {8, 14}) {
    const auto body = [&](const Tensors& in) { return Tensors{conv(in[0], in[1], {.stride = side}) + in[2]}; };
    const KernelCase item{
        "hopper",
        body,
        {with_nan(dice.normal({2, 3, 3 * side, 5 * side}, DType::f32), dice)},
        {weights(dice, {40, 3, side, side}, DType::f32, 3 * side * side), dice.normal({40, 1, 1}, DType::f32)},
        Precision::f16};
    EXPECT_THAT(check_kernels(item, device, dice),
                testing::AllOf(testing::StartsWith("cast+copy, "), HasSubstr("matmul+add")));
  }
}

TEST_F(CudaOwnKernelsHopper, Attention) {
  for_seeds(shape_count(16) / 2, [&](TensorDice& dice, DType dtype) {
    const auto length = [&] { return dice.one_in(6) ? 1 : dice.between(2, dice.one_in(2) ? 70 : 210); };
    const int64_t batch = dice.between(1, 2);
    const int64_t heads = dice.between(1, 2);
    const int64_t sharers = dice.between(1, 2);
    const int64_t queries = length();
    const int64_t keys = std::max<int64_t>(length(), 2);
    const int64_t size = dice.one_in(3) ? 64 : 8 * dice.between(4, 32);
    const int64_t masking = dice.between(0, 3);  // none, by key, a random bias, or that with rows that see no key
    Tensor mask = dice.normal({batch, 1, 1, masking == 1 ? 1 : queries, keys}, DType::f32);
    const double masked =
        dice.one_in(2) ? std::numeric_limits<float>::lowest() : -std::numeric_limits<double>::infinity();
    mask = where(mask > 1, masked, mask);
    if (masking == 3) mask = where(dice.normal({queries, 1}, DType::f32) > 1, masked, mask);
    const double scale = dice.one_of({1, 1, 12, -12}) / std::sqrt(size);  // steep scores outgrow their first tile
    const auto body = [&](const Tensors& in) {
      const Tensor q = permute(in[0], {0, 2, 3, 1, 4});
      const Tensor kv = permute(in[1], {2, 0, 3, 4, 1, 5});
      const Tensor scores = matmul(q, transpose(select(kv, 0, 0))) * scale;
      return Tensors{matmul(softmax(masking > 0 ? scores + in[2] : scores), select(kv, 0, 1))};
    };
    // Values that the narrow type holds exactly, so that the reference can stay in f32.
    const auto values = [&](const Shape& shape) { return cast(dice.normal(shape, dtype), DType::f32); };
    KernelCase item{"hopper",
                    body,
                    {values({batch, queries, heads, sharers, size}), values({batch, keys, 2, heads, 1, size}), mask}};
    item.precision = dtype == DType::f16 ? Precision::f16 : Precision::bf16;
    item.has_f32_reference = true;
    EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("attention"));
  });
}

TEST_F(CudaOwnKernelsHopper, HeadsOfAnOddSizeArePadded) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) {
    return Tensors{matmul(softmax(matmul(in[0], transpose(in[1])) / 6), in[2])};
  };
  const auto values = [&](int64_t rows, int64_t size) {
    return cast(dice.normal({3, rows, size}, DType::f16), DType::f32);
  };
  KernelCase item{"hopper", body, {with_nan(values(70, 36), dice), values(90, 36), values(90, 21)}, {}, Precision::f16};
  item.has_f32_reference = true;
  EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("attention"));
}

TEST_F(CudaOwnKernelsHopper, LongAttentionSkipsWhatItsMaskHides) {
  int64_t masking = 0;
  for_seeds(shape_count(4), [&](TensorDice& dice, DType /*dtype*/) {
    const int64_t queries = dice.between(128, 200);
    const int64_t keys = dice.between(384, 420);
    const int64_t size = dice.one_of({16, 32, 136});
    const Tensor query = reshape(arange(0, queries), {queries, 1});
    const Tensor key = arange(0, keys);
    // Causal, padded, with a window, and causal with queries that see no key.
    const std::array shown{key <= 2 * query, reshape(key < dice.between(1, 300), {1, keys}), abs(key - 2 * query) < 70,
                           (key <= query) & (key > 20)};
    const Tensor mask = cast(where(shown.at(masking++ % 4), 0.0, std::numeric_limits<float>::lowest()), DType::f32);
    const auto body = [&](const Tensors& in) {
      return Tensors{matmul(softmax(matmul(in[0], transpose(in[1])) * 0.1 + in[3]), in[2])};
    };
    const auto values = [&](int64_t rows) { return cast(dice.normal({2, 2, rows, size}, DType::f16), DType::f32); };
    KernelCase item{"hopper", body, {values(queries), values(keys), values(keys), mask}, {}, Precision::f16};
    item.has_f32_reference = true;
    EXPECT_THAT(check_kernels(item, device, dice), testing::ContainsRegex("min.*attention"));
  });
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

TEST_F(CudaOwnKernelsHopper, AGatherIgnoresWhatLiesPastItsIndices) {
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

TEST_F(CudaOwnKernelsHopper, DependentLaunchChangesNoBit) {
  TensorDice dice(1);
  const Tensor x = image(dice, {2, 64, 9, 9}, DType::f16).to(device);
  const Tensor w = weights(dice, {64, 64, 3, 3}, DType::f16, 2000).to(device);
  const auto result = [&](const char* setting) {
    setenv("RABBET_DEPENDENT_LAUNCH", setting, 1);
    const auto body = [&](Tensor y) {
      for (int i = 0; i < 4; ++i) y = y + max_pool(conv(y, w, {.padding = 1}), 1) * tanh(mean(y, {1}, {true}));
      return y;
    };
    const auto function = compile(body, {.tune = Tune::off});
    function(x);
    const Tensor replayed = function(x);
    unsetenv("RABBET_DEPENDENT_LAUNCH");
    return cast(replayed, DType::f32).to_vector<float>();
  };
  EXPECT_THAT(result("1"), testing::Pointwise(testing::NanSensitiveFloatEq(), result("0")));
}

/// Notes the source of every candidate.
class Lister final : public LikeAGpu {
 public:
  std::string_view name() const override { return "lister"; }
  std::string version() const override { return {}; }
  std::unique_ptr<Kernel> build(const Group& /*group*/, DeviceImpl& /*device*/,
                                const std::string& /*name*/) const override {
    return nullptr;
  }
  Fit accepts(const Group& /*group*/, const Target& /*target*/) const override { return {}; }
  Fit accepts_merged(const Group& group, const Target& target) const override {
    const Target smallest = Target::gpu(90, 1);  // on which a back-to-back GEMM pays even with few rows
    if (cuda::hopper_provider().accepts(group, smallest).kind == Fit::no) return Fit::declined();
    const cuda::hopper::Problem problem = cuda::hopper::problem_of(group);
    for (const auto& schedule : cuda::hopper::schedules_for(problem, group, target))
      sources[cat(problem.gemm1 ? "b2b " : "", schedule.tiling.name())] = gemm_kernel(group, problem, schedule).source;
    return {};
  }

  mutable std::map<std::string, std::string> sources;
};

TEST(Hopper, EachKindOfKernelAssembles) {
  if (const std::string error = error_of(cuda::compiler_version); error != "no error") GTEST_SKIP() << error;
  const Lister lister;
  const Tensor w = zeros({128, 128}, DType::f16);
  Trace trace(cpu_device());
  const Tensor x = trace.input({DType::f16, {1100, 128}, {128, 1}, &cpu_device()});
  const Tensor folded = relu(matmul(x, w) + matmul(trace.input(impl_of(zeros({1100, 128}, DType::f16))), w * 2) + x);
  predict_plan(trace.finish({matmul(folded, w)}).graph, {.target = h100, .providers = {&lister}, .persistent = true});
  const std::vector<std::string> names{"128x128-pingpong-multicast", "64x64-splitk3-ctas2", "b2b 128x128"};
  parallel_tasks(names.size(), [&](size_t i) {
    EXPECT_EQ(error_of([&] { cuda::kernel_cubin(lister.sources.at(names[i]), 90); }), "no error");
    EXPECT_THAT(lister.sources.at(names[i]), HasSubstr("MainloopParams<2>"));
  });
}

}  // namespace
}  // namespace rabbet::test
