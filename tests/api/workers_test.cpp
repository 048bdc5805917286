// Workers and device groups: on the CPU, several to one GPU, and one to each GPU.
#include <atomic>
#include <cmath>
#include <latch>
#include <numeric>
#include <thread>

#include "core/parallel.h"
#include "support/support.h"

// An exception's owners are counted inside libstdc++, where ThreadSanitizer cannot see it. When a worker happens to be
// the last owner of an error that the test has read, freeing it looks like a race.
extern "C" const char* __tsan_default_suppressions() {  // NOLINT(readability-identifier-naming): the sanitizer's hook
  return "race:std::__exception_ptr::exception_ptr::_M_release\n";
}

namespace rabbet::test {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;

CompileOptions untuned() { return {.tune = Tune::off}; }

/// first, first + 1, ... as i32 on the CPU.
Tensor counting(int first, const Shape& shape) {
  std::vector<int> values(empty(shape).size());
  std::iota(values.begin(), values.end(), first);
  return from_host(values, shape);
}

std::vector<float> wave(size_t count, double (*function)(double), size_t phase = 0) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(function(static_cast<double>(i + phase)));
  return values;
}

template <class T>
std::string error_in(std::future<T> future) {
  return error_of([&] { future.get(); });
}

class GroupTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() != "cpu" && !has_gpu()) GTEST_SKIP() << "no GPU";
    devices.assign(3, GetParam() == "cpu" ? Device::cpu() : Device::cuda());
    if (GetParam() == "every_cuda") {
      devices = Device::all();
      devices.pop_back();
    }
    if (GetParam() == "cuda_and_cpu") devices[1] = Device::cpu();
    group = std::make_unique<DeviceGroup>(devices);
  }

  std::vector<Device> devices;
  std::unique_ptr<DeviceGroup> group;
  /// From x it gives 3 * x + 1, with a constant that each device needs a copy of.
  Function affine = compile([gain = from_host({3, 3}, {2})](const Tensor& x) { return x * gain + 1; }, untuned());
};
INSTANTIATE_TEST_SUITE_P(On, GroupTest, testing::Values("cpu", "cuda", "every_cuda", "cuda_and_cpu"),
                         [](const auto& on) { return on.param; });

void expect_affine_of_counting(const Tensors& results, int first, std::int64_t rows) {
  ASSERT_EQ(results.size(), 1);
  EXPECT_EQ(results[0].device(), Device::cpu());
  EXPECT_EQ(results[0].shape(), (Shape{rows, 2}));
  std::vector<int> want(2 * rows);
  for (int& value : want) value = 3 * first++ + 1;
  EXPECT_TRUE(results[0].to_vector<int>() == want);
}

TEST_P(GroupTest, AWorkerTakesWorkFromAnyThreadInOrderAndCarriesErrors) {
  std::vector<std::vector<int>> seen(4);
  {
    const Worker worker(devices[0]);
    auto failed = worker.submit([](Device on) { return ones({2}, DType::i32, on) + ones({3}, DType::i32, on); });
    auto faulted = worker.submit([](Device on) { take(counting(0, {2}).to(on), counting(7, {1}).to(on)); });
    auto moved = worker.submit([x = std::make_unique<int>(4)](Device on) { return full({2}, *x, DType::i32, on); });
    std::vector<std::jthread> clients(seen.size());
    for (size_t id = 0; id < seen.size(); ++id) {
      clients[id] = std::jthread([&, id] {
        for (int i = 0; i < 50; ++i) worker.submit([&, id, i](Device /*on*/) { seen[id].push_back(i); });
      });
    }
    EXPECT_THAT(moved.get().to_vector<int>(), ElementsAre(4, 4));
    EXPECT_THAT(error_in(std::move(failed)), HasSubstr("add: "));
    EXPECT_THAT(error_in(std::move(faulted)), HasSubstr("index"));
  }
  EXPECT_THAT(seen, testing::Each(counting(0, {50}).to_vector<int>()));
}

TEST_P(GroupTest, EveryWorkerConvolvesItsOwnDataAtOnce) {
  const std::vector<float> filter = wave(256 * 3 * 5 * 5, std::cos);
  const auto input_of = [](size_t worker) { return wave(12 * 3 * 32 * 32, std::sin, 1000 * worker); };
  std::latch together(std::ssize(devices));
  std::vector<std::future<Tensor>> results(devices.size());
  for (size_t i = 0; i < devices.size(); ++i) {
    results[i] = group->worker(i).submit([&, input = input_of(i)](Device on) {
      together.arrive_and_wait();
      return conv(from_host(input, {12, 3, 32, 32}, on), from_host(filter, {256, 3, 5, 5}, on), {.padding = 2});
    });
  }
  for (const auto& result : results) result.wait();

  for (size_t i = 0; i < devices.size(); ++i) {
    const Tensor y = results[i].get();
    ASSERT_EQ(y.shape(), (Shape{12, 256, 32, 32}));
    EXPECT_EQ(y.device(), devices[i]);
    const std::vector<float> x = input_of(i);
    const std::vector<float> got = y.to_vector<float>();
    for (int at = static_cast<int>(got.size()) - 1; at >= 0; at -= 1009) {
      double want = 0;
      for (int tap = 0; tap < 75; ++tap) {
        const int row = at / 32 % 32 + tap / 5 % 5 - 2;
        const int column = at % 32 + tap % 5 - 2;
        if (std::min(row, column) < 0 || std::max(row, column) > 31) continue;
        want += x[((at / (256 * 1024) * 3 + tap / 25) * 32 + row) * 32 + column] * filter[at / 1024 % 256 * 75 + tap];
      }
      ASSERT_NEAR(got[at], want, 2e-4) << "worker " << i << ", element " << at;
    }
  }
}

