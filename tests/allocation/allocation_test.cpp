// Fails each allocation of a job in turn. The job must throw or be right, work when it is tried again, and leak
// nothing. The libraries are off: oneDNN and NVIDIA's make no promise to survive a failed operator new.
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>

#include "allocation/failing_new.h"
#include "api/tensor_impl.h"
#include "core/fake_device.h"
#include "core/parallel.h"
#include "plan/choices.h"
#include "rabbet/c_api.h"
#include "support/protobuf.h"
#include "support/support.h"

namespace rabbet::test {
namespace {

namespace fs = std::filesystem;
using Floats = std::vector<float>;

/// Returns whether its result is right. It keeps what it has built for its next try.
using Job = std::function<bool()>;

std::string node(const std::string& type, const std::string& inputs, const std::string& output) {
  std::string bytes = field(2, output) + field(4, type);
  for (const char input : inputs) bytes += field(1, std::string{input});
  return field(1, bytes);
}

/// From f32 x to y, whose type is one of ONNX's codes.
std::string model_of(const std::string& graph, int result_type) {
  const auto port = [](const std::string& name, int type) {
    return field(1, name) + field(2, field(1, field(1, type)));
  };
  return field(8, field(2, 17)) + field(7, graph + field(11, port("x", 1)) + field(12, port("y", result_type)));
}

/// y = Relu(MatMul(x, w * w) + b), for x of [batch,2].
std::string dense_layer() {
  const auto weight = [](const std::string& name, int rows, const Floats& values) {
    const std::string data(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
    return field(5, field(1, rows) + field(1, 2) + field(2, 1) + field(8, name) + field(9, data));
  };
  return model_of(node("Mul", "ww", "s") + node("MatMul", "xs", "p") + node("Add", "pb", "q") + node("Relu", "q", "y") +
                      weight("w", 2, {1, 2, 3, 4}) + weight("b", 1, {-20, 1}),
                  1);
}

class Allocation : public testing::Test {
 protected:
  void SetUp() override {
    fs::create_directories(cache);
    std::ofstream(model_path, std::ios::binary) << dense_layer();
  }

  /// Loads, plans and runs the model.
  Job model_job(Device device, Tune tune, const Floats& want = {0, 37, 19, 77}) const {
    return [=, this, model = std::optional<Model>(), function = std::optional<Function>()]() mutable {
      if (!model) model = load_onnx(model_path);
      if (!function) function = compile(*model, {.tune = tune, .device = device, .libraries = false});
      return (*function)(from_host(Floats{1, 2, 3, 4}, {2, 2})).to_vector<float>() == want;
    };
  }

  void forget_tuning() const {
    detail::forget_rankings();
    fs::remove_all(cache / "tuning");
  }

  const fs::path cache = std::getenv("RABBET_CACHE_DIR");
  const std::string model_path = cache / "model.onnx";
};

/// One try under a shortage, which may throw, and one after `relieve` has ended it, which may not.
bool survives(const Job& job, const std::function<void()>& relieve) {
  bool right = true;
  try {
    right = job();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): this is one way to pass
  } catch (const OutOfMemory&) {     // NOLINT(bugprone-empty-catch)
  }
  relieve();
  return right && job();
}

/// What is held with no job alive. Only Rabbet's allocations can be counted exactly, so a GPU's host side is left out.
std::pair<std::int64_t, size_t> holdings(Device device) {
  device.synchronize();
  device.trim_memory();
  return {device.kind() == DeviceKind::cpu ? live_allocations() : 0, device.memory().in_use};
}

void fail_each_host_allocation(const std::function<Job()>& new_job, Device device = {}) {
  const Tensor anchor = empty({1}, DType::u8, device);               // keeps its region, which is slow to get again
  for (int round = 0; round < 3; ++round) ASSERT_TRUE(new_job()());  // fills what is kept for the life of the process
  const auto before = holdings(device);
  std::int64_t n = 0;
  for (bool failed = true; failed; ++n) {
    {
      const Job job = new_job();
      const std::function<void()> relieve = [&] { failed = stop_failing(); };
      fail_allocation(n, device.kind() == DeviceKind::cpu ? Callers::all : Callers::this_program);
      ASSERT_TRUE(survives(job, relieve)) << "allocation " << n;
    }
    ASSERT_EQ(holdings(device), before) << "allocation " << n;
  }
  EXPECT_GT(n, 10);
  std::cout << n - 1 << " host allocations were failed\n";
}

// First, so that the children have yet to make the devices, the pools and the tables that last for the process.
TEST_F(Allocation, TheFirstOperationOfAProcess) {
  const Job job = [] { return (from_host(Floats{1, 2}, {2}) + 1).to_vector<float>() == Floats{2, 3}; };
  constexpr int never_failed = 2;
  for (std::int64_t n = 0;; ++n) {
    if (fork() == 0) {
      bool failed = false;
      const std::function<void()> relieve = [&] { failed = stop_failing(); };
      fail_allocation(n, Callers::all);
      _exit(!survives(job, relieve) ? 1 : failed ? 0 : never_failed);
    }
    int status = 0;
    wait(&status);
    if (n > 0 && WIFEXITED(status) && WEXITSTATUS(status) == never_failed) break;
    ASSERT_EQ(status, 0) << "allocation " << n;
  }
}

TEST_F(Allocation, LoadPlanAndRun) {
  fail_each_host_allocation([&] { return model_job({}, Tune::off); });
}

TEST_F(Allocation, TheCApiTurnsEachFailureIntoAStatus) {
  const auto job = [&]() noexcept {
    RabbetOptions* options = nullptr;
    RabbetModel* model = nullptr;
    RabbetTensor* x = nullptr;
    RabbetTensor* y = nullptr;
    std::array<float, 2> values{1, 2};
    const std::int64_t shape[] = {1, 2};
    RabbetStatus* status = rabbet_options_create(&options);
    for (const auto& [name, value] : {std::pair("device", "cpu"), {"tune", "off"}, {"libraries", "false"}}) {
      if (status == nullptr) status = rabbet_options_set(options, name, value);
    }
    if (status == nullptr) status = rabbet_model_load(model_path.c_str(), options, &model);
    if (status == nullptr) status = rabbet_tensor_create(values.data(), RABBET_F32, 2, shape, &x);
    if (status == nullptr) status = rabbet_model_run(model, &x, 1, nullptr, &y, 1);
    if (status == nullptr) status = rabbet_tensor_read(y, nullptr, values.data(), sizeof values);
    const RabbetCode code = rabbet_status_code(status);
    rabbet_status_free(status);
    rabbet_tensor_free(y);
    rabbet_tensor_free(x);
    rabbet_model_free(model);
    rabbet_options_free(options);
    return std::pair(code, values);
  };
  fail_each_host_allocation([&] {
    return [&] {
      const auto [code, values] = job();
      if (code == RABBET_OUT_OF_MEMORY) throw std::bad_alloc();
      return code == RABBET_OK && values == std::array<float, 2>{0, 37};
    };
  });
}

TEST_F(Allocation, AModelThatRunsInSegments) {
  std::ofstream(model_path, std::ios::binary)
      << model_of(node("Relu", "x", "r") + node("NonZero", "r", "i") + node("Add", "ii", "y"), 7);
  fail_each_host_allocation([&] { return model_job({}, Tune::off, {0, 0, 2, 2, 0, 2, 0, 2}); });
}

TEST_F(Allocation, TuningAndReadingItsCache) {
  const Tensor x = from_host(Floats{1, -2}, {2});
  const auto new_job = [&] {
    detail::forget_rankings();
    return [&, function = compile([](const Tensor& a) { return relu(a); }, {.tune = Tune::full, .libraries = false})] {
      return function(x).to_vector<float>() == Floats{1, 0};
    };
  };
  fail_each_host_allocation([&] {
    forget_tuning();
    return new_job();
  });
  EXPECT_EQ(std::distance(fs::directory_iterator(cache / "tuning"), {}), 1) << "a draft was left behind";
  fail_each_host_allocation(new_job);
}

TEST_F(Allocation, KernelsOnSeveralThreads) {
  const int threads = detail::thread_count();
  detail::set_thread_count(2);
  const Tensor x = ones({2, 16, 66, 66});
  const Tensor weight = ones({16, 16, 3, 3});
  const Function function = compile([&](const Tensor& a) { return sum(cumsum(argsort(relu(conv(a, weight))))); },
                                    {.tune = Tune::off, .libraries = false});
  // Equal values keep their order, so a row sums the running sums of 0 to 63.
  constexpr std::int64_t want = 2 * 16 * 64 * (63 * 64 * 65 / 6);
  fail_each_host_allocation([&] { return [&] { return function(x).item<std::int64_t>() == want; }; });
  detail::set_thread_count(threads);
}

TEST_F(Allocation, WorkerThreads) {
  const Function function = compile([](const Tensor& a) { return a + a; }, {.tune = Tune::off});
  const Tensor x = from_host(Floats{1, 2}, {2});
  fail_each_host_allocation([&] {
    return [&, group = std::shared_ptr<DeviceGroup>()]() mutable {
      if (!group) group = std::make_shared<DeviceGroup>(std::vector<Device>(2));
      // Enough batches to use up the room of a worker that has lost count.
      for (int round = 0; round < 4; ++round) {
        if (group->run(function, {x})[0].to_vector<float>() != Floats{2, 4}) return false;
      }
      return true;
    };
  });
}

/// It never has a whole region to give, so the arena comes to it for each chunk.
class ScarceDevice final : public detail::DeviceImpl {
 public:
  ScarceDevice() : DeviceImpl(DeviceKind::cpu, 1, {.model = "scarce", .processors = 1}, std::make_unique<Source>()) {}

