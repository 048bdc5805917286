// The kernels of a decoder's step.
#include <cmath>

#include "api/sizes.h"
#include "cuda/own_kernels.h"
#include "support/lengths.h"

namespace rabbet::test {
namespace {

using detail::cat;
using detail::followed_dim;
using detail::Size;

class CudaOwnKernelsForDecoding : public CudaTest {};

TEST_F(CudaOwnKernelsForDecoding, AGemvTakesItsNormAndItsGate) {
  TensorDice dice(41);
  for (int i = 0; i < shape_count(6); ++i) {
    const DType dtype = dice.one_in(4) ? DType::bf16 : DType::f16;
    const int64_t m = dice.one_of({1, 1, 2, 3, 8});
    const int64_t k = 8 * dice.one_of({2, 9, 72, 163});
    const int64_t n = 8 * dice.between(1, 40);
    const bool centres = dice.one_in(2);
    const bool keeps_norm = dice.one_in(3);
    const bool is_gated = i % 2 == 0;
    const auto body = [=](const Tensors& in) {
      const Tensor rows = centres ? layer_norm(in[0], {.scale = in[2]}) : rms_norm(in[0], {.scale = in[2]});
      Tensors results{is_gated ? silu(matmul(rows, in[3])) * matmul(rows, in[4]) : matmul(rows, in[3]) + in[1]};
      if (keeps_norm) results.push_back(rows);
      return results;
    };
    const double deviation = 1 / std::sqrt(static_cast<double>(k));
    SCOPED_TRACE(cat(m, 'x', k, 'x', n, ' ', dtype));
    const Tensor x = dice.normal({1, m, k}, dtype);
    const std::string steps =
        check_kernels({.provider = "few_rows",
                       .body = body,
                       .arguments = {m > 1 ? with_nan(x, dice) : x, dice.normal({1, m, n}, dtype)},
                       .constants = {dice.normal({k}, dtype), dice.normal({k, n}, dtype, deviation),
                                     dice.normal({k, n}, dtype, deviation)},
                       .has_f32_reference = true},
                      device, dice);
    EXPECT_THAT(steps, testing::Not(testing::HasSubstr(","))) << "it is one step";
  }
}

struct DecoderLayer {
  int64_t batch, groups, sharers, size, queries;
  bool is_masked;

  /// Of the projections [batch, queries, heads * size], the cached keys and values, the angles, and a mask.
  Tensors operator()(const Tensors& in) const {
    const int64_t heads = groups * sharers;
    const Tensor all =
        transpose(detail::reshape_to(in[0], {batch, followed_dim(in[0], 1), heads + 2 * groups, size}), 1, 2);
    const Tensors parts = split(all, {heads, groups, groups}, 1);
    const auto turned = [&](const Tensor& x) {
      return x * cos(in[3]) + concat({-slice(x, 3, size / 2, {}), slice(x, 3, 0, size / 2)}, 3) * sin(in[3]);
    };
    const Tensor keys = concat({in[1], turned(parts[1])}, 2);
    const Tensor values = concat({in[2], parts[2]}, 2);
    const Size total = followed_dim(keys, 2);
    const auto shared = [&](const Tensor& x) {
      return detail::reshape_to(detail::expand_to(unsqueeze(x, 2), {batch, groups, sharers, total, size}),
                                {batch, heads, total, size});
    };
    const Tensor scores = matmul(turned(parts[0]), transpose(shared(keys))) / std::sqrt(static_cast<double>(size));
    return {matmul(softmax(is_masked ? scores + in[4] : scores), shared(values)), keys, values};
  }
};

/// Returns the explanation of the last of three steps.
Explanation check_layer(const DecoderLayer& layer, int64_t past, DType dtype, const CompileOptions& options,
                        Device device, TensorDice& dice) {
  const auto& [batch, groups, sharers, size, queries, is_masked] = layer;
  const Function step = with_free_axes(layer, {{1, 2, true}, {2, 2, true}, {4, 3}}, options);
  const PoisonedTails poison;
  Tensors caches{dice.normal({batch, groups, past, size}, dtype), dice.normal({batch, groups, past, size}, dtype)};
  Tensors own{caches[0].to(device), caches[1].to(device)};
  Explanation plan;
  for (int call = 0; call < 3; ++call, past += queries) {
    Tensors in{dice.normal({batch, queries, groups * (sharers + 2) * size}, dtype), caches[0], caches[1],
               dice.normal({size}, dtype), dice.normal({batch, 1, 1, past + queries}, dtype)};
    const Tensors placed{in[0].to(device), own[0], own[1], in[3].to(device), in[4].to(device)};
    for (Tensor& one : in) one = cast(one, DType::f64);
    const Tensors expected = layer(in);
    const Tensors got = step.run(placed);
    const double tolerance = dtype == DType::bf16                                         ? 2e-2
                             : dtype == DType::f16 || options.precision == Precision::f16 ? 3e-3
                                                                                          : 1e-5;
    for (size_t i = 0; i < (call == 2 ? 3 : 1); ++i)
      EXPECT_LT(relative_error(cast(got[i].to(Device::cpu()), DType::f64), expected[i]), tolerance)
          << "result " << i << " of call " << call;
    caches = {expected[1], expected[2]};
    own = {got[1], got[2]};
    plan = step.explain(placed);
  }
  return plan;
}

TEST_F(CudaOwnKernelsForDecoding, FlashDecodingTurnsAppendsAndAttendsInOneStep) {
  TensorDice dice(42);
  for (int i = 0; i < shape_count(6); ++i) {
    const DecoderLayer layer{
        dice.between(1, 2), dice.between(1, 2), dice.one_of({1, 3, 4}), dice.one_of({16, 64, 80, 128}), 1,
        dice.one_in(2)};
    const DType dtype = dice.one_of({DType::f16, DType::f16, DType::bf16, DType::f32});
    const Precision precision = dice.one_in(2) ? Precision::f16 : Precision::f32;
    const int64_t past = dice.one_of({1, 30, 254, 600});
    SCOPED_TRACE(cat(layer.batch, ' ', layer.groups, 'x', layer.sharers, 'x', layer.size, ' ', dtype, " after ", past));
    const Explanation plan = check_layer(layer, past, dtype, {precision, Tune::off}, device, dice);
    const auto step =
        std::ranges::find(plan.steps, "flash_decoding", [](const Step& one) { return one.winner.provider; });
    ASSERT_NE(step, plan.steps.end()) << plan;
    EXPECT_EQ(std::ranges::count(step->operations, "append"), 2) << plan;
  }
}

TEST_F(CudaOwnKernelsForDecoding, EveryAttentionKernelStopsAtTheCountOfKeys) {
  TensorDice dice(43);
  for (int i = 0; i < shape_count(3); ++i) {
    const char* provider = std::array{"hopper", "generated", "flash_decoding"}.at(i % 3);
    const DecoderLayer layer{dice.between(1, 2),
                             1,
                             dice.between(1, 2),
                             dice.one_of({32, 64, 128}),
                             i % 3 == 2 ? 3 : dice.one_of({9, 70}),
                             i < 3 || dice.one_in(2)};
    const int64_t past = dice.between(9, 150);
    SCOPED_TRACE(cat(provider, ' ', layer.queries, 'x', layer.size, " after ", past));
    const Explanation plan =
        check_layer(layer, past, DType::f16, {.tune = Tune::off, .providers = {provider}}, device, dice);
    EXPECT_TRUE(std::ranges::any_of(plan.steps, [](const Step& step) { return step.operations.back() == "attention"; }))
        << plan;
  }
}

}  // namespace
}  // namespace rabbet::test
