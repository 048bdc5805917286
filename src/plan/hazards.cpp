#include "plan/hazards.h"

#include <algorithm>

namespace rabbet::detail {

Hazards::Ranges::iterator Hazards::cut_at(size_t space, int64_t offset) {
  return ranges_.emplace(std::pair(space, offset), std::prev(ranges_.upper_bound({space, offset}))->second).first;
}

std::vector<size_t> Hazards::add(Lane lane, const std::vector<Access>& accesses) {
  const auto own = static_cast<size_t>(lane);
  const auto include = [](Marks& marks, const Marks& more) {
    std::ranges::transform(marks, more, marks.begin(), std::ranges::max);
  };
  Marks& behind = behind_.at(own);
  behind.at(own) = behind_steps_.size() + 1;
  Marks needed{};
  for (const Access& access : accesses) {
    const auto last = cut_at(access.space, access.end);
    for (auto range = cut_at(access.space, access.begin); range != last; ++range) {
      Touches& touches = range->second;
      include(needed, touches.writes);
      if (access.writes) include(needed, touches.reads);
      (access.writes ? touches.writes : touches.reads).at(own) = behind.at(own);
    }
  }
  std::vector<size_t> waits;
  for (size_t other = 0; other < lane_count; ++other) {
    if (needed.at(other) > behind.at(other)) waits.push_back(needed.at(other) - 1);
  }
  for (const size_t step : waits) include(behind, behind_steps_[step]);
  behind_steps_.push_back(behind);
  return waits;
}

}  // namespace rabbet::detail
