// The simulator itself: that it notices what it claims to, and reads operands in every layout.
#include <algorithm>
#include <array>
#include <span>

#include "api/tensor_impl.h"
#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/device.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

using detail::cuda::check;
using detail::cuda::driver;
using testing::HasSubstr;

class Simulator : public CudaTest {
 protected:
  static constexpr size_t memory_bytes = 1 << 16;

  void SetUp() override {
    if (!device.properties().model.starts_with("Simulator")) GTEST_SKIP() << "not under the simulator";
    RABBET_CU(cuCtxSetCurrent, detail::cuda::context_of(detail::Access::impl(device)));
    RABBET_CU(cuMemAlloc, &memory, memory_bytes);
  }

  void TearDown() override {
    if (IsSkipped()) return;
    RABBET_SYMBOL(driver, cuDevicePrimaryCtxReset)(0);
    RABBET_CU(cuMemFree, memory);
  }

  /// The simulator's device memory is the host's.
  template <class T>
  T* data(size_t offset = 0) const {
    return reinterpret_cast<T*>(memory + offset);
  }

  /// Runs PTX as a dependent launch of one cluster of two warpgroups, and returns what the simulator printed.
  std::string complaint_about(const std::string& body, unsigned threads = 128, unsigned shared_bytes = 4096) {
    const std::string ptx = R"(.version 8.0
      .extern .shared .align 1024 .b8 dynamic[];
      .entry probe(.param .u64 pointer) .maxntid 128 {
        .reg .pred p, first, second_block;  .reg .b32 r, s, f<4>;  .reg .b64 g;
        ld.param.u64 g, [pointer];  mov.u32 s, dynamic;
        setp.eq.u32 first, %tid.x, 0;  setp.eq.u32 second_block, %cluster_ctarank, 1;
      )" + body + "\nret; }";
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    RABBET_CU(cuModuleLoadData, &module, ptx.c_str());
    RABBET_CU(cuModuleGetFunction, &function, module, "probe");
    std::array<CUlaunchAttribute, 2> attributes{
        {{CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}, {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION}}};
    attributes[0].value.clusterDim = {2, 1, 1};
    attributes[1].value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{2, 1, 1, threads, 1, 1, shared_bytes, nullptr, attributes.data(), 2};
    void* argument = &memory;
    testing::internal::CaptureStderr();
    const CUresult result = RABBET_SYMBOL(driver, cuLaunchKernelEx)(&config, function, &argument, nullptr);
    std::string complaint = testing::internal::GetCapturedStderr();
    EXPECT_EQ(result == CUDA_SUCCESS, complaint.empty()) << body;
    RABBET_CU(cuDevicePrimaryCtxReset, 0);
    RABBET_CU(cuModuleUnload, module);
    return complaint;
  }

  CUdeviceptr memory = 0;
};

const std::string depend = "griddepcontrol.wait;";
const std::string barrier = "@first mbarrier.init.shared.b64 [s], 1; bar.sync 0;";
const std::string load =
    "@first mbarrier.arrive.expect_tx.shared.b64 _, [s], 16;"
    "@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s+16], [g], 16, [s];";
const std::string await = "again: mbarrier.try_wait.parity.shared.b64 p, [s], 0; @!p bra again;";
const std::string store = "cp.async.bulk.global.shared::cta.bulk_group [g], [s], 16; cp.async.bulk.commit_group;";
const std::string product =
    "wgmma.fence.sync.aligned;"
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {f0, f1, f2, f3}, 64, 64, 0, 1, 1, 0, 0;"
    "wgmma.commit_group.sync.aligned;";

TEST_F(Simulator, NamesEachKindOfMistake) {
  const std::string scribble = "st.shared.u32 [s], 1;";
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"frobnicate.b32 r, s;", "unknown instruction"},
      {"add.sideways.s32 r, s, 1;", "unknown modifier .sideways"},
      {"ld.shared.u32 r, [s+4096];", "shared memory is out of bounds"},
      {"ld.global.u32 r, [g+65536];", "global address is out of bounds"},
      {".local .b32 stack[2]; ld.local.u32 r, [stack+8];", "local memory is out of bounds"},
      {"ld.global.v2.u32 {f0, f1}, [g+4];", "misaligned"},
      {await, "no mbarrier is initialised"},
      {barrier + await, "lacks 1 of 1 arrivals"},
      {"bar.sync 1, 256;", "deadlock"},
      {barrier + load, "exits with copies in flight"},
      {"@second_block ret; barrier.cluster.arrive; barrier.cluster.wait;"
       "mapa.shared::cluster.u32 r, s, 1; ld.shared::cluster.u32 r, [r];",
       "the block of rank 1 has exited"},
      {store, "exits while a bulk store"},
      {scribble + store, "no fence.proxy.async"},
      {store + scribble, "still reads"},
      {product + scribble, "still reads"},
      {product, "exits with wgmma in flight"}};
  for (const auto& [body, complaint] : mistakes)
    EXPECT_THAT(complaint_about(depend + body), HasSubstr(complaint)) << body;
  EXPECT_THAT(complaint_about(depend, 160), HasSubstr("at most 128 threads"));
  EXPECT_THAT(complaint_about(depend, 128, 50000), HasSubstr("its attribute allows 49152"));
  EXPECT_EQ(complaint_about(depend + barrier + load + await), "");
}

TEST_F(Simulator, HoldsDependentLaunchesToTheirWait) {
  const std::string write = "st.global.u32 [g], 1;";
  const std::string read = "ld.global.u32 r, [g];";
  EXPECT_THAT(complaint_about(""), HasSubstr("never passed griddepcontrol.wait"));
  EXPECT_THAT(complaint_about(write + depend), HasSubstr("stores before"));
  EXPECT_EQ(complaint_about(depend + write), "");
  EXPECT_THAT(complaint_about(read + depend), HasSubstr("may still be running"));
  RABBET_CU(cuStreamSynchronize, nullptr);
  EXPECT_EQ(complaint_about(read + depend), "");
}

