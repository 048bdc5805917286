// The rules of `compile`, and plans under replay and threads.
#include <atomic>
#include <cmath>
#include <thread>

#include "support/support.h"

namespace rabbet::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

std::vector<float> values_of(const Tensor& x) { return x.to_vector<float>(); }

class CompileTest : public DeviceTest {
 protected:
  Tensor floats(std::initializer_list<float> values) const {
    return from_host(values, {static_cast<std::int64_t>(values.size())}, device);
  }
  template <class F>
  std::string error_in(const F& body) const {
    return error_of([&] { compile(body, untuned)(floats({1, 2})); });
  }
  /// Enough steps that a GPU replays the inner ones as a graph. From {1, 1, 1} it gives gain * {1, 7, 28}.
  Function scans(float gain) const {
    return compile(
        [gains = floats({gain, gain, gain})](Tensor x) {
          for (int i = 0; i < 6; ++i) x = cumsum(i == 3 ? x * gains : x);
          return x;
        },
        untuned);
  }

  CompileOptions untuned{.tune = Tune::off};
};
RABBET_ON_EVERY_DEVICE(CompileTest);

TEST_P(CompileTest, ProfileTimesEachStepAndWritesToNoArgument) {
  const Function accumulate = compile([](const Tensor& x) { x.copy_from(cumsum(cumsum(x))); }, untuned);
  const Tensor x = floats({1, 1, 1});
  const Explanation profile = accumulate.profile({x});
  EXPECT_THAT(values_of(x), Each(1));
  ASSERT_EQ(profile.steps.size(), accumulate.explain(x).steps.size());
  for (const Step& step : profile.steps) {
    EXPECT_GT(step.microseconds.value_or(0), 0);
    EXPECT_EQ(step.work.bytes, 2 * 3 * sizeof(float));
  }
}

TEST_P(CompileTest, ProfileGivesEachStepTheValuesOfARealCall) {
  // The addition can work in place. Were it repeated there, or left out, the indices would leave the table.
  const Function look_up = compile(
      [table = floats({5, 6, 7})](const Tensor& x) { return take(table, cumsum(cumsum(x) + 100), 0); }, untuned);
  const auto integers = [&](std::int64_t first) { return from_host(std::vector<std::int64_t>{first, 0}, {2}, device); };
  EXPECT_GE(look_up.profile({integers(-99)}).steps.size(), 4);
  EXPECT_THAT(error_of([&] { look_up.profile({integers(0)}); }), HasSubstr("out of range"));
}

TEST_P(CompileTest, TracesOnceAShapeAndNeverOverwritesAResult) {
  int traces = 0;
  const Function twice = compile(
      [&](const Tensor& x) {
        ++traces;
        return x + x;
      },
      untuned);
  const Tensor first = twice(floats({1, 2}));
  EXPECT_THAT(values_of(twice(floats({3, 4}))), ElementsAre(6, 8));
  EXPECT_EQ(traces, 1);
  EXPECT_THAT(values_of(twice(floats({5, 6, 7}))), ElementsAre(10, 12, 14));
  EXPECT_EQ(traces, 2);
  EXPECT_THAT(values_of(first), ElementsAre(2, 4));
}

TEST_P(CompileTest, ResultsShareNoMemoryWithArgumentsConstantsOrEachOther) {
  const Tensor constant = floats({7, 8});
  const Tensor x = floats({1, 2});
  const Function passes =
      compile([&](const Tensor& in) { return std::vector{in, constant, in + in, in + in}; }, untuned);
  const std::vector<Tensor> results = passes.run({x});
  for (const size_t i : {0, 1, 2}) results[i].clear();
  EXPECT_THAT(values_of(x), ElementsAre(1, 2));
  EXPECT_THAT(values_of(results[3]), ElementsAre(2, 4));
  EXPECT_THAT(values_of(passes.run({x})[1]), ElementsAre(7, 8));
  EXPECT_THAT(error_of([&] { passes(x); }), HasSubstr("has 4 results: call run()"));
  EXPECT_THAT(error_of([&] { passes(x, x); }), HasSubstr("takes 1 tensors, but got 2"));
}

