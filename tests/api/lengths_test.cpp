// Which calls share a plan, and a cache that grows in place.
#include "support/lengths.h"

#include <thread>

#include "api/cache.h"
#include "api/sizes.h"
#include "graph/symbols.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

using detail::Size;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(Sizes, AnEqualityMakesOneLengthAFormulaOfAnother) {
  const auto symbols = std::make_shared<detail::Symbols>(detail::Symbols::Numbers{5, 6}, [] { return "here"; });
  const Size past = symbols->size_of(0);
  const Size total = symbols->size_of(1);
  EXPECT_FALSE(total.is(past + 1));
  EXPECT_TRUE(total == past + 1);
  EXPECT_TRUE(total.is(past + 1));
  const Size row = total * past * 64 / (total * 8);
  const Size frames = (past - 2) / 3;
  EXPECT_TRUE(frames < 10);
  symbols->freeze();
  EXPECT_EQ(symbols->completed({20, 0}), (std::vector<int64_t>{20, 21}));
  EXPECT_EQ(row.at(symbols->evaluate({20, 21}).value()), 160);
  EXPECT_EQ(frames.at(symbols->evaluate({1, 2}).value()), -1);
  EXPECT_FALSE(symbols->evaluate({20, 22}));
  EXPECT_FALSE(symbols->evaluate({32, 33}));
}

TEST(Sizes, ArithmeticThatWouldOverflowPinsTheLength) {
  const auto symbols = std::make_shared<detail::Symbols>(detail::Symbols::Numbers{3}, [] { return "here"; });
  const Size length = symbols->size_of(0);
  EXPECT_TRUE(length < INT64_MAX && length > INT64_MIN && length.varies());
  EXPECT_EQ((length * INT64_MAX).example(), INT64_MAX - 2);
  EXPECT_THAT(symbols->pinned_by(0), HasSubstr("too large"));
}

class Lengths : public DeviceTest {
 protected:
  /// 1, 2, ... length.
  Tensor counting(int64_t length) const { return arange(1, length + 1, 1, DType::f32, device); }

  Function counted(const std::function<Tensor(const Tensor&)>& body) {
    return compile([this, body](const Tensor& x) { return ++traces, body(x); }, {.tune = Tune::off});
  }

  int traces = 0;
  PoisonedTails poison;
};
RABBET_ON_EVERY_DEVICE(Lengths);

TEST_P(Lengths, OneTraceServesAllAfterTheFirstTwo) {
  const Function average = counted([](const Tensor& x) { return mean(x); });
  for (int64_t length = 20; length < 90; ++length)
    EXPECT_EQ(average(counting(length)).item<float>(), (length + 1) / 2.0);
  EXPECT_EQ(traces, 3);
  EXPECT_TRUE(average.explain(counting(20)).free_axes.empty());
  EXPECT_THAT(to_string(average.explain(counting(70))), HasSubstr("Axis 0 of argument 0 may be up to 80."));
}

TEST_P(Lengths, ReadingASizePinsIt) {
  const Function scaled = counted([](const Tensor& x) {
    const LabelScope label("scaling");
    return sum(x) * static_cast<double>(x.dim(0) % 7);
  });
  for (int64_t n = 20; n < 30; ++n) EXPECT_EQ(scaled(counting(n)).item<int64_t>(), n * (n + 1) / 2 * (n % 7));
  EXPECT_EQ(traces, 10);
  EXPECT_THAT(to_string(scaled.explain(counting(25))),
              HasSubstr("Axis 0 of argument 0 is pinned to 25: 'scaling' reads it as a number."));
}

TEST_P(Lengths, AShapeThatKeepsComingOrIsWarmedUpGetsItsOwnPlan) {
  const Function total = counted([](const Tensor& x) { return sum(x); });
  for (const int64_t length : {20, 21, 33, 34}) total(counting(length));
  EXPECT_TRUE(serves_a_range(total.explain(counting(33))));
  total.warm_up({counting(33)});
  for (int call = 0; call < 32; ++call) total(counting(34));
  for (const int64_t length : {33, 34}) EXPECT_FALSE(serves_a_range(total.explain(counting(length))));
  EXPECT_TRUE(serves_a_range(total.explain(counting(35))));
}

