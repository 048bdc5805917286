// The passes, the groups and the memory plan: what they make of a function, and that its values stay the eager ones.
#include <cmath>
#include <limits>
#include <random>

#include "plan/harness.h"
#include "plan/memory_planner.h"

namespace rabbet::test {
namespace {

using namespace detail;

/// Takes every group whole, so that a plan shows what the passes made, whichever libraries are installed.
class Omnivore final : public LikeAGpu {
 public:
  std::string_view name() const override { return "omnivore"; }
  std::string version() const override { return "1"; }
  Fit accepts(const Group& /*group*/, const Target& /*target*/) const override { return {}; }
  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& name) const override {
    std::unique_ptr<Kernel> kernel = cpu::reference_provider().build(group, device, name);
    if (group.anchor() == nullptr && group.graph.outputs.size() == 1 && !group.graph.inputs.empty())
      kernel->overwritable = {0};
    return kernel;
  }
};

const Omnivore omnivore;

/// The plan always runs on the CPU, whatever it was made for.
std::shared_ptr<const Plan> fully_fused(const Function::Body& body, const Tensors& arguments, Target target = {},
                                        Precision precision = Precision::f32) {
  PlanSettings settings{&cpu::device(), target, {&omnivore}, decompose, {precision, Tune::off}};
  settings.persistent = true;
  return plan_of(body, arguments, settings);
}

void expect_close(const Tensors& got, const Tensors& want, double tolerance) {
  ASSERT_EQ(got.size(), want.size());
  for (size_t i = 0; i < want.size(); ++i) {
    EXPECT_EQ(got[i].spec(), want[i].spec());
    EXPECT_LE(relative_error(got[i].to(Device::cpu()), want[i]), tolerance) << "result " << i;
  }
}

/// Each function runs eagerly, fully fused for the device's kind, and compiled on the device itself.
class PassesTest : public DeviceTest {
 protected:
  Explanation check(const Function::Body& body, const Tensors& arguments, Precision precision = Precision::f32) {
    const double tolerance = precision == Precision::f32 ? 1e-4 : precision == Precision::f16 ? 4e-3 : 3e-2;
    const Tensors want = body(arguments);
    expect_close(Function(body, {precision, Tune::off, device}).run(arguments), want, tolerance);
    expect_close(call(*fully_fused(body, arguments, h100, precision), arguments), want, tolerance);
    const auto plan = fully_fused(body, arguments, {}, precision);
    expect_close(call(*plan, arguments), want, tolerance);
    return plan->explanation();
  }

  Tensor normalized(const Tensor& x) const {
    return batch_norm(x, select(statistics, 0, 0), select(statistics, 0, 1),
                      {select(statistics, 0, 2), select(statistics, 0, 3)});
  }

