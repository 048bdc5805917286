// The functions of gradients.h. tests/python/test_gradients.py checks each rule.
#include "support/support.h"

namespace rabbet::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class GradientTest : public DeviceTest {
 protected:
  static Tensor loss(const Tensor& w, const Tensor& x) { return sum(w * w * x); }

  Tensor pair_of(float first, float second) const { return from_host(std::vector{first, second}, {2}, device); }
  static std::vector<std::vector<float>> listed(const Tensors& tensors) {
    std::vector<std::vector<float>> lists;
    for (const Tensor& tensor : tensors) lists.push_back(tensor.to_vector<float>());
    return lists;
  }
};
RABBET_ON_EVERY_DEVICE(GradientTest);

TEST_P(GradientTest, GradientsFollowTheResultsInTheOrderOfThePositions) {
  const Tensors arguments{pair_of(1, 2), pair_of(3, 4)};
  const Function::Body both = value_and_grad(loss, {1, 0});
  for (const Tensors& results : {both(arguments), Function(both, {.tune = Tune::off}).run(arguments)})
    EXPECT_THAT(listed(results), ElementsAre(ElementsAre(19), ElementsAre(1, 4), ElementsAre(6, 16)));
  EXPECT_THAT(listed(grad(loss)(arguments)), ElementsAre(ElementsAre(6, 16)));
}

TEST_P(GradientTest, GradientsNestAndStop) {
  const auto slopes = [](const Tensor& w, const Tensor& x) { return sum(grad(loss)({w, x})[0]); };
  EXPECT_THAT(listed(grad(slopes)({pair_of(1, 2), pair_of(3, 4)})), ElementsAre(ElementsAre(6, 8)));
  const auto stopped = [](const Tensor& w) { return loss(w, stop_gradient(w)); };
  EXPECT_THAT(listed(grad(stopped)({pair_of(1, 2)})), ElementsAre(ElementsAre(2, 8)));
}

TEST_P(GradientTest, AResultWithNoCotangentDoesNotCount) {
  const auto body = [](const Tensors& in) { return Tensors{in[0] * 2, in[0] * 3, in[0] * 5}; };
  const Tensors results = vjp(body, {pair_of(1, 2)}, {Tensor(), pair_of(10, 100)});
  EXPECT_THAT(listed(results),
              ElementsAre(ElementsAre(2, 4), ElementsAre(3, 6), ElementsAre(5, 10), ElementsAre(30, 300)));
}

TEST_P(GradientTest, ACompiledStepUpdatesItsWeightsInPlace) {
  const Function step =
      compile([](const Tensor& w, const Tensor& x) { w -= 0.25 * grad(loss)({w, x})[0]; }, {.tune = Tune::off});
  const Tensor w = pair_of(8, 8);
  const Tensor x = pair_of(1, 3);
  step(w, x);
  const Binding binding = step.bind({w, x}, {});
  binding();
  binding();
  EXPECT_THAT(w.to_vector<float>(), ElementsAre(1, -1));
}

TEST_P(GradientTest, MistakesAreNamed) {
  const Tensor x = pair_of(1, 2);
  const auto same = [](const Tensors& in) { return in; };
  EXPECT_THAT(error_of([&] { grad(loss, {2})({x, x}); }), HasSubstr("there is no argument 2 among 2"));
  EXPECT_THAT(error_of([&] { grad(loss, {1, 1})({x, x}); }), HasSubstr("argument 1 is named twice"));
  EXPECT_THAT(error_of([&] { grad(loss)({x > 0, x}); }), HasSubstr("argument 0 is bool[2], which has no gradient"));
  EXPECT_THAT(error_of([&] { value_and_grad(same, {x}, {0}); }), HasSubstr("must give one float, but gave f32[2]"));
  EXPECT_THAT(error_of([&] { vjp(same, {x}, {x, x}); }), HasSubstr("2 cotangents for 1 results"));
  EXPECT_THAT(error_of([&] { vjp(same, {x}, {sum(x)}); }), HasSubstr("has shape [2], but its cotangent has []"));
}

}  // namespace
}  // namespace rabbet::test
