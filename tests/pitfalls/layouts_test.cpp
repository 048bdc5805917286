// Pitfalls of sizes, addresses and windows.
#include <numeric>

#include "pitfalls/pitfall.h"

namespace rabbet::test {

INSTANTIATE_TEST_SUITE_P(On, Pitfall,
                         testing::Combine(testing::Values("cpu", "cuda"), testing::Values("eager", "compiled")),
                         [](const auto& on) { return std::get<0>(on.param) + '_' + std::get<1>(on.param); });

namespace {

using enum DType;

Tensor product(const Tensor& a, const Tensor& b) { return matmul(a, b); }
Tensor convolved(const Tensor& x, const Tensor& weight) { return conv(x, weight); }

Floats counting(size_t count, float first = 0) {
  Floats numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

TEST_P(Pitfall, IndexOverflow) {
  if (device.kind() != DeviceKind::cuda || device.properties().memory_bytes < size_t{24} << 30) {
    GTEST_SKIP() << "it needs a GPU with 24 GiB";
  }
  {
    const Tensor x = ones({1, 3, 27000, 27000}, f16, device);
    const Tensor y = run(convolved, {x, ones({1, 3, 1, 1}, f16, device)});
    EXPECT_THAT(range_of(y), are({3, 3}));
    EXPECT_EQ(select(select(y, 3, -1), 2, -1).item<float>(), 3);

    select(select(select(x, 3, -1), 2, -1), 1, -1).fill(5);
    EXPECT_EQ(run([](const Tensor& a) { return argmax(a + 1); }, {x}).item<int64_t>(), x.size() - 1);
  }
  device.synchronize();
  device.trim_memory();
}

TEST_P(Pitfall, GridLimits) {
  constexpr int64_t many = 70000;
  EXPECT_THAT(range_of(run(product, {full({many, 1, 1}, 2, f32, device), full({many, 1, 1}, 3, f32, device)})),
              are({6, 6}));
  EXPECT_THAT(range_of(run(product, {full({many, 1, 2}, 1, f32, device), full({many, 2, 1}, 3, f32, device)})),
              are({6, 6}));
  EXPECT_THAT(range_of(run([](const Tensor& x) { return softmax(x); }, {zeros({many, 2}, f32, device)})),
              are({0.5, 0.5}));
  EXPECT_THAT(range_of(run([](const Tensor& x) { return cumsum(x); }, {ones({many, 2}, f32, device)})), are({1, 2}));
  EXPECT_THAT(range_of(run([](const Tensor& x) { return argsort(x); }, {ones({many, 2}, f32, device)})), are({0, 1}));
  EXPECT_THAT(range_of(run(convolved, {full({many, 1, 1, 1}, 2, f32, device), floats({3}, {1, 1, 1, 1})})),
              are({6, 6}));
}

TEST_P(Pitfall, MisalignedViews) {
  const Tensor buffer = floats(counting(100), {100}, f16);
  const auto plus_one = prepare([](const Tensor& x) { return x + 1; });
  EXPECT_THAT(values(plus_one({slice(buffer, 0, 0, 64)})[0]), are(counting(64, 1)));
  EXPECT_THAT(values(plus_one({slice(buffer, 0, 3, 67)})[0]), are(counting(64, 4)));

  const auto layer = prepare([](const Tensor& x, const Tensor& w, const Tensor& bias) { return matmul(x, w) + bias; });
  for (const int64_t start : {0, 1}) {
    const Tensor y =
        layer({ones({8, 16}, f16, device), ones({16, 64}, f16, device), slice(buffer, 0, start, start + 64)})[0];
    EXPECT_THAT(values(select(y, 0, -1)), are(counting(64, static_cast<float>(16 + start))));
  }
}

TEST_P(Pitfall, StridedWeights) {
  const Tensor filter = reshape(slice(floats({1, 2, 3, 4, 5, 6}, {2, 3}), 1, 1, 3), {2, 2, 1, 1});
  ASSERT_FALSE(filter.is_contiguous());
  const Tensor pixel = floats({1, 10}, {1, 2, 1, 1});
  EXPECT_THAT(values(run(convolved, {pixel, filter})), are({32, 65}));
  EXPECT_THAT(values(run([&](const Tensor& x) { return conv(x, filter); }, {pixel})), are({32, 65}));
}

TEST_P(Pitfall, EmptyTensors) {
  {
    Tensors litter;
    for (int i = 0; i < 64; ++i) litter.push_back(full({64}, not_a_number, f32, device));
  }
  EXPECT_THAT(values(run(product, {floats({}, {2, 0}), floats({}, {0, 5})})), are(Floats(10, 0)));

  const auto network = [](const Tensor& x, const Tensor& w) {
    return softmax(mean(max_pool(relu(conv(x, w)), 2), {2, 3}));
  };
  const Tensor y = run(network, {floats({}, {0, 3, 8, 8}), ones({4, 3, 3, 3}, f32, device)});
  EXPECT_EQ(y.shape(), (Shape{0, 4}));
  EXPECT_THAT(y.to_vector<float>(), testing::IsEmpty());
}

TEST_P(Pitfall, PoolWindowsInPadding) {
  const auto pool = [](const Tensor& x) { return max_pool(x, 2, {.stride = 2, .padding = 1, .ceil_mode = true}); };
  EXPECT_THAT(values(run(pool, {floats({5, 6, 7}, {1, 1, 3})})), are({5, 7}));
}

TEST_P(Pitfall, OneSidedPadding) {
  const auto padded = [](const Tensor& x, const Tensor& w) { return conv(x, w, {.stride = 2, .padding = {1, 0}}); };
  for (const DType dtype : {f32, f16}) {
    EXPECT_THAT(values(run(padded, {floats({1, 2, 3, 4}, {1, 1, 4}, dtype), ones({1, 1, 3}, dtype, device)})),
                are({3, 9}));
  }
}

TEST_P(Pitfall, CacheKeyTooShort) {
  // Small whole numbers are exact in every type. The filter adds each channel to the next.
  constexpr int64_t channels = 8;
  constexpr int64_t pixels = 16;
  const Shape shape{1, channels, 4, 4};
  Floats filter(channels * channels);
  Floats want;
  for (int64_t c = 0; c < channels; ++c) {
    const int64_t next = (c + 1) % channels;
    filter[c * channels + c] = filter[c * channels + next] = 1;
    for (int64_t p = 0; p < pixels; ++p) want.push_back(static_cast<float>((2 * c + next) * pixels + 3 * p));
  }
  const auto layer = prepare([](const Tensor& x, const Tensor& w) { return conv(x, w) + x; }, {.tune = Tune::quick});
  for (const DType dtype : {f32, f16, i32}) {
    const Tensor packed = floats(counting(channels * pixels), shape, dtype);
    const Tensor strided = select(stack({packed, -packed}, -1), -1, 0);
    for (const Tensor& x : {packed, strided, channels_last(packed)}) {
      const Tensor y = layer({x, floats(filter, {channels, channels, 1, 1}, dtype)})[0];
      EXPECT_EQ(y.dtype(), dtype);
      EXPECT_THAT(values(y), are(want)) << to_string(dtype) << " with strides " << to_string(x.strides());
    }
  }
}

}  // namespace
}  // namespace rabbet::test
