// Which steps of other lanes a step must wait for, by the bytes that they touch.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "plan/schedule.h"

namespace rabbet::detail {

class Hazards {
 public:
  /// Bytes of the block, which is space 0, or of another space.
  struct Access {
    size_t space;
    int64_t begin;
    int64_t end;
    bool writes;
  };

  /// Takes the steps in their order. Returns the earlier ones that this one's lane has yet to wait for.
  std::vector<size_t> add(Lane lane, const std::vector<Access>& accesses);

 private:
  /// For each lane, one more than a step of it, or 0.
  using Marks = std::array<size_t, lane_count>;
  struct Touches {
    Marks reads{};
    Marks writes{};
  };
  using Ranges = std::map<std::pair<size_t, int64_t>, Touches>;  ///< Each reaches up to the next.

  Ranges::iterator cut_at(size_t space, int64_t offset);

  Ranges ranges_{{{0, INT64_MIN}, {}}};
  std::array<Marks, lane_count> behind_{};  ///< The last steps that each lane is known to run after.
  std::vector<Marks> behind_steps_;
};

}  // namespace rabbet::detail
