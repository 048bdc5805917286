// Eight threads call shared functions with changing shapes, while a ninth builds and drops plans.
#include <dlfcn.h>
#include <malloc.h>

#include <atomic>
#include <chrono>
#include <iostream>
#include <random>
#include <set>
#include <thread>

#include "core/text.h"
#include "stress/networks.h"

namespace rabbet::test {
namespace {

using Floats = std::vector<float>;

constexpr int callers = 8;
constexpr size_t samples_per_shape = 3;
constexpr std::int64_t mebibyte = 1 << 20;

struct Recipe {
  Network (*network)();
  Tensor (*input)(std::int64_t size, std::uint64_t seed);
  std::vector<std::int64_t> sizes;
  CompileOptions options;
};

struct Sample {
  Tensor input;  ///< On the CPU.
  Floats want;   ///< From one thread alone. Every other call must give the same bits.
};

/// One shape of one function.
struct Case {
  const Recipe* recipe;
  Function function;
  std::vector<Sample> samples;
};

/// Bytes in use.
struct Usage {
  std::int64_t host;
  std::int64_t arena;
  std::int64_t arena_reserved;
  std::int64_t driver;
};

Usage usage_of(Device device) {
  size_t free = 0;
  size_t total = 0;
  if (device.kind() == DeviceKind::cuda) {
    device.synchronize();
    const auto call = [](const char* name, auto... arguments) {
      void* function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
      EXPECT_EQ(reinterpret_cast<int (*)(decltype(arguments)...)>(function)(arguments...), 0) << name;
    };
    void* context = nullptr;  // Rabbet leaves none current
    call("cuDevicePrimaryCtxRetain", &context, device.index());
    call("cuCtxSetCurrent", context);
    call("cuMemGetInfo_v2", &free, &total);
  }
  const MemoryStats arena = device.memory();
  const struct mallinfo2 heap = mallinfo2();
  return {static_cast<std::int64_t>(heap.uordblks + heap.hblkhd), static_cast<std::int64_t>(arena.in_use),
          static_cast<std::int64_t>(arena.reserved), static_cast<std::int64_t>(total - free)};
}

/// As it is, and then without what is only kept for speed.
std::pair<Usage, Usage> report_usage(Device device, const char* when) {
  const auto print = [&](const char* state) {
    const Usage usage = usage_of(device);
    std::cout << when << state << ": malloc " << usage.host / 1024 << " KiB, arena " << usage.arena / 1024 << " KiB of "
              << usage.arena_reserved / 1024 << " KiB reserved, driver " << usage.driver / 1024 << " KiB\n";
    return usage;
  };
  const Usage kept = print("");
  device.trim_memory();
  Device::cpu().trim_memory();
  return {kept, print(", trimmed")};
}

class Load {
 public:
  explicit Load(Device device) : device_(device) {
    std::vector<std::string> libraries;
    if (device.kind() == DeviceKind::cuda) libraries = {"cudnn", "cublaslt"};
    recipes_ = {{text_network, token_ids, {16, 24, 40, 64}, {Precision::f16, Tune::off, device}},
                {image_network, images, {1, 2, 3}, {Precision::f16, Tune::off, device}},
                {image_network, images, {1, 2, 3}, {Precision::f32, Tune::off, device, SIZE_MAX, libraries}}};
    for (Recipe& recipe : recipes_) {
      if (!is_full_stress()) recipe.sizes.resize(2);
      add_cases(recipe);
    }
  }

  const std::set<std::string>& providers() const { return providers_; }

  /// Returns when each caller has made its share.
  void run(std::int64_t calls) {
    const std::jthread builder([&](const std::stop_token& stop) {
      do {
        build_and_drop(cases_[plans_++ % cases_.size()]);
      } while (!stop.stop_requested());
    });
    std::vector<std::jthread> threads(callers);
    for (int id = 0; id < callers; ++id) threads[id] = std::jthread([=, this] { call(id, calls / callers); });
  }

  void expect_no_fault() const {
    std::cout << calls_ << " calls, " << refusals_ << " more refused for a bad id, " << plans_ << " plans built, "
              << wrong_ << " wrong results\n";
    EXPECT_EQ(wrong_, 0);
    EXPECT_GT(refusals_, 0);
  }

