// The caller's own kernels.
#include "api/tensor_impl.h"
#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/device.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* source = R"(
extern "C" __global__ void axpy(float a, const float* x, const float* y, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a * x[i] + y[i] + OFFSET;
}
extern "C" __global__ void count_up(long long* counters, float* doubled, float* unread) {
  doubled[threadIdx.x] = 2 * ++counters[threadIdx.x];
  unread[threadIdx.x] = 0;
}
extern "C" __global__ void reverse(const int* in, int* out) {
  extern __shared__ int staged[];
  staged[20000 + threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = staged[20000 + blockDim.x - 1 - threadIdx.x];
})";

constexpr const char* ptx = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry answer(.param .u64 out) {
  .reg .u64 address;
  ld.param.u64 address, [out];
  st.u32 [address], 42;
  ret;
})";

class CudaKernel : public CudaTest {
 protected:
  Module module() const { return Module::from_source(source, device, {"-DOFFSET=0"}); }

  Tensor axpy(const Module& from, float a, const Tensor& x, const Tensor& y) const {
    const auto count = static_cast<int>(x.size());
    return from.launch("axpy", LaunchConfig::cover(count, device), {a, x, y, x.spec(), count})[0];
  }
};

TEST_F(CudaKernel, RunsOnStridedTensors) {
  const Module kernels = Module::from_source(source, device, {"-DOFFSET=100"});
  EXPECT_TRUE(kernels.has_function("axpy"));
  EXPECT_FALSE(kernels.has_function("absent"));
  const Tensor x = from_host({1.F, 2.F, 3.F, 4.F}, {2, 2}, device);
  EXPECT_THAT(axpy(kernels, 10, transpose(x), x).to_vector<float>(), ElementsAre(111, 132, 123, 144));
  EXPECT_THAT(axpy(kernels, 20, transpose(x), x).to_vector<float>(), ElementsAre(121, 162, 143, 184));
}

TEST_F(CudaKernel, IsAStepOfACompiledFunction) {
  const Module kernels = module();
  const Function twice = compile([&](const Tensor& x) {
    const Tensor first = axpy(kernels, 2, x + 1, x * 3);
    return -axpy(kernels, 1, axpy(kernels, 1, first, first), first);
  });
  const Tensor x = arange(0, 100'000, 1, DType::f32, device);
  for (int call = 0; call < 3; ++call) EXPECT_EQ(relative_error(twice(x), -3 * (5 * x + 2)), 0);  // the last two replay
  EXPECT_EQ(twice.explain(x).steps[2].winner.provider, "custom");
}

TEST_F(CudaKernel, UpdatesInPlaceOnceEvenWhenTuned) {
  const Module kernels = module();
  const auto count = [&](const Tensor& counters) {
    return kernels.launch("count_up", {.block = {2, 1, 1}}, {InOut{counters}, TensorSpec{{2}}, TensorSpec{{2}}})[0];
  };
  const Tensor counters = from_host<std::int64_t>({5, 7}, {2}, device);
  EXPECT_THAT(count(counters).to_vector<float>(), ElementsAre(12, 16));
  EXPECT_THAT(compile(count, {.tune = Tune::full})(counters).to_vector<float>(), ElementsAre(14, 18));
  EXPECT_THAT(counters.to_vector<int>(), ElementsAre(7, 9));
}

TEST_F(CudaKernel, GetsMoreThan48KiBOfSharedMemory) {
  const Tensor x = from_host({1, 2, 3}, {3}, device);
  const LaunchConfig config{.block = {3, 1, 1}, .shared_bytes = 80'100};
  if (device.properties().max_shared_bytes_per_block < config.shared_bytes) GTEST_SKIP() << "this GPU has less";
  EXPECT_THAT(module().launch("reverse", config, {x, x.spec()})[0].to_vector<int>(), ElementsAre(3, 2, 1));
}

TEST_F(CudaKernel, LoadsPtxAndCubins) {
  EXPECT_EQ(Module::from_ptx(ptx, device).launch("answer", {}, {TensorSpec{{}, DType::i32}})[0].item<int>(), 42);
  const std::string cubin =
      detail::cuda::compile_cubin(source, detail::cuda::architecture_of(detail::Access::impl(device)), {"-DOFFSET=1"});
  const auto bytes = std::as_bytes(std::span(cubin));
  const Tensor x = ones({1}, DType::f32, device);
  EXPECT_EQ(axpy(Module::from_cubin(bytes, device), 5, x, x).item<float>(), 7);
  EXPECT_THAT(error_of([&] { Module::from_cubin(bytes.first(bytes.size() / 2), device); }), HasSubstr("cut short"));
  EXPECT_THAT(error_of([&] { Module::from_cubin(bytes.subspan(1), device); }), HasSubstr("not a cubin"));
}

TEST_F(CudaKernel, MistakesAreNamed) {
  EXPECT_THAT(error_of([&] { Module::from_source(source, device); }), HasSubstr("\"OFFSET\" is undefined"));
  EXPECT_THAT(error_of([&] { Module::from_ptx(std::string(ptx) + "nonsense", device); }), HasSubstr("nonsense"));
  const Module kernels = module();
  const Tensor x = ones({4}, DType::f32, device);
  const auto error = [&](const char* name, const LaunchConfig& config, const std::vector<KernelArgument>& arguments) {
    return error_of([&] { kernels.launch(name, config, arguments); });
  };
  EXPECT_THAT(error("absent", {}, {x.spec()}), HasSubstr("no function 'absent'"));
  EXPECT_THAT(error("axpy", {}, {x, x.spec()}), HasSubstr("takes 5 arguments, but got 2"));
  EXPECT_THAT(error("axpy", {}, {1.0, x, x, x.spec(), 4}),
              HasSubstr("parameter 0 has 4 bytes, but its argument has 8"));
  EXPECT_THAT(error("axpy", {}, {1.F, x, x, x, 4}), HasSubstr("no result"));
  EXPECT_THAT(error("axpy", {}, {1.F, x.to(Device::cpu()), x, x.spec(), 4}), HasSubstr("on cpu"));
  EXPECT_THAT(error("axpy", {.block = {64, 64, 1}}, {1.F, x, x, x.spec(), 4}), HasSubstr("4096 threads"));
  EXPECT_THAT(error("axpy", {.grid = {1, 70'000, 1}}, {1.F, x, x, x.spec(), 4}), HasSubstr("1x70000x1"));
  EXPECT_THAT(error("axpy", {.shared_bytes = 1 << 20}, {1.F, x, x, x.spec(), 4}), HasSubstr("shared memory"));
  EXPECT_EQ(sum(axpy(kernels, 1, x, x)).item<float>(), 8);
}

TEST_F(CudaKernel, CoverStaysWithinTheDevicesLimits) {
  const DeviceProperties& limits = device.properties();
  for (const std::int64_t count : {0L, 1L, 257L, 1L << 33, 1L << 40}) {
    const LaunchConfig config = LaunchConfig::cover(count, device);
    EXPECT_GE(std::int64_t{config.grid[0]} * config.block[0], std::max(count, 1L));
    EXPECT_LE(config.grid[0], limits.max_grid[0]);
    EXPECT_LE(config.block[0], limits.max_threads_per_block);
  }
}

TEST(Kernel, NeedsAGpu) {
  EXPECT_THAT(error_of([] { Module::from_source(source, Device::cpu()); }), HasSubstr("need a CUDA device"));
}

}  // namespace
}  // namespace rabbet::test
