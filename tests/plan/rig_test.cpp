// The tuner's check must let right kernels through: on a GPU, a lone operation has nothing else to fall back on.
#include "support/support.h"

namespace rabbet::test {
namespace {

class TunersCheck : public DeviceTest {
 protected:
  /// The first row takes the planted NaN, so the second one's result is all that the check has to go by.
  void expect_accepted(const std::function<Tensor(const Tensor&)>& body, int64_t length, DType dtype = DType::f32) {
    const Tensor rows = normal({1, 2, length}, 1, dtype).to(device);
    const Explanation plan = compile(body, {.tune = Tune::full, .libraries = false}).explain({rows});
    for (const Step& step : plan.steps) {
      for (const Candidate& other : step.others) EXPECT_EQ(other.rejection, "") << plan;
    }
  }
};
RABBET_ON_EVERY_DEVICE(TunersCheck);

TEST_P(TunersCheck, AcceptsASumThatCancels) {
  for (const int64_t length : {1578, 3627, 3789, 5092}) {  // at these, the second row's made-up numbers nearly cancel
    expect_accepted([](const Tensor& x) { return sum(x, {2}); }, length);
    expect_accepted([=](const Tensor& x) { return average_pool(x, {length}); }, length);
  }
}

TEST_P(TunersCheck, AcceptsAProductThatUnderflows) {
  const auto product = [](const Tensor& x) { return prod(x, {2}); };
  for (int64_t length = 750; length < 780; ++length) expect_accepted(product, length, DType::f64);
  for (int64_t length = 85; length < 105; ++length) expect_accepted(product, length, DType::f32);
}

}  // namespace
}  // namespace rabbet::test