TEST_P(Lengths, ABadIndexIsJudgedByTheLengthAndNotTheCapacity) {
  const Function pick = compile([](const Tensor& x, const Tensor& at) { return take(x, at); }, {.tune = Tune::off});
  const auto picked = [&](int64_t length, int64_t at) {
    return pick(counting(length), from_host({at}, {1}, device)).item<int>();
  };
  for (const int64_t length : {20, 21, 33}) EXPECT_EQ(picked(length, -1), length);
  EXPECT_THAT(error_of([&] { picked(34, 36); }), HasSubstr(device == Device::cpu() ? "axis of size 34" : "index"));
  EXPECT_EQ(picked(35, 34), 35);
}

TEST_P(Lengths, AWrittenCaptureReachesALengthThatIsNew) {
  const Tensor offset = full({2}, 1, DType::f32, device);
  const Function shifted = counted([&](const Tensor& x) { return max(x) + sum(offset); });
  for (const int64_t length : {20, 21, 33}) EXPECT_EQ(shifted(counting(length)).item<int>(), length + 2);
  offset.fill(5);
  EXPECT_EQ(shifted(counting(34)).item<int>(), 44);
}

class Caches : public Lengths {
 protected:
  /// Two rows that grow, so that no state is a dense part of its room.
  Tensor grown(const Tensor& past, float value) const { return append_(past, full({2, 1}, value, DType::f32, device)); }
  Tensor start() const { return grown(zeros({2, 33}, DType::f32, device), 1); }
  static std::vector<float> news(const Tensor& state) { return slice(clone(state), 1, 33, {}).to_vector<float>(); }

 private:
  Function append_ =
      with_free_axes([](const Tensors& in) { return Tensors{concat(in, 1)}; }, {{0, 1, true}}, {.tune = Tune::off});
};
RABBET_ON_EVERY_DEVICE(Caches);

TEST_P(Caches, GrowInPlaceWhileOldStatesKeepTheirValues) {
  const Tensor first = start();
  const Tensor second = grown(first, 2);
  const Tensor third = grown(second, 3);
  ASSERT_NE(detail::room_of(first), nullptr);
  EXPECT_EQ(detail::room_of(first), detail::room_of(third));
  EXPECT_TRUE(second.is_contiguous());
  EXPECT_THAT(news(first), ElementsAre(1, 1));
  EXPECT_THAT(news(third), ElementsAre(1, 2, 3, 1, 2, 3));
}

TEST_P(Caches, ForkAndRewind) {
  const Tensor first = start();
  const Tensor left = grown(first, 2);
  const Tensor right = grown(first, 7);
  const Tensor longer = grown(left, 3);
  const Tensor rewound = grown(slice(longer, 1, 0, -2), 9);
  EXPECT_THAT(news(grown(right, 8)), ElementsAre(1, 7, 8, 1, 7, 8));
  EXPECT_THAT(news(rewound), ElementsAre(1, 9, 1, 9));
  EXPECT_THAT(news(longer), ElementsAre(1, 2, 3, 1, 2, 3));
  EXPECT_THAT(news(left), ElementsAre(1, 2, 1, 2));
}

TEST_P(Caches, AWriteToOneStateShowsInNoOther) {
  const Tensor first = start();
  const Tensor second = grown(first, 2);
  const Tensor third = grown(second, 3);
  first.fill(5);
  select(third, 1, 33).fill(6);
  EXPECT_NE(second.mutable_data(), third.mutable_data());
  EXPECT_THAT(news(second), ElementsAre(1, 2, 1, 2));
  EXPECT_THAT(news(grown(first, 4)), ElementsAre(5, 4, 5, 4));
  EXPECT_THAT(news(grown(third, 4)), ElementsAre(6, 2, 3, 4, 6, 2, 3, 4));
}

TEST_P(Caches, ThreadsThatGoOnFromOneStateEachGetTheirOwn) {
  const Tensor shared = start();
  std::vector<std::jthread> threads;
  for (const float own : {2.0F, 3.0F, 4.0F, 5.0F}) {
    threads.emplace_back([&, own] {
      EXPECT_THAT(news(grown(grown(shared, own), -own)), ElementsAre(1, own, -own, 1, own, -own));
      EXPECT_THAT(news(shared), ElementsAre(1, 1));
    });
  }
}

TEST_P(Caches, CrossBuckets) {
  Tensor state = start();
  for (int value = 2; value <= 70; ++value) state = grown(state, static_cast<float>(value));
  EXPECT_EQ(slice(select(state, 0, 1), 0, 33, {}).to_vector<float>(), counting(70).to_vector<float>());
}

}  // namespace
}  // namespace rabbet::test
