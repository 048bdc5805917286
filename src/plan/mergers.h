// Neighbouring steps that one kernel could run.
#pragma once

#include <vector>

#include "passes/partition.h"
#include "plan/contest.h"

namespace rabbet::detail {

struct Merger {
  Piece piece;
  size_t begin;  ///< It stands for the pieces [begin, end).
  size_t end;
  Contest* contest = nullptr;
};

/// Every run of pieces that some provider would take as one. They may overlap.
std::vector<Merger> propose_mergers(const Partition& partition, const std::vector<Piece>& pieces,
                                    const PlanSettings& settings);

/// Those that save the most time without overlapping. Where there are no times, those that save the most launches.
std::vector<Merger> best_mergers(std::vector<Merger> mergers);

}  // namespace rabbet::detail
