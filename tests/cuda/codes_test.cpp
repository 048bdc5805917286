// Products of 8-bit codes on tensor cores.
#include "support/codes.h"

#include "api/attention.h"
#include "core/text.h"
#include "cuda/own_kernels.h"

namespace rabbet::test {
namespace {

using namespace detail;

class CudaOwnKernelsCodes : public CudaTest, public testing::WithParamInterface<std::tuple<std::string, bool>> {
 protected:
  static std::string provider() { return std::get<0>(GetParam()); }
  static bool is_fp8() { return std::get<1>(GetParam()); }

  void SetUp() override {
    CudaTest::SetUp();
    const int capability = device.properties().compute_capability;
    if (provider() == "hopper" ? capability != 90 : capability < (is_fp8() ? 89 : 80))
      GTEST_SKIP() << "not on this GPU";
  }

  /// `product` takes the operands as floats. Weights of this shape have their columns on `axis`.
  void check(TensorDice& dice, const Shape& a, const Shape& b, int64_t axis, bool is_constant,
             const std::function<Tensor(const Tensor&, const Tensor&)>& product) {
    const auto dtype = [&] { return is_fp8() ? DType::f8e4m3 : random_sign(dice); };
    const Tensor left = random_codes(dice, a, dtype());
    const Tensor right = random_codes(dice, b, dtype());
    const Grid input{is_fp8() ? 0.25 : 0x1p-7, is_fp8() || dice.one_in(2) ? 0 : dice.between(1, 127), left.dtype()};
    const Grid output{0.25, is_fp8() || dice.one_in(2) ? 0 : dice.between(1, 127), dtype()};
    Shape columns(b.size(), 1);
    columns[axis] = b[axis];
    const Tensor scales = exact_scales(dice, columns, is_fp8() ? 0.125 : 0x1p-7);
    const Tensor zero = full({}, right.dtype() == DType::u8 ? dice.between(127, 128) : 0, right.dtype());
    const Shape result = product(zeros(a), zeros(b)).shape();
    const int64_t kind = dice.between(0, 4);
    const auto laid_out = [&](const Tensor& x) { return axis == 0 ? channels_last(x) : x; };
    const auto body = [=](const Tensors& in) -> Tensors {
      const Tensor y = product(input.dequantize(in[0]), dequantized(in[2], in[3], zero));
      switch (kind) {
        case 0: return {y};
        case 1: return {output.quantize(relu(y + 0.5))};
        case 2: return {output.quantize(output.round_trip(y) + output.dequantize(in[1]))};
        case 3: return {cast(cast(y, DType::f16) * in[1], DType::f32)};
        default: return {cast(y + in[1], DType::f16)};
      }
    };
    const Tensor residual = random_codes(dice, result, output.dtype);
    KernelCase item{provider(), body, {laid_out(left), laid_out(cast(residual, kind < 3 ? output.dtype : DType::f16))}};
    (is_constant ? item.constants : item.arguments).push_back(right);
    item.constants.push_back(scales);
    item.candidates = 2;
    SCOPED_TRACE(cat("kind ", kind));
    EXPECT_THAT(check_kernels(item, device, dice), testing::ContainsRegex("conv|matmul"));
  }

