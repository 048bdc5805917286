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

/// What a step has to do, whichever kernel runs it.
struct Work {
  double operations = 0;     ///< The multiplications and additions of its convolutions, products and attention.
  DType dtype = DType::f32;  ///< Of their operands.
  bool tf32 = false;         ///< Whether those may be rounded to TF32.
  /// Its inputs read once and its outputs written once. Of a gather's table, only what is picked counts.
  std::size_t bytes = 0;
};

/// Where a value lies in a plan's block of activations, and for how long.
struct Placement {
  std::size_t offset = 0;
  std::size_t bytes = 0;
  std::size_t steps = 0;  ///< From the first that writes it to the last that reads it, both included.
};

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
  Work work;
  std::vector<Placement> placements;   ///< Of the values that it is the first to write. Results are not in the block.
  std::size_t runs = 1;                ///< In one call. A loop in a function that runs in segments makes it more.
  std::optional<double> microseconds;  ///< Of one run, from `Function::profile`. The host's steps have none.
};

/// An axis whose size changes from call to call. Others of the same size, or that follow from it, are not listed.
struct FreeAxis {
  std::size_t argument = 0;
  std::int64_t axis = 0;
  std::int64_t capacity = 0;  ///< The largest size that the plan serves. Its steps show their shapes at that size.
  std::string pinned_by;      ///< Why it serves only one size. Empty if it serves a range.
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
  std::vector<FreeAxis> free_axes;
};

std::string to_string(const Explanation& explanation);
std::ostream& operator<<(std::ostream& out, const Explanation& explanation);

}  // namespace rabbet