TEST_P(GroupTest, RunSplitsABatchOfAnySize) {
  for (const std::int64_t rows : {0, 1, 2, 7}) {
    expect_affine_of_counting(group->run(affine, {counting(5, {rows, 2})}), 5, rows);
  }
  expect_affine_of_counting(group->run(affine, {counting(5, {6, 2}).to(devices[0])}), 5, 6);

  const Function both = compile([](const Tensor& a, const Tensor& b) { return Tensors{b, a - b}; }, untuned());
  const Tensors results = group->run(both, {flip(counting(0, {4}), 0), counting(0, {4})});
  EXPECT_THAT(results.at(0).to_vector<int>(), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(results.at(1).to_vector<int>(), ElementsAre(3, 1, -1, -3));
}

TEST_P(GroupTest, AStreamKeepsItsOrderAndItsBound) {
  const auto rows_of = [](int batch) { return batch % 5 == 0 ? 40'000 : 2; };  // so that later ones overtake
  int given = 0;
  int taken = 0;
  const auto next = [&]() -> std::optional<Tensors> {
    EXPECT_LE(given - taken, 3 * group->size());
    if (given == 40) return std::nullopt;
    const Tensor x = counting(given, {rows_of(given), 2});
    if (++given % 2 == 0) return Tensors{x};
    const Tensor pinned = empty_pinned(x.shape(), x.dtype());
    pinned.copy_from(x);
    return Tensors{pinned};
  };
  group->stream(affine, next, [&](const Tensors& results) {
    expect_affine_of_counting(results, taken, rows_of(taken));
    ++taken;
  });
  EXPECT_EQ(taken, 40);
}

TEST_P(GroupTest, AnErrorStaysWithItsBatch) {
  const Function lookup =
      compile([table = counting(100, {30})](const Tensor& at) { return take(table, at); }, untuned());
  std::vector<std::future<Tensors>> futures(30);
  for (int i = 0; i < 30; ++i) {
    futures[i] = group->submit(lookup, {i % 7 == 5 ? zeros({1}) : counting(i % 7 == 3 ? 99 : i, {1})});
  }
  group.reset();
  for (int i = 0; i < 30; ++i) {
    if (i % 7 == 3 || i % 7 == 5) {
      EXPECT_THAT(error_in(std::move(futures[i])), HasSubstr(i % 7 == 3 ? "index" : "f32")) << i;
    } else {
      EXPECT_EQ(futures[i].get().at(0).item<int>(), 100 + i);
    }
  }
}

TEST_P(GroupTest, ManyThreadsShareAGroup) {
  std::vector<std::jthread> clients(4);
  for (int id = 0; id < 4; ++id) {
    clients[id] = std::jthread([&, id] {
      for (int first = 100 * id; first < 100 * id + 10; ++first) {
        auto whole = group->submit(affine, {counting(-first, {2, 2})});
        expect_affine_of_counting(group->run(affine, {counting(first, {6, 2})}), first, 6);
        expect_affine_of_counting(whole.get(), -first, 2);
      }
    });
  }
}

TEST_P(GroupTest, MisuseIsAnErrorThatLeavesItUsable) {
  const Tensor x = counting(0, {6, 2});
  const auto error_from = [&](const Function& function, const Tensors& arguments) {
    return error_of([&] { group->run(function, arguments); });
  };
  EXPECT_THAT(error_from(affine, {}), HasSubstr("no arguments"));
  EXPECT_THAT(error_from(affine, {counting(0, {})}), HasSubstr("no axis to split"));
  EXPECT_THAT(error_from(affine, {x, counting(0, {5})}), HasSubstr("[6,2] and [5] differ along axis 0"));
  // What mixes its rows goes to one worker whole.
  EXPECT_EQ(group->run(compile([](const Tensor& in) { return sum(in); }, untuned()), {x})[0].item<int>(), 66);
  EXPECT_THAT(error_from(compile([](const Tensor& in) { in += 1; }, untuned()), {x}), HasSubstr("read-only"));
  EXPECT_THAT(error_in(group->worker(0).submit([&](Device /*on*/) { group->run(affine, {x}); })),
              HasSubstr("would wait for itself"));
  EXPECT_THAT(error_of([&] { group->worker(devices.size()); }), HasSubstr("there is no worker"));
  if (devices[0] != Device::cpu()) {
    const Function tied = compile([](const Tensor& in) { return in; }, {.device = Device::cpu()});
    EXPECT_THAT(error_from(tied, {x}), HasSubstr("tied to cpu"));
  }
  const auto endless = [&] { return Tensors{counting(0, {1, 3})}; };
  EXPECT_THAT(error_of([&] { group->stream(affine, endless, [](const Tensors&) {}); }), HasSubstr("multiply: "));
  expect_affine_of_counting(group->run(affine, {x}), 0, 6);
}

TEST(CpuGroup, SubmitBlocksWhileEveryWorkerHasThreeBatches) {
  const DeviceGroup group({Device::cpu()});
  const Function same = compile([](const Tensor& x) { return x; });
  std::latch gate(1);
  group.worker(0).submit([&](Device /*on*/) { gate.wait(); });
  std::atomic<int> accepted = 0;
  std::jthread client([&] {
    for (; accepted < 5; ++accepted) group.submit(same, {counting(0, {2})});
  });
  while (accepted < 3) std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_EQ(accepted, 3);
  gate.count_down();
  client.join();
  EXPECT_THAT(error_of([] { DeviceGroup({}); }), HasSubstr("no devices"));
}

TEST(CpuGroup, WorkersShareTheCoresAndGetPlansForTheirShare) {
  const auto share_of = [](Device /*on*/) { return detail::thread_count(); };
  const auto shares = Worker(Device::cpu(), 8)
                          .submit([&](Device cpu) {
                            const DeviceGroup group({cpu, cpu, cpu});
                            std::vector<int> counts(3);
                            for (size_t i = 0; i < 3; ++i) counts[i] = group.worker(i).submit(share_of).get();
                            return counts;
                          })
                          .get();
  EXPECT_THAT(shares, ElementsAre(2, 3, 3));

  int traces = 0;
  const Function counted = compile([&](const Tensor& x) { return x + ++traces; }, untuned());
  for (const int threads : {1, 2, 1}) Worker(Device::cpu(), threads).submit([&](Device) { counted(counting(0, {2})); });
  EXPECT_EQ(traces, 2);
}

using CudaWorkers = CudaTest;

TEST_F(CudaWorkers, ConvBiasReluRunsPinnedToACudnnEngineAsOneStep) {
  const std::vector<float> pixels = wave(8 * 64 * 64 * 4, std::sin);
  const std::vector<float> filter = wave(16 * 4, std::cos);
  const std::vector<float> shift = wave(16, std::tan);
  const Tensor x = permute(from_host(pixels, {8, 64, 64, 4}, device), {0, 3, 1, 2});
  const Tensor w = from_host(filter, {16, 4, 1, 1}, device);
  const Tensor bias = from_host(shift, {16, 1, 1}, device);
  const Function block = compile([&](const Tensor& in) { return relu(conv(in, w) + bias); }, {.providers = {"cudnn"}});

  // If the split was faster, its first step lists the fused engines, under the id of the whole.
  const Explanation tuned = block.explain(x);
  std::vector<Candidate> engines = tuned.steps.at(0).others;
  engines.insert(engines.begin(), tuned.steps[0].winner);
  const auto engine = std::ranges::find_if(engines, [&](const Candidate& candidate) {
    const bool fused = tuned.steps.size() == 1 || candidate.step != tuned.steps[0].id;
    return fused && candidate.provider == "cudnn" && candidate.rejection.empty();
  });
  ASSERT_NE(engine, engines.end()) << tuned;
  block.pin(*engine);
  const Explanation pinned = block.explain(x);
  ASSERT_EQ(pinned.steps.size(), 1) << pinned;
  EXPECT_THAT(pinned.steps[0].operations, ElementsAreArray({"conv", "add", "relu"}));
  EXPECT_EQ(pinned.steps[0].decision, Decision::pinned);
  EXPECT_EQ(pinned.steps[0].winner.name, engine->name);
  EXPECT_EQ(pinned.activation_bytes, 0);

  const DeviceGroup group({device, device});
  std::array futures{group.submit(block, {x}), group.submit(block, {x})};
  for (auto& future : futures) {
    const std::vector<float> got = future.get().at(0).to_vector<float>();
    ASSERT_EQ(got.size(), 8 * 16 * 4096);
    for (size_t at = 0; at < got.size(); ++at) {
      const size_t channel = at / 4096 % 16;
      const size_t pixel = at / (16 * 4096) * 4096 + at % 4096;
      double want = shift[channel];
      for (size_t c = 0; c < 4; ++c) want += pixels[4 * pixel + c] * filter[4 * channel + c];
      ASSERT_NEAR(got[at], std::max(want, 0.0), 1e-5) << at;
    }
  }
}

}  // namespace
}  // namespace rabbet::test
