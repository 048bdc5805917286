// Rabbet inside a CUDA program that has memory and streams of its own.
#include <bit>
#include <cstring>
#include <numeric>
#include <thread>

#include "api/tensor_impl.h"
#include "backends/cuda/runtime/device.h"
#include "support/c_handles.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

using detail::cuda::check;
using detail::cuda::driver;
using testing::Each;
using testing::HasSubstr;

class CudaInterop : public CudaTest {
 protected:
  static constexpr std::int64_t count = 1 << 20;

  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped()) return;
    RABBET_CU(cuCtxSetCurrent, detail::cuda::context_of(detail::Access::impl(device)));
    RABBET_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    RABBET_CU(cuMemAlloc, &memory, count * sizeof(int));
  }

  void TearDown() override {
    if (IsSkipped()) return;
    RABBET_CU(cuStreamDestroy, stream);
    RABBET_CU(cuMemFree, memory);
  }

  void* address() const { return std::bit_cast<void*>(memory); }

  /// The caller's own work, which is still pending when Rabbet is called.
  void fill_late(int value) const {
    RABBET_CU(
        cuLaunchHostFunc, stream, [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }, nullptr);
    RABBET_CU(cuMemsetD32Async, memory, value, count, stream);
  }

  std::vector<int> read_back() const {
    std::vector<int> values(count);
    RABBET_CU(cuMemcpyDtoHAsync, values.data(), memory, count * sizeof(int), stream);
    RABBET_CU(cuStreamSynchronize, stream);
    return values;
  }

  CUstream stream = nullptr;
  CUdeviceptr memory = 0;
};

TEST_F(CudaInterop, TheCApiWorksOnTheCallersStreamAndMemory) {
  const auto model = c::model_on(device);
  const auto own = c::make<RabbetStream>(rabbet_stream_wrap, stream, "cuda:0");
  const std::int64_t shape[] = {2, 2};
  const auto x = c::make<RabbetTensor>(rabbet_tensor_wrap, address(), RABBET_F32, 2, shape, nullptr, "cuda:0");
  for (const float value : {3.0F, 5.0F}) {  // the second call has its plan, and so does not wait
    fill_late(std::bit_cast<int>(value));
    DLManagedTensorVersioned* lent = nullptr;
    ASSERT_EQ(c::message_of(rabbet_tensor_to_dlpack(c::run(model, x, own.get()).get(), own.get(), &lent)), "");
    const auto y = c::make<RabbetTensor>(rabbet_tensor_from_dlpack, lent, own.get());
    ASSERT_EQ(c::message_of(rabbet_tensor_copy(x.get(), y.get(), own.get())), "");
    EXPECT_EQ(read_back()[3], std::bit_cast<int>(2 * value));
    EXPECT_THAT(c::read(y, 4, own.get()), testing::ElementsAre(value, 2 * value, value, 2 * value));
  }
  EXPECT_EQ(c::message_of(rabbet_stream_synchronize(own.get())), "");
  EXPECT_THAT(error_of([&] { c::run(c::model_on(Device::cpu()), x, own.get()); }), HasSubstr("the stream on cuda:0"));
}