  std::shared_ptr<detail::StreamImpl> lease_stream() override { return {std::shared_ptr<void>(), &own_}; }
  std::shared_ptr<detail::StreamImpl> wrap_stream(void* /*native*/) override { return lease_stream(); }

  static inline std::int64_t grants_left = INT64_MAX;
  static inline std::int64_t refusals = 0;

 private:
  struct Source final : detail::MemorySource {
    std::byte* acquire(size_t bytes) override {
      if (bytes >= 2 << 20) return nullptr;
      if (grants_left-- > 0) return static_cast<std::byte*>(std::aligned_alloc(detail::Arena::alignment, bytes));
      ++refusals;
      return nullptr;
    }
    void release(std::byte* region) noexcept override { std::free(region); }
  };

  Clock finished_;
  FakeStream own_{*this, 0, finished_};
};

TEST_F(Allocation, DeviceMemory) {
  static auto* const scarce = new ScarceDevice;
  const Device device = detail::Access::device(*scarce);
  for (const Tune tune : {Tune::off, Tune::full}) {
    std::int64_t n = 0;
    do {
      forget_tuning();
      ScarceDevice::grants_left = n++;
      ScarceDevice::refusals = 0;
      ASSERT_TRUE(survives(model_job(device, tune), [] { ScarceDevice::grants_left = INT64_MAX; })) << n;
      device.trim_memory();
      ASSERT_EQ(device.memory().reserved, 0) << n;
    } while (ScarceDevice::refusals > 0);
    EXPECT_GT(n, 3);
    std::cout << n - 1 << " device allocations were failed\n";
  }
}

TEST_F(Allocation, FreeingWhatAnotherStreamStillUses) {
  FakeDevice& fake = FakeDevice::instance();
  FakeStream& other = fake.streams[1];
  bool released_early = false;
  fail_each_host_allocation(
      [&] {
        return [&] {
          const size_t in_use = fake.arena().stats().in_use;
          std::vector<detail::BufferPtr> buffers(8);
          for (detail::BufferPtr& buffer : buffers) (buffer = fake.allocate(256))->read_on(other);
          const Clock used = other.work();
          // Every other one first, so that they have no free neighbour to merge with.
          for (const size_t i : {0, 2, 4, 6, 1, 3, 5, 7}) buffers[i] = nullptr;
          if (fake.arena().stats().in_use == in_use && !fake.finished.covers(used)) return false;

          const auto check = [&, end = other.work()](bool* early) { *early = !fake.finished.covers(end); };
          detail::Buffer(fake, nullptr, std::shared_ptr<bool>(&released_early, check), false).read_on(other);
          other.synchronize();
          fake.release_finished_owners();
          return !released_early;
        };
      },
      detail::Access::device(fake));
}

class CudaAllocation : public Allocation {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "no GPU";
    Allocation::SetUp();
  }
  Device device = Device::best();
};

// With a limit below the size of a region, each allocation that raises the peak is the first to fail at some limit.
TEST_F(CudaAllocation, DeviceMemory) {
  for (const Tune tune : {Tune::off, Tune::full}) {
    forget_tuning();
    device.reset_peak_memory();
    ASSERT_TRUE(model_job(device, tune)());
    const MemoryStats unlimited = device.memory();
    for (size_t limit = 0; limit <= unlimited.peak; limit += detail::Arena::alignment) {
      forget_tuning();
      device.trim_memory();
      ASSERT_EQ(device.memory().reserved, 0) << limit;
      device.set_memory_limit(limit);
      ASSERT_TRUE(survives(model_job(device, tune), [&] { device.set_memory_limit(unlimited.limit); })) << limit;
    }
    std::cout << unlimited.peak / detail::Arena::alignment << " limits were too low\n";
  }
}

TEST_F(CudaAllocation, LoadPlanAndRun) {
  fail_each_host_allocation([&] { return model_job(device, Tune::off); }, device);
}

TEST_F(CudaAllocation, RecordingAndReplayingOnAnotherStream) {
  const auto scans = [](const Tensor& a) { return cumsum(cumsum(cumsum(cumsum(cumsum(a))))); };
  const Function function = compile(scans, {.tune = Tune::off});
  fail_each_host_allocation(
      [&] {
        return [&] {
          const Tensor x = from_host(Floats{1, 1}, {2}, device);
          Tensor y;
          {
            const StreamScope scope{Stream(device)};
            y = function(x);
          }
          return y.to_vector<float>() == Floats{1, 6};
        };
      },
      device);
}

}  // namespace
}  // namespace rabbet::test
