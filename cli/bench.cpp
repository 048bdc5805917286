#include <algorithm>

#include "inputs.h"
#include "json.h"
#include "session.h"
#include "terminal.h"
#include "timer.h"

namespace rabbet::cli {
namespace {

constexpr double bench_warm_up_ms = 300;
constexpr std::int64_t most_bench_batches = 31;
constexpr double latency_budget_ms = 200;

Measurement measure(const Request& request) {
  const Stopwatch loading;
  const Model model = load_model(request);
  const double load_ms = loading.milliseconds();
  Measurement result{devices_named(request.settings.device).front()};
  const Session session(model, request.settings, result.device);
  result.load_s = load_ms / 1000;

  const std::vector<Tensor> arguments = session.on_device(files_or_random(session.model, request));
  result.inputs = session.named_specs(arguments);
  result.device.synchronize();

  const Timer timer(result.device, [&] { session.function.run(arguments); });
  result.build_s = timer.call_and_wait() / 1000;
  clear_progress();
  // The autotuner's scratch memory is gone by now, and is no part of what running takes.
  result.device.reset_peak_memory();

  const auto [times, calls_each] = timer.back_to_back(bench_warm_up_ms, most_bench_batches);
  result.median_ms = median(times);
  result.min_ms = std::ranges::min(times);
  result.max_ms = std::ranges::max(times);
  result.calls = std::ssize(times) * calls_each;
  result.latency_ms = median(timer.latencies(latency_budget_ms, Timer::fewest_samples));
  result.peak_device_bytes = result.device.memory().peak;

  const Explanation plan = session.function.explain(arguments);
  result.activation_bytes = plan.activation_bytes;
  result.steps = plan.steps.size();
  return result;
}

void print(const Measurement& result) {
  fmt::print("device   {} ({})\n", result.device.name(), result.device.properties().model);
  for (const auto& [name, spec] : result.inputs) fmt::print("input    {} {}\n", printable(name), to_string(spec));
  fmt::print("median   {:.4f} ms a call ({:.4f} to {:.4f}, over {} calls back to back)\n", result.median_ms,
             result.min_ms, result.max_ms, result.calls);
  fmt::print("latency  {:.4f} ms for one call and a wait\n", result.latency_ms);
  fmt::print("build    {:.2f} s for {} steps, after {:.2f} s to load\n", result.build_s, result.steps, result.load_s);
  fmt::print("memory   {} at the peak, of which {} are activations\n", in_units(result.peak_device_bytes),
             in_units(result.activation_bytes));
}

}  // namespace

int bench(const Request& request, bool json) {
  const Measurement result = measure(request);
  if (json) {
    fmt::print("{}\n", to_json(result));
  } else {
    print(result);
  }
  return exit_done;
}

}  // namespace rabbet::cli