TEST_F(CudaInterop, NoContextIsLeftCurrent) {
  std::thread([&] {
    EXPECT_EQ(sum(ones({100}, DType::i32, device)).item<int>(), 100);
    CUcontext current = nullptr;
    RABBET_CU(cuCtxGetCurrent, &current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

TEST_F(CudaInterop, ACallJoinsTheGraphThatIsBeingCaptured) {
  const Tensor x = wrap(address(), {64, 64}, DType::f32, device);
  const auto sums = [](const Tensor& in) { return cumsum(cumsum(cumsum(cumsum(in, 0), 1), 0), 1); };
  std::optional<Function> function =
      compile([&, offset = full({64}, 2.0)](const Tensor& in) { return sums(in + offset); }, {.tune = Tune::off});
  // The third shape has a bucket's plan.
  std::vector<Tensor> arguments{slice(x, 0, 0, 20), slice(x, 0, 0, 30), slice(x, 0, 0, 41)};
  for (const Tensor& argument : arguments) (*function)(argument);
  device.synchronize();

  RABBET_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  const Stream theirs = Stream::wrap(stream, device);
  std::vector<Tensor> results;
  {
    const StreamScope scope(theirs);
    for (const Tensor& argument : arguments) results.push_back((*function)(argument));
    (*function)(arguments[0]);  // whose result is dropped
  }
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  RABBET_CU(cuStreamEndCapture, stream, &graph);
  RABBET_CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  RABBET_CU(cuGraphDestroy, graph);

  // Only the graph holds the plans and their memory now.
  function.reset();
  device.trim_memory();
  const StreamScope scope(theirs);
  const Tensor bystander = full({1 << 16}, 7, DType::i32, device);
  for (const float value : {-1.0F, -3.0F}) {
    x.fill(value);
    RABBET_CU(cuGraphLaunch, executable, stream);
    for (const Tensor& result : results)
      EXPECT_EQ(result.to_vector<float>(), sums(full(result.shape(), value + 2)).to_vector<float>());
  }
  EXPECT_THAT(bystander.to_vector<int>(), Each(7));

  const size_t held = device.memory().in_use;
  RABBET_CU(cuGraphExecDestroy, executable);
  for (int i = 0; i < 500 && device.memory().in_use >= held; ++i) {  // the driver tells of it on another thread
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    device.trim_memory();
  }
  EXPECT_LT(device.memory().in_use, held);
}

TEST_F(CudaInterop, ALargerResultFitsAStreamThatIsBeingCapturedAgain) {
  const Function spread =
      compile([](const Tensor& in) { return broadcast_to(in, {2, 5 * count}) + 1; }, {.tune = Tune::off});
  const Tensor x = ones({2, 1}, DType::f32, device);
  spread.warm_up({x});
  const StreamScope scope(Stream::wrap(stream, device));
  empty({5 * count}, DType::f32, device);  // which leaves the stream a region that the larger one outgrows
  CUgraph graph = nullptr;
  RABBET_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_NO_THROW(spread(x));
  RABBET_CU(cuStreamEndCapture, stream, &graph);
  RABBET_CU(cuGraphDestroy, graph);
}

TEST_F(CudaInterop, OtherWorkOnAStreamThatIsBeingCapturedIsRefusedAndSpoilsNothing) {
  const Stream theirs = Stream::wrap(stream, device);
  const Function twice = compile([](const Tensor& x) { return x * 2; });
  const Tensor x = ones({count}, DType::i32, device);
  Tensor used = ones({count}, DType::i32, device);
  const StreamScope scope(theirs);
  twice(used);
  device.synchronize();
  const size_t in_use = device.memory().in_use;

  RABBET_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_THAT(error_of([&] { x * 2; }), HasSubstr("being captured"));
  EXPECT_THAT(error_of([&] { twice(slice(x, 0, 0, 5)); }), HasSubstr("being captured"));
  EXPECT_THAT(error_of([&] { x.to_vector<int>(); }), HasSubstr("being captured"));
  EXPECT_THAT(error_of([&] { ones({4}).to(device); }), HasSubstr("being captured"));
  used = {};
  CUgraph graph = nullptr;
  RABBET_CU(cuStreamEndCapture, stream, &graph);
  RABBET_CU(cuGraphDestroy, graph);

  EXPECT_THAT(twice(x).to_vector<int>(), Each(2));
  device.trim_memory();
  EXPECT_LE(device.memory().in_use, in_use - count * sizeof(int));
}

TEST_F(CudaInterop, PinnedMemoryOutlivesTheCallersContext) {
  using Create = CUresult (*)(CUcontext*, unsigned, CUdevice);  // later versions take other arguments
  CUcontext own = nullptr;
  check(reinterpret_cast<Create>(driver().symbol("cuCtxCreate_v2"))(&own, 0, device.index()), "cuCtxCreate");
  const Tensor pinned = empty_pinned({count}, DType::i32);
  RABBET_CU(cuCtxDestroy, own);
  RABBET_CU(cuCtxSetCurrent, detail::cuda::context_of(detail::Access::impl(device)));
  pinned.copy_from(full({count}, 7, DType::i32, device));
  EXPECT_THAT(pinned.to_vector<int>(), Each(7));
}

TEST_F(CudaInterop, WorksInPlaceInTheCallersStreamOrder) {
  const Stream theirs = Stream::wrap(stream, device);
  const StreamScope scope(theirs);
  EXPECT_EQ(theirs.native(), stream);
  const Tensor x = wrap(address(), {count}, DType::i32, device);
  EXPECT_EQ(x.data(), address());
  for (const int start : {1, 20}) {  // the second time nothing is compiled, so only the stream orders the work
    fill_late(start);
    x *= 3;
    EXPECT_THAT(read_back(), Each(3 * start));
  }
}

TEST_F(CudaInterop, EventsOrderTheCallersWork) {
  const Stream theirs = Stream::wrap(stream, device);
  const Tensor x = wrap(address(), {count}, DType::i32, device);
  for (const int value : {1, 2}) {
    fill_late(value);
    const Event filled = theirs.record();
    EXPECT_FALSE(filled.done());
    Stream::current(device).wait(filled);
    EXPECT_EQ(sum(x).item<std::int64_t>(), value * count);
  }
}

TEST_F(CudaInterop, AResultOutlivesTheCallersStream) {
  CUstream brief = nullptr;
  RABBET_CU(cuStreamCreate, &brief, CU_STREAM_NON_BLOCKING);
  Tensor result;
  {
    const StreamScope scope(Stream::wrap(brief, device));
    result = full({count}, 7, DType::i32, device);
  }
  RABBET_CU(cuStreamDestroy, brief);
  EXPECT_EQ(sum(result).item<std::int64_t>(), 7 * count);
}

TEST_F(CudaInterop, TheOwnerIsKeptWhileWorkIsPending) {
  const StreamScope scope(Stream::wrap(stream, device));
  -zeros({count}, DType::i32, device);
  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> watch = owner;
  fill_late(4);
  const Tensor negated = -wrap(address(), {count}, DType::i32, device, {.owner = std::move(owner)});
  EXPECT_FALSE(watch.expired());
  device.synchronize();
  EXPECT_TRUE(watch.expired());
  EXPECT_THAT(negated.to_vector<int>(), Each(-4));
}

TEST_F(CudaInterop, ABadIndexStaysWithItsResultWhenItsThreadEnds) {
  const Tensor x = arange(0, 4, 1, DType::i64, device);
  Tensor bad;
  std::thread([&] { bad = take(x, x + 1); }).join();
  std::thread([&] { EXPECT_EQ(error_of([&] { sum(x).item<int>(); }), "no error"); }).join();
  EXPECT_THAT(error_of([&] { bad.to_vector<int>(); }), HasSubstr("out of range"));
}

TEST_F(CudaInterop, HostMemoryIsNotTakenForDeviceMemory) {
  std::vector<float> values(16);
  EXPECT_THAT(error_of([&] { wrap(values.data(), {16}, DType::f32, device); }), HasSubstr("not in memory of cuda:0"));
}

TEST_F(CudaInterop, TransfersLargerThanTheStagingPoolArriveWhole) {
  std::vector<int> values((200 << 20) / sizeof(int) + 3);
  std::iota(values.begin(), values.end(), 0);
  const Tensor x = from_host(values, {std::ssize(values)}, device);
  EXPECT_TRUE(all(x == arange(0, values.size(), 1, DType::i32, device)).item<bool>());
  EXPECT_EQ(std::memcmp(x.to_vector<int>().data(), values.data(), values.size() * sizeof(int)), 0);
}

}  // namespace
}  // namespace rabbet::test
