// The passes for quantised graphs. Each function's oracle is itself, run eagerly, where no pass sees two operations.
#include "plan/harness.h"
#include "support/codes.h"

namespace rabbet::test {
namespace {

using namespace detail;
using testing::HasSubstr;
using testing::Not;

class Quantized : public DeviceTest {
 protected:
  /// Returns the plan.
  Explanation expect_exact(const std::function<Tensor(const Tensor&)>& body, const Tensor& x) {
    const Tensor expected = body(x);
    const Function function = compile(body, {.tune = Tune::off});
    const Tensor got = function(x.to(device));
    EXPECT_EQ(got.spec(), expected.spec());
    EXPECT_EQ(cast(got, DType::f64).to_vector<double>(), cast(expected, DType::f64).to_vector<double>())
        << function.explain({x.to(device)});
    return function.explain({x.to(device)});
  }

  static Tensor weights(Dice& dice, const Shape& shape, size_t axis) {
    Shape columns(shape.size(), 1);
    columns[axis] = shape[axis];
    return dequantized(random_codes(dice, shape, DType::i8), exact_scales(dice, columns, 0x1p-9), {});
  }

  bool has_kernels() const { return device.kind() == DeviceKind::cpu || device.properties().compute_capability >= 80; }
};

TEST_P(Quantized, AResidualNetworkStays8BitBetweenItsLayers) {
  const auto network = [](const Tensor& x) {
    Dice dice(1);
    const Grid positive{0x1p-5, -128, DType::i8};
    const auto layer = [&](const Tensor& in, int64_t filters, int64_t size) {
      return conv(in, weights(dice, {filters, in.dim(1), size, size}, 0), {.padding = size / 2}) + 0.25;
    };
    const Tensor pooled = positive.round_trip(max_pool(positive.dequantize(x), 2));
    const Tensor shortcut = Grid{0x1p-4, 3, DType::i8}.round_trip(layer(pooled, 32, 1));
    const Tensor inner = positive.round_trip(relu(layer(pooled, 16, 3)));
    return positive.quantize(relu(Grid{0x1p-4, -7, DType::i8}.round_trip(layer(inner, 32, 1)) + shortcut));
  };
  Dice dice(2);
  const Explanation plan = expect_exact(network, channels_last(random_codes(dice, {2, 16, 10, 12}, DType::i8)));
  if (!has_kernels()) return;
  for (const Step& step : plan.steps) {
    for (const TensorSpec& output : step.outputs) EXPECT_EQ(size_of(output.dtype), 1) << plan;
  }
}

TEST_P(Quantized, LayersThatDifferOnlyInTheirScalesShareATuning) {
  const auto layers = [](Tensor x) {
    Dice dice(7);
    Grid grid{0x1p-4, 0, DType::i8};
    for (const Grid next : {Grid{0x1p-3, 0, DType::i8}, Grid{0x1p-5, 0, DType::i8}, Grid{0x1p-2, 0, DType::i8}}) {
      const Tensor in = grid.dequantize(x);
      x = (grid = next).quantize(matmul(in, weights(dice, {16, 16}, 1)) + in);
    }
    return x;
  };
  Dice dice(8);
  const Explanation plan = expect_exact(layers, random_codes(dice, {5, 16}, DType::i8));
  if (!has_kernels()) return;
  ASSERT_EQ(plan.steps.size(), 3) << plan;
  EXPECT_EQ(plan.steps[0].id, plan.steps[2].id);
}

TEST(QuantizedTuning, ACachedChoiceServesOtherScalesToo) {
  const auto decision_for = [](double scale) {
    const auto layer = [=](const Tensor& x) {
      Dice dice(7);
      const Tensor in = Grid{0x1p-4, 0, DType::i8}.dequantize(x);
      const Tensor w = dequantized(random_codes(dice, {48, 48}, DType::i8), exact_scales(dice, {1, 48}, 0x1p-9), {});
      return Grid{scale, 0, DType::i8}.quantize(matmul(in, w) + in);
    };
    return compile(layer, {.tune = Tune::full}).explain(zeros({5, 48}, DType::i8)).steps.front().decision;
  };
  decision_for(0x1p-3);
  EXPECT_EQ(decision_for(0x1p-5), Decision::cached);
}

TEST_P(Quantized, AnyZeroPointsGiveExactSums) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    const bool convolves = seed % 2 == 0;
    const int64_t groups = seed == 6 ? 2 : 1;
    const auto sums = [&](const Tensor& x) {
      Dice dice(seed);
      const DType dtype = random_sign(dice);
      const Tensor zero = seed % 4 < 2 ? max(x) : full({}, 9, x.dtype());
      const Tensor w =
          convolves ? centred(random_codes(dice, {8, 6 / groups, 3, 2}, dtype), random_codes(dice, {8, 1, 1, 1}, dtype))
                    : centred(random_codes(dice, {7, 5}, dtype), random_codes(dice, {5}, dtype));
      return convolves ? conv(centred(x, zero), w, {.padding = 1, .groups = groups}) : matmul(centred(x, zero), w);
    };
    Dice dice(seed + 50);
    const Explanation plan = expect_exact(sums, random_codes(dice, {2, 6, 5, 7}, random_sign(dice)));
    const auto multiplies_codes = [](const Step& step) { return is_8bit_integer(step.work.dtype); };
    EXPECT_TRUE(groups > 1 || std::ranges::any_of(plan.steps, multiplies_codes)) << plan;
  }
}

