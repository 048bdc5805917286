// The passes for transformers, on graphs spelled as PyTorch's exporters spell them.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <random>

#include "api/backends.h"
#include "api/composites.h"
#include "plan/harness.h"

namespace rabbet::test {
namespace {

using detail::element_count;
using std::int64_t;
using testing::HasSubstr;
using testing::Not;

constexpr double infinity = std::numeric_limits<double>::infinity();

Tensor guarded(const Tensor& weights) { return where(isnan(weights), 0, weights); }
Tensor as_bias(const Tensor& mask) { return where(mask, zeros({1}), -infinity); }
Tensor spelled_gelu(const Tensor& x) { return x * (erf(x / 1.4142135381698608) + 1) * 0.5; }

struct Encoder {
  int64_t width;
  int64_t heads;
  bool dynamo;
  std::uint64_t seed = 0;

  Tensor linear(const Tensor& x, int64_t outputs) {
    const Tensor weight = normal({x.dim(-1), outputs}, ++seed) / std::sqrt(x.dim(-1));
    return normal({outputs}, ++seed) + matmul(x, weight);
  }

  Tensor norm(const Tensor& x) { return layer_norm(x, {uniform({width}, ++seed), normal({width}, ++seed)}); }

  Tensor layer(const Tensor& x, const Tensor& padding) {
    const int64_t batch = x.dim(0);
    const int64_t length = x.dim(1);
    const auto project = [&] { return permute(reshape(linear(x, width), {batch, length, heads, -1}), {0, 2, 1, 3}); };
    const Tensor q = project();
    const Tensor k = project();
    const Tensor v = project();
    const Tensor kt =
        dynamo ? reshape(transpose(reshape(k, {batch * heads, length, -1})), {batch, heads, -1, length}) : transpose(k);
    const Tensor scale = sqrt(1 / sqrt(full({1}, q.dim(-1))));
    const Tensor mask = broadcast_to(reshape(padding, {batch, 1, 1, length}), {batch, 1, length, length});
    const Tensor mixed = matmul(guarded(softmax(matmul(q * scale, kt * scale) + as_bias(mask))), v);
    const Tensor y = norm(linear(reshape(permute(mixed, {0, 2, 1, 3}), x.shape()), width) + x);
    const Tensor wide = linear(y, 4 * width);
    return norm(linear(dynamo ? gelu(wide) : spelled_gelu(wide), width) + y);
  }
};

Function::Body encoder(const Encoder& settings, int layers) {
  return [=](const Tensors& in) {
    Encoder model = settings;
    Tensor x = in[0];
    for (int i = 0; i < layers; ++i) x = model.layer(x, in[1]);
    return Tensors{x};
  };
}

bool has_cuda_back_end() { return !detail::providers_for(DeviceKind::cuda).empty(); }

TEST(Transformer, ABertBaseLayerIsAtMostEightStepsOnHopper) {
  if (!has_cuda_back_end()) GTEST_SKIP() << "this build has no CUDA back end";
  for (const bool dynamo : {false, true}) {
    for (const int64_t batch : {1, 32}) {
      const auto steps = [&](int layers) {
        return Function(encoder({768, 12, dynamo}, layers), {.precision = Precision::f16})
            .predict({{{batch, 128, 768}}, {{batch, 128}, DType::boolean}}, "sm_90");
      };
      EXPECT_LE(steps(3).steps.size() - steps(2).steps.size(), 8) << steps(3);
      EXPECT_THAT(steps_of(steps(2)), HasSubstr(batch == 1 ? "matmul+add, attention, matmul+add+add"
                                                           : "matmul+add+attention, matmul+add+add"));
    }
  }
}

TEST(Transformer, APaddingMaskIsNotSpreadOverTheQueries) {
  if (!has_cuda_back_end()) GTEST_SKIP() << "this build has no CUDA back end";
  const auto bias_of = [](int64_t first_position) {
    const auto body = [=](const Tensors& in) {
      const Tensor seen = reshape(arange(first_position, first_position + 40), {40, 1}) >= 0;
      const Tensor mask = broadcast_to(logical_and(seen, in[1]), {2, 1, 40, 40});
      return Tensors{matmul(softmax(matmul(in[0], transpose(in[0])) + as_bias(mask)), in[0])};
    };
    const Explanation plan = Function(body, {.precision = Precision::f16})
                                 .predict({{{2, 3, 40, 64}}, {{2, 1, 1, 40}, DType::boolean}}, "sm_90");
    const auto makes_it = [](const Step& step) { return step.operations.back() == "where"; };
    return std::ranges::find_if(plan.steps, makes_it)->outputs.at(0).shape;
  };
  EXPECT_EQ(element_count(bias_of(0)), 2 * 40);
  EXPECT_EQ(element_count(bias_of(-1)), 2 * 40 * 40);
}

TEST(Transformer, AGateJoinsTheEpilogueOfALargeProduct) {
  if (!has_cuda_back_end()) GTEST_SKIP() << "this build has no CUDA back end";
  const auto body = [](const Tensors& in) {
    Encoder model{64, 1, false};
    const Tensor gate = silu(model.linear(in[0], 2048));
    return Tensors{gate * model.linear(in[0], 2048)};
  };
  const auto steps = [&](int64_t rows) {
    return steps_of(Function(body, {.precision = Precision::f16}).predict({{{rows, 64}}}, "sm_90"));
  };
  EXPECT_EQ(steps(128), "cast, matmul+add, silu+multiply");
  EXPECT_EQ(steps(4096), "cast, matmul+add, matmul+add+silu+multiply");
}

template <class F>
std::string steps_for(const F& body, const Tensor& x) {
  const Function function = compile(body, {.tune = Tune::off});
  EXPECT_LT(relative_error(function(x), body(x)), 1e-6);
  return steps_of(function.explain(x));
}

TEST(Transformer, ActivationsAreRecognisedInEachSpelling) {
  const Tensor x = normal({300}, 1) * 3;
  const auto inner = [](const Tensor& a, double cubic) { return tanh(0.7978845608028654 * (a + cubic * pow(a, 3))); };
  EXPECT_EQ(steps_for(spelled_gelu, x), "gelu");
  EXPECT_EQ(steps_for([](const Tensor& a) { return (0.5 * a) * (1 + erf(a * 0.70710678)); }, x), "gelu");
  EXPECT_EQ(steps_for([&](const Tensor& a) { return a * ((inner(a, 0.044715) + 1) / 2); }, x), "gelu_tanh");
  EXPECT_EQ(
      steps_for([](const Tensor& a) { return 0.5 * a * (1 + tanh((a + a * a * a * 0.044715) * 0.7978845608)); }, x),
      "gelu_tanh");
  EXPECT_EQ(steps_for([](const Tensor& a) { return sigmoid(a) * a; }, x), "silu");
  EXPECT_EQ(steps_for([](const Tensor& a) { return (2 * a) * hard_sigmoid(2 * a); }, x), "multiply+hard_swish");

  EXPECT_THAT(steps_for([](const Tensor& a) { return a * (erf(a / 1.414) + 1) * 0.5; }, x), Not(HasSubstr("gelu")));
  EXPECT_THAT(steps_for([](const Tensor& a) { return a * a * (erf(a / std::sqrt(2)) + 1) * 0.5; }, x),
              Not(HasSubstr("gelu")));
  EXPECT_THAT(steps_for([&](const Tensor& a) { return a * (inner(a, 0.0447) + 1) * 0.5; }, x), Not(HasSubstr("gelu")));
  EXPECT_THAT(steps_for([](const Tensor& a) { return a * sigmoid(1.702 * a); }, x), Not(HasSubstr("silu")));
}

TEST(Transformer, SpelledNormsAreOneStep) {
  const Tensor x = channels_last(normal({2, 12, 5, 7}, 1));
  const Tensor gain = uniform({12, 1, 1}, 2);
  const Tensor ones_a_group = ones({3, 1});
  const auto mean_of = [](const Tensor& a) { return mean(a, {-1}, {.keep_dims = true}); };
  const auto layer = [&](const Tensor& a) { return (a - mean_of(a)) / sqrt(mean_of(pow(a - mean_of(a), 2)) + 1e-5); };
  const auto rms = [&](const Tensor& a) { return a * (1 / sqrt(mean_of(pow(a, 2)) + 1e-6)) * gain; };
  const auto group = [&](const Tensor& a) {
    return silu(reshape(layer_norm(reshape(a, {2, 3, -1})) * ones_a_group, a.shape()) * gain);
  };
  EXPECT_THAT(steps_for(layer, x), Not(HasSubstr(",")));
  EXPECT_THAT(steps_for(rms, x), Not(HasSubstr(",")));
  const auto exported = [&](const Tensor& a) {  // by way of InstanceNormalization
    return silu(reshape(group_norm(reshape(a, {2, 3, -1}), 3, {uniform({3}, 3), normal({3}, 4)}), a.shape()) * gain);
  };
  EXPECT_THAT(steps_for(group, x), Not(HasSubstr(",")));
  EXPECT_THAT(steps_for(exported, x), Not(HasSubstr(",")));
}

TEST(Transformer, ARotaryEmbeddingIsOneStep) {
  const Tensor angles = normal({5, 8}, 1);
  const auto rotate = [&](const Tensor& a) {
    return a * cos(angles) + concat({-slice(a, -1, 4, 8), slice(a, -1, 0, 4)}, -1) * sin(angles);
  };
  EXPECT_THAT(steps_for(rotate, normal({2, 3, 5, 8}, 2)), Not(HasSubstr(",")));
}

TEST(Transformer, SiblingProductsMergeWithOrWithoutABias) {
  const Tensor first = normal({5, 8}, 1);
  const Tensor second = normal({16, 5}, 2);
  const Tensor bias = normal({1, 16}, 3);
  const auto body = [&](const Tensor& a) {
    return concat({tanh(matmul(a, first)), matmul(a, transpose(second)) + bias}, -1);
  };
  EXPECT_EQ(steps_for(body, normal({3, 4, 5}, 4)), "matmul+add, tanh, concat");
}

/// The reference loops, for the operations that a GPU would be given.
class Loops final : public LikeAGpu {
 public:
  std::string_view name() const override { return "loops"; }
  std::string version() const override { return "1"; }
  detail::Fit accepts(const detail::Group& group, const detail::Target& target) const override {
    return detail::cpu::reference_provider().accepts(group, target);
  }
  std::unique_ptr<detail::Kernel> build(const detail::Group& group, detail::DeviceImpl& device,
                                        const std::string& name) const override {
    return detail::cpu::reference_provider().build(group, device, name);
  }
};

const Loops loops;

class TransformerOnDevice : public DeviceTest {
 protected:
  /// The steps for Hopper in f16. The reference loops run those, and the device runs its own.
  std::string check(const Function::Body& body, const Tensors& arguments) {
    const Tensor expected = body(arguments)[0];
    const auto plan = plan_of(body, arguments,
                              {&detail::cpu::device(), h100, {&loops}, detail::decompose, {Precision::f16, Tune::off}});
    EXPECT_LT(relative_error(detail::call(*plan, arguments)[0], expected), 3e-3) << plan->explanation();
    EXPECT_LT(relative_error(Function(body, {Precision::f16, Tune::off, device}).run(arguments)[0], expected), 3e-3);
    return steps_of(plan->explanation());
  }

