#include "timer.h"

#include <algorithm>
#include <cmath>

namespace rabbet::cli {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double Timer::call_and_wait() const {
  const Stopwatch watch;
  call_();
  stream_.synchronize();
  return watch.milliseconds();
}

std::vector<double> Timer::latencies(double budget_ms, std::int64_t fewest) const {
  std::vector<double> times;
  for (const Stopwatch watch; watch.milliseconds() < budget_ms || std::ssize(times) < fewest;)
    times.push_back(call_and_wait());
  return times;
}

Batches Timer::back_to_back(double warm_up_ms, std::int64_t most_batches) const {
  constexpr double batch_ms = 20;
  constexpr double budget_ms = 3000;
  const double estimate_ms = median(latencies(warm_up_ms, 1));
  const auto calls = std::max<std::int64_t>(std::llround(batch_ms / estimate_ms), 1);
  const auto batches = std::clamp<std::int64_t>(std::llround(budget_ms / estimate_ms), fewest_samples, most_batches);

  std::vector<Event> marks{stream_.record()};
  for (std::int64_t batch = 0; batch < batches; ++batch) {
    for (std::int64_t call = 0; call < calls; ++call) call_();
    marks.push_back(stream_.record());
  }
  Batches result{.calls_each = calls};
  for (std::size_t i = 1; i < marks.size(); ++i)
    result.times.push_back(marks[i].milliseconds_since(marks[i - 1]) / calls);
  return result;
}

}  // namespace rabbet::cli
