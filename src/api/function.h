#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "api/trace.h"
#include "core/lru.h"
#include "plan/plan.h"
#include "plan/settings.h"
#include "rabbet/compile.h"

namespace rabbet::detail {

/// A function's plan for one set of argument layouts.
struct Specialization {
  std::shared_ptr<const Plan> plan;
  std::vector<size_t> updated_arguments;  ///< Their new values follow the plan's other results.
  std::vector<size_t> late_arguments;     ///< These may not overlap an updated one.
  std::vector<Capture> captures;
  bool tuned = false;

  /// Throws if a constant was written since the plan was built.
  void check_captures() const;
};

class FunctionImpl : Pinned {
 public:
  FunctionImpl(Function::Body body, CompileOptions options);

  /// Records the body into the current trace.
  std::vector<Tensor> inline_into_trace(const std::vector<Tensor>& arguments) const;

  /// The device that a call runs on.
  DeviceImpl& device_for(const std::vector<Tensor>& arguments) const;

  enum class Tuning : bool { first_shape_only, always };
  /// `destinations` is empty, or has a tensor for each result.
  std::shared_ptr<const Specialization> specialize(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                   Tuning tuning, const std::vector<Tensor>& destinations = {});
  Explanation predict(const std::vector<TensorSpec>& arguments, const Target& target);
  void pin(const Candidate& candidate);

 private:
  std::shared_ptr<const Specialization> find(const std::string& key, Tuning tuning);
  Trace::Result trace(DeviceImpl& device, const std::vector<Tensor>& arguments) const;
  PlanSettings settings_for(DeviceImpl* device, const Target& target) const;

  Function::Body body_;
  CompileOptions options_;

  /// One thread traces and builds at a time, while the others go on calling the plans that exist.
  mutable std::recursive_mutex build_mutex_;
  std::map<std::string, Candidate> pins_;
  std::set<std::pair<const DeviceImpl*, int>> tuned_devices_;  ///< Each with its number of processors.

  std::mutex plans_mutex_;
  LruCache<std::shared_ptr<const Specialization>> plans_;
};

}  // namespace rabbet::detail
