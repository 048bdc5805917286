// For tests of plans that serve a range of lengths.
#pragma once

#include <utility>

#include "api/bucket.h"
#include "api/segmented.h"
#include "rabbet/compile.h"

namespace rabbet::test {

/// Until the end of the scope, the unused tail of every argument and cache holds NaN, or -1 for integers.
class PoisonedTails {
 public:
  PoisonedTails() : before_(std::exchange(detail::tail_byte(), 0xff)) {}
  ~PoisonedTails() { detail::tail_byte() = before_; }
  PoisonedTails(const PoisonedTails&) = delete;
  PoisonedTails& operator=(const PoisonedTails&) = delete;

 private:
  std::uint8_t before_;
};

/// It plans for a range from its first call on, as a decoder does.
inline Function with_free_axes(const Function::Body& body, std::vector<detail::LengthHints::Axis> axes,
                               const CompileOptions& options) {
  return Function(detail::SegmentedBody{body, nullptr, {std::move(axes)}}, options);
}

inline bool serves_a_range(const Explanation& plan) {
  return std::ranges::any_of(plan.free_axes, [](const FreeAxis& axis) { return axis.pinned_by.empty(); });
}

}  // namespace rabbet::test
