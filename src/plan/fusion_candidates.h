// Neighbouring steps that one kernel could run.
#pragma once

#include <vector>

#include "passes/partition.h"
#include "plan/kernel_search.h"

namespace rabbet::detail {

struct FusionCandidate {
  Piece piece;
  size_t begin;  ///< It stands for the pieces [begin, end).
  size_t end;
  KernelSearch* search = nullptr;
};

/// Every run of pieces that some provider would take as one. They may overlap.
std::vector<FusionCandidate> propose_fusions(const Partition& partition, const std::vector<Piece>& pieces,
                                             const PlanSettings& settings);

/// Those that save the most time without overlapping. Where there are no times, those that save the most launches.
std::vector<FusionCandidate> best_fusions(std::vector<FusionCandidate> fusions);

}  // namespace rabbet::detail