TEST_P(Quantized, AGroupedConvolutionOfIntegersIsExactAtItsLargestSums) {
  for (const int64_t width : {1, 28, 29}) {
    const Tensor codes = full({2, width, 3, 3}, -128, DType::i8);
    const auto sums = [&](const Tensor& x) {
      const Tensor w = centred(codes, full({}, 127, DType::i8));
      return conv(centred(x, full({}, 0, DType::u8)), w, {.padding = 1, .groups = 2});
    };
    const Explanation plan = expect_exact(sums, full({1, 2 * width, 4, 4}, 255, DType::u8));
    const auto in_f32 = [](const Step& step) { return step.work.operations > 0 && step.work.dtype == DType::f32; };
    EXPECT_TRUE(device.kind() != DeviceKind::cpu || width > 28 || std::ranges::any_of(plan.steps, in_f32)) << plan;
  }
}

TEST_P(Quantized, AShortcutThatIsNotQuantisedStays16Bit) {
  const auto block = [](const Tensor& x) {
    Dice dice(3);
    const Grid grid{0x1p-5, 0, DType::i8};
    const auto layer = [&](int64_t size) {
      return conv(grid.dequantize(x), weights(dice, {16, 16, size, size}, 0), {.padding = size / 2});
    };
    const Tensor shortcut = layer(1);
    return grid.quantize(relu(layer(3) + shortcut));
  };
  Dice dice(4);
  const Tensor x = channels_last(random_codes(dice, {2, 16, 6, 6}, DType::i8)).to(device);
  if (!has_kernels()) return;
  const Explanation plan = compile(block, {.precision = Precision::f16, .tune = Tune::off}).explain({x});
  for (const Step& step : plan.steps) {
    for (const TensorSpec& output : step.outputs)
      EXPECT_TRUE(size_of(output.dtype) <= 2 || device.kind() == DeviceKind::cpu) << plan;
  }
}

TEST_P(Quantized, ProjectionsWithTheirOwnScalesAreOneProduct) {
  const auto projections = [](const Tensor& x) {
    Dice dice(3);
    const Tensor rows = Grid{0x1p-4, 11, DType::u8}.round_trip(x);
    const Tensor queries = matmul(rows, transpose(weights(dice, {16, 32}, 0)));
    return queries - 2 * matmul(rows, Grid{0x1p-6, 0, DType::i8}.dequantize(random_codes(dice, {32, 16}, DType::i8)));
  };
  const Explanation plan = expect_exact(projections, normal({5, 32}, 1));
  const auto multiplies = [](const Step& step) { return step.work.operations > 0; };
  ASSERT_EQ(std::ranges::count_if(plan.steps, multiplies), 1) << plan;
  EXPECT_EQ(std::ranges::find_if(plan.steps, multiplies)->work.dtype, has_kernels() ? DType::u8 : DType::f32) << plan;
}

TEST_P(Quantized, AScaleThatVariesAlongTheSumStaysInside) {
  const auto product = [](const Tensor& x) {
    Dice dice(4);
    return matmul(Grid{0x1p-4, 0, DType::i8}.dequantize(x), weights(dice, {32, 32}, 0));
  };
  Dice dice(5);
  for (const Step& step : expect_exact(product, random_codes(dice, {3, 32}, DType::i8)).steps)
    EXPECT_NE(step.work.dtype, DType::i8);
}

TEST_P(Quantized, TiesRoundToEvenBeforeAnOddZeroPoint) {
  const Tensor halves = arange(-600, 600, 1, DType::f32) * 1.5;
  for (const Grid grid : {Grid{3, 7, DType::u8}, Grid{3, -128, DType::i8}, Grid{3, 128, DType::u8}}) {
    expect_exact([&](const Tensor& x) { return grid.quantize(x); }, halves);
    expect_exact([&](const Tensor& x) { return grid.round_trip(x); }, halves);
    std::vector<int64_t> expected;
    const int64_t least = grid.dtype == DType::i8 ? -128 : 0;
    for (int half = -600; half < 600; ++half)
      expected.push_back(std::clamp(std::lrint(half / 2.0) + grid.zero, least, least + 255));
    EXPECT_EQ(grid.quantize(halves).to_vector<int64_t>(), expected);
  }
}

TEST_P(Quantized, ValuesNextToTiesRoundAsADivisionWould) {
  const Tensor ties = arange(-140, 140, 1, DType::f32) + 0.5;
  for (const double scale : {0.1, 0.0359437, 7.3, 0x1.fffffep-4}) {
    const Tensor near = ties * scale * reshape(1 + arange(-2, 3, 1, DType::f32) * 0x1p-23, {5, 1});
    expect_exact([&](const Tensor& x) { return Grid{scale, 1, DType::i8}.quantize(x); }, concat({near, near / 0}, 0));
  }
}

TEST_P(Quantized, CodesCrossConcatsAndPoolsOnlyWhereThatIsExact) {
  const Grid grid{0x1p-3, 20, DType::u8};
  Dice dice(6);
  const Tensor codes = random_codes(dice, {1, 4, 6, 6}, DType::u8);
  const auto pooled = [&](const Grid& from) {
    return [=](const Tensor& x) {
      return grid.quantize(max_pool(concat({from.dequantize(x), grid.dequantize(x)}, 1), 2));
    };
  };
  EXPECT_THAT(steps_of(expect_exact(pooled(grid), codes)), Not(HasSubstr("round")));
  expect_exact(pooled({0x1p-2, 20, DType::u8}), codes);
  expect_exact(pooled({0x1p-3, 21, DType::u8}), codes);
  const Grid reversed{-0x1p-3, 20, DType::u8};
  expect_exact([&](const Tensor& x) { return max_pool(reversed.dequantize(x), 2); }, codes);
}

RABBET_ON_EVERY_DEVICE(Quantized);

}  // namespace
}  // namespace rabbet::test
