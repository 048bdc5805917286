// Times single operations on cuda:0, and prints them as JSON for operations.py, which does the same in PyTorch.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <vector>

#include "rabbet/rabbet.h"

namespace rb = rabbet;

namespace {

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;

double median_of(int samples, const std::function<double()>& measure) {
  std::vector<double> values(samples);
  measure();
  std::ranges::generate(values, measure);
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

/// Between events around 20 calls.
double device_time(rb::Device device, const Work& work) {
  return median_of(9, [&] {
    const rb::Stream stream = rb::Stream::current(device);
    work();
    const rb::Event start = stream.record();
    for (int i = 0; i < 20; ++i) work();
    return stream.record().milliseconds_since(start) * 1e3 / 20;
  });
}

/// Few enough calls that the launch queue never fills.
double host_time(rb::Device device, const Work& work) {
  return median_of(51, [&] {
    device.synchronize();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < 200; ++i) work();
    return microseconds_since(start) / 200;
  });
}

double wall_time(rb::Device device, const Work& work) {
  return median_of(5, [&] {
    const Clock::time_point start = Clock::now();
    work();
    device.synchronize();
    return microseconds_since(start);
  });
}

void run() {
  const rb::Device gpu = rb::Device::cuda();
  const rb::Shape large{1 << 27};
  const rb::Tensor a = rb::normal(large, 1, rb::DType::f32, gpu);
  const rb::Tensor b = rb::normal(large, 2, rb::DType::f32, gpu);
  const rb::Tensor c = rb::normal(large, 3, rb::DType::f32, gpu);
  const rb::Tensor m = rb::normal({8192, 8192}, 4, rb::DType::f32, gpu);
  const rb::Tensor small = rb::normal({1024}, 5, rb::DType::f32, gpu);
  const rb::Tensor pageable = a.to(rb::Device::cpu());
  const rb::Tensor pinned = rb::empty_pinned(large);
  pinned.copy_from(a);
  const rb::Function chain = rb::compile(
      [](const rb::Tensor& x, const rb::Tensor& y, const rb::Tensor& z) { return rb::tanh(x * y + z) * x; });

  const char* separator = "{";
  const auto report = [&](const char* name, double microseconds) {
    std::printf("%s\"%s\": %.3f", separator, name, microseconds);
    separator = ", ";
  };
  report("add", device_time(gpu, [&] { a + b; }));
  report("sum", device_time(gpu, [&] { rb::sum(a); }));
  report("has_nan", device_time(gpu, [&] { rb::has_nan(a); }));
  report("chain", device_time(gpu, [&] { chain(a, b, c); }));
  report("softmax", device_time(gpu, [&] { rb::softmax(m); }));
  report("transposed_add", device_time(gpu, [&] { m + rb::transpose(m); }));
  report("pageable_upload", wall_time(gpu, [&] { c.copy_from(pageable); }));
  report("pinned_upload", wall_time(gpu, [&] { c.copy_from(pinned); }));
  report("small_add", host_time(gpu, [&] { small + small; }));
  std::int64_t size = 1024;
  report("new_size_add", median_of(51, [&] {
           const rb::Tensor part = rb::slice(a, 0, 0, ++size);
           const Clock::time_point start = Clock::now();
           part + part;
           return microseconds_since(start);
         }));
  std::puts("}");
}

}  // namespace

int main() try {
  run();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
