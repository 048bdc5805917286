// Flash attention on wgmma, over seeded random shapes.
#include <limits>

#include "cuda/tensor_cores.h"

namespace rabbet::test::tensor_cores {
namespace {

using namespace detail;
using testing::HasSubstr;

TEST_F(CudaOwnKernelsHopper, Attention) {
  for_seeds(shape_count(16) / 2, [&](TensorDice& dice, DType dtype) {
    const auto length = [&] { return dice.one_in(6) ? 1 : dice.between(2, dice.one_in(2) ? 70 : 210); };
    const int64_t batch = dice.between(1, 2);
    const int64_t heads = dice.between(1, 2);
    const int64_t sharers = dice.between(1, 2);
    const int64_t queries = length();
    const int64_t keys = std::max<int64_t>(length(), 2);
    const int64_t size = dice.one_in(3) ? 64 : 8 * dice.between(4, 32);
    const int64_t masking = dice.between(0, 3);  // none, by key, a random bias, or that with rows that see no key
    Tensor mask = dice.normal({batch, 1, 1, masking == 1 ? 1 : queries, keys}, DType::f32);
    const double masked =
        dice.one_in(2) ? std::numeric_limits<float>::lowest() : -std::numeric_limits<double>::infinity();
    mask = where(mask > 1, masked, mask);
    if (masking == 3) mask = where(dice.normal({queries, 1}, DType::f32) > 1, masked, mask);
    const double scale = dice.one_of({1, 1, 12, -12}) / std::sqrt(size);  // steep scores outgrow their first tile
    const auto body = [&](const Tensors& in) {
      const Tensor q = permute(in[0], {0, 2, 3, 1, 4});
      const Tensor kv = permute(in[1], {2, 0, 3, 4, 1, 5});
      const Tensor scores = matmul(q, transpose(select(kv, 0, 0))) * scale;
      return Tensors{matmul(softmax(masking > 0 ? scores + in[2] : scores), select(kv, 0, 1))};
    };
    // Values that the narrow type holds exactly, so that the reference can stay in f32.
    const auto values = [&](const Shape& shape) { return cast(dice.normal(shape, dtype), DType::f32); };
    KernelCase item{"hopper",
                    body,
                    {values({batch, queries, heads, sharers, size}), values({batch, keys, 2, heads, 1, size}), mask}};
    item.precision = dtype == DType::f16 ? Precision::f16 : Precision::bf16;
    item.has_f32_reference = true;
    EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("attention"));
  });
}

TEST_F(CudaOwnKernelsHopper, HeadsOfAnOddSizeArePadded) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) {
    return Tensors{matmul(softmax(matmul(in[0], transpose(in[1])) / 6), in[2])};
  };
  const auto values = [&](int64_t rows, int64_t size) {
    return cast(dice.normal({3, rows, size}, DType::f16), DType::f32);
  };
  KernelCase item{"hopper", body, {with_nan(values(70, 36), dice), values(90, 36), values(90, 21)}, {}, Precision::f16};
  item.has_f32_reference = true;
  EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("attention"));
}

TEST_F(CudaOwnKernelsHopper, LongAttentionSkipsWhatItsMaskHides) {
  int64_t masking = 0;
  for_seeds(shape_count(4), [&](TensorDice& dice, DType /*dtype*/) {
    const int64_t queries = dice.between(128, 200);
    const int64_t keys = dice.between(384, 420);
    const int64_t size = dice.one_of({16, 32, 136});
    const Tensor query = reshape(arange(0, queries), {queries, 1});
    const Tensor key = arange(0, keys);
    // Causal, padded, with a window, and causal with queries that see no key.
    const std::array shown{key <= 2 * query, reshape(key < dice.between(1, 300), {1, keys}), abs(key - 2 * query) < 70,
                           (key <= query) & (key > 20)};
    const Tensor mask = cast(where(shown.at(masking++ % 4), 0.0, std::numeric_limits<float>::lowest()), DType::f32);
    const auto body = [&](const Tensors& in) {
      return Tensors{matmul(softmax(matmul(in[0], transpose(in[1])) * 0.1 + in[3]), in[2])};
    };
    const auto values = [&](int64_t rows) { return cast(dice.normal({2, 2, rows, size}, DType::f16), DType::f32); };
    KernelCase item{"hopper", body, {values(queries), values(keys), values(keys), mask}, {}, Precision::f16};
    item.has_f32_reference = true;
    EXPECT_THAT(check_kernels(item, device, dice), testing::ContainsRegex("min.*attention"));
  });
}

}  // namespace
}  // namespace rabbet::test::tensor_cores
