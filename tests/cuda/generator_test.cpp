// The generated kernels, as far as they can be tested with no GPU.
#include <set>

#include "api/backends.h"
#include "api/trace.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/generated/generate.h"
#include "backends/cuda/runtime/compiler.h"
#include "core/parallel.h"
#include "ops/cases.h"
#include "plan/builder.h"
#include "support/support.h"
#include "support/tracing.h"

namespace rabbet::test {
namespace {

using namespace detail;

/// Notes the source for every group that planning offers.
class Listener final : public LikeAGpu {
 public:
  std::string_view name() const override { return "listener"; }
  std::string version() const override { return {}; }
  std::unique_ptr<Kernel> build(const Group& /*group*/, DeviceImpl& /*device*/,
                                const std::string& /*name*/) const override {
    return nullptr;
  }
  Fit accepts(const Group& group, const Target& target) const override {
    if (cuda::generated_provider().accepts(group, target).kind != Fit::no)
      sources.insert(cuda::generate(group, target.processors).source);
    return {};
  }

  mutable std::set<std::string> sources;
};

std::set<std::string> sources_for(const std::function<Tensors(const Tensor&)>& body, const Shape& shape) {
  Trace trace(cpu_device());
  const Tensor argument = trace.input({DType::f32, shape, row_major_strides(shape), &cpu_device()});
  const Listener listener;
  predict_plan(trace.finish(body(argument)).graph, {.target = h100, .providers = {&listener}, .decompose = decompose});
  return listener.sources;
}

TEST(Generator, EveryCasesKernelsCompile) {
  if (const std::string error = error_of(cuda::compiler_version); error != "no error") GTEST_SKIP() << error;
  const Listener listener;
  for (const Case& item : all_cases()) predict(item, h100, {&listener});
  const std::vector<std::string> sources(listener.sources.begin(), listener.sources.end());
  ASSERT_GT(sources.size(), 100);
  // Few lines of device code depend on the target, so the targets take turns.
  parallel_tasks(sources.size(), [&](size_t i) {
    const bool needs_sm_80 = sources[i].find("attention.cuh") != std::string::npos;
    const int target = i % 16 == 0 && !needs_sm_80 ? 75 : i % 2 == 0 ? 80 : 90;
    EXPECT_EQ(error_of([&] { cuda::kernel_cubin(sources[i], target); }), "no error") << "sm_" << target << '\n'
                                                                                     << sources[i];
  });
}

TEST(Generator, AttentionCompiles) {
  if (const std::string error = error_of(cuda::compiler_version); error != "no error") GTEST_SKIP() << error;
  for (const auto& [dtype, size, target] : {std::tuple(DType::f16, 64, 90), std::tuple(DType::bf16, 40, 80)}) {
    const auto attend = [&](const Tensor& a) {
      const Tensor x = cast(a, dtype);
      const Tensor scores = matmul(x, transpose(x));
      return Tensors{matmul(softmax(size == 64 ? scores : scores + select(x, -1, 0)), x)};
    };
    const std::set<std::string> sources = sources_for(attend, {1, 70, size});
    EXPECT_THAT(sources, testing::Contains(testing::HasSubstr("attention.cuh")));
    for (const std::string& source : sources)
      EXPECT_EQ(error_of([&] { cuda::kernel_cubin(source, target); }), "no error");
  }
}

TEST(Generator, ANewSizeNeedsNoNewKernel) {
  const auto chain = [](const Tensor& a) { return Tensors{tanh(a * 2 + a)}; };
  const auto total = [](const Tensor& a) { return Tensors{sum(a), has_nan(a)}; };
  const auto rows = [](const Tensor& a) { return Tensors{softmax(a)}; };
  for (const Shape& shape : {Shape{1001}, Shape{7, 9}, Shape{3, 5, 64}, Shape{1 << 27}}) {
    EXPECT_EQ(sources_for(chain, shape), sources_for(chain, {64})) << rabbet::to_string(shape);
    EXPECT_EQ(sources_for(total, shape), sources_for(total, {64})) << rabbet::to_string(shape);
  }
  EXPECT_EQ(sources_for(rows, {8192, 8192}), sources_for(rows, {3, 20}));
}

TEST(Generator, HugeTensorsGetWideIndices) {
  const auto negate = [](const Tensor& a) { return Tensors{-a}; };
  EXPECT_THAT(*sources_for(negate, {1 << 30}).begin(), testing::StartsWith("using Index = int;"));
  const std::string wide = *sources_for(negate, {3, 1 << 30}).begin();
  EXPECT_THAT(wide, testing::StartsWith("using Index = long long;"));
}

}  // namespace
}  // namespace rabbet::test