TEST_P(CompileTest, WritingACapturedTensorMakesTheNextCallAnError) {
  for (const Tensor& bias : {floats({1, 2}), floats({1})}) {
    const Function shift = compile([&](const Tensor& x) { return x + bias; }, untuned);
    EXPECT_EQ(values_of(shift(floats({1, 2})))[0], 2);
    slice(bias, 0, 0, 1).fill(5);
    EXPECT_THAT(error_of([&] { shift(floats({1, 2})); }), HasSubstr("was written after it was compiled"));
  }
}

TEST_P(CompileTest, AWriteMayTargetOnlyAWholeArgument) {
  const Tensor total = floats({1, 2});
  const Function accumulate = compile([](const Tensor& sum, const Tensor& x) { sum += x; }, untuned);
  accumulate(total, floats({10, 20}));
  accumulate(total, total);
  EXPECT_THAT(values_of(total), ElementsAre(22, 44));

  EXPECT_THAT(error_in([&](const Tensor& x) { total += x; }), HasSubstr("a captured tensor is a constant"));
  EXPECT_THAT(error_in([](const Tensor& x) { slice(x, 0, 0, 1).clear(); }), HasSubstr("not a view of one"));
  const auto stale_view = [](const Tensor& x) {
    const Tensor view = flip(x, 0);
    x += 1;
    return view + 1;
  };
  EXPECT_THAT(error_in(stale_view), HasSubstr("a view was taken before its tensor was written"));
  EXPECT_THAT(values_of(total), ElementsAre(22, 44));
}

TEST_P(CompileTest, OnlyWhatDependsOnConstantsCanBeReadAndOnlyDuringTheTrace) {
  const Tensor constant = floats({3, 4});
  const auto scale = [&](const Tensor& x) { return x * sum(constant * x.dim(0)).item<float>(); };
  EXPECT_THAT(values_of(compile(scale, untuned)(floats({1, 2}))), ElementsAre(14, 28));
  EXPECT_THAT(error_in([](const Tensor& x) { values_of(x + 1); }), HasSubstr("they depend on an argument"));
  EXPECT_THAT(error_in([](const Tensor& x) { x.data(); }), HasSubstr("has no memory yet"));

  Tensor leaked;
  EXPECT_EQ(error_in([&](const Tensor& x) { return leaked = x + x; }), "no error");
  EXPECT_EQ(to_string(leaked), "f32[2], traced");
  const std::string escaped = "a tensor from inside `compile` was used outside its trace: return it instead";
  EXPECT_EQ(error_of([&] { relu(leaked); }), escaped);
  EXPECT_EQ(error_of([&] { flip(leaked, 0); }), escaped);
  EXPECT_EQ(error_of([&] { values_of(leaked); }), escaped);
  EXPECT_EQ(error_of([&] { leaked.clear(); }), escaped);
  EXPECT_EQ(error_in([&](const Tensor& x) { return x + leaked; }), escaped);
}

TEST_P(CompileTest, AFunctionInsideAnotherJoinsItsGraphAndKeepsItsLabels) {
  const Function inner = compile([](const Tensor& x) {
    const LabelScope label("inner");
    return x + x;
  });
  const Function outer =
      compile([&](const Tensor& x) { return inner(inner(x)); }, {.tune = Tune::off, .device = device});
  const Tensor on_host = from_host({1.F, 2.F}, {2});
  EXPECT_EQ(outer(on_host).device(), device);
  EXPECT_THAT(values_of(outer(on_host)), ElementsAre(4, 8));
  EXPECT_THAT(outer.explain(on_host).steps.at(0).labels, ElementsAre("inner"));
}

TEST_P(CompileTest, AFunctionInsideAnotherGivesNewTensors) {
  const Function inner = compile([](const Tensor& x) { return std::vector{x, x, flip(x, 0)}; });
  const auto body = [&](const Tensor& x) {
    const std::vector<Tensor> results = inner.run({x});
    add(results[0], 10, results[0]);
    add(results[2], 20, results[2]);
    return concat(results, 0);
  };
  const Tensor x = floats({1, 2});
  EXPECT_THAT(values_of(compile(body, untuned)(x)), ElementsAre(11, 12, 1, 2, 22, 21));
  EXPECT_THAT(values_of(x), ElementsAre(1, 2));
}

