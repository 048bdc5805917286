// Pitfalls of rewriting and tuning a graph.
#include "pitfalls/pitfall.h"

namespace rabbet::test {
namespace {

TEST_P(Pitfall, AnAddThatIsNoBias) {
  // Every axis has the length of a bias.
  const Tensor x = floats({1, 2, 3, 4}, {2, 2});
  const Tensor swap = floats({0, 1, 1, 0}, {2, 2});
  const auto after_matmul = [&](const Shape& shape) {
    const Tensor addend = floats({10, 20}, shape);
    return values(run([&](const Tensor& a) { return matmul(a, swap) + addend; }, {x}));
  };
  EXPECT_THAT(after_matmul({2}), are({12, 21, 14, 23}));
  EXPECT_THAT(after_matmul({2, 1}), are({12, 11, 24, 23}));
  EXPECT_THAT(after_matmul({2, 1, 1}), are({12, 11, 14, 13, 22, 21, 24, 23}));

  const Tensor image = floats({1, 2, 3, 4, 5, 6, 7, 8}, {1, 2, 2, 2});
  for (const Tensor& laid_out : {image, channels_last(image)}) {
    const auto after_conv = [&](const Shape& shape) {
      const Tensor addend = floats({10, 20}, shape);
      return values(run([&](const Tensor& a) { return conv(a, reshape(swap, {2, 2, 1, 1})) + addend; }, {laid_out}));
    };
    EXPECT_THAT(after_conv({2, 1, 1}), are({15, 16, 17, 18, 21, 22, 23, 24}));
    EXPECT_THAT(after_conv({2, 1}), are({15, 16, 27, 28, 11, 12, 23, 24}));
    EXPECT_THAT(after_conv({2}), are({15, 26, 17, 28, 11, 22, 13, 24}));
  }
}

TEST_P(Pitfall, APadBeforeAPool) {
  // Its zeros are values, and a pool's own padding is not.
  const Tensor x = floats({-2, -4}, {1, 1, 2});
  const auto padded = [](const Tensor& a) { return pad(a, {0, 0, 1}, {0, 0, 1}); };
  EXPECT_THAT(values(run([&](const Tensor& a) { return max_pool(padded(a), 2); }, {x})), are({0, 0}));
  EXPECT_THAT(values(run([&](const Tensor& a) { return average_pool(padded(a), 2); }, {x})), are({-1, -2}));
}

TEST_P(Pitfall, AnInnerValueThatIsAlsoAnOutput) {
  const Tensor weight = floats({2}, {1, 1, 1, 1});
  const Tensor bias = floats({1}, {1, 1, 1});
  const Tensors results = prepare([&](const Tensor& x) {
    const Tensor product = conv(x, weight);
    const Tensor biased = product + bias;
    return Tensors{product, biased, relu(biased * 3)};
  })({floats({-3, 4}, {1, 1, 1, 2})});
  EXPECT_THAT(values(results[0]), are({-6, 8}));
  EXPECT_THAT(values(results[1]), are({-5, 9}));
  EXPECT_THAT(values(results[2]), are({0, 27}));
}

TEST_P(Pitfall, TuningHasSideEffects) {
  const Tensor weight = ones({8, 8, 3, 3}, DType::f32, device);
  const auto update = prepare(
      [&](const Tensor& total, const Tensor& count, const Tensor& x) {
        conv_accumulate(total, x, weight, 1, 1);
        count += 1;
      },
      {.tune = Tune::quick});
  const Tensor total = ones({1, 8, 4, 4}, DType::f32, device);
  const Tensor count = zeros({5}, DType::i32, device);
  update({total, count, ones({1, 8, 6, 6}, DType::f32, device)});
  EXPECT_THAT(range_of(total), are({73, 73}, 1e-3));
  EXPECT_THAT(range_of(count), are({1, 1}));
}

}  // namespace
}  // namespace rabbet::test
