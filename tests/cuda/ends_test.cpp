// The kernels for the two ends of an image network, against the reference.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/device.h"
#include "core/text.h"
#include "cuda/own_kernels.h"

namespace rabbet::test {
namespace {

using detail::cat;
using std::int64_t;
using testing::HasSubstr;
using testing::Not;

/// No comma: the whole function is one step.
const auto is_one_step = Not(HasSubstr(","));

class CudaOwnKernelsStem : public CudaTest {
 protected:
  enum class Image : std::uint8_t { planar, narrow_planar, narrow_interleaved, bytes };
  enum class Work : std::uint8_t { nothing, relu, clip, scaled_silu };

  struct Stem {
    Shape image;
    Shape filters;
    ConvOptions conv;
    int64_t pool = 0;
    PoolOptions pooling;
    Image given = Image::planar;
    Work work = Work::relu;
    bool scales_after_pool = false;
    bool stays_channels_last = true;
    DType dtype = DType::f16;
  };

  static Tensor run(const Stem& stem, const Tensors& in) {
    const auto& [image, filters, bias, scale, mean] = std::tie(in[0], in[1], in[2], in[3], in[4]);
    const bool is_interleaved = stem.given == Image::narrow_interleaved || stem.given == Image::bytes;
    Tensor x = stem.given == Image::bytes ? (cast(image, DType::f32) - mean) / 64 : image;
    Tensor y = conv(cast(is_interleaved ? permute(x, {0, 3, 1, 2}) : x, stem.dtype), filters, stem.conv);
    if (stem.work == Work::relu) y = relu(y + bias);
    if (stem.work == Work::clip) y = clip(y + bias, -1, 6);
    if (stem.work == Work::scaled_silu) y = silu(y) * scale;
    if (stem.pool > 0) y = max_pool(y, stem.pool, stem.pooling);
    if (stem.pool > 0 && stem.scales_after_pool) y = cast(y, DType::f32) * scale;
    return stem.stays_channels_last ? channels_last(y) : y;
  }

  void check(const Stem& stem, TensorDice& dice, size_t candidates = 1) {
    const Shape& size = stem.image;
    const Shape interleaved{size[0], size[2], size[3], size[1]};
    const Tensor image = stem.given == Image::bytes
                             ? cast(clip(dice.normal(interleaved, DType::f32, 50) + 128, 0, 255), DType::u8)
                             : with_nan(dice.normal(stem.given == Image::narrow_interleaved ? interleaved : size,
                                                    stem.given == Image::planar ? DType::f32 : stem.dtype),
                                        dice);
    const Shape by_channel{stem.filters[0], 1, 1};
    const double deviation = 1 / std::sqrt(size[1] * stem.filters[2] * stem.filters[3]);
    const KernelCase item{
        .provider = "stem",
        .body = [&](const Tensors& in) { return Tensors{run(stem, in)}; },
        .arguments = {image},
        .constants = {dice.normal(stem.filters, stem.dtype, deviation), dice.normal(by_channel, stem.dtype),
                      dice.normal(by_channel, stem.dtype), dice.normal({size[1]}, DType::f32, 9) + 128},
        .precision = stem.dtype == DType::f32   ? Precision::tf32
                     : stem.dtype == DType::f16 ? Precision::f16
                                                : Precision::bf16,
        .candidates = candidates};
    EXPECT_THAT(check_kernels(item, device, dice), is_one_step);
  }

  /// Chooses all but the windows and the image's size.
  static Stem varied(TensorDice& dice, int64_t filter_height, int64_t filter_width) {
    const int64_t channels = dice.between(1, 4);
    return {.image = {dice.between(1, 3), channels, 1, 1},
            .filters = {8 * dice.between(1, dice.one_in(4) ? 20 : 8), channels, filter_height, filter_width},
            .given = static_cast<Image>(dice.between(0, 3)),
            .work = static_cast<Work>(dice.between(0, 3)),
            .scales_after_pool = dice.one_in(4),
            .stays_channels_last = !dice.one_in(4),
            .dtype = dice.one_in(3) ? DType::bf16 : DType::f16};
  }