TEST_P(CompileTest, PinsACandidateFromExplain) {
  const Function twice = compile([](const Tensor& x) { return x + x; }, untuned);
  const Tensor x = floats({1, 2});
  twice.pin(twice.explain(x).steps.at(0).winner);
  EXPECT_EQ(twice.explain(x).steps.at(0).decision, Decision::pinned);
  EXPECT_THAT(values_of(twice(x)), ElementsAre(2, 4));
  EXPECT_THAT(error_of([&] { twice.pin({}); }), HasSubstr("must be one that `explain` listed"));
}

TEST_P(CompileTest, ABindingReadsAndWritesTheCallersBuffers) {
  const Function function = scans(2);
  const Tensor in = floats({1, 1, 1});
  const Tensor wide = floats({-1, -1, -1, -1, -1, -1});
  const Tensor out = slice(wide, 0, 1, {}, 2);
  const Binding binding = function.bind({in}, {out});
  binding();
  EXPECT_THAT(values_of(wide), ElementsAre(-1, 2, -1, 14, -1, 56));
  in.fill(2);
  std::jthread([&] { binding(); }).join();
  EXPECT_THAT(values_of(out), ElementsAre(4, 28, 112));

  EXPECT_THAT(error_of([&] { function.bind({in}, {in}); }), HasSubstr("overlaps"));
  const std::vector state{in};
  EXPECT_THAT(error_of([&] { function.bind(state, state); }), HasSubstr("overlaps"));
  EXPECT_THAT(error_of([&] { function.bind({in}, {wide}); }),
              HasSubstr("result 0 is f32[3], but its output is f32[6]"));
  EXPECT_THAT(error_of([&] { function.bind({in}, {out, floats({0})}); }), HasSubstr("2 outputs were given"));
}

TEST_P(CompileTest, ABindingStaysOnTheFunctionsDevice) {
  if (device == Device::cpu()) GTEST_SKIP() << "it takes two devices";
  const Function twice = compile([](const Tensor& x) { return x + x; }, {.device = device});
  EXPECT_THAT(error_of([&] { twice.bind({ones({2})}, {empty({2})}); }), HasSubstr("but the function runs on cuda"));
}

TEST_P(CompileTest, TheResultOfAReductionCanBeWritten) {
  const auto halved_sum = [](const Tensor& x) {
    Tensor total = sum(x);
    total /= 2;
    return total;
  };
  EXPECT_THAT(values_of(compile(halved_sum, untuned)(floats({1, 2}))), ElementsAre(1.5));
  const auto writes_a_view = [](const Tensor& x) {
    const Tensor twice = x + x;
    reshape(twice, {1, 2}).clear();
  };
  EXPECT_THAT(error_in(writes_a_view), HasSubstr("not a view of one"));
}

TEST_P(CompileTest, ABadIndexAmongConstantsFailsEveryCall) {
  const Tensor table = arange(0, 4096, 1, DType::f32, device);
  const Tensor indices = full({2048}, 5000, DType::i64, device);
  const Function shifted = compile([&](const Tensor& x) { return x + take(table, indices, 0); });
  for (int call = 0; call < 2; ++call)
    EXPECT_THAT(error_of([&] { values_of(shifted(floats({1}))); }), HasSubstr("out of range"));
}

TEST_P(CompileTest, AFiniteMaskFromAPadOrAConcatStaysFiniteInF16) {
  const Tensor weights = ones({3, 8}, DType::f32, device);
  const Tensor hidden = full({1, 8}, -1e9, DType::f32, device);
  const auto masked = [&](const Tensor& x) {
    const Tensor scores = matmul(x, weights);
    return std::vector{softmax(pad(scores, {0, 0}, {1, 0}, {.value = -1e9})), softmax(concat({scores, hidden}))};
  };
  const Function function = compile(masked, {.precision = Precision::f16, .tune = Tune::off});
  for (const Tensor& result : function.run({ones({2, 3}, DType::f32, device)}))
    EXPECT_THAT(values_of(result), Each(0.125));
}

