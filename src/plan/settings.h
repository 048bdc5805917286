#pragma once

#include <map>
#include <string>
#include <vector>

#include "passes/passes.h"
#include "plan/provider.h"
#include "rabbet/explanation.h"

namespace rabbet::detail {

/// How an argument or a result gets to a plan that serves a range of lengths.
enum class Passing : std::uint8_t {
  fresh,   ///< At a new address in each call.
  steady,  ///< At an address that calls tend to repeat, so that a CUDA graph may hold it.
  staged,  ///< The caller copies it to or from its place in the block.
};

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
  std::vector<Passing> passing;  ///< Empty, or for each input and then each output.
  /// For a plan that is called again and again: it computes constants once, and keeps its memory and its CUDA graphs.
  bool persistent = false;
  bool fuse = true;

  PassHooks hooks() const;
};

}  // namespace rabbet::detail
