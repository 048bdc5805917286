// What a device sustains, and so the least time that a step could take on it.
#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "rabbet/explanation.h"
#include "rabbet/options.h"

namespace rabbet::cli {

/// In microseconds.
struct Floor {
  double arithmetic = 0;
  double memory = 0;
  double both() const { return std::max(arithmetic, memory); }
};

struct Rates {
  double bytes_per_second = 0;                          ///< Read and written, by a large copy.
  std::map<std::string, double> operations_per_second;  ///< Of a large product, by `precision_of`.

  Floor floor_of(const Work& work) const;
};

/// "f16", "tf32", ...
std::string precision_of(const Work& work);

/// Times a copy, and a product in each precision that the plan uses.
Rates measure_rates(Device device, const Explanation& plan, const CompileOptions& options);

}  // namespace rabbet::cli
