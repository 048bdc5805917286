#include <algorithm>
#include <chrono>
#include <cmath>

#include "inputs.h"
#include "json.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

constexpr double warm_up_ms = 300;
constexpr double batch_ms = 20;
constexpr std::int64_t most_batches = 31;
constexpr double throughput_budget_ms = 3000;
constexpr double latency_budget_ms = 200;
constexpr std::int64_t fewest_samples = 3;

class Stopwatch {
 public:
  double milliseconds() const { return std::chrono::duration<double, std::milli>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Times public calls of one function on arguments that are already on its device.
class Timer {
 public:
  Timer(const Session& session, const std::vector<Tensor>& arguments)
      : function_(session.function), arguments_(arguments), stream_(Stream::current(session.device)) {}

  double call_and_wait() const {
    const Stopwatch watch;
    function_.run(arguments_);
    stream_.synchronize();
    return watch.milliseconds();
  }

  std::vector<double> latencies(double budget_ms, std::int64_t fewest) const {
    std::vector<double> times;
    for (const Stopwatch watch; watch.milliseconds() < budget_ms || std::ssize(times) < fewest;)
      times.push_back(call_and_wait());
    return times;
  }

  /// The time per call in each batch. Nothing waits until all are queued, so the device never idles for the timer.
  std::vector<double> back_to_back(std::int64_t batches, std::int64_t calls) const {
    std::vector<Event> marks{stream_.record()};
    for (std::int64_t batch = 0; batch < batches; ++batch) {
      for (std::int64_t call = 0; call < calls; ++call) function_.run(arguments_);
      marks.push_back(stream_.record());
    }
    std::vector<double> times;
    for (std::size_t i = 1; i < marks.size(); ++i) times.push_back(marks[i].milliseconds_since(marks[i - 1]) / calls);
    return times;
  }

 private:
  const Function& function_;
  const std::vector<Tensor>& arguments_;
  Stream stream_;
};

Measurement measure(const Request& request) {
  Measurement result{devices_named(request.settings.device).front()};
  const Stopwatch loading;
  const Session session(request.model, request.settings, result.device);
  result.load_s = loading.milliseconds() / 1000;

  const std::vector<Tensor> arguments = session.on_device(files_or_random(session.model, request));
  for (std::size_t i = 0; i < arguments.size(); ++i)
    result.inputs.emplace_back(session.model.inputs()[i].name, arguments[i].spec());
  result.device.synchronize();

  const Timer timer(session, arguments);
  result.build_s = timer.call_and_wait() / 1000;
  clear_progress();
  // The tuner's scratch memory is gone by now, and is no part of what running takes.
  result.device.reset_peak_memory();

  const double estimate_ms = median(timer.latencies(warm_up_ms, 1));
  const auto calls = std::max<std::int64_t>(std::llround(batch_ms / estimate_ms), 1);
  const auto batches =
      std::clamp<std::int64_t>(std::llround(throughput_budget_ms / estimate_ms), fewest_samples, most_batches);
  const std::vector<double> times = timer.back_to_back(batches, calls);
  result.median_ms = median(times);
  result.min_ms = std::ranges::min(times);
  result.max_ms = std::ranges::max(times);
  result.calls = batches * calls;
  result.latency_ms = median(timer.latencies(latency_budget_ms, fewest_samples));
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
