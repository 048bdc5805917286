// What the CPU kernels promise about the bits of their results.
#include <omp.h>

#include <bit>
#include <cmath>

#include "backends/cpu/loops/loops.h"
#include "core/convert.h"
#include "cpu/group_case.h"

namespace rabbet::detail::cpu {
namespace {

/// Floats of every exponent and both signs, and the special ones.
std::vector<float> float_sample() {
  std::vector<float> values{-0.0F, 1, -1, INFINITY, -INFINITY, 88.72F, 88.73F, -87.4F, -103.9F, -104.1F, 65519, 65520};
  for (std::uint64_t bits = 0; bits < std::uint64_t{1} << 32; bits += 65521) {
    values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  }
  return values;
}

template <class T>
Tensor as_tensor(const std::vector<T>& values) {
  return from_host(values, {static_cast<int64_t>(values.size())});
}

double ulps_between(float got, double want) {
  const auto rounded = static_cast<float>(want);
  if (std::isnan(want)) return std::isnan(got) ? 0 : INFINITY;
  if (std::isnan(got) || std::signbit(got) != std::signbit(rounded)) return INFINITY;
  if (got == rounded) return 0;
  return std::abs(got - want) / (std::nextafter(std::abs(rounded), INFINITY) - std::abs(rounded));
}

TEST(CpuNumerics, VectorFunctionsAreWithinThreeUlp) {
  struct Pair {
    const char* name;
    Tensor (*ours)(const Tensor&, const Tensor&);
    double (*exact)(double);
  };
  const std::vector<float> x = float_sample();
  for (const Pair& pair : {Pair{"exp", rabbet::exp, std::exp}, Pair{"expm1", rabbet::expm1, std::expm1},
                           Pair{"log", rabbet::log, std::log}, Pair{"log1p", rabbet::log1p, std::log1p},
                           Pair{"tanh", rabbet::tanh, std::tanh}, Pair{"erf", rabbet::erf, std::erf}}) {
    const std::vector<float> y = pair.ours(as_tensor(x), {}).to_vector<float>();
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_LE(ulps_between(y[i], pair.exact(x[i])), 3) << pair.name << '(' << x[i] << ") gave " << y[i];
    }
  }
}

template <class Narrow>
void expect_exact_conversions() {
  std::vector<Narrow> all(1 << 16);
  for (size_t i = 0; i < all.size(); ++i) all[i].bits = static_cast<std::uint16_t>(i);
  const std::vector<float> wide = cast(as_tensor(all), DType::f32).template to_vector<float>();
  std::vector<float> x = float_sample();
  for (size_t i = 0; i < all.size(); ++i) {
    ASSERT_EQ(ulps_between(wide[i], static_cast<float>(all[i])), 0) << i;
    if (i > 0) x.push_back(wide[i - 1] / 2 + wide[i] / 2);  // the ties
  }
  const std::vector<Narrow> rounded = cast(as_tensor(x), dtype_of<Narrow>()).template to_vector<Narrow>();
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_EQ(ulps_between(static_cast<float>(rounded[i]), static_cast<float>(Narrow(x[i]))), 0) << x[i];
  }
}

TEST(CpuNumerics, NarrowFloatsConvertExactly) {
  expect_exact_conversions<Half>();
  expect_exact_conversions<BFloat16>();
}

template <class Byte>
void expect_saturation() {
  std::vector<float> x = float_sample();
  for (int i = -600; i <= 600; ++i) x.insert(x.end(), {static_cast<float>(i) / 2, static_cast<float>(i) * 128});
  std::vector<Byte> codes(x.size());
  conversion_loop(DType::f32, dtype_of<Byte>())(x.data(), nullptr, nullptr, codes.data(), std::ssize(x));
  for (size_t i = 0; i < x.size(); ++i) ASSERT_EQ(codes[i], math::convert<Byte>(x[i])) << x[i];
}

TEST(CpuNumerics, FloatsSaturateOnTheirWayToBytes) {
  for_each_seed(12, [](GroupCase& /*c*/) {
    expect_saturation<std::int8_t>();
    expect_saturation<std::uint8_t>();
  });
}

TEST(CpuNumerics, ALoopsTailGivesTheBitsOfItsBody) {
  const Tensor x = contiguous(broadcast_to(normal({100, 1}, 1), {100, 23}));
  for (int64_t row = 0; row < 100; ++row) {
    const std::vector<float> y = gelu(softplus(select(x, 0, row))).to_vector<float>();
    ASSERT_THAT(y, testing::Each(y[0]));
  }
}

TEST(CpuNumerics, TheNumberOfThreadsChangesNoBit) {
  const Tensor x = normal({300, 700}, 2);
  const auto results = [&](int threads) {
    const int before = omp_get_max_threads();
    omp_set_num_threads(threads);
    const auto body = [](const Tensor& in) {
      return std::vector{sum(in), sum(in, {0}), softmax(in), matmul(in, transpose(in))};
    };
    std::vector<std::vector<float>> values;
    for (const Tensor& y : compile(body, {.tune = Tune::off}).run({x})) values.push_back(y.to_vector<float>());
    omp_set_num_threads(before);
    return values;
  };
  EXPECT_TRUE(results(1) == results(3));
}

TEST(CpuNumerics, LongSumsDoNotDrift) {
  const Tensor x = full({1 << 21, 2}, 0.1F);
  constexpr double half = double{0.1F} * (1 << 21);
  EXPECT_NEAR(sum(x).item<double>(), 2 * half, 2e-6 * half);
  EXPECT_NEAR(sum(x, {0}).to_vector<double>()[1], half, 1e-6 * half);
}

TEST(CpuSvd, RebuildsMatricesThatDeflate) {
  const Tensor steps = arange(0, 40, 1, DType::f64);
  const Tensor identity = cast(equal(unsqueeze(steps, 1), steps), DType::f64);
  const Tensor triangle = cast(less(unsqueeze(steps, 1), steps), DType::f64);
  const Tensor sparse = cast(less(uniform({20, 45, 45}, 3), 0.05), DType::f64);
  for (const Tensor& x : {identity, triangle, sparse, outer(steps, steps), zeros({33, 20}, DType::f64),
                          normal({2, 20, 70}, 4, DType::f64)}) {
    const auto [u, s, vt] = svd(x);
    EXPECT_LT(test::relative_error(matmul(u * unsqueeze(s, -2), vt), x), 1e-12) << to_string(x.shape());
  }
}

TEST(CpuSvd, AMatrixThatIsNotFiniteGivesNaNAndSparesTheOthers) {
  const Tensor x = from_host<float>({NAN, 1, 2, 3, 3, 0, 0, 4, 1, INFINITY, 2, 3}, {3, 2, 2});
  const auto nan = testing::IsNan();
  EXPECT_THAT(svd(x).s.to_vector<float>(), testing::ElementsAre(nan, nan, 4, 3, nan, nan));
}

}  // namespace
}  // namespace rabbet::detail::cpu