TEST_P(CompileTest, FiniteCheckNamesTheFirstOperationToFail) {
  const auto body = [](const Tensor& x) {
    const Tensor shifted = x - 2;
    const LabelScope label("head");
    return where(shifted > 0, log(shifted), 0);
  };
  const Function compiled = compile(body, untuned);
  {
    const FiniteCheck check;
    EXPECT_EQ(error_of([&] { compiled(floats({3, 1})); }), "log in head gave NaN in its result f32[2]");
    EXPECT_EQ(error_of([&] { body(floats({3, 2})); }), "log in head gave an infinity in its result f32[2]");
    EXPECT_EQ(error_of([&] { compiled(floats({3, 3})); }), "no error");
  }
  EXPECT_THAT(values_of(compiled(floats({1, 1}))), ElementsAre(0, 0));
}

TEST_P(CompileTest, ADestructorMayUseTensorsAfterItsThreadsOwnStateHasGone) {
  const Function twice = compile([](const Tensor& x) { return x + x; }, untuned);
  const Tensor result = floats({0, 0});
  const Binding binding = twice.bind({floats({1, 2})}, {result});
  std::vector<float> seen;
  std::thread([&] {
    // Made before the library's state for this thread, so destroyed after it, as a static is on the main thread.
    thread_local std::shared_ptr<void> last;
    last = {nullptr, [&](void* /*none*/) {
              const LabelScope label("a label that is too long to be stored inline");
              binding();
              device.synchronize();
              seen = values_of(result * 1);
            }};
    const LabelScope label("a label that is too long to be stored inline");
    twice(result * 1);
  }).join();
  EXPECT_THAT(seen, ElementsAre(2, 4));
}

TEST_P(CompileTest, AnArgumentThatIsWrittenMayShareNoElementWithOneUsedAfterwards) {
  const Function bump = compile([](const Tensor& a, const Tensor& b) { return (a += 1) + b; }, untuned);
  const Tensor m = reshape(floats({1, 2, 3, 4, 5, 6, 7, 8}), {2, 4});
  const auto columns = [&](std::int64_t first) { return slice(m, 1, first, first + 2); };
  EXPECT_THAT(error_of([&] { bump(m, m); }), HasSubstr("argument 0, which shares memory with argument 1"));
  EXPECT_THAT(error_of([&] { bump(columns(1), flip(columns(0), 0)); }), HasSubstr("shares memory"));
  EXPECT_THAT(error_of([&] { bump(columns(0), flip(columns(1), 1)); }), HasSubstr("shares memory"));
  EXPECT_THAT(values_of(bump(columns(0), columns(2))), ElementsAre(5, 7, 13, 15));
  compile([](const Tensor& x) { return -x; }, untuned).bind({columns(0)}, {columns(2)})();
  EXPECT_THAT(values_of(m), ElementsAre(2, 3, -2, -3, 6, 7, -6, -7));
}

TEST_P(CompileTest, AnIntegerThatDoesNotFitFillsNothing) {
  const Tensor bytes = full({1}, 255, DType::u8, device);
  EXPECT_EQ(error_of([&] { full({1}, 256, DType::u8, device); }), "full: 256 is out of range for u8");
  EXPECT_EQ(error_of([&] { bytes.fill(-1); }), "fill: -1 is out of range for u8");
  EXPECT_EQ(error_of([&] { pad(bytes, {1}, {0}, {.value = 300}); }), "pad: 300 is out of range for u8");
  EXPECT_EQ(bytes.item<int>(), 255);
}

TEST_P(CompileTest, FiniteCheckSeesIntoABinding) {
  const Tensor x = floats({4, 9});
  const Tensor y = floats({0, 0});
  const Binding root = compile([](const Tensor& in) { return sqrt(in); }, untuned).bind({x}, {y});
  const FiniteCheck check;
  root();
  EXPECT_THAT(values_of(y), ElementsAre(2, 3));
  x.fill(-1);
  EXPECT_THAT(error_of([&] { root(); }), StartsWith("sqrt gave NaN"));
}

