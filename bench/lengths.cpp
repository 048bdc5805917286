// What a new sequence length costs a model that takes token ids and a mask. Usage: rabbet_bench_lengths MODEL.onnx
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "rabbet/rabbet.h"

namespace rb = rabbet;

namespace {

void run(const char* path) {
  const rb::Device gpu = rb::Device::cuda();
  const rb::Function model = rb::compile(rb::load_onnx(path), {.precision = rb::Precision::f16});
  const auto arguments = [&](std::int64_t length) {
    const rb::Tensor ones = rb::from_host(std::vector<std::int64_t>(length, 1), {1, length}, gpu);
    return std::vector{ones, ones};
  };
  const auto megabytes = [&] { return static_cast<double>(gpu.memory().in_use) / 1e6; };

  const std::vector<std::int64_t> warm{16, 37, 64, 128, 200};
  for (const std::int64_t length : warm) model.warm_up(arguments(length));
  std::printf("%s, f16: %.0f MB in use after %zu warm-up lengths\n", gpu.properties().model.c_str(), megabytes(),
              warm.size());

  std::vector<double> times;
  for (std::int64_t i = 0; i < 200; ++i) {
    const std::int64_t length = 8 + i * 77 % 200;  // each of 8 to 207 once, out of order
    if (std::ranges::count(warm, length) > 0) continue;
    const std::vector<rb::Tensor> inputs = arguments(length);
    const auto start = std::chrono::steady_clock::now();
    model.run(inputs);
    gpu.synchronize();
    times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    if (times.size() % 65 == 0) std::printf("%.0f MB in use after %zu unseen lengths\n", megabytes(), times.size());
  }
  std::ranges::sort(times);
  std::printf("first call of a length, to its result: median %.1f ms, 95th percentile %.1f ms, worst %.1f ms\n",
              times[times.size() / 2], times[times.size() * 95 / 100], times.back());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw rb::Error("usage: rabbet_bench_lengths MODEL.onnx");
  run(argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
