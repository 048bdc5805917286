// Pitfalls of special values, integers and narrow floats.
#include <cmath>

#include "pitfalls/pitfall.h"

namespace rabbet::test {
namespace {

using enum DType;
using testing::ElementsAre;

Floats identity(size_t size) {
  Floats matrix(size * size);
  for (size_t i = 0; i < size; ++i) matrix[i * size + i] = 1;
  return matrix;
}

/// A query that sees no key gets zeros. Any other NaN is kept.
Tensor spelled_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
  const Tensor weights = softmax(where(mask, matmul(q, transpose(k)), -infinity));
  return matmul(where(any(mask, {-1}, {.keep_dims = true}), weights, 0), v);
}

TEST_P(Pitfall, ReluLosesNaN) {
  for (const DType dtype : {f32, f16}) {
    SCOPED_TRACE(to_string(dtype));
    const Tensor x = floats({not_a_number, -2, 3}, {3}, dtype);
    const auto want = are({not_a_number, 0, 3});
    EXPECT_THAT(values(run([](const Tensor& a) { return relu(a); }, {x})), want);

    // Eight channels, so that the tensor cores' fused kernels apply. Each output is the mean of equal inputs.
    const Tensor rows = contiguous(broadcast_to(unsqueeze(x, 1), {3, 8}));
    const Tensor weight = full({8, 8}, 0.125, dtype, device);
    const Tensor bias = zeros({8}, dtype, device);
    const auto dense = [&](const Tensor& a) { return relu(matmul(a, weight) + bias); };
    const auto convolved = [&](const Tensor& a) {
      return relu(conv(a, reshape(weight, {8, 8, 1, 1})) + reshape(bias, {8, 1, 1}));
    };
    for (const Precision precision : {Precision::f32, Precision::tf32}) {
      EXPECT_THAT(values(select(run(dense, {rows}, precision), 1, 7)), want);
      const Tensor image = permute(reshape(rows, {1, 1, 3, 8}), {0, 3, 1, 2});
      EXPECT_THAT(values(select(run(convolved, {image}, precision), 1, 7)), want);
      EXPECT_THAT(values(select(run(convolved, {contiguous(image)}, precision), 1, 7)), want);
    }
  }
}

TEST_P(Pitfall, MaxPoolLosesNaN) {
  const auto pool = [](const Tensor& x) { return max_pool(x, 2); };
  for (const DType dtype : {f32, f16}) {
    EXPECT_THAT(values(run(pool, {floats({1, not_a_number, 2, 0}, {1, 1, 2, 2}, dtype)})), are({not_a_number}));
    EXPECT_THAT(values(run(pool, {floats(Floats(4, -infinity), {1, 1, 2, 2}, dtype)})), are({-infinity}));
  }
}

TEST_P(Pitfall, RemainderSigns) {
  const auto both = prepare([](const Tensor& a, const Tensor& b) { return Tensors{remainder(a, b), fmod(a, b)}; });
  for (const DType dtype : {i32, f32}) {
    const Tensors rests = both({floats({-8, 8}, {2}, dtype), floats({3, -3}, {2}, dtype)});
    EXPECT_THAT(values(rests[0]), are({1, -1}));
    EXPECT_THAT(values(rests[1]), are({-2, 2}));
  }
}

TEST_P(Pitfall, IntegerTraps) {
  const auto divisions = prepare([](const Tensor& a, const Tensor& b) {
    return Tensors{floor_divide(a, b), trunc_divide(a, b), remainder(a, b), fmod(a, b)};
  });
  const auto check = [&]<class T>(T least) {
    const Tensors results = divisions({from_host<T>({7, least}, {2}, device), from_host<T>({0, -1}, {2}, device)});
    for (const size_t i : {0, 1}) EXPECT_THAT(results[i].to_vector<T>(), ElementsAre(0, least));
    for (const size_t i : {2, 3}) EXPECT_THAT(results[i].to_vector<T>(), ElementsAre(0, 0));
  };
  check(INT32_MIN);
  check(INT64_MIN);
}

// A compiler that rules out signed overflow would fold each of these into its opposite.
TEST_P(Pitfall, IntegersWrapWithinAFusedStep) {
  const auto check = [&]<class T>(T most) {
    const T least = -most - 1;
    const auto holds = [&](T value, const auto& claim) {
      return run(claim, {from_host<T>({value}, {1}, device)}).template item<bool>();
    };
    EXPECT_TRUE(holds(most, [](const Tensor& a) { return a + 1 < a; }));
    EXPECT_TRUE(holds(most, [](const Tensor& a) { return floor_divide(a * 2, 2) == -1; }));
    EXPECT_TRUE(holds(most, [](const Tensor& a) { return fma(a, 1, 1) < a; }));
    EXPECT_TRUE(holds(least, [](const Tensor& a) { return a - 1 > a; }));
    EXPECT_TRUE(holds(least, [](const Tensor& a) { return (a < 0) & (-a < 0); }));
    EXPECT_TRUE(holds(least, [](const Tensor& a) { return abs(a) < 0; }));
    EXPECT_TRUE(holds(most / 4 + 1, [](const Tensor& a) { return (a != 0) & (square(a) == 0); }));
  };
  check(INT32_MAX);
  check(INT64_MAX);
}

TEST_P(Pitfall, IntegersThroughFloats) {
  EXPECT_EQ(run([](const Tensor& x) { return pow(x, 3); }, {from_host({-6}, {1}, device)}).item<int>(), -216);

  constexpr int64_t big = int64_t{1} << 53;
  const auto exact = prepare(
      [](const Tensor& a, const Tensor& b) { return Tensors{a + 2, a > b, maximum(a, b), max(a), sum(a), argmax(a)}; });
  const Tensors results = exact({from_host({big, big + 1}, {2}, device), from_host({big, big}, {2}, device)});
  EXPECT_THAT(results[0].to_vector<int64_t>(), ElementsAre(big + 2, big + 3));
  EXPECT_THAT(results[1].to_vector<int>(), ElementsAre(0, 1));
  EXPECT_THAT(results[2].to_vector<int64_t>(), ElementsAre(big, big + 1));
  EXPECT_EQ(results[3].item<int64_t>(), big + 1);
  EXPECT_EQ(results[4].item<int64_t>(), 2 * big + 1);
  EXPECT_EQ(results[5].item<int64_t>(), 1);
}

TEST_P(Pitfall, HalfOverflowInStatistics) {
  Floats signs;
  for (int i = 0; i < 64; ++i) signs.push_back(i % 2 == 0 ? 1 : -1);
  const Tensor x = floats(signs, {64}, f16) * 400;
  EXPECT_THAT(values(run([](const Tensor& a) { return layer_norm(a); }, {x})), are(signs));
  EXPECT_THAT(values(run([](const Tensor& a) { return rms_norm(a); }, {x})), are(signs));
  EXPECT_THAT(values(run([](const Tensor& a) { return mean(a); }, {ones({100000}, f16, device)})), are({1}));
}

// In the next two a product comes first, since that is what makes values narrow.

TEST_P(Pitfall, HalfModeOnATrainedModel) {
  const Tensor eye = floats(identity(8), {8, 8});
  const auto spelled_rms_norm = [&](const Tensor& x) {
    const Tensor h = matmul(x, eye);
    return matmul(h / sqrt(mean(pow(h, 2), {-1}, {.keep_dims = true}) + 1e-12), eye);
  };
  Floats rows(16, 0);  // the second row is zeros, which only the epsilon keeps from NaN
  std::fill_n(rows.begin(), 8, 1);
  rows[0] = 300;
  Floats want = rows;
  for (float& value : want) value /= std::sqrt((300.0F * 300 + 7) / 8);
  EXPECT_THAT(values(run(spelled_rms_norm, {floats(rows, {2, 8})}, Precision::f16)), are(want, 3e-3));

  const Floats frequencies{1, 0.7498942, 0.5623413, 0.4216965, 0.3162278, 0.2371374, 0.1778279, 0.1333521};
  const Tensor table = floats(frequencies, {1, 8});
  Floats waves;
  for (const float frequency : frequencies) waves.push_back(std::sin(999 * frequency));
  const auto rotated = [&](const Tensor& x, const Tensor& position) {
    return matmul(matmul(x, eye) * sin(cast(position, f32) * table), eye);
  };
  const Tensors arguments{ones({1, 8}, f32, device), from_host<int64_t>({999}, {1, 1}, device)};
  EXPECT_THAT(values(run(rotated, arguments, Precision::f16)), are(waves, 2e-3));

  // Rotary embeddings spell that outer product as a matmul.
  const auto by_matmul = [&](const Tensor& x, const Tensor& position) {
    return matmul(matmul(x, eye) * sin(matmul(cast(position, f32), table)), eye);
  };
  EXPECT_THAT(values(run(by_matmul, arguments, Precision::f16)), are(waves, 2e-3));
}

TEST_P(Pitfall, HalfModeAndMasks) {
  const Tensor q = zeros({3, 8}, f32, device);
  const Tensor k = zeros({2, 8}, f32, device);
  const Tensor v = floats({2, 6}, {2, 1}) + zeros({2, 8}, f32, device);  // wide enough for a GPU's attention kernels
  // The queries see both keys, the first, and none.
  const Tensor sees = floats({1, 1, 1, 0, 0, 0}, {3, 2}, boolean);
  for (const Precision precision : {Precision::f16, Precision::bf16}) {
    for (const float hidden : {-3.4e38F, -infinity}) {
      const auto attend = [&](const Tensor& query, const Tensor& mask) {
        const Tensor weights = softmax(matmul(query, transpose(k)) + cast(where(mask, 0, hidden), f32));
        return mean(matmul(hidden == -infinity ? where(isnan(weights), 0, weights) : weights, v), {-1});
      };
      const auto want = are({4, 2, hidden == -infinity ? 0.0F : 4.0F});
      EXPECT_THAT(values(run(attend, {q, sees}, precision)), want) << hidden;
      EXPECT_THAT(values(run([&](const Tensor& query) { return attend(query, sees); }, {q}, precision)), want)
          << "a constant mask of " << hidden;
    }
  }
}

TEST_P(Pitfall, Tf32Unasked) {
  constexpr float value = 1.000244140625F;
  const Tensor x = full({256, 256}, value, f32, device);
  const Tensor eye = floats(identity(256), {256, 256});
  const auto want = are({value, value});
  EXPECT_THAT(range_of(run([](const Tensor& a, const Tensor& b) { return matmul(a, b); }, {x, eye})), want);
  const auto convolved = [&](const Tensor& a) { return conv(a, reshape(eye, {256, 256, 1, 1})); };
  const Tensor image = reshape(x, {1, 256, 16, 16});
  EXPECT_THAT(range_of(run(convolved, {image})), want);
  EXPECT_THAT(range_of(run(convolved, {channels_last(image)})), want);
}

TEST_P(Pitfall, FusionChangesTheFormula) {
  const Tensor eye = floats(identity(16), {16, 16});
  const Tensor bias = full({16}, -1, f32, device);
  const Tensor x = full({16, 16}, -2, f32, device);
  EXPECT_THAT(range_of(run([&](const Tensor& a) { return gelu(matmul(a, eye) + bias); }, {x})),
              are({-0.0040497, -0.0040497}, 1e-6));
  EXPECT_THAT(range_of(run([&](const Tensor& a) { return gelu_tanh(matmul(a, eye) + bias); }, {x})),
              are({-0.0036374, -0.0036374}, 1e-6));
  // The tensor cores' epilogues. An f16 has steps of 4e-6 here.
  const auto narrow = [&](const Tensor& a) { return gelu(matmul(a, cast(eye, f16)) + cast(bias, f16)); };
  EXPECT_THAT(range_of(run(narrow, {cast(x, f16)})), are({-0.0040497, -0.0040497}, 8e-6));
}

TEST_P(Pitfall, OneValueComputedTwice) {
  for (const DType dtype : {f32, f16, bf16}) {
    const auto is_greatest = [](const Tensor& x) { return exp(x) == max(exp(x)); };
    EXPECT_THAT(values(run(is_greatest, {floats({2.5, 0.5, 1.5}, {3}, dtype)})), are({1, 0, 0})) << to_string(dtype);
  }
}

TEST_P(Pitfall, MaskedAttention) {
  for (const DType dtype : {f32, f16}) {
    for (const int64_t width : {1, 64}) {  // this guard does not fuse: transformer_test.cpp has those that do
      const auto rows = [&](const Floats& each) {
        return contiguous(broadcast_to(floats(each, {2, 1}, dtype), {2, width}));
      };
      const Tensor mask = floats({1, 1, 0, 0}, {2, 2}, boolean);
      const auto attend = [&](const Floats& q) {
        return values(run(spelled_attention, {rows(q), rows({0, 0}), rows({2, 6}), mask}));
      };
      EXPECT_THAT(attend({0, 0}), are(values(rows({4, 0}))));
      EXPECT_THAT(attend({not_a_number, 0}), are(values(rows({not_a_number, 0}))));
    }
  }
}

}  // namespace
}  // namespace rabbet::test
