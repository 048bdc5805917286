// The convolutions that run without tensor cores: `depthwise` and `direct`.
#include <array>

#include "core/text.h"
#include "cuda/own_kernels.h"

namespace rabbet::test {
namespace {

using detail::cat;
using std::int64_t;

/// A convolution whose sizes are drawn axis by axis.
struct Layer {
  Layer(int64_t batch, int64_t channels, int64_t filters, int64_t groups)
      : input{batch, channels}, weight{filters, channels / groups}, options{{}, {}, {}, groups} {}

  void add_axis(TensorDice& dice, int64_t taps, int64_t stride, int64_t dilation, int64_t most_results) {
    const int64_t reach = (taps - 1) * dilation + 1;
    const bool is_centred = !dice.one_in(3);
    const int64_t before = is_centred ? reach / 2 : dice.between(0, reach + 1);
    const int64_t after = is_centred ? reach / 2 : dice.between(0, reach + 1);
    input.push_back(std::max<int64_t>(1, dice.between(0, most_results * stride - 1) + reach - before - after));
    weight.push_back(taps);
    options.stride.values.push_back(stride);
    options.dilation.values.push_back(dilation);
    std::vector<int64_t>& padding = options.padding.values;
    padding.insert(padding.begin() + std::ssize(padding) / 2, before);
    padding.push_back(after);
  }

  /// With a NaN in its input, and one of several epilogues. Its weights are arguments at times.
  KernelCase drawn(const std::string& provider, DType dtype, bool channels_last, TensorDice& dice) const {
    Shape per_filter(input.size() - 1, 1);
    per_filter[0] = weight[0];
    const Shape result = conv_shape(input, weight, options);
    const auto laid_out = [&](const Tensor& x) { return channels_last ? rb::channels_last(x) : x; };
    const int64_t epilogue = dice.between(0, 5);
    const auto body = [epilogue, options = options](const Tensors& all) {
      const Tensor y = conv(all[0], all[2], options);
      const Tensor &other = all[1], &bias = all[3];
      switch (epilogue) {
        case 0: return Tensors{y};
        case 1: return Tensors{relu(y + bias)};
        case 2: return Tensors{clip(y + bias, -0.5, 1)};
        case 3: return Tensors{silu(y + bias) + other};
        case 4: return Tensors{hard_swish(y) * bias};
        default: return Tensors{cast(y + bias + other, y.dtype() == DType::f32 ? DType::f64 : DType::f32)};
      }
    };
    KernelCase item{
        provider, body, {laid_out(with_nan(dice.normal(input, dtype), dice)), laid_out(dice.normal(result, dtype))}};
    Tensors& parameters = dice.one_in(3) ? item.arguments : item.constants;
    parameters.insert(parameters.end(), {dice.normal(weight, dtype, 0.3), dice.normal(per_filter, dtype)});
    return item;
  }

  std::string text() const {
    return cat(input, " by ", weight, ", stride ", options.stride.values, ", padding ", options.padding.values,
               ", dilation ", options.dilation.values);
  }

