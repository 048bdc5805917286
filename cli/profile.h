#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rates.h"

namespace rabbet::cli {

/// What `profile` finds. Times are in microseconds, and count every run of a step.
struct Profile {
  std::string model;  ///< The name of its file.
  Device device;
  std::string precision;
  std::vector<std::pair<std::string, TensorSpec>> inputs;
  Explanation plan;
  Rates rates;
  double call_time = 0;

  static double time_of(const Step& step) { return step.microseconds.value_or(0) * step.runs; }
  double floor_of(const Step& step) const { return rates.floor_of(step.work).both() * step.runs; }
  double steps_time() const;
  double floor() const;
  /// Empty, unless the measurements disagree by more than caches can explain.
  std::string warning() const;
};

struct PageFile {
  const char* name;
  const char* text;
};

/// Those in cli/page. The build embeds them.
std::span<const PageFile> page_files();

}  // namespace rabbet::cli
