// Tensors and their memory: transfers, wrapping, printing, limits, streams and events.
#include <cmath>
#include <limits>
#include <numeric>
#include <thread>

#include "support/support.h"

namespace rabbet::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

std::vector<std::byte> bytes_of(const Tensor& x) {
  std::vector<std::byte> bytes(x.size() * size_of(x.dtype()));
  x.to_bytes(bytes);
  return bytes;
}

/// 0, 1, 2, ... as f32 on the CPU.
Tensor counting(const Shape& shape) {
  const Tensor x = empty(shape);
  auto* values = static_cast<float*>(x.mutable_data());
  std::iota(values, values + x.size(), 0.F);
  return x;
}

class TensorTest : public DeviceTest {
 protected:
  /// Keeps a GPU's current stream busy for a few milliseconds, so that what follows is still queued afterwards.
  void stall() const {
    if (device == Device::cpu()) return;
    const Tensor large = empty({1 << 26}, DType::f32, device);
    for (int i = 0; i < 100; ++i) large.fill(i);
  }
};
RABBET_ON_EVERY_DEVICE(TensorTest);

TEST_P(TensorTest, EveryDTypeAndSizeMakesTheRoundTrip) {
  for (int code = 0; code <= static_cast<int>(DType::f64); ++code) {
    const auto dtype = static_cast<DType>(code);
    for (const Shape& shape : {Shape{}, Shape{0}, Shape{3, 0, 2}, Shape{5, 7}}) {
      SCOPED_TRACE(to_string(TensorSpec{shape, dtype}));
      std::vector<std::byte> bytes(empty(shape).size() * size_of(dtype));
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = std::byte((i * 37 + 1) % (code == 0 ? 2 : 100));
      const Tensor x = from_bytes(bytes, shape, dtype, device);
      EXPECT_EQ(x.spec(), (TensorSpec{shape, dtype}));
      EXPECT_EQ(bytes_of(x), bytes);
      EXPECT_EQ(bytes_of(x.to(Device::cpu()).to(device)), bytes);
      EXPECT_EQ(bytes_of(clone(x)), bytes);
    }
  }
}

TEST_P(TensorTest, ALargeUploadMayBeOverwrittenAtOnce) {
  std::vector<std::int32_t> values(9'000'001);  // more than one staging buffer, and not a whole number of them
  std::iota(values.begin(), values.end(), 0);
  const std::vector<std::int32_t> original = values;
  stall();
  const Tensor x = from_host(values, {std::ssize(values)}, device);
  values.assign(values.size(), -1);
  EXPECT_TRUE(x.to_vector<std::int32_t>() == original);
}

TEST_P(TensorTest, StridedTensorsMoveInBothDirections) {
  using View = Tensor (*)(const Tensor&);
  const std::vector<std::pair<View, std::vector<float>>> views{
      {[](const Tensor& x) { return transpose(x); }, {0, 3, 1, 4, 2, 5}},
      {[](const Tensor& x) { return flip(x, 1); }, {2, 1, 0, 5, 4, 3}},
      {[](const Tensor& x) { return select(x, 1, 1); }, {1, 4}},
      {[](const Tensor& x) { return select(x, 0, 1); }, {3, 4, 5}},
      {[](const Tensor& x) { return broadcast_to(select(x, 1, 2), {2, 2}); }, {2, 5, 2, 5}}};
  const Tensor x = counting({2, 3});
  for (const auto& [view, want] : views) {
    EXPECT_EQ(view(x).to(device).to_vector<float>(), want);
    EXPECT_EQ(view(x.to(device)).to_vector<float>(), want);
    EXPECT_EQ(view(x.to(device)).to(Device::cpu()).to_vector<float>(), want);
  }
}