  static PerAxis any_padding(TensorDice& dice, int64_t most) {
    return {dice.between(0, most), dice.between(0, most), dice.between(0, most), dice.between(0, most)};
  }
};

TEST_F(CudaOwnKernelsStem, RandomWindows) {
  for (int seed = 0; seed < shape_count(3); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(~seed);  // not the next test's choices
    Stem stem = varied(dice, dice.between(1, 7), dice.between(1, 7));
    stem.conv = {.stride = {dice.between(1, 3), dice.between(1, 4)},
                 .padding = any_padding(dice, 3),
                 .dilation = dice.one_in(4) ? 2 : 1};
    stem.image[2] = dice.between(19, 30);
    stem.image[3] = dice.between(21, 50);
    if (seed % 2 == 0 && stem.conv.dilation.values[0] == 1) stem.pool = dice.between(2, 3);
    stem.pooling = {.stride = dice.between(1, 3), .padding = any_padding(dice, 1), .ceil_mode = dice.one_in(3)};
    check(stem, dice);
  }
}

TEST_F(CudaOwnKernelsStem, RandomHalvingStems) {
  for (int seed = 0; seed < shape_count(3); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    Stem stem = varied(dice, dice.between(1, 8), dice.between(1, 8));
    stem.conv = {.stride = 2, .padding = any_padding(dice, 3)};
    stem.image[2] = dice.between(12, 25);
    stem.image[3] = dice.between(12, dice.one_in(3) ? 260 : 80);
    stem.pool = 3;
    stem.pooling = {.stride = 2, .padding = any_padding(dice, 1), .ceil_mode = dice.one_in(3)};
    check(stem, dice);
  }
}

TEST_F(CudaOwnKernelsStem, HalvingStemsInTf32) {
  if (device.properties().compute_capability != 90) GTEST_SKIP() << "no Hopper GPU";
  for (int seed = 0; seed < shape_count(3); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    Stem stem = varied(dice, seed == 0 ? 7 : dice.between(1, 8), seed == 0 ? 7 : dice.between(1, 8));
    stem.dtype = DType::f32;
    stem.conv = {.stride = 2, .padding = any_padding(dice, 3)};
    stem.image = {stem.image[0], stem.filters[1] = 4, dice.between(12, 25),
                  dice.between(12, dice.one_in(3) ? 260 : 80)};
    stem.pool = 3;
    stem.pooling = {.stride = 2, .padding = any_padding(dice, 1), .ceil_mode = dice.one_in(3)};
    check(stem, dice, 2);
  }
}

TEST_F(CudaOwnKernelsStem, CommonStems) {
  const std::array<Stem, 5> stems{{
      {{2, 3, 22, 224}, {64, 3, 7, 7}, {.stride = 2, .padding = 3}, 3, {.stride = 2, .padding = 1}},
      {{2, 3, 40, 56}, {32, 3, 3, 3}, {.stride = 2, .padding = 1}},
      {{2, 3, 40, 56}, {96, 3, 4, 4}, {.stride = 4}},
      {{1, 3, 40, 56}, {16, 3, 6, 6}, {.stride = 2, .padding = 2}},
      {{1, 3, 67, 67}, {64, 3, 11, 11}, {.stride = 4, .padding = 2}, 3, {.stride = 2}},
  }};
  TensorDice dice(1);
  // With more shapes, every candidate runs.
  const bool is_thorough = shape_count(0) > 0;
  for (size_t i = 0; i < (is_thorough ? stems.size() : 1); ++i) check(stems[i], dice, is_thorough ? 17 : 1);
}

TEST_F(CudaOwnKernelsStem, FiltersAndResidualAsArguments) {
  TensorDice dice(2);
  const auto body = [](const Tensors& in) { return Tensors{conv(in[0], in[1], {.padding = 1}) + in[2]}; };
  const auto interleaved = [&](const Shape& shape) { return channels_last(dice.normal(shape, DType::f16)); };
  const Tensors arguments{interleaved({2, 4, 9, 13}), interleaved({24, 4, 3, 3}), interleaved({2, 24, 9, 13})};
  EXPECT_THAT(check_kernels({"stem", body, arguments}, device, dice), is_one_step);
}

using CudaOwnKernelsFewRows = CudaTest;

TEST_F(CudaOwnKernelsFewRows, RandomProducts) {
  for (int seed = 0; seed < shape_count(6); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    const DType dtype = dice.one_in(3) ? DType::bf16 : DType::f16;
    const int64_t rows = dice.between(1, dice.one_in(4) ? 40 : 9);
    const int64_t terms = 8 * dice.between(1, dice.one_in(3) ? 600 : 40);
    const int64_t columns = dice.one_in(2) ? 8 * dice.between(1, 9) : dice.between(1, 75);
    const auto body = [&](const Tensors& in) -> Tensors {
      const Tensor product = matmul(in[0], transpose(in[2]));
      switch (seed % 5) {
        case 0: return {cast(product + in[3], DType::f32)};
        case 1: return {relu(product + in[3] + in[1])};
        case 2: return {gelu(product) * in[3]};
        case 3: return {contiguous(transpose(product))};
        default: return {product};
      }
    };
    const Tensor x = dice.normal({rows, terms}, dtype);
    KernelCase item{"few_rows", body, {rows > 1 ? with_nan(x, dice) : x, dice.normal({rows, columns}, dtype)}};
    Tensors& parameters = dice.one_in(4) ? item.arguments : item.constants;
    const Tensor weights = dice.normal({columns, terms}, dtype, 1 / std::sqrt(terms));
    parameters.insert(parameters.end(), {with_nan(weights, dice), dice.normal({columns}, dtype)});
    check_kernels(item, device, dice);
  }
}

TEST_F(CudaOwnKernelsFewRows, SqueezeAndExcite) {
  TensorDice dice(3);
  const auto body = [](const Tensors& in) { return Tensors{sigmoid(conv(relu(conv(in[0], in[1]) + in[2]), in[3]))}; };
  const Tensors constants{dice.normal({24, 96, 1, 1}, DType::f16, 0.1), dice.normal({24, 1, 1}, DType::f16),
                          dice.normal({96, 24, 1, 1}, DType::f16, 0.2)};
  EXPECT_EQ(check_kernels({"few_rows", body, {dice.normal({3, 96, 1, 1}, DType::f16)}, constants}, device, dice),
            "conv+add+relu, conv+sigmoid");
}

TEST_F(CudaOwnKernelsFewRows, GlobalPoolAndClassifier) {
  if (!detail::Target::gpu(device.properties().compute_capability).has_clusters) GTEST_SKIP() << "it takes clusters";
  for (int seed = 0; seed < shape_count(2); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    const DType dtype = seed % 2 == 0 ? DType::f16 : DType::bf16;
    const int64_t channels = 8 * dice.between(1, 256);
    // It takes two blocks an SM at most, and a cluster of eight for each image and 64 columns.
    const int64_t clusters = std::min(device.properties().processors / 4, 6);
    const int64_t images = dice.between(1, std::min<int64_t>(clusters, 2));
    const int64_t columns = dice.between(2, 64 * (clusters / images));
    const auto body = [](const Tensors& in) {
      return Tensors{cast(matmul(mean(permute(in[0], {0, 3, 1, 2}), {2, 3}), in[1]) + in[2], DType::f32)};
    };
    const Tensor features = dice.normal({images, dice.between(2, 8), dice.between(1, 8), channels}, dtype);
    const Tensors constants{with_nan(dice.normal({channels, columns}, dtype, 4 / std::sqrt(channels)), dice),
                            dice.normal({columns}, dtype)};
    const KernelCase item{"few_rows", body, {images > 1 ? with_nan(features, dice) : features}, constants};
    EXPECT_THAT(check_kernels(item, device, dice), is_one_step);
  }
}

using CudaOwnKernelsGlobalPool = CudaTest;

TEST_F(CudaOwnKernelsGlobalPool, RandomColumnReductions) {
  for (int seed = 0; seed < shape_count(3); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    const int64_t channels = dice.between(1, 40) * (dice.one_in(3) ? 2 : 8);
    const Shape shape{dice.between(1, 9), dice.between(2, seed % 2 == 0 ? 70 : 900), channels};
    const auto body = [&](const Tensors& in) -> Tensors {
      // The second reduction walks backward.
      const Tensor pooled = mean(in[0], {1}, {.keep_dims = true});
      if (seed % 3 == 0) return {pooled, max(in[0], {1})};
      return {seed % 3 == 1 ? in[0] - pooled : cast(argmax(in[0], {1}), DType::f32)};
    };
    check_kernels({"generated", body, {with_nan(dice.normal(shape, DType::f16), dice)}}, device, dice);
  }
}

}  // namespace
}  // namespace rabbet::test
