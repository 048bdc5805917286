// GEMMs and convolutions on mma.sync, and f32 on the tensor cores of any architecture.
#include <bit>
#include <limits>
#include <map>

#include "cuda/tensor_cores.h"

namespace rabbet::test::tensor_cores {
namespace {

using namespace detail;
using testing::HasSubstr;

struct Arithmetic {
  std::string provider;
  DType dtype;
  Precision precision = Precision::f32;

  std::string name() const { return cat(provider, '_', precision == Precision::tf32 ? "tf32" : cat(dtype)); }
};
void PrintTo(const Arithmetic& arithmetic, std::ostream* out) {
  *out << arithmetic.name();
}  // NOLINT(readability-identifier-naming): GoogleTest's

class CudaOwnKernelsOf : public CudaTest, public testing::WithParamInterface<Arithmetic> {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    const int capability = device.properties().compute_capability;
    if (GetParam().provider == "hopper" ? capability != 90 : capability < 80) GTEST_SKIP() << "not on this GPU";
  }

  void check(int count, const std::function<KernelCase(TensorDice&, DType)>& make) {
    for (int seed = 0; seed < shape_count(count) && !HasFailure(); ++seed) {
      SCOPED_TRACE(cat("seed ", seed));
      TensorDice dice(seed + 100 * GetParam().name().size());
      KernelCase item = make(dice, GetParam().dtype);
      std::tie(item.provider, item.precision) = std::tie(GetParam().provider, GetParam().precision);
      check_kernels(item, device, dice);
    }
  }
};

TEST_P(CudaOwnKernelsOf, Products) {
  check(4, [](TensorDice& dice, DType dtype) {
    const int64_t rows = dice.between(1, dice.one_in(2) ? 40 : 300);
    const int64_t depth = 8 * dice.between(1, dice.one_in(3) ? 140 : 30);
    const int64_t kind = dice.between(0, epilogue_kinds - 1);
    const int64_t columns = kind < 2 && dice.one_in(2) ? dice.between(1, 90) : 8 * dice.between(1, 34);
    const bool is_batched = dice.one_in(3);
    const auto body = [=](const Tensors& in) {
      const Tensor product = matmul(in[0], is_batched ? transpose(in[3]) : transpose(in[4]));
      return Tensors{finish(kind, product, in[5], in[6], in[1], in[2])};
    };
    return KernelCase{
        {},
        body,
        {with_nan(dice.normal({2, rows, depth}, dtype), dice), dice.normal({2, rows, columns}, dtype),
         dice.normal({rows, 1}, dtype), weights(dice, {2, columns, depth}, dtype, depth)},
        {weights(dice, {columns, depth}, dtype, depth), dice.normal({columns}, dtype), dice.normal({columns}, dtype)}};
  });
}

TEST_P(CudaOwnKernelsOf, Convolutions) {
  check(4, [](TensorDice& dice, DType dtype) {
    const int64_t rank = dice.one_of({1, 2, 2, 2, 3});
    const int64_t groups = dice.one_in(6) ? 2 : 1;
    const int64_t channels = groups > 1 ? 64 : 8 * dice.between(1, 9);
    const int64_t filters = groups > 1 ? 128 : 8 * dice.between(1, 18);
    const ConvOptions options{
        .stride = dice.between(1, 2), .padding = dice.between(0, 2), .dilation = dice.between(1, 2), .groups = groups};
    Shape x{dice.between(1, 2), channels * groups};
    Shape w{filters, channels};
    for (int64_t axis = 0; axis < rank; ++axis) {
      x.push_back(dice.between(5, 24 / rank));
      w.push_back(dice.between(1, 3));
    }
    Shape along(rank + 1, 1);
    along[0] = filters;
    const auto body = [=](const Tensors& in) { return Tensors{relu(conv(in[0], in[1], options) + in[2])}; };
    return KernelCase{{},
                      body,
                      {image(dice, x, dtype)},
                      {weights(dice, w, dtype, element_count(w) / filters), dice.normal(along, dtype)}};
  });
}

TEST_P(CudaOwnKernelsOf, AShortcutSharesItsBlocksAccumulators) {
  check(1, [](TensorDice& dice, DType dtype) {
    const auto body = [](const Tensors& in) {
      return Tensors{relu(conv(in[0], in[2]) + conv(in[1], in[3], {.stride = 2}))};
    };
    return KernelCase{{},
                      body,
                      {image(dice, {3, 136, 9, 10}, dtype), image(dice, {3, 72, 18, 20}, dtype)},
                      {weights(dice, {128, 136, 1, 1}, dtype, 136), weights(dice, {128, 72, 1, 1}, dtype, 72)}};
  });
}

INSTANTIATE_TEST_SUITE_P(Each, CudaOwnKernelsOf,
                         testing::Values(Arithmetic{"ampere", DType::f16}, Arithmetic{"ampere", DType::bf16},
                                         Arithmetic{"ampere", DType::f32},
                                         Arithmetic{"ampere", DType::f32, Precision::tf32},
                                         Arithmetic{"hopper", DType::f32},
                                         Arithmetic{"hopper", DType::f32, Precision::tf32}),
                         testing::PrintToStringParamName());

class CudaOwnKernelsInF32 : public CudaOwnKernelsOf {
 protected:
  Tensor product(const Tensor& a, const Tensor& b, const std::string& provider, Precision precision = Precision::f32,
                 Tune tune = Tune::off) {
    const Tensor weights = b.to(device);
    const Function function = compile([&](const Tensor& x) { return matmul(x, weights); },
                                      {.precision = precision, .tune = tune, .providers = {provider}});
    EXPECT_EQ(function.explain(a.to(device)).steps.at(0).winner.provider, provider);
    return function(a.to(device)).to(Device());
  }
};

constexpr float infinity = std::numeric_limits<float>::infinity();

/// With one term in each sum, plain f32 is exact.
TEST_P(CudaOwnKernelsInF32, EveryFloatSurvivesAProductWithOne) {
  std::vector<float> values;
  for (uint32_t i = 0; i < 64 * 64; ++i) {
    const uint32_t exponent = i / 64 * 4 + i % 4;  // a row of subnormals, up to one of the largest
    values.push_back(std::bit_cast<float>(std::min(exponent, 254U) << 23 | (i * 2654435761U & 0x807fffff)));
  }
  values.back() = std::numeric_limits<float>::max();
  values[1] = std::numeric_limits<float>::denorm_min();
  const Tensor floats = from_host(values, {64, 64});
  const Tensor identity = cast(reshape(arange(0, 64), {64, 1}) == arange(0, 64), DType::f32);
  EXPECT_EQ(product(floats, identity, GetParam().provider).to_vector<float>(), values);
  EXPECT_EQ(product(identity, floats, GetParam().provider).to_vector<float>(), values);
}

TEST_P(CudaOwnKernelsInF32, InfinitiesAndExtremesGiveWhatPlainF32Gives) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const std::vector<float> specials{infinity, -infinity, nan, 0, 3e38F, -1e30F, 1e-40F, 1e-30F, 3, -0x1p-149F};
  const int64_t count = std::ssize(specials);
  std::vector<float> a(count * 40);
  std::vector<float> b(40 * count);
  std::vector<float> expected;
  for (int64_t i = 0; i < count; ++i) {
    a[i * 40 + 37] = b[37 * count + i] = specials[i];
    for (const float other : specials) expected.push_back(specials[i] * other);
  }
  EXPECT_THAT(product(from_host(a, {count, 40}), from_host(b, {40, count}), GetParam().provider).to_vector<float>(),
              testing::Pointwise(testing::NanSensitiveFloatEq(), expected));
}