TEST_P(TensorTest, CopyFromConvertsIntoViewsInBothDirections) {
  for (const auto& [from, to] : {std::pair(Device::cpu(), device), {device, Device::cpu()}}) {
    const Tensor target = from_host({9, 9, 9, 9, 9, 9}, {2, 3}, to);
    select(target, 1, 2).copy_from(from_host({1.75F, -2.5F}, {2}, from));
    EXPECT_THAT(target.to_vector<int>(), ElementsAre(9, 9, 1, 9, 9, -2));
    transpose(target).copy_from(from_host({0, 1, 2, 3, 4, 5}, {3, 2}, from));
    EXPECT_THAT(target.to_vector<int>(), ElementsAre(0, 2, 4, 1, 3, 5));
  }
  const Tensor x = counting({5}).to(device);
  slice(x, 0, 1, 5).copy_from(slice(x, 0, 0, 4));
  EXPECT_THAT(x.to_vector<float>(), ElementsAre(0, 0, 1, 2, 3));
  x.fill(7);
  slice(x, 0, 1, {}, 2).clear();
  EXPECT_THAT(x.to_vector<float>(), ElementsAre(7, 0, 7, 0, 7));
}

TEST_P(TensorTest, ASizeMismatchIsAnError) {
  const Tensor x = counting({4}).to(device);
  std::vector<std::byte> room(15);
  EXPECT_THAT(error_of([&] { from_host({1, 2, 3}, {4}, device); }), HasSubstr("16 bytes, but 12 bytes were given"));
  EXPECT_THAT(error_of([&] { x.to_bytes(room); }), HasSubstr("takes 16 bytes, but there is room for 15"));
  EXPECT_THAT(error_of([&] { x.copy_from(counting({1})); }), HasSubstr("shape [1], but the target has [4]"));
  EXPECT_THAT(error_of([&] { x.item<float>(); }), HasSubstr("has 4 values, not one"));
  EXPECT_THAT(error_of([&] { empty({2, -1}, DType::f32, device); }), StartsWith("empty: "));
  EXPECT_THAT(error_of([&] { empty({1LL << 40, 1LL << 40}, DType::f32, device); }), StartsWith("empty: "));
  EXPECT_THAT(error_of([&] { broadcast_to(x, {2, 4}).clear(); }), HasSubstr("share memory"));
  EXPECT_THAT(error_of([] { Tensor().shape(); }), HasSubstr("undefined"));
}

TEST_P(TensorTest, TheHostWaitsForQueuedCopiesOfAPinnedTensor) {
  const Tensor pinned = empty_pinned({4});
  const Tensor x = empty({4}, DType::f32, device);
  pinned.copy_from(counting({4}));
  stall();
  x.copy_from(pinned);
  pinned.fill(-1);
  stall();
  pinned.copy_from(x);
  const auto* values = static_cast<const float*>(pinned.data());
  EXPECT_THAT(std::vector(values, values + 4), ElementsAre(0, 1, 2, 3));
}

TEST_P(TensorTest, WrapsTheCallersMemoryAndHoldsItsOwner) {
  auto memory = std::make_shared<Tensor>(counting({6}).to(device));
  const std::weak_ptr<Tensor> watch = memory;
  auto* data = static_cast<float*>(memory->mutable_data());
  Tensor columns = wrap(data, {3, 2}, DType::f32, device, {.strides = {1, 3}, .owner = memory});
  EXPECT_EQ(columns.data(), data);
  select(columns, 0, 1).clear();
  EXPECT_THAT(memory->to_vector<float>(), ElementsAre(0, 0, 2, 3, 0, 5));

  EXPECT_THAT(error_of([&] { wrap(data, {6}, DType::f32, device, {.read_only = true}).clear(); }),
              HasSubstr("read-only"));
  EXPECT_THAT(error_of([&] { wrap(data + 1, {2}, DType::f64, device); }), HasSubstr("not aligned"));
  EXPECT_THAT(error_of([&] { wrap(data, {2, 3}, DType::f32, device, {{1}}); }), HasSubstr("do not match"));
  EXPECT_THAT(error_of([&] { wrap(nullptr, {1}, DType::f32, device); }), HasSubstr("null"));
  EXPECT_THAT(wrap(nullptr, {0}, DType::f32, device).to_vector<float>(), IsEmpty());

  memory.reset();
  EXPECT_FALSE(watch.expired());
  columns = {};
  device.synchronize();
  EXPECT_TRUE(watch.expired());
}

