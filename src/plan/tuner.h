#pragma once

#include <memory>
#include <vector>

#include "passes/partition.h"
#include "plan/settings.h"

namespace rabbet::detail {

struct Assignment {
  Piece piece;
  std::shared_ptr<const Kernel> kernel;  ///< Null in a prediction.
  Step step;                             ///< With its id, decision and candidates.
};

/// Forms the groups and finds a kernel for each, splitting those that nobody takes or that run faster in parts.
std::vector<Assignment> assign_kernels(const Partition& partition, const PlanSettings& settings);

}  // namespace rabbet::detail