TEST_P(CompileTest, APlanSurvivesTheDeathOfAnotherAndATrim) {
  std::optional<Function> doomed = scans(5);
  const Function kept = scans(3);
  const Tensor x = floats({1, 1, 1});
  const Tensor out = floats({0, 0, 0});
  const Binding binding = scans(2).bind({x}, {out});
  for (int call = 0; call < 3; ++call) {
    EXPECT_THAT(values_of((*doomed)(x)), ElementsAre(5, 35, 140));
    EXPECT_THAT(values_of(kept(x)), ElementsAre(3, 21, 84));
  }
  doomed.reset();
  device.trim_memory();
  std::vector<Tensor> litter(16);
  for (Tensor& block : litter) block = floats({-1, -1, -1});
  for (int call = 0; call < 3; ++call) EXPECT_THAT(values_of(kept(x)), ElementsAre(3, 21, 84));
  binding();
  EXPECT_THAT(values_of(out), ElementsAre(2, 14, 56));
  for (const Tensor& block : litter) EXPECT_THAT(values_of(block), Each(-1));
}

TEST_P(CompileTest, ALoopOverTheSameAddressesSeesNewValuesAndLeavesOldResults) {
  const Function function = scans(1);
  const std::vector<Tensor> buffers{floats({0, 0, 0}), floats({0, 0, 0})};
  std::vector<std::pair<float, Tensor>> kept;
  for (int call = 0; call < 300; ++call) {
    const auto value = static_cast<float>(call);
    const Tensor& x = buffers[call % 2];
    x.copy_from(floats({value, value, value}));
    const Tensor y = function(x);
    ASSERT_THAT(values_of(y), ElementsAre(value, 7 * value, 28 * value));
    if (call % 100 == 99) kept.emplace_back(value, y);  // which moves the later ones
  }
  for (const auto& [value, y] : kept) EXPECT_THAT(values_of(y), ElementsAre(value, 7 * value, 28 * value));
}

TEST_P(CompileTest, PlansAreCapturedWhileAnotherThreadWorks) {
  std::atomic<int> rounds = 0;
  const std::jthread other([&](const std::stop_token& stop) {
    do {
      const Tensor x = ones({1000 * (++rounds % 8 + 1)}, DType::f32, device);
      ASSERT_THAT(values_of(x + x), Each(2));
      if (rounds % 16 == 0) device.trim_memory();
    } while (!stop.stop_requested());
  });
  while (rounds == 0) std::this_thread::yield();
  const Tensor x = floats({1, 1, 1});
  for (int gain = 0; gain < 100; ++gain) {
    const Function function = scans(static_cast<float>(gain));
    function.warm_up({x});
    ASSERT_THAT(values_of(function(x)), ElementsAre(gain, 7 * gain, 28 * gain));
  }
}

TEST_P(CompileTest, EightThreadsShareOnePlan) {
  const Function shared = scans(2);
  std::vector<std::jthread> threads(8);
  for (int id = 0; id < 8; ++id) {
    threads[id] = std::jthread([&, id] {
      std::vector<Tensor> results(25);
      for (int i = 0; i < 25; ++i) results[i] = shared(full({3}, 100 * id + i, DType::f32, device));
      for (int i = 0; i < 25; ++i) {
        const int gain = 2 * (100 * id + i);
        EXPECT_THAT(values_of(results[i]), ElementsAre(gain, 7 * gain, 28 * gain));
      }
    });
  }
}

TEST(CompileOptionsTest, PredictsWithoutDataAndRejectsUnknownNames) {
  const Function product = compile([](const Tensor& a) { return matmul(a, a); });
  const Explanation huge = product.predict({{{1 << 20, 1 << 20}}}, "cpu");
  EXPECT_EQ(huge.steps.at(0).decision, Decision::predicted);
  EXPECT_THAT(to_string(huge), HasSubstr("1 step predicted for cpu"));
  EXPECT_THAT(error_of([&] { product.predict({{{2, 2}}}, "sm_9x"); }), StartsWith("unknown target 'sm_9x'"));
  EXPECT_THAT(error_of([] { compile([](const Tensor& x) { return x; }, {.providers = {"cudn"}}); }),
              StartsWith("compile: there is no provider 'cudn'"));
}

}  // namespace
}  // namespace rabbet::test
