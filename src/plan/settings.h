#pragma once

#include <map>
#include <string>
#include <vector>

#include "passes/passes.h"
#include "plan/provider.h"
#include "rabbet/explanation.h"

namespace rabbet::detail {

/// All that goes into a plan besides its graph.
struct PlanSettings {
  DeviceImpl* device = nullptr;  ///< Null for a prediction.
  Target target;
  Providers providers;
  Decomposer decompose = nullptr;
  CompileOptions options;
  /// Whether to time what no earlier result covers, or to borrow the nearest one. `options.tune` off does neither.
  bool may_tune = false;
  std::map<std::string, Candidate> pins;  ///< By step id.
  std::vector<Destination> destinations;
  /// For a plan that is called again and again: it computes constants once, and keeps its memory and its CUDA graphs.
  bool persistent = false;
  bool fuse = true;

  PassHooks hooks() const;
};

}  // namespace rabbet::detail