TEST_P(CudaOwnKernelsInF32, Tf32RoundsAndDoesNotTruncate) {
  const Tensor almost = full({64, 64}, 1 + 0x1p-10 - 0x1p-20);
  const Tensor identity = cast(reshape(arange(0, 64), {64, 1}) == arange(0, 64), DType::f32);
  for (const auto& [a, b] : {std::pair(almost, identity), {identity, almost}})
    EXPECT_THAT(product(a, b, GetParam().provider, Precision::tf32).to_vector<float>(), testing::Each(1 + 0x1p-10F));
}

INSTANTIATE_TEST_SUITE_P(Each, CudaOwnKernelsInF32,
                         testing::Values(Arithmetic{"ampere", DType::f32}, Arithmetic{"hopper", DType::f32}),
                         testing::PrintToStringParamName());

/// It needs cuBLASLt, and tensor cores that truncate as the real ones do.
using CudaErrorInF32 = CudaOwnKernelsInF32;

TEST_P(CudaErrorInF32, IsAtMostHalfAgainThatOfPlainF32) {
  TensorDice dice(1);
  for (const int64_t depth : {16, 32, 64, 256, 1024, 4096, 65536}) {
    const int64_t side = depth > 4096 ? 128 : 256;
    const Tensor a = dice.normal({side, depth}, DType::f32);
    const Tensor b = dice.normal({depth, side}, DType::f32);
    const auto spread = [&](const Tensor& x) { return x * exp(dice.normal(x.shape(), DType::f32, 5)); };
    const Tensor signs = cast(1 - remainder(arange(0, depth), 2) * 2, DType::f32);
    const std::map<std::string, std::pair<Tensor, Tensor>> inputs{{"normal", {a, b}},
                                                                  {"positive", {abs(a), abs(b)}},
                                                                  {"wide", {spread(a), spread(b)}},
                                                                  {"cancelling", {(1 + a / 100) * signs, 1 + b / 100}}};
    for (const auto& [kind, operands] : inputs) {
      const Tensor exact = matmul(cast(operands.first, DType::f64), cast(operands.second, DType::f64));
      const auto error = [&](const std::string& provider) {
        const Tensor got = product(operands.first, operands.second, provider, Precision::f32, Tune::quick);
        return std::sqrt(mean(square((got - exact) /
                                     (kind == "wide" ? matmul(abs(operands.first), abs(operands.second)) : ones({}))))
                             .item<double>());
      };
      const double ratio = error(GetParam().provider) / error("cublaslt");
      RecordProperty(cat(kind, depth), cat(ratio));
      EXPECT_LE(ratio, 1.5) << kind << " inputs, K = " << depth;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CudaErrorInF32,
                         testing::Values(Arithmetic{"ampere", DType::f32}, Arithmetic{"hopper", DType::f32}),
                         testing::PrintToStringParamName());

using CudaOwnKernelsF32 = CudaTest;

/// Each term alone is too small to change the bias.
TEST_F(CudaOwnKernelsF32, ABiasIsAddedLast) {
  if (device.properties().compute_capability < 80) GTEST_SKIP() << "it needs sm_80";
  const Tensor bias = ones({8, 1, 1}, DType::f32, device);
  const Tensor x = channels_last(full({1, 8, 6, 6}, 0x1p-25, DType::f32, device));
  for (const auto& [provider, groups] : {std::pair("direct", 1), {"depthwise", 8}, {"ampere", 1}}) {
    const Tensor w = ones({8, 8 / groups, 4, 4}, DType::f32, device);
    const Function function = compile([&](const Tensor& image) { return conv(image, w, {.groups = groups}) + bias; },
                                      {.tune = Tune::off, .providers = {provider}});
    EXPECT_EQ(function.explain(x).steps.at(0).winner.provider, provider);
    EXPECT_THAT(function(x).to_vector<float>(), testing::Each(1 + 0x1p-25F * static_cast<float>(w.size()) / 8))
        << provider;
  }
}

TEST_F(CudaOwnKernelsF32, Attention) {
  if (device.properties().compute_capability < 80) GTEST_SKIP() << "it needs sm_80";
  for (int seed = 0; seed < shape_count(6) && !HasFailure(); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    TensorDice dice(seed);
    const int64_t queries = dice.between(5, dice.one_in(2) ? 70 : 200);
    const int64_t keys = dice.between(2, 150);
    const int64_t size = dice.one_in(2) ? 64 : 8 * dice.between(1, 16);
    const int64_t masking = seed % 3;  // none, by key, or by query too, with rows that see no key
    Tensor mask = dice.normal({2, 1, masking == 1 ? 1 : queries, keys}, DType::f32);
    mask = where(mask > 1, dice.one_of({-infinity, std::numeric_limits<float>::lowest()}), mask);
    if (masking == 2) mask = where(dice.normal({queries, 1}, DType::f32) > 1.5, -infinity, mask);
    // Factors that the parts cannot hold, and that the last step takes out again.
    const double large = seed % 4 == 1 ? 0x1p110 : 1;
    const double gain = seed % 4 == 2 ? 0x1p112 : seed % 4 == 3 ? 0x1p-120 : 1;
    const auto body = [&](const Tensors& in) {
      const Tensor scores = matmul(in[0], transpose(in[1])) / std::sqrt(size);
      return Tensors{matmul(softmax(masking > 0 ? scores + in[3] : scores), in[2]) / gain};
    };
    const auto values = [&](int64_t rows, double factor) {
      return dice.normal({2, 3, rows, size}, DType::f32, factor);
    };
    KernelCase item{
        "generated", body, {with_nan(values(queries, large), dice), values(keys, 1 / large), values(keys, gain), mask}};
    if (seed % 5 == 4) item.precision = Precision::tf32;
    EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("attention"));
  }
}

}  // namespace
}  // namespace rabbet::test::tensor_cores