  /// Whether attention is fused, with this between its product [6,2,5,5] and its softmax.
  bool fuses(const std::function<Tensor(const Tensor&)>& between) {
    const auto body = [&](const Tensors& in) {
      return Tensors{matmul(softmax(between(matmul(in[0], transpose(in[1])))), in[2])};
    };
    const Shape shape{6, 2, 5, 16};
    return check(body, {normal(shape, 1) / 4, normal(shape, 2), normal(shape, 3)}).find("attention") !=
           std::string::npos;
  }
};
RABBET_ON_EVERY_DEVICE(TransformerOnDevice);

TEST_P(TransformerOnDevice, AnEncoderMatchesItsEagerResult) {
  const Tensors arguments{normal({3, 37, 64}, 1), arange(0, 37) < from_host({37, 20, 0}, {3, 1})};
  for (const bool dynamo : {false, true}) {
    const Function::Body body = encoder({64, 2, dynamo}, 2);
    const Tensor expected = body(arguments)[0];
    const auto error = [&](Precision precision) {
      return relative_error(Function(body, {precision, Tune::off, device}).run(arguments)[0], expected);
    };
    EXPECT_LT(error(Precision::f32), 1e-5);
    EXPECT_LT(error(Precision::f16), 3e-3);
  }
}

TEST_P(TransformerOnDevice, AttentionTakesAnyRunOfTermsAndFills) {
  const Tensor causal = arange(0, 5) <= reshape(arange(0, 5), {5, 1});
  const Tensor but_one_row = arange(0, 5) < reshape(arange(0, 5), {5, 1});
  const Tensor by_head = normal({2, 5, 5}, 4);
  const Tensor by_item = normal({6, 1, 1, 5}, 5);
  const Tensor by_window = normal({3, 1, 5, 5}, 6);
  const auto regrouped = [](const Tensor& s, const Shape& shape, const Tensor& term) {
    return reshape(reshape(s, shape) + term, s.shape());
  };
  EXPECT_TRUE(fuses([&](const Tensor& s) { return where(causal, s / 4, -infinity); }));
  EXPECT_TRUE(fuses([&](const Tensor& s) { return where(!but_one_row, -3.4e38, s + by_head) + by_item; }));
  EXPECT_TRUE(fuses([&](const Tensor& s) { return by_item + (s * 0.5 + by_head) / 3; }));
  EXPECT_TRUE(fuses([&](const Tensor& s) { return regrouped(s + by_head, {2, 3, 2, 5, 5}, by_window); }));
  EXPECT_TRUE(fuses([&](const Tensor& s) { return regrouped(s + by_item, {12, 5, 5}, normal({12, 5, 5}, 7)); }));

  EXPECT_FALSE(fuses([&](const Tensor& s) { return where(but_one_row, s, -1e4); }));  // the scores would show through
  EXPECT_FALSE(fuses([&](const Tensor& s) { return regrouped(s, {12, 25}, normal({25}, 7)); }));
  EXPECT_FALSE(fuses([&](const Tensor& s) { return s * by_head; }));
}

TEST_P(TransformerOnDevice, AFillOfMinusABillionIsAMaskIfItIsTheOnlyOne) {
  const Tensor but_one_row = arange(0, 5) < reshape(arange(0, 5), {5, 1});
  const Tensor padding = arange(0, 5) > 1;
  const auto filled = [&](const Tensor& s) { return where(but_one_row, s * 40, -1e9); };
  EXPECT_TRUE(fuses([&](const Tensor& s) { return filled(s) / 40; }));
  EXPECT_TRUE(fuses([&](const Tensor& s) { return where(padding, where(but_one_row, s, -65504), -65504); }));

  EXPECT_FALSE(fuses([&](const Tensor& s) { return filled(s) / 1e9; }));
  EXPECT_FALSE(fuses([&](const Tensor& s) { return where(padding, where(but_one_row, s, -1e9), -1e12); }));
  EXPECT_FALSE(fuses([&](const Tensor& s) { return where(but_one_row, s + as_bias(padding), -1e9); }));
  EXPECT_FALSE(fuses([&](const Tensor& s) { return where(but_one_row, s, -1e9) + where(padding, zeros({1}), -1e12); }));
}

TEST_P(TransformerOnDevice, AttentionOfANarrowModelMayGoThroughF32) {
  const Tensor bias = normal({5, 5}, 1);
  const auto body = [&](const Tensors& in) {
    const Tensor weights = softmax(cast(matmul(in[0], transpose(in[0])), DType::f32) / 4 + bias);
    return Tensors{cast(matmul(guarded(weights), cast(in[1], DType::f32)), DType::f16)};
  };
  EXPECT_EQ(check(body, {normal({2, 5, 16}, 2, DType::f16), normal({2, 5, 16}, 3, DType::f16)}), "attention");
}

TEST_P(TransformerOnDevice, AGatherThatMovesNothingIsDropped) {
  const Tensor sizes = from_host<int64_t>({3, 5}, {2});
  const Tensor second = from_host<int64_t>({1}, {1});
  const auto steps = [&](const std::function<Tensor(const Tensor&)>& shuffle) {
    const auto body = [&](const Tensors& in) {
      const Tensor rows = broadcast_to(reshape(arange(0, 3), {3, 1}), {3, 5});
      const Tensor pairs = stack({rows, broadcast_to(shuffle(arange(0, 5)), {3, 5})}, -1);
      const Tensor length = take(sizes, second, 0);
      return Tensors{exp(take(reshape(in[0], {15}), select(pairs, -1, 0) * length + select(pairs, -1, 1), 0))};
    };
    return check(body, {normal({3, 5}, 1)});
  };
  EXPECT_EQ(steps([](const Tensor& i) { return i; }), "exp");
  EXPECT_EQ(steps([](const Tensor& i) { return slice(4 - i, 0, 4, {}, -1); }), "exp");
  EXPECT_THAT(steps([](const Tensor& i) { return minimum(i, 3); }), HasSubstr("gather"));
}

TEST_P(TransformerOnDevice, TokensAndBatchChangePlacesInTheNorms) {
  // As nn.TransformerEncoder has it: the tokens come first in attention, and the batch elsewhere.
  const auto body = [](const Tensors& in) {
    Encoder model{32, 1, false};
    Tensor x = model.norm(in[0]);
    for (int i = 0; i < 2; ++i) {
      x = model.norm(x + transpose(model.linear(relu(model.linear(transpose(x, 0, 1), 32)), 32), 0, 1));
      x = model.norm(x + model.linear(relu(model.linear(x, 64)), 32));
    }
    return Tensors{x};
  };
  check(body, {normal({3, 40, 32}, 1)});
  if (!has_cuda_back_end()) return;
  const Explanation plan = Function(body, {.precision = Precision::f16}).predict({{{3, 40, 32}}}, "sm_90");
  for (const Step& step : plan.steps)
    EXPECT_EQ(step.winner.provider, step.operations[0] == "matmul" ? "hopper" : "generated") << plan;
  EXPECT_THAT(steps_of(plan), Not(HasSubstr(", copy")));
}

TEST_P(TransformerOnDevice, AMaskAddedToAComputedBiasStaysFinite) {
  const Tensor positions = normal({16, 5}, 1) / 4;
  const Tensor padding = from_host({0.F, -3.4e38F}, {2, 1, 1});
  const auto body = [&](const Tensors& in) {
    return Tensors{matmul(softmax(matmul(in[0], transpose(in[1])) + (matmul(in[0], positions) + padding)), in[1])};
  };
  EXPECT_THAT(check(body, {normal({2, 5, 16}, 2) / 4, normal({2, 5, 16}, 3)}), HasSubstr("attention"));
}

TEST_P(TransformerOnDevice, ANormsGainDecidesWhetherTheQueriesFitF16) {
  const auto steps = [&](float gain, float variance) {
    const auto body = [&](const Tensors& in) {
      const Tensor q = batch_norm(in[0], zeros({5}), full({5}, variance), {.scale = full({5}, gain), .epsilon = 0});
      return Tensors{matmul(softmax(matmul(q, transpose(in[1]))), in[1])};
    };
    return check(body, {normal({2, 5, 16}, 2), normal({2, 5, 16}, 3)});
  };
  EXPECT_THAT(steps(1000, 1e-6), testing::Not(HasSubstr("attention")));
  EXPECT_THAT(steps(1, 1e5), HasSubstr("attention"));
}

TEST_P(TransformerOnDevice, AScaleThatBringsTheQueriesIntoRangeStaysWithThem) {
  const auto body = [](const Tensors& in) {
    const Tensor q = relu(in[0] * 1e6) * 2.5e-7;
    return Tensors{matmul(softmax(matmul(q, transpose(in[1]))), in[1])};
  };
  EXPECT_THAT(check(body, {normal({2, 5, 16}, 2), normal({2, 5, 16}, 3)}), HasSubstr("attention"));
}

TEST_P(TransformerOnDevice, ASoftmaxMayBeSpelledOut) {
  const auto body = [](const Tensors& in) {
    const Tensor scores = matmul(in[0], transpose(in[1])) / 4;
    const Tensor powers = exp(scores - max(scores, {-1}, {.keep_dims = true}));
    return Tensors{matmul(powers * reciprocal(sum(powers, {-1}, {.keep_dims = true})), in[1])};
  };
  EXPECT_THAT(check(body, {normal({2, 5, 16}, 2), normal({2, 5, 16}, 3)}), HasSubstr("attention"));
}

TEST_P(TransformerOnDevice, HeadsAreReadWhereTheyLie) {
  // As nn.MultiheadAttention has it: the batch and the heads share an axis on the way.
  const auto packed = [](const Tensors& in) {
    const auto heads = [&](int64_t part) {
      return reshape(transpose(reshape(select(in[0], 2, part), {5, 6, 16}), 0, 1), {3, 2, 5, 16});
    };
    return Tensors{permute(matmul(softmax(matmul(heads(0), transpose(heads(1))) / 4), heads(2)), {2, 0, 1, 3})};
  };
  EXPECT_EQ(check(packed, {normal({5, 3, 3, 32}, 1, DType::f16)}), "attention");

  // With bmm, they share it to the end.
  const auto joined = [](const Tensors& in) {
    const auto heads = [&](int64_t part) {
      return reshape(transpose(reshape(select(in[0], 2, part), {3, 5, 2, 16}), 1, 2), {6, 5, 16});
    };
    const Tensor mixed = matmul(softmax(matmul(heads(0), transpose(heads(1))) / 4 + in[1]), heads(2));
    return Tensors{transpose(reshape(mixed, {3, 2, 5, 16}), 1, 2)};
  };
  EXPECT_EQ(check(joined, {normal({3, 5, 3, 32}, 1, DType::f16), normal({6, 1, 5}, 2, DType::f16)}), "attention");

  // The dynamo exporter transposes grouped keys in three axes.
  const auto grouped = [](const Tensors& in) {
    const Tensor copies = broadcast_to(unsqueeze(in[1], 2), {3, 2, 2, 5, 16});
    const Tensor keys = reshape(transpose(reshape(copies, {12, 5, 16})), {3, 4, 16, 5});
    return Tensors{matmul(softmax(matmul(in[0], keys) / 4), reshape(copies, {3, 4, 5, 16}))};
  };
  EXPECT_EQ(check(grouped, {normal({3, 4, 5, 16}, 2, DType::f16), normal({3, 2, 5, 16}, 3, DType::f16)}), "attention");
}

TEST_P(TransformerOnDevice, OnlyTheRowsThatAreReadAreComputed) {
  const Tensors arguments{normal({2, 12, 32}, 1), uniform({2, 12}, 2) < 0.8};
  const Function::Body layer = encoder({32, 2, false}, 1);
  const auto wide_rows = [&](const Function::Body& body, Precision precision) {
    const Function function(body, {.precision = precision, .tune = Tune::off, .device = device});
    const Tensors expected = body(arguments);
    const Tensors results = function.run(arguments);
    for (size_t i = 0; i < results.size(); ++i)
      EXPECT_LT(relative_error(results[i].to(Device::cpu()), expected[i]), precision == Precision::f32 ? 1e-5 : 1e-2);
    const Explanation plan = function.explain(arguments);
    for (const Step& step : plan.steps) {
      for (const TensorSpec& output : step.outputs) {
        if (output.shape.back() == 4 * 32) return output.shape[1];
      }
    }
    return int64_t{0};
  };
  const auto first = [&](const Tensors& in) { return Tensors{select(layer(in)[0], 1, 0)}; };
  const auto every_fifth = [&](const Tensors& in) { return Tensors{slice(layer(in)[0], 1, 11, 0, -5)}; };
  const auto both_ends = [&](const Tensors& in) {
    const Tensor y = layer(in)[0];
    return Tensors{select(y, 1, 0), select(y, 1, -1)};
  };
  const auto centred = [&](const Tensors& in) {
    const Tensor y = layer(in)[0];
    return Tensors{select(y - mean(y, {1}, {.keep_dims = true}), 1, 0)};
  };
  for (const Precision precision : {Precision::f32, Precision::f16}) {
    EXPECT_EQ(wide_rows(first, precision), 1);
    EXPECT_EQ(wide_rows(every_fifth, precision), 3);
    EXPECT_EQ(wide_rows(both_ends, precision), 12);
    EXPECT_EQ(wide_rows(centred, precision), 12);
  }
}

TEST_P(TransformerOnDevice, KeptOperationsStayF32) {
  const Tensor x = full({8, 8}, 1 + 0x1p-12, DType::f32, device);
  const auto body = [](const Tensor& a) {
    const LabelScope label("exact");
    return matmul(a, ones({8, 8}) / 8);
  };
  EXPECT_EQ(compile(body, {.precision = Precision::f16})(x).to_vector<float>()[0], 1);
  EXPECT_EQ(compile(body, {.precision = Precision::f16, .keep_f32 = {"exact"}})(x).to_vector<float>()[0], 1 + 0x1p-12);
}

class CudaAttention : public CudaTest {
 protected:
  /// Against the same graph in f64 on the CPU, where nothing is fused.
  void check(const Function::Body& body, const Tensors& arguments, const std::string& provider = "generated") {
    Tensors exact;
    for (const Tensor& x : arguments) exact.push_back(is_floating(x.dtype()) ? cast(x, DType::f64) : x);
    const Tensor expected = body(exact)[0];
    const Function function(body, {.tune = Tune::off, .device = device, .providers = {provider}});
    const Tensor result = function.run(arguments)[0].to(Device::cpu());
    const Explanation plan = function.explain(arguments);
    const auto step = std::ranges::find(plan.steps, "attention", [](const Step& each) { return each.operations[0]; });
    const bool one_key = arguments.size() > 1 && arguments[1].dim(2) == 1;
    EXPECT_EQ(step != plan.steps.end() ? step->winner.provider : "", one_key ? "" : provider)
        << plan;  // that has no softmax left
    EXPECT_FALSE(any(isnan(result) != isnan(expected)).item<bool>()) << plan;
    EXPECT_LT(relative_error(guarded(result), guarded(expected)), result.dtype() == DType::f16 ? 1e-3 : 8e-3) << plan;
  }
};

TEST_F(CudaAttention, MatchesOverLengthsAndMasks) {
  std::mt19937 random(1);
  const auto length = [&] {
    return static_cast<int64_t>(random() % 4 == 0 ? 1 + random() % 3 * 63 : 1 + random() % 300);
  };
  for (std::uint64_t trial = 0; trial < 72; ++trial) {
    const auto [dtype, size, value_size] = std::array{std::tuple(DType::f16, 64, 64), std::tuple(DType::bf16, 128, 128),
                                                      std::tuple(DType::f16, 40, 24)}[trial % 3];
    const int kind = static_cast<int>(trial / 3 % 3);  // no mask; a guarded one; one whose empty rows give NaN
    const int64_t queries = length();
    const int64_t keys = length();
    const Tensor mask = (uniform({2, 1, queries, keys}, trial) < 0.7) & (uniform({queries, 1}, trial + 1) < 0.9);
    check(
        [&](const Tensors& in) {
          const Tensor scores = matmul(in[0], transpose(in[1])) * 0.25;
          const Tensor weights = softmax(kind == 0 ? scores : scores + cast(as_bias(in[3]), scores.dtype()));
          return Tensors{matmul(kind == 1 ? guarded(weights) : weights, in[2])};
        },
        {normal({2, 3, queries, size}, trial, dtype), normal({2, 3, keys, size}, trial + 100, dtype),
         normal({2, 3, keys, value_size}, trial + 200, dtype), mask});
  }
}

TEST_F(CudaAttention, SharesGroupedHeadsAndKeepsARealNan) {
  const auto repeat = [](const Tensor& x) {
    return reshape(broadcast_to(unsqueeze(x, 2), {2, 2, 3, 70, 32}), {2, 6, 70, 32});
  };
  const Function::Body body = [&](const Tensors& in) {
    return Tensors{matmul(softmax(matmul(in[0], transpose(repeat(in[1]))) / 8 + in[3]), repeat(in[2]))};
  };
  const Tensors arguments{normal({2, 6, 9, 32}, 1, DType::f16), normal({2, 2, 70, 32}, 2, DType::f16),
                          normal({2, 2, 70, 32}, 3, DType::f16), normal({6, 9, 70}, 4, DType::f16)};
  select(select(arguments[0], 2, 4), -1, 7).fill(std::nan(""));
  check(body, arguments);
  EXPECT_EQ(steps_of(Function(body, {.device = device}).explain(arguments)), "attention");
}

TEST_F(CudaAttention, RunsOnCudnn) {
  check(
      [](const Tensors& in) {
        const Tensors qkv = split(permute(in[0], {0, 2, 1, 3}), {4, 4, 4}, 1);
        return Tensors{matmul(softmax(matmul(qkv[0] * 0.125, transpose(qkv[1]))), qkv[2])};
      },
      {normal({2, 197, 12, 64}, 1, DType::f16)}, "cudnn");
}

}  // namespace
}  // namespace rabbet::test
