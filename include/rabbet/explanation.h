#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "rabbet/shape.h"

namespace rabbet {

/// One way to run a step.
struct Candidate {
  std::string provider;  ///< "cudnn", "generated", ...; "split" for the same work done in several steps.
  std::string name;      ///< The provider's own name for it.
  std::optional<double> microseconds;
  std::size_t workspace_bytes = 0;
  std::string rejection;  ///< Why it cannot be used. Empty if it can.
  /// The id of the step that it would run. If that is not the step which lists it, it does the next step's work too.
  std::string step;
};

/// How a step's winner was picked.
enum class Decision : std::uint8_t {
  predicted,  ///< For a target, with no device: only the provider is known.
  heuristic,
  borrowed,  ///< From the nearest tuned shape.
  tuned,
  cached,  ///< Tuned earlier, perhaps by another process.
  pinned,
};

std::string to_string(Decision decision);

/// One launch of a plan.
struct Step {
  std::string id;                       ///< Equal for steps that do the same work on the same layouts.
  std::vector<std::string> operations;  ///< What was fused: "conv", "add", "relu".
  std::vector<std::string> labels;      ///< The model's nodes, or the LabelScopes, that they came from.
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  Decision decision = Decision::heuristic;
  Candidate winner;
  std::vector<Candidate> others;    ///< The runners-up, fastest first, and then the rejected.
  std::vector<Candidate> declined;  ///< Providers that offered nothing, each with its reason.
};

/// What a compiled function does for one set of argument shapes.
struct Explanation {
  std::string device;  ///< "cuda:0", or the target of a prediction.
  bool predicted = false;
  std::vector<Step> steps;
  std::size_t activation_bytes = 0;  ///< The block that holds all values between steps.
  std::size_t workspace_bytes = 0;   ///< The most scratch memory that a step needs.
  std::size_t constant_bytes = 0;
  double build_seconds = 0;
};

std::string to_string(const Explanation& explanation);
std::ostream& operator<<(std::ostream& out, const Explanation& explanation);

}  // namespace rabbet
