#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "api/ranged_trace.h"
#include "plan/plan.h"

namespace rabbet::detail {

/// How a call at any lengths up to a capacity gets into and out of the plan for that.
class Bucket : Immovable {
 public:
  Bucket(std::shared_ptr<const RangedTrace> trace, RangedTrace::Lengths capacity);

  /// Once, to build the plan from.
  Graph take_graph() { return std::move(graph_); }
  const std::vector<Passing>& passing() const { return passing_; }
  const RangedTrace& trace() const { return *trace_; }
  const RangedTrace::Lengths& capacity() const { return capacity_; }
  bool holds(const Symbols::Numbers& values) const;
  /// True for the first caller alone.
  bool is_first_use() const { return !was_used_.exchange(true); }
  bool was_used() const { return was_used_; }

  /// Nothing if the trace assumed something that is not so.
  std::optional<std::vector<Tensor>> call(const Plan& plan, const std::vector<Tensor>& arguments) const;
  Explanation profile(const Plan& plan, const std::vector<Tensor>& arguments) const;

 private:
  class Call;

  std::shared_ptr<const RangedTrace> trace_;
  RangedTrace::Lengths capacity_;
  Symbols::Numbers values_;
  Graph graph_;
  Sizes lengths_;
  std::vector<ValueLayout> inputs_;
  std::vector<bool> is_read_;
  std::vector<Passing> passing_;
  mutable std::atomic<bool> was_used_ = false;
};

/// The byte that fills the tails of arguments and caches on this thread. Tests make it 0xff, which is NaN.
std::uint8_t& tail_byte();

}  // namespace rabbet::detail