  Tensor image = normal({2, 8, 6, 6}, 1);
  Tensor filter = normal({8, 8, 3, 3}, 2) / 8;
  Tensor pointwise = normal({8, 8, 1, 1}, 3) / 3;
  Tensor statistics = uniform({4, 8}, 4) + 0.5;
  Tensor rows = normal({6, 8}, 5);
  Tensor weight = normal({8, 8}, 6) / 3;
};
RABBET_ON_EVERY_DEVICE(PassesTest);

TEST_P(PassesTest, BatchNormFoldsIntoTheWeightsAndTheInnerValuesTakeNoMemory) {
  const Explanation plan = check([&](Tensors in) { return Tensors{relu(normalized(conv(in[0], filter)))}; }, {image});
  EXPECT_EQ(steps_of(plan), "conv+add+relu");
  EXPECT_EQ(plan.activation_bytes, 0);
  EXPECT_EQ(plan.constant_bytes, (8 * 8 * 3 * 3 + 8) * sizeof(float));
}

TEST_P(PassesTest, TwoBranchesShareOneBiasAndRunChannelsLast) {
  const auto block = [&](Tensors in) {
    return Tensors{relu(normalized(conv(in[0], filter, {.padding = 1})) + normalized(conv(in[0], pointwise)))};
  };
  EXPECT_EQ(steps_of(check(block, {image})), "copy, conv, conv+add+add+relu+copy");
  EXPECT_EQ(steps_of(check(block, {channels_last(image)})), "conv, conv+add+add+relu");

  const Function compiled(block, {.tune = Tune::off, .device = device});
  EXPECT_TRUE(compiled(image).is_contiguous());
  EXPECT_EQ(compiled(channels_last(image)).strides(), channels_last(image).strides());
}

TEST_P(PassesTest, AScaleStaysOutOfAProductThatIsReadAgainOrVariesByRow) {
  const auto shared = [&](Tensors in) {
    const Tensor product = matmul(in[0], weight);
    return Tensors{product * select(statistics, 0, 0), product};
  };
  EXPECT_EQ(steps_of(check(shared, {rows})), "matmul+multiply");
  const Tensor by_row = uniform({6, 1}, 7);
  EXPECT_EQ(steps_of(check([&](Tensors in) { return Tensors{matmul(in[0], weight) * by_row}; }, {rows})),
            "matmul+multiply");
  EXPECT_EQ(steps_of(check([&](Tensors in) { return Tensors{matmul(in[0], weight) / 3}; }, {rows})), "matmul");
}

TEST_P(PassesTest, AScaleThatCouldRuinTheWeightsStaysOutOfThem) {
  const Tensor x = full({1, 64}, 100, DType::f32, device);
  const auto tiny = [](const Tensor& a) { return matmul(a, full({64, 4}, 0.01)) * 1e-6; };
  EXPECT_NEAR(compile(tiny, {Precision::f16, Tune::off})(x).to_vector<float>()[0], 6.4e-5, 1e-7);
  const auto by_zero = [](const Tensor& a) {
    return matmul(a, reshape(arange(-30, 98, 1, DType::f32), {64, 2})) / from_host({0.F, 1.F}, {2});
  };
  EXPECT_TRUE(std::isinf(compile(by_zero, {.tune = Tune::off})(x).to_vector<float>()[0]));
}

TEST_P(PassesTest, AClampedMaskKeepsItsMeaningInF16) {
  const auto body = [](const Tensor& a, const Tensor& mask) {
    return softmax(maximum(reshape(matmul(a, ones({8, 4})) + mask, {1, 1, 4}), -3.4e38));
  };
  const Tensor weights = compile(body, {Precision::f16, Tune::off})(ones({1, 8}, DType::f32, device),
                                                                    full({1, 4}, -3.4e38, DType::f32, device));
  EXPECT_THAT(weights.to_vector<float>(), testing::Each(0.25F));
}

TEST_P(PassesTest, OperandsAreWrittenStraightIntoTheirConcat) {
  const Tensor x = normal({5, 9}, 1, DType::f32, device);
  const Tensor matrix = normal({9, 24}, 2, DType::f32, device);
  const auto joined = [&](const Tensor& a) { return concat({exp(a), matmul(-a, matrix), a * 2}, 1); };
  const auto summed = [&](const Tensor& a) { return sum(joined(a), {0}); };
  const auto shared = [&](const Tensor& a) { return concat({exp(a), exp(a), a}, 1); };
  EXPECT_THAT(steps_of(compile(summed).explain(x)), testing::Not(testing::HasSubstr("concat")));
  EXPECT_LT(relative_error(compile(joined)(x), joined(x)), 1e-6);
  EXPECT_LT(relative_error(compile(summed)(x), summed(x)), 1e-6);
  EXPECT_LT(relative_error(compile(shared)(x), shared(x)), 1e-6);
}

TEST_P(PassesTest, ViewsSinkBelowTheEpilogue) {
  const auto heads = [&](Tensors in) {
    return Tensors{gelu(reshape(matmul(in[0], weight), {6, 2, 4}) + reshape(select(statistics, 0, 0), {2, 4}))};
  };
  EXPECT_EQ(steps_of(check(heads, {rows})), "matmul+add+gelu");
}

TEST_P(PassesTest, AGroupMayHaveSeveralOutputsAndRepeatedWorkIsDoneOnce) {
  const auto both = [](Tensors in) { return Tensors{exp(in[0]), sum(exp(in[0]), {1}, {.keep_dims = true})}; };
  const Explanation plan = check(both, {rows});
  EXPECT_EQ(steps_of(plan), "exp+sum");
  EXPECT_EQ(plan.steps.at(0).outputs.size(), 2);
  EXPECT_EQ(check([](Tensors in) { return Tensors{softmax(layer_norm(in[0]) * 2)}; }, {rows}).steps.size(), 1);
}

TEST_P(PassesTest, NarrowPrecisionStaysInsideTheFunction) {
  const Tensor photo = normal({2, 3, 6, 6}, 8);
  const Tensor stem = normal({8, 3, 3, 3}, 9) / 5;
  const auto network = [&](Tensors in) {
    return Tensors{mean(conv(relu(normalized(conv(in[0], stem))), pointwise), {2, 3})};
  };
  for (const auto& [precision, narrow] : {std::pair(Precision::f16, DType::f16), {Precision::bf16, DType::bf16}}) {
    int convolutions = 0;
    for (const Step& step : check(network, {photo}, precision).steps) {
      if (step.operations[0] != "conv") continue;
      ++convolutions;
      for (const TensorSpec& input : step.inputs) EXPECT_EQ(input.dtype, narrow);
    }
    EXPECT_EQ(convolutions, 2);
  }
  const Explanation padded = fully_fused(network, {photo}, h100, Precision::f16)->explanation();
  EXPECT_EQ(padded.steps.at(1).inputs.at(0), (TensorSpec{{2, 4, 6, 6}, DType::f16}));
}

TEST_P(PassesTest, PlansShareDerivedConstantsWhichGoWithTheLast) {
  const Tensor large = ones({256, 256});
  constexpr size_t bytes = sizeof(float) * 256 * 256;
  const auto body = [&](const Tensor& x) { return x + sqrt(large); };
  const auto in_use = [&] {
    device.trim_memory();
    return device.memory().in_use;
  };
  const Tensor row = ones({256}, DType::f32, device);
  const Tensor one = ones({1}, DType::f32, device);
  const size_t before = in_use();
  std::optional<Function> first = compile(body, {.tune = Tune::off});
  std::optional<Function> second = compile(body, {.tune = Tune::off});
  first->warm_up({row});
  first->warm_up({one});
  second->warm_up({row});
  EXPECT_EQ(in_use(), before + bytes);
  first.reset();
  EXPECT_EQ(in_use(), before + bytes);
  EXPECT_THAT((*second)(row).to_vector<float>(), testing::Each(2));
  second.reset();
  EXPECT_EQ(in_use(), before);
}

/// A seeded tangle of every kind of node, over square matrices so that any two values fit together.
Tensors random_program(std::uint64_t seed, Tensors values, const Tensor& constants) {
  std::mt19937_64 random(seed);
  const auto pick = [&] { return values[values.size() - 1 - random() % std::min<size_t>(values.size(), 4)]; };
  for (int i = 0; i < 10; ++i) {
    const Tensor a = pick();
    const Tensor b = pick();
    const auto axis = static_cast<int64_t>(random() % 2);
    const Tensor constant = select(constants, 0, static_cast<int64_t>(random() % 3));
    const Tensor line = slice(constant, axis, 1, 2);
    const std::vector<std::function<Tensor()>> steps{
        [&] { return a + b; },
        [&] { return tanh(a) * b; },
        [&] { return maximum(a, line); },
        [&] { return a * line; },
        [&] { return a - line; },
        [&] { return transpose(a); },
        [&] { return flip(a, axis); },
        [&] { return reshape(sin(transpose(reshape(a, {2, 2, 4}), axis, 2)), {4, 4}); },
        [&] { return broadcast_to(mean(a, {axis}, {.keep_dims = true}), {4, 4}); },
        [&] { return b + mean(a, {axis}); },
        [&] { return softmax(a, axis); },
        [&] { return cumsum(a, axis) / 2; },
        [&] { return matmul(a, constant); },
        [&] { return matmul(tanh(a), b); },
        [&] { return concat({slice(a, axis, 1, {}), slice(b, axis, 0, 1)}, axis); },
        [&] { return pad(a, {1, -1}, {-1, 1}, {.value = 0.5}); },
        [&] { return contiguous(a); },
        [&] { return reshape(conv(reshape(a, {1, 4, 2, 2}), reshape(constant, {4, 4, 1, 1})), {4, 4}); },
        [&] { return reshape(max_pool(reshape(a, {1, 2, 2, 4}), 3, {.stride = 1, .padding = 1}), {4, 4}); }};
    values.push_back(steps[random() % steps.size()]());
  }
  return {values.back(), pick(), pick()};
}

TEST_P(PassesTest, RandomProgramsKeepTheirValues) {
  const Tensor constants = normal({3, 4, 4}, 1) / 2;
  const Tensors arguments{normal({4, 4}, 2), transpose(normal({4, 4}, 3))};
  const std::uint64_t programs = device == Device::cpu() ? 300 : 4;  // each costs a GPU several compilations
  for (std::uint64_t seed = 0; seed < programs && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    check([&](const Tensors& in) { return random_program(seed, in, constants); }, arguments);
  }
}

TEST(MemoryPlanner, AChainOfProductsNeedsTwoValues) {
  const Tensor weight = normal({16, 16}, 1);
  const auto chain = [&](Tensors in) {
    for (int i = 0; i < 10; ++i) in[0] = relu(matmul(in[0], weight));
    return in;
  };
  EXPECT_EQ(fully_fused(chain, {weight})->explanation().activation_bytes, 2 * sizeof(float) * 16 * 16);
}

TEST(MemoryPlanner, RandomLifetimesThatMeetNeverOverlapAndPackClosely) {
  std::mt19937_64 random(7);
  size_t all_planned = 0;
  size_t all_needed = 0;
  for (int round = 0; round < 300; ++round) {
    std::vector<Lifetime> lifetimes;
    for (size_t step = 0; lifetimes.size() < 50; step += random() % 2) {
      lifetimes.push_back({random() % (size_t{1024} << (random() % 8)), step, step + random() % 6});
    }
    const MemoryLayout layout = plan_memory(lifetimes);
    size_t needed = 0;
    for (size_t i = 0; i < lifetimes.size(); ++i) {
      const size_t end = layout.offsets[i] + lifetimes[i].bytes;
      ASSERT_TRUE(layout.offsets[i] % Arena::alignment == 0 && end <= layout.bytes);
      size_t live = lifetimes[i].bytes;
      for (size_t k = 0; k < i; ++k) {
        if (lifetimes[k].last < lifetimes[i].first) continue;
        ASSERT_TRUE(end <= layout.offsets[k] || layout.offsets[k] + lifetimes[k].bytes <= layout.offsets[i]);
        live += lifetimes[k].bytes;
      }
      needed = std::max(needed, live);
    }
    all_planned += layout.bytes;
    all_needed += needed;
  }
  EXPECT_LT(all_planned, all_needed * 3 / 2);
}

}  // namespace
}  // namespace rabbet::test