  Shape input;
  Shape weight;
  ConvOptions options;
};

/// The reason that a provider gives for declining a convolution.
std::string refusal(const std::string& provider, const TensorSpec& x, const Shape& weight, const ConvOptions& options,
                    const std::string& target = "sm_90") {
  const Function function = compile([&](const Tensor& a, const Tensor& w) { return conv(a, w, options); });
  for (const Step& step : function.predict({x, {weight, x.dtype}}, target).steps) {
    for (const Candidate& declined : step.declined) {
      if (declined.provider == provider) return declined.rejection;
    }
  }
  return "none";
}

class CudaOwnKernelsDepthwise : public CudaTest {};
class CudaOwnKernelsDirect : public CudaTest {};

TEST_F(CudaOwnKernelsDepthwise, RandomShapesMatchTheReference) {
  for (int seed = 0; seed < shape_count(8); ++seed) {
    TensorDice dice(seed);
    const int64_t channels = dice.one_of({2, 8, 8}) * dice.between(1, 13);
    Layer layer(dice.between(1, 3), channels, channels, channels);
    for (int axes = dice.one_in(6) ? 1 : 2; axes > 0; --axes)
      layer.add_axis(dice, dice.one_of({1, 2, 3, 3, 5, 7, 9}), dice.one_of({1, 1, 2, 3}), dice.one_of({1, 1, 1, 2, 3}),
                     18);
    SCOPED_TRACE(cat("seed ", seed, ": ", layer.text()));
    check_kernels(layer.drawn("depthwise", dice.one_of({DType::f16, DType::bf16, DType::f32}), true, dice), device,
                  dice);
  }
}

// Small tensors are offered only small tiles, so those of large ones are named here.
TEST_F(CudaOwnKernelsDepthwise, LargeTilesMatchTheReference) {
  constexpr std::array tiles{std::tuple(7, 1, "t2x7-b32x4-s8-r14"),     std::tuple(3, 2, "t2x7-b48x4-s3-r5"),
                             std::tuple(3, 1, "t4x4-b64x2-s4-r7-even"), std::tuple(7, 1, "t1x14-b64x1-s8-r4"),
                             std::tuple(5, 2, "t2x4-b16x8-s4-r28"),     std::tuple(5, 1, "t1x8-b96x2-s2-r9")};
  for (int seed = 0; seed < shape_count(4); ++seed) {
    TensorDice dice(seed);
    const auto [taps, stride, tile] = tiles[seed % tiles.size()];
    const int64_t channels = 8 * dice.between(1, 10);
    Layer layer(dice.between(1, 2), channels, channels, channels);
    for (int axis = 0; axis < 2; ++axis) layer.add_axis(dice, taps, stride, dice.one_in(5) ? 2 : 1, 32);
    SCOPED_TRACE(cat("seed ", seed, ": ", layer.text()));
    KernelCase item = layer.drawn("depthwise", DType::f16, true, dice);
    item.candidate = tile;
    check_kernels(item, device, dice);
  }
}

TEST_F(CudaOwnKernelsDepthwise, LayersFollowEachOtherInBothDirections) {
  TensorDice dice(1);
  const auto body = [](const Tensors& all) {
    Tensor y = all[0];
    for (int i = 0; i < 3; ++i) y = relu(conv(y, all[1], {.padding = 1, .groups = 24}) + all[2]);
    return Tensors{y};
  };
  const KernelCase item{"depthwise",
                        body,
                        {channels_last(dice.normal({2, 24, 9, 11}, DType::f16))},
                        {dice.normal({24, 1, 3, 3}, DType::f16, 0.3), dice.normal({24, 1, 1}, DType::f16)}};
  EXPECT_EQ(check_kernels(item, device, dice), "conv+add+relu, conv+add+relu, conv+add+relu");
}

TEST_F(CudaOwnKernelsDepthwise, ANormOverTheChannelsIsMerged) {
  for (int seed = 0; seed < shape_count(3); ++seed) {
    TensorDice dice(seed);
    const int64_t channels = dice.one_of({24, 40, 64, 80, 96, 192});
    const DType dtype = dice.one_of({DType::f16, DType::bf16, DType::f32});
    Layer layer(dice.between(1, 2), channels, channels, channels);
    const int64_t taps = dice.one_of({3, 5, 7});
    for (int axis = 0; axis < 2; ++axis) layer.add_axis(dice, taps, dice.one_of({1, 1, 2}), dice.one_in(5) ? 2 : 1, 16);
    SCOPED_TRACE(cat("seed ", seed, ": ", layer.text()));
    const auto body = [&](const Tensors& all) {
      const Tensor y = permute(conv(all[0], all[1], layer.options) + all[2], {0, 2, 3, 1});
      return Tensors{seed % 2 == 0 ? layer_norm(y, {all[3], all[4]}) : silu(rms_norm(y, {all[3]}))};
    };
    const KernelCase item{"depthwise",
                          body,
                          {channels_last(with_nan(dice.normal(layer.input, dtype), dice))},
                          {dice.normal(layer.weight, dtype, 0.3), dice.normal({channels, 1, 1}, dtype),
                           dice.normal({channels}, dtype), dice.normal({channels}, dtype)}};
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("conv[^,]*sum[^,]*"));
  }
}

TEST_F(CudaOwnKernelsDirect, RandomShapesMatchTheReference) {
  for (int seed = 0; seed < shape_count(8); ++seed) {
    TensorDice dice(seed);
    Layer layer(dice.between(1, 3), dice.between(1, 6), dice.one_of({1, 4}) * dice.between(1, 18), 1);
    for (int axes = dice.one_in(6) ? 1 : 2; axes > 0; --axes)
      layer.add_axis(dice, dice.one_of({1, 2, 3, 3, 5, 7}), dice.one_of({1, 1, 2, 3}), dice.one_of({1, 1, 1, 2}), 20);
    SCOPED_TRACE(cat("seed ", seed, ": ", layer.text()));
    check_kernels(layer.drawn("direct", DType::f32, dice.one_in(2), dice), device, dice);
  }
}

TEST_F(CudaOwnKernelsDirect, AFirstLayerIsOneKernelInEitherLayout) {
  const auto body = [](const Tensors& all) { return Tensors{conv(all[0], all[1], {.padding = 2}) + all[2]}; };
  for (const auto laid_out : {contiguous, channels_last}) {
    TensorDice dice(2);
    const KernelCase item{
        .provider = "direct",
        .body = body,
        .arguments = {laid_out(dice.normal({1, 3, 6, 32}, DType::f32)),
                      laid_out(dice.normal({72, 3, 5, 5}, DType::f32)), dice.normal({72, 1, 1}, DType::f32)},
        .candidates = static_cast<size_t>(std::min(shape_count(1), 16))};
    EXPECT_EQ(check_kernels(item, device, dice), "conv+add");
  }
}

TEST(ConvolutionsWithoutTensorCores, DeclineWithAReason) {
  using testing::HasSubstr;
  const TensorSpec x{{1, 32, 20, 20}, DType::f16};
  EXPECT_EQ(refusal("depthwise", x, {32, 1, 3, 3}, {.groups = 32}), "none");
  EXPECT_THAT(refusal("depthwise", x, {32, 1, 3, 3}, {.groups = 32}, "sm_75"), HasSubstr("sm_80"));
  EXPECT_THAT(refusal("depthwise", x, {64, 1, 3, 3}, {.groups = 32}), HasSubstr("one filter"));
  EXPECT_THAT(refusal("depthwise", x, {32, 1, 17, 17}, {.groups = 32}), HasSubstr("registers"));
  EXPECT_THAT(refusal("depthwise", x, {32, 1, 3, 3}, {.groups = 32, .transposed = true}), HasSubstr("forward"));
  EXPECT_THAT(refusal("depthwise", {{1, 7, 9, 9}, DType::f16}, {7, 1, 3, 3}, {.groups = 7}), HasSubstr("4-byte"));
  EXPECT_THAT(refusal("direct", {x.shape, DType::f32}, {8, 32, 3, 3}, {}), HasSubstr("channels"));
}

}  // namespace
}  // namespace rabbet::test
