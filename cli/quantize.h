#pragma once

#include <optional>
#include <string>
#include <vector>

#include "commands.h"

namespace rabbet::cli {

struct QuantizeFlags {
  std::string to;
  std::string out;
  std::optional<double> max_error;
  std::vector<std::string> keep;
  std::vector<std::string> outputs;
  bool no_measure = false;
  bool symmetric = false;
};

/// The Python package does the work: this process becomes its interpreter.
[[noreturn]] void quantize(const Request& request, const QuantizeFlags& flags, bool json);

}  // namespace rabbet::cli