  void for_seeds(int count, const std::function<void(TensorDice&)>& make) {
    for (int seed = 0; seed < shape_count(count) && !HasFailure(); ++seed) {
      SCOPED_TRACE(cat("seed ", seed));
      TensorDice dice(seed + (is_fp8() ? 1000 : 0));
      make(dice);
    }
  }
};

TEST_P(CudaOwnKernelsCodes, Products) {
  for_seeds(5, [&](TensorDice& dice) {
    const int64_t rows = dice.between(1, dice.one_in(3) ? 20 : 300);
    const int64_t depth = dice.one_in(4) ? dice.between(2, 300) : 16 * dice.between(1, 24);
    const int64_t columns = dice.one_in(2) ? 16 * dice.between(1, 18) : dice.between(1, 40) << dice.between(0, 3);
    const bool is_batched = dice.one_in(4);
    check(dice, {is_batched ? 2 : 1, rows, depth}, is_batched ? Shape{2, depth, columns} : Shape{depth, columns},
          is_batched ? 2 : 1, !is_batched, [](const Tensor& a, const Tensor& b) { return matmul(a, b); });
  });
}

TEST_P(CudaOwnKernelsCodes, Convolutions) {
  for_seeds(4, [&](TensorDice& dice) {
    const int64_t channels = dice.one_in(4) ? dice.between(8, 40) : 16 * dice.between(1, 10);
    Shape image{dice.between(1, 2), channels};
    Shape filter{8 * dice.between(1, 12), channels};
    for (int64_t axes = dice.one_in(3) ? dice.between(1, 3) : 2, axis = 0; axis < axes; ++axis) {
      image.push_back(dice.between(5, axes == 3 ? 6 : 11));
      filter.push_back(dice.between(1, axes == 3 ? 2 : 3));
    }
    const ConvOptions options{
        .stride = dice.between(1, 2), .padding = dice.between(0, 1), .dilation = dice.between(1, 2)};
    check(dice, image, filter, 0, true, [=](const Tensor& x, const Tensor& w) { return conv(x, w, options); });
  });
}

TEST_P(CudaOwnKernelsCodes, ConvolutionsOfFewChannels) {
  for_seeds(is_fp8() || provider() != "hopper" ? 3 : 8, [&](TensorDice& dice) {
    const int64_t channels = 16 * dice.between(1, 4);
    const int64_t taps = dice.between(1, 4);
    const int64_t before = dice.between(0, taps - 1);
    const ConvOptions options{.padding = {0, before, 0, taps - 1 - before}};
    check(dice, {dice.between(1, 2), channels, dice.between(3, 20), 2 * dice.between(2, 9)},
          {16 * dice.between(1, 9), channels, dice.between(1, taps / 2 + 1), taps}, 0, true,
          [=](const Tensor& x, const Tensor& w) { return conv(x, w, options); });
  });
}

/// In the tensor cores' own accumulators, the later terms would be too small to count.
TEST_P(CudaOwnKernelsCodes, LongSumsLoseNothing) {
  constexpr int64_t depth = 8192;
  const DType dtype = is_fp8() ? DType::f8e4m3 : DType::u8;
  const double code = is_fp8() ? 1.25 : 255;
  const Grid grid{1, 0, dtype};
  const Tensor weights = full({depth, 64}, code, dtype).to(device);
  const Function product =
      compile([&](const Tensor& x) { return matmul(grid.dequantize(x), grid.dequantize(weights)); },
              {.tune = Tune::off, .providers = {provider()}});
  const Tensor x = full({64, depth}, code, dtype).to(device);
  EXPECT_EQ(product.explain({x}).steps.back().winner.provider, provider());
  EXPECT_THAT(product(x).to_vector<float>(), testing::Each(static_cast<float>(depth * code * code)));
}

INSTANTIATE_TEST_SUITE_P(, CudaOwnKernelsCodes, testing::Combine(testing::Values("hopper", "ampere"), testing::Bool()),
                         [](const auto& of) {
                           return std::get<0>(of.param) + (std::get<1>(of.param) ? "_fp8" : "_int8");
                         });

using CudaLibrariesCodes = CudaTest;

TEST_F(CudaLibrariesCodes, TakeAProductWithItsEpilogueApart) {
  if (device.properties().compute_capability < 89) GTEST_SKIP() << "it needs sm_89";
  for (const DType dtype : {DType::i8, DType::f8e4m3}) {
    SCOPED_TRACE(to_string(dtype));
    TensorDice dice(1);
    const Grid grid{0x1p-3, 0, dtype};
    const auto product = [=](const Tensors& in) -> Tensors {
      return {matmul(grid.dequantize(in[0]), grid.dequantize(in[1]))};
    };
    check_kernels({"cublaslt", product, {random_codes(dice, {48, 64}, dtype)}, {random_codes(dice, {64, 32}, dtype)}},
                  device, dice);
    if (dtype == DType::i8) continue;
    const auto convolution = [=](const Tensors& in) -> Tensors {
      return {conv(grid.dequantize(in[0]), grid.dequantize(in[1]), {.padding = 1})};
    };
    check_kernels({"cudnn",
                   convolution,
                   {channels_last(random_codes(dice, {2, 32, 6, 6}, dtype))},
                   {random_codes(dice, {32, 32, 3, 3}, dtype)}},
                  device, dice);
  }
}

using CudaOwnKernelsAroundCodes = CudaTest;

TEST_F(CudaOwnKernelsAroundCodes, WeightsStayInSharedMemoryFromTileToTile) {
  if (device.properties().compute_capability != 90) GTEST_SKIP() << "no Hopper GPU";
  for (const int64_t channels : {64, 80}) {
    TensorDice dice(channels);
    const Grid grid{0x1p-3, 0, DType::u8};
    const auto body = [=](const Tensors& in) -> Tensors {
      return {grid.quantize(conv(grid.dequantize(in[0]), dequantized(in[1], in[2], {}), {.padding = 1}))};
    };
    const Shape image{device.properties().processors, channels, 13, channels == 64 ? 22 : 11};
    KernelCase item{
        "hopper",
        body,
        {channels_last(random_codes(dice, image, DType::u8))},
        {random_codes(dice, {channels, channels, 3, 3}, DType::i8), exact_scales(dice, {channels, 1, 1, 1}, 0x1p-11)}};
    item.candidate = "64x128-pingpong-resident";
    check_kernels(item, device, dice);
  }
}

TEST_F(CudaOwnKernelsAroundCodes, ABottlenecksConvolutionsRunBackToBack) {
  if (device.properties().compute_capability != 90) GTEST_SKIP() << "no Hopper GPU";
  for (int seed = 0; seed < shape_count(64) / 16; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    const Grid positive{0x1p-3, 0, DType::u8};
    const Grid inner{0x1p-2, dice.between(-20, 20), DType::i8};
    const Grid shortcut{0x1p-3, seed % 2 * 77, DType::u8};
    const int64_t narrow = 16 * dice.between(1, 10);
    const int64_t wide = 128 * dice.between(1, 2);
    const int64_t next = seed % 4 == 0 ? 64 : 8 * dice.between(1, 16);
    const auto body = [=](const Tensors& in) -> Tensors {
      const auto layer = [&](const Tensor& x, size_t i) { return conv(x, dequantized(in[i], in[i + 1], {})) + 0.5; };
      const Tensor branch = inner.round_trip(layer(positive.dequantize(in[0]), 2));
      const Tensor sum = positive.quantize(relu(branch + shortcut.dequantize(in[1])));
      const Tensor last = positive.quantize(relu(layer(positive.dequantize(sum), 4)));
      return seed % 4 == 3 ? Tensors{last} : Tensors{sum, last};
    };
    const auto image = [&](int64_t channels) {
      return channels_last(random_codes(dice, {device.properties().processors / 2 + 1, channels, 13, 11}, DType::u8));
    };
    KernelCase item{"hopper", body, {image(narrow), image(wide)}};
    for (const Shape& filter : {Shape{wide, narrow, 1, 1}, {next, wide, 1, 1}}) {
      item.constants.push_back(random_codes(dice, filter, DType::i8));
      item.constants.push_back(exact_scales(dice, {filter[0], 1, 1, 1}, 0x1p-10));
    }
    item.candidates = 3;
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("conv[^,]*conv[^,]*"));
  }
}

/// Equal scores make each result the mean of its values, which are too coarse for it to lie near a tie.
TEST_F(CudaOwnKernelsAroundCodes, AttentionQuantisesItsResult) {
  if (device.properties().compute_capability != 90) GTEST_SKIP() << "no Hopper GPU";
  for (const Grid grid : {Grid{0x1p-6, 0, DType::f8e4m3}, Grid{0x1p-6, 3, DType::i8}}) {
    TensorDice dice(1);
    const auto body = [=](const Tensors& in) -> Tensors {
      const auto heads = [](const Tensor& x) { return permute(x, {0, 2, 1, 3}); };
      const Tensor mixed = biased_attention(heads(in[0]), heads(in[1]), heads(in[1]), {}, 0.125);
      return {grid.quantize(reshape(heads(mixed), {2, 37, 120}))};
    };
    const KernelCase item{
        "hopper",
        body,
        {zeros({2, 37, 3, 40}, DType::f16), cast(random_codes(dice, {2, 64, 3, 40}, DType::f8e4m3), DType::f16)}};
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("attention[^,]*cast"));
  }
}