 private:
  void add_cases(const Recipe& recipe) {
    const Network network = recipe.network();
    const Function function = compile(network, recipe.options);
    for (const std::int64_t size : recipe.sizes) {
      Case& added = cases_.emplace_back(&recipe, function);
      for (size_t seed = 0; seed < samples_per_shape; ++seed) {
        const Tensor input = recipe.input(size, seed);
        const Tensor result = function(input);
        // The oracle runs eagerly, in f32, on the CPU.
        EXPECT_LT(relative_error(result, network(input)), recipe.options.precision == Precision::f32 ? 1e-4 : 1e-2);
        added.samples.push_back({input, result.to_vector<float>()});
      }
      for (const Step& step : function.explain(added.samples[0].input).steps) providers_.insert(step.winner.provider);
    }
  }

  /// Reports the first fault only: thousands would follow it.
  void check(const Function& function, const Tensor& input, const Floats& want) {
    Floats got;
    const std::string error = error_of([&] { got = function(input).to_vector<float>(); });
    if (got != want && wrong_++ == 0)
      ADD_FAILURE() << "a wrong result for " << to_string(input.spec()) << ": " << error;
  }

  void call(int id, std::int64_t calls) {
    std::mt19937 random(id);
    for (std::int64_t done = 0, round = 0; done < calls; ++round) {
      const Case& chosen = cases_[random() % cases_.size()];
      // A loop over one tensor repeats its addresses, and so forms a habit.
      const Tensor reused = clone(chosen.samples[0].input).to(device_);
      const bool loops = round % 32 == id;
      for (int repeat = 0; repeat < (loops ? 40 : 1) && done < calls; ++repeat, ++done, ++calls_) {
        const Sample& sample = chosen.samples[random() % samples_per_shape];
        if (loops) reused.copy_from(sample.input);
        check(chosen.function, loops ? reused : sample.input, sample.want);
        if (id == 0 && done % 8 == 0) pass_a_bad_id();
      }
    }
  }

  void pass_a_bad_id() {
    const Case& text = cases_[0];
    const Tensor ids = text.samples[0].input + vocabulary - 1;
    const std::string error = error_of([&] { text.function(ids).to_vector<float>(); });
    if (error.find("out of range") != std::string::npos) {
      ++refusals_;
    } else if (wrong_++ == 0) {
      ADD_FAILURE() << "a bad id gave: " << error;
    }
  }

  void build_and_drop(const Case& like) {
    const Function function = compile(like.recipe->network(), like.recipe->options);
    for (const Sample& sample : like.samples) check(function, sample.input, sample.want);
  }

  Device device_;
  std::vector<Recipe> recipes_;
  std::vector<Case> cases_;
  std::set<std::string> providers_;
  std::atomic<std::int64_t> calls_ = 0;
  std::atomic<std::int64_t> refusals_ = 0;
  std::atomic<std::int64_t> plans_ = 0;
  std::atomic<std::int64_t> wrong_ = 0;
};

TEST_P(Stress, EveryResultIsRightAndMemoryStaysFlat) {
  Load load(device);
  std::cout << "providers: " << detail::join(load.providers(), ", ") << '\n';
  const bool on_gpu = device.kind() == DeviceKind::cuda;
  for (const BackendStatus& backend : on_gpu ? backends() : std::vector<BackendStatus>{}) {
    const bool is_needed = backend.name == "cudnn" || backend.name == "cublaslt" ||
                           (backend.name == "hopper" && device.properties().compute_capability == 90);
    if (is_needed && backend.available) {
      EXPECT_THAT(load.providers(), testing::Contains(backend.name));
    }
  }

  const std::int64_t calls = is_full_stress() ? 200'000 : 400;
  load.run(calls / 4);
  const auto [warm, warm_trimmed] = report_usage(device, "after the warm-up");
  const auto start = std::chrono::steady_clock::now();
  load.run(calls);
  std::cout << calls << " calls took "
            << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() << " s\n";
  const auto [end, end_trimmed] = report_usage(device, "at the end");
  load.expect_no_fault();

  EXPECT_EQ(end_trimmed.arena, warm_trimmed.arena);
  // In a full run, the smallest block that malloc gives would add 6 MiB if each call lost one.
  EXPECT_LE(end_trimmed.host, warm_trimmed.host + (on_gpu ? 4 : 1) * mebibyte);
  // Library handles and recorded graphs come as the threads happen to need them, up to a bound.
  EXPECT_LE(end_trimmed.driver, warm_trimmed.driver + 64 * mebibyte);
  EXPECT_LE(end.host, warm.host + 64 * mebibyte);
  EXPECT_LE(end.arena_reserved, warm.arena_reserved + warm.arena_reserved / 4 + 64 * mebibyte);
}

}  // namespace
}  // namespace rabbet::test
