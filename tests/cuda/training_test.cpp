// The kernels of a backward pass over seeded random shapes, and whole steps that update their weights in place.
#include <limits>

#include "cuda/tensor_cores.h"

namespace rabbet::test::tensor_cores {
namespace {

using testing::HasSubstr;

/// The gradients alone, of a function of all the operands but the last, which is its cotangent.
Function::Body gradients_of(const std::function<Tensor(const Tensors&)>& forward, const Positions& positions) {
  return [=](const Tensors& in) {
    const Tensors all = vjp([&](const Tensors& given) { return Tensors{forward(given)}; }, in, {in.back()}, positions);
    return Tensors(all.begin() + 1, all.end());
  };
}

/// Values that the narrow type holds exactly, so that the reference can stay in f32.
Tensor bf16_values(TensorDice& dice, const Shape& shape) { return cast(dice.normal(shape, DType::bf16), DType::f32); }

KernelCase mixed_precision(std::string provider, Function::Body body, Tensors arguments) {
  KernelCase item{std::move(provider), std::move(body), std::move(arguments)};
  item.precision = Precision::bf16;
  item.has_f32_reference = true;
  return item;
}

void check_weight_gradient(const Shape& image, const Shape& filter, const ConvOptions& options, DType dtype,
                           Device device, TensorDice& dice) {
  const Tensor x = dice.normal(image, dtype);
  const KernelCase item{"hopper",
                        gradients_of([&](const Tensors& in) { return conv(in[0], in[1], options); }, {1}),
                        {dice.one_in(2) ? with_nan(x, dice) : x, dice.normal(filter, dtype),
                         dice.normal(conv_shape(image, filter, options), dtype)}};
  EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("conv_weight_gradient"));
}

TEST_F(CudaOwnKernelsHopper, ConvolutionsWeightGradient) {
  for_seeds(shape_count(16) / 2, [&](TensorDice& dice, DType dtype) {
    Shape image{dice.between(1, 3), 8 * dice.between(1, 12)};
    Shape filter{8 * dice.between(1, 20), image[1]};
    for (int64_t rank = dice.one_of({1, 2, 2, 3}), i = 0; i < rank; ++i) {
      image.push_back(dice.between(5, std::array{150, 16, 7}.at(rank - 1)));
      filter.push_back(dice.between(1, rank == 3 ? 2 : 3));
    }
    const ConvOptions options{
        .stride = dice.between(1, 2), .padding = dice.between(0, 1), .dilation = dice.between(1, 2)};
    check_weight_gradient(image, filter, options, dtype, device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, FirstLayersWeightGradient) {
  for_seeds(shape_count(16) / 2, [&](TensorDice& dice, DType dtype) {
    const Shape image{2, dice.between(1, 4), dice.between(7, 20), dice.between(7, 20)};
    const Shape filter{8 * dice.between(4, 9), image[1], dice.between(1, 7), dice.between(1, 7)};
    const ConvOptions options{.stride = dice.between(1, 2), .padding = dice.between(0, 3)};
    check_weight_gradient(image, filter, options, dtype, device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, ProductWithATransposedA) {
  for_seeds(shape_count(16) / 4, [&](TensorDice& dice, DType dtype) {
    const int64_t rows = dice.one_in(3) ? 5000 : dice.between(2, 600);
    const auto operand = [&] { return dice.normal({rows, 8 * dice.between(1, rows > 600 ? 4 : 36)}, dtype); };
    const auto body = [](const Tensors& in) { return Tensors{matmul(transpose(in[0]), in[1])}; };
    EXPECT_EQ(check_kernels({"hopper", body, {with_nan(operand(), dice), operand()}}, device, dice), "matmul");
  });
}

TEST_F(CudaOwnKernelsHopper, AttentionsGradient) {
  for_seeds(shape_count(16) * 3 / 4, [&](TensorDice& dice, DType /*dtype*/) {
    const auto length = [&] { return dice.between(2, dice.one_in(2) ? 70 : 210); };
    const int64_t queries = length();
    const int64_t keys = dice.one_in(2) ? queries : length();
    const int64_t heads = dice.between(1, 2);
    const int64_t size = dice.one_in(2) ? 64 : 8 * dice.between(1, 16);
    const int64_t masking = dice.between(0, 3);  // none, causal, a bias, or booleans that hide some rows altogether
    Tensor mask = dice.normal({queries, keys}, DType::f32);
    mask = masking == 3 ? (mask < 1) & (dice.normal({queries, 1}, DType::f32) < 1)
                        : where(mask > 1, std::numeric_limits<float>::lowest(), mask);
    const auto forward = [&](const Tensors& in) {
      return attention(transpose(in[0], 1, 2), in[1], in[2], {masking > 1 ? in[3] : Tensor(), masking == 1});
    };
    const KernelCase item = mixed_precision(
        "hopper", gradients_of(forward, dice.one_in(4) ? Positions{2} : Positions{0, 1, 2}),
        {bf16_values(dice, {1, queries, heads, size}), bf16_values(dice, {1, 1, keys, size}),
         bf16_values(dice, {1, heads, keys, size}), mask, bf16_values(dice, {1, heads, queries, size})});
    EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("attention_gradient"));
  });
}

TEST_F(CudaOwnKernelsHopper, PoolsGradients) {
  for_seeds(shape_count(16) / 2, [&](TensorDice& dice, DType /*dtype*/) {
    // Whole numbers, so that there are ties.
    Tensor x = round(dice.normal({2, dice.one_in(2) ? 16 : 3, dice.between(7, 12), dice.between(7, 12)}, DType::f32));
    if (dice.one_in(2)) x = channels_last(x);
    const int64_t window = dice.between(2, 3);
    const PoolOptions options{dice.between(1, 3), dice.between(0, 1), dice.between(1, 2), dice.one_in(2)};
    const auto pool = dice.one_in(2) ? max_pool : average_pool;
    const KernelCase item{"generated",
                          gradients_of([&](const Tensors& in) { return pool(in[0], window, options); }, {0}),
                          {x, dice.normal(pool(x, window, options).shape(), DType::f32)}};
    EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("unpool"));
  });
}

TEST_F(CudaOwnKernelsHopper, SumsOfColumnsInAProductsEpilogue) {
  int form = 0;
  for_seeds(std::max(shape_count(16) / 2, 3), [&](TensorDice& dice, DType dtype) {
    const int64_t filters = 8 * dice.between(9, 40);
    const int64_t taps = dice.one_of({1, 3});
    const int64_t height = device.properties().processors / 3 + dice.between(1, 12);
    const auto image = [&](int64_t channels) { return channels_last(dice.normal({16, channels, height, 3}, dtype)); };
    // As a batch norm takes them: going forward, and then backward without and with a shortcut.
    const auto body = [&, kind = form++ % 3](const Tensors& in) {
      const auto mean_of = [](const Tensor& x) { return mean(cast(x, DType::f32), {0, 2, 3}, {.keep_dims = true}); };
      const Tensor y = conv(in[0], in[1], {.padding = taps / 2});
      if (kind == 0) return Tensors{y, mean_of(square(y)) - square(mean_of(y))};
      const Tensor masked = kind == 1 ? where(in[2] <= 0, 0, y) : where(in[3] <= 0, 0, y + in[4]);
      return Tensors{kind == 1 ? y : masked, mean_of(masked) + mean_of(masked * (in[2] - in[5]))};
    };
    KernelCase item{"hopper",
                    body,
                    {image(16), channels_last(dice.normal({filters, 16, taps, taps}, dtype) * 0.25), image(filters),
                     image(filters), image(filters), dice.normal({1, filters, 1, 1}, dtype)}};
    item.candidates = 2;
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("conv[a-z_+]*sum[a-z_+]*"));
  });
}

TEST_F(CudaOwnKernelsHopper, SumsOfColumnsThatAreThenBroadcast) {
  for (const Shape& shape : {Shape{3, 64}, Shape{1, 1, 64}, Shape{5, 1, 1}}) {
    TensorDice dice(shape[0]);
    const auto body = [](const Tensors& in) {
      const Tensor y = matmul(in[0], in[1]);
      return Tensors{y, mean(y, {0}, {.keep_dims = true}) - in[2]};
    };
    const Shape rows{32 * device.properties().processors, 64};
    check_kernels({"hopper",
                   body,
                   {dice.normal(rows, DType::f16), dice.normal({64, 64}, DType::f16), dice.normal(shape, DType::f16)}},
                  device, dice);
  }
}

TEST_F(CudaOwnKernelsHopper, AnOptimisersUpdateAtEachVectorWidth) {
  for (const char* candidate : {"vector4", "vector2"}) {
    TensorDice dice(1);
    const auto body = [](const Tensors& in) {
      const Tensor squares = 0.9 * square(in[0]) + square(cast(in[1], DType::f32));
      return Tensors{squares, in[0] - sqrt(squares)};
    };
    KernelCase item{"generated", body, {dice.normal({37, 29}, DType::f32), dice.normal({37, 29}, DType::bf16)}};
    item.candidate = candidate;
    EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("sqrt+subtract"));
  }
}

TEST_F(CudaOwnKernelsHopper, AnUpdateWaitsForItsReadersAfterAttention) {
  const Function step(
      [](const Tensors& in) {
        const Tensor y = attention(matmul(in[2], in[1]), in[2], in[2]) + in[0];
        in[0].copy_from(in[0] + 1);
        return Tensors{max(y)};
      },
      {.tune = Tune::off, .libraries = false});
  const Tensors in{zeros({16}, DType::f32, device), zeros({16, 16}, DType::f32, device),
                   zeros({1, 2, 8, 16}, DType::f32, device)};
  for (const float count : {0.F, 1.F, 2.F}) EXPECT_EQ(step.run(in)[0].item<float>(), count);
}

TEST_F(CudaOwnKernelsHopper, BatchNormInOneKernelAndInSeveral) {
  for (const Shape& shape : {Shape{6, 16, 5, 3}, Shape{9, 8, 64, 64}, Shape{2100, 12}}) {
    TensorDice dice(shape[0]);
    const auto forward = [](const Tensors& in) {
      return silu(batch_norm_training(cast(in[0], DType::f32), {}, {}, {in[1], in[2]}));
    };
    const auto image = [&] { return channels_last(dice.normal(shape, DType::bf16) + 2); };
    KernelCase item{"generated",
                    gradients_of(forward, {0, 1, 2}),
                    {image(), dice.normal({shape[1]}, DType::f32), dice.normal({shape[1]}, DType::f32), image()}};
    EXPECT_THAT(check_kernels(item, device, dice), HasSubstr("sum"));
  }
}

/// Momentum on a small residual network. Its arguments are the images, the labels, the statistics, and then each weight
/// and its velocity.
Tensors residual_step(const Tensors& in) {
  const auto loss_of = [&](const Tensors& w) {
    const Tensor first = relu(batch_norm_training(conv(in[0], w[0], {.padding = 1}), in[2], in[3], {w[1]}));
    const Tensor second = relu(conv(first, w[2], {.stride = 2, .padding = 1}) + conv(first, w[3], {.stride = 2}));
    return cross_entropy(matmul(mean(second, {2, 3}), w[4]), in[1]);
  };
  Tensors weights;
  for (size_t i = 4; i < in.size(); i += 2) weights.push_back(in[i]);
  const Tensors found = value_and_grad(loss_of, {0, 1, 2, 3, 4})(weights);
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& velocity = in[5 + 2 * i];
    velocity.copy_from(0.9 * velocity + found[i + 1]);
    weights[i] -= 0.02 * velocity;
  }
  return {found[0]};
}

TEST_F(CudaOwnKernelsHopper, AStepInLanesGivesTheBitsOfOneInOrder) {
  const auto start = [](Device place) {
    TensorDice dice(1);
    Tensors in{dice.normal({4, 8, 6, 6}, DType::f32), from_host<int>({0, 3, 7, 1}, {4}), zeros({16}), ones({16})};
    for (const Shape& shape : {Shape{16, 8, 3, 3}, Shape{16}, Shape{8, 16, 3, 3}, Shape{8, 16, 1, 1}, Shape{8, 8}})
      in.insert(in.end(), {dice.normal(shape, DType::f32, 0.2), zeros(shape)});
    for (Tensor& tensor : in) tensor = tensor.to(place);
    return in;
  };
  const CompileOptions options{.precision = Precision::bf16, .tune = Tune::off, .libraries = false};
  const Tensors in_order = start(device);
  const Tensors bound = start(device);
  const Tensors called = start(device);
  const Tensors on_cpu = start(Device());
  const Function step(residual_step, options);
  const Tensor loss = empty({}, DType::f32, device);
  const Binding binding = step.bind(bound, {loss});
  for (int turn = 0; turn < 4; ++turn) {
    // A function's first call launches its steps one by one.
    const auto expected = Function(residual_step, options).run(in_order)[0].item<float>();
    binding();
    EXPECT_EQ(loss.item<float>(), expected);
    EXPECT_EQ(step.run(called)[0].item<float>(), expected);
    EXPECT_NEAR(Function(residual_step).run(on_cpu)[0].item<float>(), expected, 0.02);
  }
  for (size_t i = 2; i < bound.size(); ++i) {
    EXPECT_EQ(bound[i].to_vector<float>(), in_order[i].to_vector<float>()) << i;
    EXPECT_EQ(called[i].to_vector<float>(), in_order[i].to_vector<float>()) << i;
  }
}

}  // namespace
}  // namespace rabbet::test::tensor_cores
