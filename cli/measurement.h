#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "rabbet/device.h"
#include "rabbet/shape.h"

namespace rabbet::cli {

/// What `bench` finds.
struct Measurement {
  Device device;
  std::vector<std::pair<std::string, TensorSpec>> inputs;
  double load_s = 0;
  double build_s = 0;    ///< The first call: tracing, tuning and preparing the weights.
  double median_ms = 0;  ///< One call among others that run back to back.
  double min_ms = 0;
  double max_ms = 0;
  std::int64_t calls = 0;
  double latency_ms = 0;  ///< One call and the wait for its result.
  std::size_t peak_device_bytes = 0;
  std::size_t activation_bytes = 0;
  std::size_t steps = 0;
};

}  // namespace rabbet::cli
