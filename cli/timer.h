#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <vector>

#include "rabbet/device.h"

namespace rabbet::cli {

class Stopwatch {
 public:
  double milliseconds() const { return std::chrono::duration<double, std::milli>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

double median(std::vector<double> values);

/// The time per call in each batch, in milliseconds.
struct Batches {
  std::vector<double> times;
  std::int64_t calls_each = 0;
};

/// Times public calls whose arguments are already on the device. All times are in milliseconds.
class Timer {
 public:
  static constexpr std::int64_t fewest_samples = 3;

  Timer(Device device, std::function<void()> call) : call_(std::move(call)), stream_(Stream::current(device)) {}

  double call_and_wait() const;
  std::vector<double> latencies(double budget_ms, std::int64_t fewest) const;
  /// Warms up, and then queues batches of calls. Nothing waits until all are queued, so the device never idles.
  Batches back_to_back(double warm_up_ms, std::int64_t most_batches) const;

 private:
  std::function<void()> call_;
  Stream stream_;
};

}  // namespace rabbet::cli
