#include "rates.h"

#include "rabbet/compile.h"
#include "rabbet/creation.h"
#include "rabbet/elementwise.h"
#include "rabbet/linalg.h"
#include "timer.h"

namespace rabbet::cli {
namespace {

constexpr double long_enough_ms = 10;

/// Doubles a size until its call takes long enough, or would pass `most`. A doubling costs up to `growth` times more.
std::int64_t large_size(std::int64_t size, std::int64_t most, double growth,
                        const std::function<Timer(std::int64_t)>& timer_for) {
  while (2 * size <= most) {
    double expected_ms = std::ranges::min(timer_for(size).latencies(0, Timer::fewest_samples));
    if (expected_ms >= long_enough_ms) break;
    while (expected_ms < long_enough_ms && 2 * size <= most) {
      size *= 2;
      expected_ms *= growth;
    }
  }
  return size;
}

double best_seconds(const Timer& timer) {
  timer.call_and_wait();  // builds its plan
  return std::ranges::min(timer.back_to_back(long_enough_ms, 5).times) / 1e3;
}

double copy_rate(Device device) {
  const auto timer_for = [&](std::int64_t floats) {
    const Tensor source = uniform({floats}, 0, DType::f32, device);
    return Timer(device, [source, target = zeros({floats}, DType::f32, device)] { target.copy_from(source); });
  };
  // Far more than any cache holds, and little of the memory.
  const auto most = std::min<std::int64_t>(1 << 27, device.properties().memory_bytes / 32 / sizeof(float));
  const std::int64_t floats = large_size(1 << 16, most, 2, timer_for);
  return 2.0 * sizeof(float) * floats / best_seconds(timer_for(floats));
}

double product_rate(Device device, const Work& like, const CompileOptions& options) {
  const auto timer_for = [&](std::int64_t side, Tune tune) {
    // Random, since a GPU that multiplies zeros draws less power and runs at a higher clock.
    const Tensor matrix = cast(normal({side, side}, 0, DType::f32, device), like.dtype);
    const Function product = compile(
        [matrix](const Tensor& x) { return matmul(x, matrix); },
        {.precision = like.tf32 ? Precision::tf32 : Precision::f32, .tune = tune, .libraries = options.libraries});
    return Timer(device, [product, matrix] { product(matrix); });
  };
  const std::int64_t most = device.properties().memory_bytes >= std::size_t{16} << 30 ? 8192 : 4096;
  const std::int64_t side = large_size(128, most, 8, [&](std::int64_t size) { return timer_for(size, Tune::off); });
  return 2.0 * side * side * side / best_seconds(timer_for(side, std::min(options.tune, Tune::quick)));
}

}  // namespace

Floor Rates::floor_of(const Work& work) const {
  return {work.operations > 0 ? 1e6 * work.operations / operations_per_second.at(precision_of(work)) : 0,
          1e6 * work.bytes / bytes_per_second};
}

std::string precision_of(const Work& work) { return work.tf32 ? "tf32" : to_string(work.dtype); }

Rates measure_rates(Device device, const Explanation& plan, const CompileOptions& options) {
  Rates rates{copy_rate(device)};
  for (const Step& step : plan.steps) {
    const std::string precision = precision_of(step.work);
    if (step.work.operations > 0 && !rates.operations_per_second.contains(precision))
      rates.operations_per_second[precision] = product_rate(device, step.work, options);
  }
  return rates;
}

}  // namespace rabbet::cli
