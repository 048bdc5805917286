// GEMMs on wgmma, over seeded random shapes.
#include <cstdlib>

#include "api/backends.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/runtime/compiler.h"
#include "core/parallel.h"
#include "cuda/tensor_cores.h"
#include "plan/harness.h"
#include "support/tracing.h"

namespace rabbet::test::tensor_cores {
namespace {

using namespace detail;
using testing::HasSubstr;

TEST_F(CudaOwnKernelsGemm, AProductOfOddDepthIsPadded) {
  TensorDice dice(1);
  const auto body = [](const Tensors& in) { return Tensors{relu(matmul(transpose(in[0]), in[1]))}; };
  check_kernels({provider(),
                 body,
                 {with_nan(dice.normal({2, 13, 520}, DType::f16), dice)},
                 {weights(dice, {13, 256}, DType::f16, 13)}},
                device, dice);
}

TEST_F(CudaOwnKernelsHopper, MixingTokensTransposesNothing) {
  for_seeds(shape_count(2), [&](TensorDice& dice, DType dtype) {
    const int64_t tokens = dice.between(9, 90);
    const auto body = [](const Tensors& in) {
      const Tensor hidden = relu(matmul(transpose(rms_norm(in[0])), in[1]) + in[2]);
      return Tensors{in[0] + transpose(matmul(hidden, in[3]))};
    };
    const KernelCase item{
        "hopper",
        body,
        {with_nan(dice.normal({3, tokens, 128}, dtype), dice)},
        {weights(dice, {tokens, 40}, dtype, tokens), dice.normal({40}, dtype), weights(dice, {40, tokens}, dtype, 40)}};
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("[a-z+]*, matmul.add.relu, matmul.add"));
  });
}

TEST_F(CudaOwnKernelsGemm, ProductsWithWeights) {
  for_seeds(shape_count(10), [&](TensorDice& dice, DType dtype) {
    const bool tall = dice.one_in(4);
    const Shape x{dice.between(1, 2), tall ? dice.between(1025, 1300) : dice.between(1, 150),
                  8 * dice.between(1, tall ? 36 : 80)};
    const int64_t width = dice.one_in(3) ? dice.between(2, 300) : 8 * dice.between(1, 36);
    const int64_t kind = width % 4 != 0 ? 1 + 2 * dice.between(0, 2) : dice.between(0, epilogue_kinds - 1);
    const auto body = [&](const Tensors& in) {
      return Tensors{finish(kind, matmul(in[0], in[3]), in[4], in[5], in[1], in[2])};
    };
    check_kernels(
        {provider(),
         body,
         {with_nan(dice.normal(x, dtype), dice), dice.normal({x[0], x[1], width}, dtype),
          dice.normal({x[1], 1}, dtype)},
         {weights(dice, {x[2], width}, dtype, x[2]), dice.normal({width}, dtype), dice.normal({width}, dtype)}},
        device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, NarrowResultsLeaveInWholeRows) {
  TensorDice dice(1);
  for (const auto& [width, tile] : {std::pair(144, "192x192"), {96, "256x128-m2"}, {16, "64x64-pingpong"}}) {
    const auto body = [](const Tensors& in) { return Tensors{relu(matmul(in[0], in[1]))}; };
    KernelCase item{
        "hopper", body, {dice.normal({2, 1001, 24}, DType::f16), weights(dice, {2, 24, width}, DType::f16, 24)}};
    item.candidate = tile;
    check_kernels(item, device, dice);
  }
}

TEST_F(CudaOwnKernelsHopper, ProductsOfActivations) {
  for_seeds(shape_count(6), [&](TensorDice& dice, DType dtype) {
    const int64_t planes = dice.between(1, 4);
    const int64_t depth = 8 * dice.between(1, 30);
    const int64_t width = 8 * dice.between(1, 30);
    const bool transposed = dice.one_in(2);
    const Shape left{dice.one_in(4) ? 1 : planes, dice.between(1, 200), depth};
    const Shape right{dice.one_in(4) ? 1 : planes, transposed ? width : depth, transposed ? depth : width};
    const auto body = [&](const Tensors& in) {
      return Tensors{matmul(in[0], transposed ? transpose(in[1]) : in[1]) * 2};
    };
    check_kernels({"hopper", body, {dice.normal(left, dtype), with_nan(weights(dice, right, dtype, depth), dice)}},
                  device, dice);
  });
}

TEST_F(CudaOwnKernelsHopper, TwoProductsRunBackToBack) {
  for_seeds(shape_count(64) / 16, [&](TensorDice& dice, DType dtype) {
    const int64_t rows = 64 * device.properties().processors + dice.between(0, 700);
    const int64_t depth = 8 * dice.between(1, 12);
    const int64_t middle = 64 * dice.between(1, 4);
    const int64_t width = 8 * dice.between(1, 20);
    const bool keeps_middle = dice.one_in(2);
    const auto body = [&](const Tensors& in) {
      const Tensor first = matmul(in[0], in[2]) + in[3];
      const Tensor hidden = keeps_middle ? relu(first + in[1]) : gelu(first);
      const Tensor second = matmul(hidden, in[4]) + in[5];
      return keeps_middle ? Tensors{hidden, relu(second)} : Tensors{second + in[1]};
    };
    const KernelCase item{
        "hopper",
        body,
        {with_nan(dice.normal({rows, depth}, dtype), dice), dice.normal({rows, keeps_middle ? middle : width}, dtype)},
        {weights(dice, {depth, middle}, dtype, depth), dice.normal({middle}, dtype),
         weights(dice, {middle, width}, dtype, middle), dice.normal({width}, dtype)},
        Precision::f32,
        2};
    EXPECT_THAT(check_kernels(item, device, dice), testing::MatchesRegex("matmul[a-z+]*matmul[a-z+]*"));
  });
}

TEST_F(CudaOwnKernelsHopper, ABottlenecksThreeConvolutionsRunBackToBack) {
  bool is_tf32 = true;
  for_seeds(shape_count(64) / 16, [&](TensorDice& dice, DType dtype) {
    is_tf32 = !is_tf32;
    if (is_tf32) dtype = DType::f32;
    const int64_t images = device.properties().processors / 2 + 1;
    const int64_t side = dice.between(12, 14);
    const int64_t stride = dice.between(1, 2);
    const int64_t channels = 8 * dice.between(2, 9);
    const int64_t narrow = 64 * dice.between(1, 2);
    const int64_t wide = 64 * dice.between(1, 4);
    const int64_t next = 8 * dice.between(1, 16);
    const auto body = [&](const Tensors& in) {
      const Tensor inner = relu(conv(in[0], in[2], {.stride = stride, .padding = 1}) + in[3]);
      const Tensor sum = relu(conv(inner, in[4]) + in[1]);
      return Tensors{sum, relu(conv(sum, in[5]))};
    };
    const KernelCase item{
        "hopper",
        body,
        {image(dice, {images, channels, side * stride, side * stride}, dtype),
         image(dice, {images, wide, side, side}, dtype)},
        {weights(dice, {narrow, channels, 3, 3}, dtype, 9 * channels), dice.normal({narrow, 1, 1}, dtype),
         weights(dice, {wide, narrow, 1, 1}, dtype, narrow), weights(dice, {next, wide, 1, 1}, dtype, wide)},
        is_tf32 ? Precision::tf32 : Precision::f32,
        2};
    EXPECT_EQ(check_kernels(item, device, dice), "conv+add+relu+conv+add+relu+conv+relu");
  });
}

/// See `redefine`. Only a real GPU shows that fault.
TEST_F(CudaOwnKernelsHopper, EveryTileOfThreeGemmsKeepsTheFirstResult) {
  TensorDice dice(1);
  const int64_t rows = 64 * device.properties().processors;
  const auto body = [](const Tensors& in) {
    const Tensor sum = relu(matmul(relu(matmul(in[0], in[2])), in[3]) + in[1]);
    return Tensors{sum, matmul(sum, in[4])};
  };
  for (const auto& [dtype, precision] : {std::pair(DType::f32, Precision::tf32), {DType::f16, Precision::f32}}) {
    const KernelCase item{
        "hopper",
        body,
        {dice.normal({rows, 32}, dtype), dice.normal({rows, 256}, dtype)},
        {weights(dice, {32, 64}, dtype, 32), weights(dice, {64, 256}, dtype, 64), weights(dice, {256, 40}, dtype, 256)},
        precision,
        6};
    EXPECT_EQ(check_kernels(item, device, dice), "matmul+relu+matmul+add+relu+matmul");
  }
}

TEST_F(CudaOwnKernelsHopper, DependentLaunchChangesNoBit) {
  TensorDice dice(1);
  const Tensor x = image(dice, {2, 64, 9, 9}, DType::f16).to(device);
  const Tensor w = weights(dice, {64, 64, 3, 3}, DType::f16, 2000).to(device);
  const auto result = [&](const char* setting) {
    setenv("RABBET_DEPENDENT_LAUNCH", setting, 1);
    const auto body = [&](Tensor y) {
      for (int i = 0; i < 4; ++i) y = y + max_pool(conv(y, w, {.padding = 1}), 1) * tanh(mean(y, {1}, {true}));
      return y;
    };
    const auto function = compile(body, {.tune = Tune::off});
    function(x);
    const Tensor replayed = function(x);
    unsetenv("RABBET_DEPENDENT_LAUNCH");
    return cast(replayed, DType::f32).to_vector<float>();
  };
  EXPECT_THAT(result("1"), testing::Pointwise(testing::NanSensitiveFloatEq(), result("0")));
}

/// Notes the source of every candidate.
class Lister final : public LikeAGpu {
 public:
  std::string_view name() const override { return "lister"; }
  std::string version() const override { return {}; }
  std::unique_ptr<Kernel> build(const Group& /*group*/, DeviceImpl& /*device*/,
                                const std::string& /*name*/) const override {
    return nullptr;
  }
  Fit accepts(const Group& /*group*/, const Target& /*target*/) const override { return {}; }
  Fit accepts_merged(const Group& group, const Target& target) const override {
    const Target smallest = Target::gpu(90, 1);  // on which a back-to-back GEMM pays even with few rows
    if (cuda::hopper_provider().accepts(group, smallest).kind == Fit::no) return Fit::declined();
    const cuda::hopper::Problem problem = cuda::hopper::problem_of(group);
    for (const auto& schedule : cuda::hopper::schedules_for(problem, group, target))
      sources[cat(problem.gemm1 ? "b2b " : "", schedule.tiling.name())] = gemm_kernel(group, problem, schedule).source;
    return {};
  }

  mutable std::map<std::string, std::string> sources;
};

TEST(Hopper, EachKindOfKernelAssembles) {
  if (const std::string error = error_of(cuda::compiler_version); error != "no error") GTEST_SKIP() << error;
  const Lister lister;
  const Tensor w = zeros({128, 128}, DType::f16);
  Trace trace(cpu_device());
  const Tensor x = trace.input({DType::f16, {1100, 128}, {128, 1}, &cpu_device()});
  const Tensor folded = relu(matmul(x, w) + matmul(trace.input(impl_of(zeros({1100, 128}, DType::f16))), w * 2) + x);
  predict_plan(trace.finish({matmul(folded, w)}).graph, {.target = h100, .providers = {&lister}, .persistent = true});
  const std::vector<std::string> names{"128x128-pingpong-multicast", "64x64-splitk3-ctas2", "b2b 128x128"};
  parallel_tasks(names.size(), [&](size_t i) {
    EXPECT_EQ(error_of([&] { cuda::kernel_cubin(lister.sources.at(names[i]), 90); }), "no error");
    EXPECT_THAT(lister.sources.at(names[i]), HasSubstr("MainloopParams<2>"));
  });
}

}  // namespace
}  // namespace rabbet::test::tensor_cores