TEST_P(TensorTest, PrintsReadably) {
  const std::string on = " on " + device.name();
  constexpr float infinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(to_string(from_host({1.5F, -infinity, std::nanf(""), 100.F}, {2, 2}, device)),
            "f32[2,2]" + on + ":\n[[ 1.5, -inf],\n [ nan,  100]]");
  EXPECT_EQ(to_string(from_host({true, false}, {2}, device)), "bool[2]" + on + ": [ true, false]");
  EXPECT_EQ(to_string(from_host({UINT64_MAX}, {}, device)), "u64[]" + on + ": 18446744073709551615");
  EXPECT_EQ(to_string(empty({2, 0}, DType::i8, device)), "i8[2,0]" + on + ": []");
  EXPECT_EQ(to_string(counting({2000}).to(device)), "f32[2000]" + on + ": [   0,    1,    2, ..., 1997, 1998, 1999]");
}

TEST_P(TensorTest, AskingForTwiceTheLimitIsAnErrorThatLosesNothing) {
  const Tensor x = counting({3}).to(device);
  device.trim_memory();
  const MemoryStats before = device.memory();
  const auto limit = static_cast<std::int64_t>(before.reserved + (8 << 20));
  device.set_memory_limit(limit);
  EXPECT_THROW(empty({2 * limit}, DType::u8, device), OutOfMemory);
  EXPECT_THAT(error_of([&] { ones({limit}, DType::f32, device); }),
              AllOf(StartsWith("out of memory on " + device.name() + ": asked for"), HasSubstr("a limit of")));
  EXPECT_THAT((x + x).to_vector<float>(), ElementsAre(0, 2, 4));
  device.set_memory_limit(before.limit);

  EXPECT_THROW(empty({1LL << 46}, DType::u8, device), OutOfMemory);  // refused by the driver or the system
  device.reset_peak_memory();
  empty({1 << 20}, DType::u8, device);
  EXPECT_EQ(device.memory().in_use, before.in_use);
  EXPECT_EQ(device.memory().peak, before.in_use + (1 << 20));
}

TEST_P(TensorTest, ABlockIsNotReusedWhileAnotherStreamStillCopiesIt) {
  const Stream other(device);
  Tensor block = ones({1024}, DType::f32, device);
  Tensor copy = clone(block);  // compiles the kernel, which would outlast the stall
  {
    const StreamScope scope(other);
    stall();
    copy = clone(block);
  }
  block = {};
  std::vector<Tensor> litter(8);
  for (Tensor& next : litter) next = full({1024}, 2, DType::f32, device);
  EXPECT_EQ(copy.to_vector<float>(), std::vector<float>(1024, 1));
}

TEST_P(TensorTest, TensorsOrderTheStreamsAndThreadsThatTheyMoveBetween) {
  const Tensor x = zeros({4}, DType::f32, device);
  Tensor doubled = x + x;
  stall();
  x.fill(3);
  std::jthread([&] {
    doubled = x + x;
    stall();
    doubled = doubled + x;
  }).join();
  x.fill(-1);
  EXPECT_THAT(doubled.to_vector<float>(), ElementsAre(9, 9, 9, 9));
}

TEST_P(TensorTest, EventsOrderAndTimeStreams) {
  const Stream own = Stream::current(device);
  const Stream other(device);
  const Event start = own.record();
  stall();
  const Event end = own.record();
  other.wait(end);
  other.synchronize();
  EXPECT_TRUE(end.done());
  EXPECT_GE(end.milliseconds_since(start), device == Device::cpu() ? 0 : 1);
  {
    const StreamScope scope(other);
    EXPECT_EQ(Stream::current(device).native(), other.native());
  }
  EXPECT_EQ(Stream::current(device).native(), own.native());
  EXPECT_EQ(other.device(), device);
}

TEST(DeviceNames, ParseBackAndErrorsNameTheCause) {
  for (const Device device : Device::all()) EXPECT_EQ(Device::parse(device.name()), device);
  EXPECT_EQ(Device::parse("auto"), Device::all().front());
  EXPECT_THAT(error_of([] { Device::parse("cuda:x"); }), StartsWith("unknown device 'cuda:x'"));
  EXPECT_THAT(error_of([] { Device::parse("cuda:99"); }), HasSubstr("cuda:99"));
}

}  // namespace
}  // namespace rabbet::test
