// Three convolutions that cuDNN's users write first, against plain loops.
#include <algorithm>
#include <cmath>

#include "pitfalls/pitfall.h"

namespace rabbet::test {
namespace {

/// Values in a flat list, and the shape that they have row-major.
struct Images {
  Shape shape;
  Floats values;
};

Images filled(const Shape& shape, double (*value_at)(double)) {
  Images images{shape, Floats(shape[0] * shape[1] * shape[2] * shape[3])};
  for (size_t i = 0; i < images.values.size(); ++i)
    images.values[i] = static_cast<float>(value_at(static_cast<double>(i)));
  return images;
}

/// One plane of the result of a square filter whose padding keeps the size of a square image.
std::vector<double> plane_by_loops(const Images& x, const Images& weight, int64_t image, int64_t filter, double bias) {
  const int64_t channels = x.shape[1];
  const int64_t side = x.shape[2];
  const int64_t window = weight.shape[2];
  std::vector<double> plane(side * side, bias);
  double* sums = plane.data();
  for (int64_t c = 0; c < channels; ++c) {
    const float* pixels = &x.values[(image * channels + c) * side * side];
    for (int64_t tap = 0; tap < window * window; ++tap) {
      const double factor = weight.values[(filter * channels + c) * window * window + tap];
      const int64_t down = tap / window - window / 2;
      const int64_t right = tap % window - window / 2;
      const int64_t end_row = side - std::max<int64_t>(down, 0);
      const int64_t first_column = std::max<int64_t>(-right, 0);
      const int64_t end_column = side - std::max<int64_t>(right, 0);
      for (int64_t row = std::max<int64_t>(-down, 0); row < end_row; ++row) {
        for (int64_t at = row * side + first_column; at < row * side + end_column; ++at) {
          sums[at] += factor * pixels[at + down * side + right];
        }
      }
    }
  }
  return plane;
}

Tensor biased_conv_by_loops(const Images& x, const Images& weight, const Images& bias, bool rectified) {
  std::vector<double> result;
  for (int64_t image = 0; image < x.shape[0]; ++image) {
    for (int64_t filter = 0; filter < weight.shape[0]; ++filter) {
      const std::vector<double> plane = plane_by_loops(x, weight, image, filter, bias.values[filter]);
      result.insert(result.end(), plane.begin(), plane.end());
    }
  }
  if (rectified) std::ranges::replace_if(result, [](double value) { return value < 0; }, 0);
  return from_host(result, {x.shape[0], weight.shape[0], x.shape[2], x.shape[3]});
}

TEST_P(Pitfall, ThreeByThreeWithItself) {
  const Tensor x = floats({1, 2, 3, 4, 5, 6, 7, 8, 9}, {1, 1, 3, 3});
  const Tensor y = run([](const Tensor& a, const Tensor& b) { return conv(a, b, {.padding = 1}); }, {x, x});
  EXPECT_EQ(y.shape(), x.shape());
  EXPECT_THAT(values(y), are({94, 154, 106, 186, 285, 186, 106, 154, 94}, 1e-4));
}

TEST_P(Pitfall, FiveByFiveWithABias) {
  static const Images x = filled({12, 3, 32, 32}, [](double i) { return std::sin(i * i); });
  static const Images weight = filled({256, 3, 5, 5}, [](double i) { return std::cos(i * i); });
  static const Images bias = filled({1, 256, 1, 1}, [](double i) { return i / 64 - 2; });
  static const Floats want = values(biased_conv_by_loops(x, weight, bias, false));
  const Tensor w = floats(weight.values, weight.shape);
  const Tensor b = floats(bias.values, bias.shape);
  const Tensor y = run([&](const Tensor& in) { return conv(in, w, {.padding = 2}) + b; }, {floats(x.values, x.shape)});
  ASSERT_EQ(y.shape(), (Shape{12, 256, 32, 32}));
  const Floats got = values(y);
  const auto [wrong, right] =
      std::ranges::mismatch(got, want, [](float p, float q) { return std::abs(p - q) < 2e-4F; });
  EXPECT_TRUE(wrong == got.end()) << "at " << wrong - got.begin() << ": got " << *wrong << ", want " << *right;
}

TEST_P(Pitfall, ConvBiasReluIsOneStep) {
  const Images x = filled({8, 4, 64, 64}, [](double i) { return std::sin(i); });
  const Images weight = filled({16, 4, 1, 1}, [](double i) { return std::cos(i); });
  const Images bias = filled({1, 16, 1, 1}, [](double i) { return std::tan(i); });
  const Tensor input = channels_last(floats(x.values, x.shape));
  const Tensor w = floats(weight.values, weight.shape);
  const Tensor b = floats(bias.values, bias.shape);
  const auto block = [&](const Tensor& in) { return relu(conv(in, w) + b); };
  EXPECT_LT(relative_error(run(block, {input}), biased_conv_by_loops(x, weight, bias, true)), 1e-6);
  if (!is_compiled()) return;

  const Explanation plan = compile(block, {.tune = Tune::off}).explain(input);
  ASSERT_EQ(plan.steps.size(), 1) << plan;
  EXPECT_THAT(plan.steps[0].operations, testing::ElementsAre("conv", "add", "relu"));
  EXPECT_EQ(plan.activation_bytes, 0);
}

}  // namespace
}  // namespace rabbet::test