TEST_F(CudaOwnKernelsAroundCodes, AStemQuantisesConvolvesAndPoolsInOneStep) {
  if (device.properties().compute_capability < 80) GTEST_SKIP() << "it needs sm_80";
  for (int seed = 0; seed < shape_count(3); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    const Grid input{0x1p-5, dice.between(0, 127), random_sign(dice)};
    const Grid output{0x1p-3, seed % 2 == 0 ? -128 : 5, DType::i8};
    const int64_t filters = 8 * dice.between(1, 3);
    const auto body = [=](const Tensors& in) -> Tensors {
      const Tensor y = conv(input.round_trip(in[0]), dequantized(in[1], in[2], {}), {.stride = 2, .padding = 3});
      return {output.dequantize(output.quantize(max_pool(output.round_trip(y), 3, {.stride = 2, .padding = 1})))};
    };
    const KernelCase item{
        "stem",
        body,
        {dice.normal({dice.between(1, 2), 3, dice.between(9, 24), dice.between(9, 24)}, DType::f32)},
        {random_codes(dice, {filters, 3, 7, 7}, DType::i8), exact_scales(dice, {filters, 1, 1, 1}, 0x1p-7)},
        Precision::f32,
        3};
    EXPECT_THAT(check_kernels(item, device, dice), testing::ContainsRegex("^[^,]*pad[^,]*conv[^,]*max_pool"));
  }
}

}  // namespace
}  // namespace rabbet::test
