#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include "api/lifting.h"
#include "api/segmented.h"
#include "api/trace.h"
#include "core/lru.h"
#include "plan/plan.h"
#include "plan/settings.h"
#include "rabbet/compile.h"

namespace rabbet::detail {

/// Where a plan is used: the variant, the device, its number of processors, and the site of a segment or else null.
using Usage = std::tuple<std::uint64_t, const DeviceImpl*, int, const void*>;

/// A function's plan for one set of argument layouts.
struct Specialization {
  std::shared_ptr<const Plan>
      plan;  ///< Null if the function runs in segments, and for a segment with nothing to compute.
  std::vector<size_t> updated_arguments;  ///< Their new values follow the plan's other results.
  std::vector<size_t> late_arguments;     ///< These may not overlap an updated one.
  Captures captures;
  bool tuned = false;
  Usage usage;
  std::shared_ptr<const void> notes;  ///< A segment's.
  std::string cut;                    ///< Why the function runs in segments.
  std::vector<Tensor> numbers;        ///< The plan takes these after the arguments.

  /// Throws if a constant was written since the plan was built.
  void check_captures() const;
  std::vector<Tensor> with_numbers(std::vector<Tensor> arguments) const;
};

class FunctionImpl : Immovable {
 public:
  FunctionImpl(Function::Body body, CompileOptions options);
  /// See Function::variant.
  FunctionImpl(Function::Body body, const FunctionImpl& original);

  /// Records the body into the current trace.
  std::vector<Tensor> inline_into_trace(const std::vector<Tensor>& arguments) const;

  /// The device that a call runs on.
  DeviceImpl& device_for(const std::vector<Tensor>& arguments) const;

  enum class Tuning : bool { first_shape_only, always };
  /// `destinations` is empty, or has a tensor for each result.
  std::shared_ptr<const Specialization> specialize(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                   Tuning tuning, const std::vector<Tensor>& destinations = {});
  /// See SegmentedCall::run_segment.
  std::shared_ptr<const Specialization> specialize_segment(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                           Tuning tuning, const void* site, std::string_view values,
                                                           const SegmentedCall::SegmentBody& body);
  /// For arguments whose specialization has no plan. `inquiry` may be null.
  std::vector<Tensor> run_in_segments(DeviceImpl& device, const std::vector<Tensor>& arguments, Tuning tuning,
                                      Inquiry* inquiry = nullptr);
  Explanation predict(const std::vector<TensorSpec>& arguments, const Target& target);
  bool can_batch(const std::vector<TensorSpec>& batch, int64_t rows, const std::vector<size_t>& results);
  void pin(const Candidate& candidate);

 private:
  using Cache = LruCache<std::shared_ptr<const Specialization>>;

  /// A plan of some variant's, which serves every graph that differs only in the numbers that it takes as arguments.
  struct Template {
    Numbers numbers;
    Specialization specialization;   ///< Without its plan,
    std::weak_ptr<const Plan> plan;  ///< which goes with the last variant that uses it.
  };

  /// What a function has in common with its variants.
  struct Family {
    explicit Family(CompileOptions chosen);

    CompileOptions options;
    std::atomic<std::uint64_t> variants = 0;

    /// One thread traces and builds at a time, while the others go on calling the plans that exist.
    std::recursive_mutex build_mutex;
    std::map<std::string, Candidate> pins;
    Snapshots snapshots;
    LruCache<Template> templates;
    LruCache<bool> proofs;  ///< Of `can_batch`.

    std::mutex plans_mutex;
    Cache plans;
    Cache segments;
  };

  template <class Make>
  std::shared_ptr<const Specialization> cached(Cache& cache, std::string_view key, Tuning tuning, const Make& make);
  Trace::Result trace(DeviceImpl& device, const std::vector<Tensor>& arguments, const Function::Body& body) const;
  Trace::Result trace(const std::vector<TensorSpec>& arguments) const;
  /// `site` is null for the whole function.
  Specialization build(DeviceImpl& device, Trace::Result traced, Tuning tuning, const void* site,
                       const std::vector<Tensor>& destinations);
  Specialization build_from_template(DeviceImpl& device, const std::vector<Tensor>& arguments, Tuning tuning);
  bool prove_batching(const std::vector<TensorSpec>& batch, int64_t rows, const std::vector<size_t>& results) const;
  PlanSettings settings_for(DeviceImpl* device, const Target& target) const;

  Function::Body body_;
  const SegmentedBody* segmented_;  ///< The body, if it is one.
  std::shared_ptr<Family> family_;
  std::uint64_t variant_ = 0;  ///< 0 for the original.
  std::set<Usage> tuned_;      ///< The build mutex guards it.
};

}  // namespace rabbet::detail