TEST_F(Simulator, CopiesArriveOnlyWhenWaitedFor) {
  const auto seen_after = [&](const std::string& body) {
    *data<unsigned>() = 7;
    EXPECT_EQ(complaint_about(depend + body + "@first st.global.u32 [g+16], r;"), "");
    return *data<unsigned>(16);
  };
  const std::string look = "ld.shared.u32 r, [s+16];";
  const std::string copy = "@first cp.async.cg.shared.global [s+16], [g], 16; cp.async.commit_group;";
  EXPECT_EQ(seen_after(copy + "cp.async.wait_group 0;" + look), 7);
  EXPECT_EQ(seen_after(copy + "cp.async.wait_group 1;" + look), ~0U);
  EXPECT_EQ(seen_after(barrier + load + await + look), 7);
  EXPECT_EQ(seen_after(barrier + load + look + "bar.sync 0;" + await), ~0U);
}

// X is 64 x 64, loaded in boxes `span` bytes wide. The results are X X', X' X and X X, the last with A in registers.
constexpr const char* products_source = R"(
struct alignas(64) Map { char bytes[128]; };
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MMA(operands, ...) asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16" \
    "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}," operands \
    "; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" \
    : FOUR(0), FOUR(4), FOUR(8), FOUR(12) : __VA_ARGS__ : "memory")
extern "C" __global__ void products(const __grid_constant__ Map map, const unsigned* x, float* out, unsigned span) {
  __shared__ __align__(1024) char shared[8200];
  const unsigned tile = __cvta_generic_to_shared(shared), barrier = tile + 8192, t = threadIdx.x;
  if (t == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 8192;" ::"r"(barrier));
    for (unsigned byte = 0; byte < 128; byte += span)
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, 0}], [%3];"
                   ::"r"(tile + 64 * byte), "l"(&map), "r"(byte / 2), "r"(barrier));
  }
  __syncthreads();
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again;}" ::"r"(barrier));
  const auto describe = [&](unsigned offset, unsigned long long leading, unsigned long long stride) {
    const unsigned long long mode = span == 128 ? 1 : span == 64 ? 2 : span == 32 ? 3 : 0;
    return (tile + offset) / 16 | leading / 16 << 16 | stride / 16 << 32 | mode << 62;
  };
  const unsigned row = t / 32 * 16 + t % 32 / 4;
  float d[16] = {};
  for (unsigned k = 0; k < 64; k += 16) {
    const auto k_major = describe(2 * k / span * 64 * span + 2 * k % span, 64 * span, 8 * span);
    const auto mn_major = span == 16 ? describe(k * span, 8 * span, 64 * span) : describe(k * span, 64 * span, 8 * span);
    const unsigned* a = x + 32 * row + k / 2 + t % 4;
    if (blockIdx.x == 0) MMA("%16, %16, 1, 1, 1, 0, 0", "l"(k_major));
    if (blockIdx.x == 1) MMA("%16, %16, 1, 1, 1, 1, 1", "l"(mn_major));
    if (blockIdx.x == 2)
      MMA("{%17, %18, %19, %20}, %16, 1, 1, 1, 1", "l"(mn_major), "r"(a[0]), "r"(a[256]), "r"(a[4]), "r"(a[260]));
  }
  for (int i = 0; i < 16; ++i) out[(64 * blockIdx.x + row + i / 2 % 2 * 8) * 32 + i / 4 * 8 + t % 4 * 2 + i % 2] = d[i];
})";

TEST_F(Simulator, WgmmaReadsWhatTmaWroteInEveryLayout) {
  const auto x = [](int row, int column) { return (row * 37 + column * 11 + row * column) % 67 % 7 - 3; };
  const std::array<uint16_t, 7> halves{0xc200, 0xc000, 0xbc00, 0, 0x3c00, 0x4000, 0x4200};  // -3 to 3
  for (int i = 0; i < 64 * 64; ++i) data<uint16_t>()[i] = halves[x(i / 64, i % 64) + 3];
  std::vector<float> want(3 * 64 * 32);
  for (int i = 0; i < 64 * 32 * 64; ++i) {
    const int row = i / 64 / 32, column = i / 64 % 32, k = i % 64;
    want[i / 64] += x(row, k) * x(column, k);
    want[i / 64 + 2048] += x(k, row) * x(k, column);
    want[i / 64 + 4096] += x(row, k) * x(k, column);
  }
  CUfunction function = detail::cuda::kernel_function(detail::Access::impl(device), products_source, "products");
  for (int swizzle = 0; swizzle < 4; ++swizzle) {
    unsigned span = 16 << swizzle;
    const std::array<cuuint64_t, 2> sizes{64, 64};
    const cuuint64_t stride = 128;
    const std::array<unsigned, 2> box{span / 2, 64}, steps{1, 1};
    CUtensorMap map;
    RABBET_CU(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, data<void>(), sizes.data(), &stride,
              box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(swizzle),
              CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    auto* out = data<float>(8192);
    std::array<void*, 4> arguments{&map, &memory, &out, &span};
    RABBET_CU(cuLaunchKernel, function, 3, 1, 1, 128, 1, 1, 0, nullptr, arguments.data(), nullptr);
    EXPECT_TRUE(std::ranges::equal(want, std::span(out, want.size()))) << "rows of " << span << " bytes";
  }
}

}  // namespace
}  // namespace rabbet::test
