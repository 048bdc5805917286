// Convolutions on wgmma, over seeded random shapes.
#include <limits>

#include "cuda/tensor_cores.h"

namespace rabbet::test::tensor_cores {
namespace {

using namespace detail;
using testing::HasSubstr;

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

TEST_F(CudaOwnKernelsGemm, TransposedConvolutionsAreTheirPhases) {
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
    check_kernels({provider(), body, {image(dice, x, dtype)}, {weights(dice, w, dtype, x[1])}}, device, dice);
  });
}

TEST_F(CudaOwnKernelsGemm, AVideosFirstLayerFoldsItsTapsIntoChannels) {
  for_seeds(shape_count(3), [&](TensorDice& dice, DType dtype) {
    const Shape w{88, dice.between(1, 4), dice.between(1, 3), dice.between(1, 5), dice.between(2, 7)};
    const ConvOptions options{
        {dice.between(1, 2), 2, dice.between(1, 2)}, {1, dice.between(0, 2), 3}, {dice.between(1, 2), 1, 1}};
    const auto body = [&](const Tensors& in) { return Tensors{relu(conv(in[0], in[1], options))}; };
    check_kernels(
        {provider(), body, {with_nan(dice.normal({2, w[1], 4, 9, 11}, dtype), dice)}, {weights(dice, w, dtype, 40)}},
        device, dice);
  });
}

TEST_F(CudaOwnKernelsGemm, SoDoesAWaveforms) {
  for_seeds(shape_count(3), [&](TensorDice& dice, DType dtype) {
    const Shape w{48, dice.between(1, 4), dice.between(2, 11)};
    const ConvOptions options{dice.between(1, 5), dice.between(0, 3), dice.between(1, 2)};
    const auto body = [&](const Tensors& in) { return Tensors{relu(conv(in[0], in[1], options))}; };
    check_kernels(
        {provider(), body, {with_nan(dice.normal({2, w[1], 203}, dtype), dice)}, {weights(dice, w, dtype, 20)}}, device,
        dice);
  });
}

TEST_F(CudaOwnKernelsGemm, NearestUpsamplingFoldsIntoItsConvolution) {
  for_seeds(shape_count(4), [&](TensorDice& dice, DType dtype) {
    const Shape x{dice.between(1, 2), 8 * dice.between(1, 5), dice.between(2, 7), dice.between(3, 7)};
    const Shape w{dice.one_of({3, 24}), x[1], 3, dice.one_of({3, 5})};
    const Shape sizes{x[2] * dice.between(1, 2), x[3] * dice.between(1, w[3] / 2) * 2};
    const ConvOptions options{.padding = {1, dice.between(0, 2), dice.between(1, 2), dice.between(0, 2)}};
    const auto body = [&](const Tensors& in) {
      return Tensors{leaky_relu(conv(resize(in[0], sizes, {Interpolation::nearest}), in[1], options))};
    };
    KernelCase item{provider(), body, {image(dice, x, dtype)}, {weights(dice, w, dtype, 9 * x[1])}};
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

TEST_F(CudaOwnKernelsGemm, AnOddCountOfChannelsBetweenTwoConvolutionsCostsNoCopy) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) {
    const Tensor first = sigmoid(conv(in[0], in[1]) + in[2]);
    const Tensor second = conv(max_pool(first, 3, {1, 1}) + first, in[4], {.padding = 1, .groups = 45});
    return Tensors{conv(second, in[3], {.padding = 1}), sum(first, {1})};
  };
  const Tensor pixels = dice.normal({2, 16, 9, 11}, DType::f16);
  const KernelCase item{provider(),
                        body,
                        {channels_last(where(pixels > 3, std::numeric_limits<double>::infinity(), pixels))},
                        {weights(dice, {45, 16, 1, 1}, DType::f16, 16), dice.normal({45, 1, 1}, DType::f16),
                         weights(dice, {24, 45, 3, 3}, DType::f16, 400), weights(dice, {45, 1, 3, 3}, DType::f16, 9)}};
  EXPECT_THAT(check_kernels(item, device, dice), testing::Not(HasSubstr("pad")));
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

TEST_F(CudaOwnKernelsGemm, AShortcutFoldsIntoTheLastConvolution) {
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
        provider(),
        body,
        {image(dice, inner, dtype), image(dice, outer, dtype)},
        {weights(dice, {filters, inner[1], taps, taps}, dtype, inner[1] * taps * taps),
         weights(dice, {filters, outer[1], 1, 1}, dtype, outer[1]), dice.normal({filters, 1, 1}, dtype)}};
    EXPECT_EQ(check_kernels(item, device, dice), "conv+conv+add+add+relu");
  });
}

TEST_F(CudaOwnKernelsGemm, ResultsGoStraightIntoAConcat) {
  for_seeds(shape_count(32) / 16, [&](TensorDice& dice, DType dtype) {
    const auto body = [](const Tensors& in) {
      return Tensors{concat({relu(conv(in[0], in[1], {.padding = 1})), silu(conv(in[0], in[2]))}, 1)};
    };
    const KernelCase item{provider(),
                          body,
                          {image(dice, {2, 24, 9, 11}, dtype)},
                          {weights(dice, {8 * dice.between(2, 12), 24, 3, 3}, dtype, 216),
                           weights(dice, {8 * dice.between(2, 12), 24, 1, 1}, dtype, 24)}};
    EXPECT_EQ(check_kernels(item, device, dice), "conv+relu, conv+silu");
  });
}

TEST_F(CudaOwnKernelsGemm, SomeOfAnImagesChannelsAreReadWhereTheyLie) {
  for_seeds(shape_count(32) / 16, [&](TensorDice& dice, DType dtype) {
    const int64_t half = 8 * dice.between(1, 10);
    const int64_t stride = dice.between(1, 2);
    const auto body = [&](const Tensors& in) {
      const Tensors halves = split(in[0], {half, half}, 1);
      return Tensors{conv(halves[0], in[1], {.stride = stride, .padding = 1}), conv(halves[1], in[2]) + halves[0]};
    };
    const KernelCase item{
        provider(),
        body,
        {image(dice, {dice.between(1, 3), 2 * half, dice.between(1, 12), 11}, dtype)},
        {weights(dice, {40, half, 3, 3}, dtype, 9 * half), weights(dice, {half, half, 1, 1}, dtype, half)}};
    EXPECT_EQ(check_kernels(item, device, dice), "conv, conv+add");
  });
}

TEST_F(CudaOwnKernelsGemm, PatchesAreEmbeddedByAProduct) {
  TensorDice dice(1);
  for (const int64_t side : {8, 14}) {
    const auto body = [&](const Tensors& in) { return Tensors{conv(in[0], in[1], {.stride = side}) + in[2]}; };
    const KernelCase item{
        provider(),
        body,
        {with_nan(dice.normal({2, 3, 3 * side, 5 * side}, DType::f32), dice)},
        {weights(dice, {40, 3, side, side}, DType::f32, 3 * side * side), dice.normal({40, 1, 1}, DType::f32)},
        Precision::f16};
    EXPECT_THAT(check_kernels(item, device, dice),
                testing::AllOf(testing::StartsWith("cast+copy, "), HasSubstr("matmul+add")));
  }
}

}  // namespace
}  // namespace rabbet::test::tensor_cores
