#pragma once

#include "plan/settings.h"

namespace rabbet::detail {

/// The providers' answers to one group.
struct Offers {
  Providers regular;
  Providers poor_guesses;  ///< Some of `regular`, which come last in it.
  Providers last_resort;
  std::vector<Candidate> declined;

  /// Pure, and loads nothing.
  static Offers of(const Group& group, const PlanSettings& settings);
  /// Whether there is a regular one, from a provider that the user prefers if there are such.
  bool are_wanted(const PlanSettings& settings) const;
};

}  // namespace rabbet::detail
