// Graphs that once came out wrong.
#include <cmath>

#include "graphs/compare.h"
#include "plan/harness.h"

namespace rabbet::test::graphs {
namespace {

class MendedGraphs : public DeviceTest {
 protected:
  void expect_right(const Function::Body& body, const Tensors& arguments, Precision precision = Precision::f32) const {
    const Sample sample = sample_of(body, arguments, precision);
    EXPECT_EQ(difference(sample, on_device(device)), std::nullopt);
    EXPECT_EQ(difference(sample, planned_for_hopper()), std::nullopt);
  }
};
RABBET_ON_EVERY_DEVICE(MendedGraphs);

TEST_P(MendedGraphs, AFilledScoreHidesANanOrAnInfinityAndAnAddedMaskDoesNot) {
  const Tensor queries = uniform({2, 5, 16}, 1, DType::f16);
  const Tensor keys = normal({2, 70, 16}, 2, DType::f16);
  const Tensor values = normal({2, 70, 16}, 3, DType::f16);
  select(select(keys, 0, 0), 0, 3).fill(std::nan(""));
  select(select(keys, 0, 1), 0, 66).fill(infinity);
  const Tensor visible = arange(0, 70) % 3 != 0;
  for (const bool fills : {true, false}) {
    const auto attend = [&](const Tensors& in) {
      const Tensor scores = matmul(in[0], transpose(in[1])) / 4;
      const Tensor mask = where(in[3], zeros({}, DType::f16), -infinity);
      return Tensors{matmul(softmax(fills ? where(in[3], scores, -infinity) : scores + mask), in[2])};
    };
    const Tensors arguments{queries, keys, values, visible};
    expect_right(attend, arguments);
    const Explanation plan =
        Function(attend).predict({queries.spec(), keys.spec(), values.spec(), visible.spec()}, "sm_90");
    EXPECT_THAT(steps_of(plan), testing::EndsWith("attention"));
    for (const std::string provider : {"hopper", "generated"}) {
      if (device == Device::cpu()) continue;
      const Function function(attend, {.tune = Tune::off, .device = device, .providers = {provider}});
      EXPECT_EQ(has_nan(function.run(arguments)[0]).item<bool>(), !fills) << provider;
    }
  }
}

TEST_P(MendedGraphs, AnInfinitePixelStaysInfiniteInAConvolutionThatSuitsWinograd) {
  const Tensor image = channels_last(normal({1, 32, 11, 11}, 1));
  const Tensor filters = normal({32, 32, 3, 3}, 2) / 16;
  for (const int64_t place : {0, 5, 10})
    select(select(select(image, 3, place), 2, 10 - place), 1, place).fill(infinity);
  const auto layer = [&](const Tensors& in) { return Tensors{conv(in[0], filters, {.padding = 1})}; };
  expect_right(layer, {image});
  const Function own(layer, {.tune = Tune::off, .device = Device::cpu(), .providers = {"cpu_gemm"}});
  EXPECT_EQ(own.explain(image).steps.at(0).winner.name, "winograd");
  EXPECT_FALSE(has_nan(own(image)).item<bool>());
}

TEST_P(MendedGraphs, AConvolutionThatSuitsWinogradTakesAnEpilogueWithOtherTypes) {
  const Tensor filters = normal({32, 32, 3, 3}, 2) / 16;
  const auto layer = [&](const Tensors& in) { return Tensors{where(in[1], conv(in[0], filters, {.padding = 1}), 0)}; };
  const Tensors arguments{channels_last(normal({1, 32, 11, 11}, 1)), normal({11, 11}, 3) > 0};
  expect_right(layer, arguments);
  const Function own(layer, {.tune = Tune::off, .device = Device::cpu(), .providers = {"cpu_gemm"}});
  EXPECT_EQ(own.explain(arguments).steps.at(0).winner.name, "winograd");
}

TEST_P(MendedGraphs, ANanReachesOnlyWhatItsTapsAndItsGroupDo) {
  const Tensor image = normal({1, 8, 5, 6}, 1);
  select(select(select(image, 3, 3), 2, 2), 1, 5).fill(std::nan(""));
  for (const int64_t taps : {1, 2, 3, 4}) {
    for (const int64_t groups : {1, 2}) {
      for (const bool transposed : {true, false}) {
        SCOPED_TRACE(testing::Message() << taps << " taps, " << groups << " groups, transposed " << transposed);
        const Tensor filters = normal({8, transposed ? 16 : 8 / groups, taps, taps}, 2) / 4;
        const auto layer = [&](const Tensors& in) {
          return Tensors{conv(in[0], in[1], {.stride = 2, .groups = groups, .transposed = transposed})};
        };
        for (const Precision precision : {Precision::f32, Precision::f16})
          expect_right(layer, {image, filters}, precision);
      }
    }
  }
}

TEST_P(MendedGraphs, AConvolutionKeepsMinusInfinity) {
  for (const Shape& shape : {Shape{1, 1, 3, 7, 3}, Shape{1, 16, 3, 7, 3}, Shape{1, 16, 7, 9}}) {
    const Tensor image = normal(shape, 1, DType::f16);
    select(reshape(image, {-1}), 0, image.size() / 2).fill(infinity);
    Shape filter(shape.size(), 3);
    std::tie(filter[0], filter[1]) = std::pair(32, shape[1]);
    const Sample sample = sample_of([](const Tensors& in) { return Tensors{conv(in[0], in[1], {.padding = 1})}; },
                                    {image, normal(filter, 2, DType::f16) / 4}, Precision::f32);
    for (const Tune tune : {Tune::off, Tune::quick})
      EXPECT_EQ(difference(sample, on_device(device, tune)), std::nullopt);
  }
}

TEST_P(MendedGraphs, AScatterSurvivesTuning) {
  const Tensor indices = from_host<int64_t>({6, -3, 0, 2}, {4});
  for (const auto& [dtype, tune] : {std::pair(DType::f16, Tune::quick), std::pair(DType::f32, Tune::full)}) {
    for (const ScatterMode mode : {ScatterMode::replace, ScatterMode::add}) {
      const auto body = [&](const Tensors& in) { return Tensors{scatter(in[0], in[1], in[2], 0, mode)}; };
      const Sample sample = sample_of(body, {normal({9}, 1, dtype), indices, normal({4}, 2, dtype)}, Precision::f32);
      EXPECT_EQ(difference(sample, on_device(device, tune)), std::nullopt);
    }
  }
}

TEST_P(MendedGraphs, TheTunersCheckAcceptsSumsThatCancelAndProductsThatUnderflow) {
  const auto expect_runs = [&](const std::function<Tensor(const Tensor&)>& body, const Tensor& rows) {
    const Sample sample = sample_of([&](const Tensors& in) { return Tensors{body(in[0])}; }, {rows}, Precision::f32);
    EXPECT_EQ(difference(sample, on_device(device, Tune::full)), std::nullopt);
    const Explanation plan = compile(body, {.tune = Tune::full}).explain(rows.to(device));
    for (const Step& step : plan.steps)
      EXPECT_THAT(step.others, testing::Each(testing::Field(&Candidate::rejection, ""))) << plan;
  };
  // At these lengths, the made-up numbers of the row without the planted NaN cancel, or their product is subnormal.
  for (const int64_t length : {1578, 3627, 5092, 21814}) {
    expect_runs([](const Tensor& x) { return sum(x, {2}); }, normal({1, 2, length}, 1));
    expect_runs([=](const Tensor& x) { return average_pool(x, {length}); }, normal({1, 2, length}, 2));
  }
  expect_runs([](const Tensor& x) { return prod(x, {2}); }, normal({1, 2, 759}, 3, DType::f64) / 8 + 1);
  for (const int64_t length : {88, 94, 100})
    expect_runs([](const Tensor& x) { return prod(x, {2}); }, normal({1, 2, length}, 4) / 8 + 1);
}

TEST_P(MendedGraphs, AScaleIsNotFoldedIntoWeightsThatItWouldTakeOutOfRange) {
  const Tensor rows = normal({4, 16}, 1);
  const Tensor weights = normal({16, 8}, 2);
  for (const double gain : {1e-7, 1e5, infinity}) {
    const Tensor scale = (uniform({8}, 3) + 1) * gain;
    const auto layer = [&](const Tensors& in) { return Tensors{matmul(in[0], weights) * scale}; };
    for (const Precision precision : {Precision::f32, Precision::f16})
      expect_right(layer, {rows * (gain < 1 ? 1e3 : 1e-2)}, precision);
  }
  // Numbers that would each fit, and one that is too much for these weights.
  expect_right([&](const Tensors& in) { return Tensors{matmul(in[0], weights) / 60 / 60 / 60 / 60}; }, {rows * 1e3},
               Precision::f16);
  const Tensor large = weights * 5e3;
  expect_right([&](const Tensors& in) { return Tensors{matmul(in[0], large) * 30}; }, {rows * 1e-2}, Precision::f16);
}

}  // namespace
}  // namespace rabbet::test::graphs
