#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include "api/bucket.h"
#include "api/length_history.h"
#include "api/lifting.h"
#include "api/segmented.h"
#include "api/trace.h"
#include "core/key.h"
#include "core/lru.h"
#include "plan/plan.h"
#include "plan/settings.h"
#include "rabbet/compile.h"

namespace rabbet::detail {

/// Where a plan is used: the variant, the device, its number of processors, the site of a segment or else null, and
/// whether it is a decoder's step.
using Usage = std::tuple<std::uint64_t, const DeviceImpl*, int, const void*, bool>;

/// A function's plan for one set of argument layouts, or for a bucket of lengths.
struct Specialization {
  std::shared_ptr<const Plan>
      plan;  ///< Null if the function runs in segments, and for a segment with nothing to compute.
  std::vector<size_t> updated_arguments;
  std::vector<size_t> late_arguments;  ///< These may not overlap an updated one.
  Captures captures;
  bool tuned = false;
  Usage usage;
  std::shared_ptr<const void> notes;  ///< A segment's.
  std::string cut;                    ///< Why the function runs in segments.
  std::vector<Tensor> numbers;        ///< The plan takes these after the arguments.
  std::shared_ptr<const Bucket> bucket;
  std::vector<FreeAxis> free_axes;

  /// Throws if a constant was written since the plan was built.
  void check_captures() const;
  /// Nothing if its trace assumed something that is not so.
  std::optional<std::vector<Tensor>> call(std::vector<Tensor> arguments) const;
  /// `timed_on` is null, or the arguments to time each step on.
  Explanation explanation(const std::vector<Tensor>* timed_on = nullptr) const;
};

class FunctionImpl : Immovable {
 public:
  FunctionImpl(Function::Body body, CompileOptions options);
  /// See Function::variant.
  FunctionImpl(Function::Body body, const FunctionImpl& original);
  ~FunctionImpl();

  /// Records the body into the current trace.
  std::vector<Tensor> inline_into_trace(const std::vector<Tensor>& arguments) const;

  /// The device that a call runs on.
  DeviceImpl& device_for(const std::vector<Tensor>& arguments) const;

  enum class Tuning : bool { first_shape_only, always };
  /// `destinations` is empty, or has a tensor for each result.
  std::shared_ptr<const Specialization> specialize(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                   Tuning tuning, const std::vector<Tensor>& destinations = {});
  /// For these shapes alone.
  std::shared_ptr<const Specialization> specialize_exactly(DeviceImpl& device, const std::vector<Tensor>& arguments);
  /// After a call that gave nothing.
  void stop_speculating(DeviceImpl& device, const std::vector<Tensor>& arguments);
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
    LruCache<LengthHistory> histories;
  };

  /// The outcome of tracing the function or a segment.
  struct Traced {
    std::optional<Trace::Result> result;  ///< Nothing if there is no plan to build.
    Specialization rest;                  ///< Its notes, or why it is cut.
    std::uint64_t moment = 0;             ///< At which the trace began, or 0 once its numbers are lifted.
  };

  /// Where a plan is for.
  struct Site {
    DeviceImpl* device;
    int processors;
    const void* segment = nullptr;  ///< Null for the whole function.
    std::string values;             ///< See SegmentedCall::run_segment.
  };

  /// A call that found no plan for its shapes.
  struct Request {
    Site site;
    const std::vector<Tensor>& arguments;
    Tuning tuning;
    std::function<Traced(const RangedTrace*)> trace;
  };

  using Shared = std::shared_ptr<const Specialization>;

  Cache& cache_for(const Site& site) const { return site.segment != nullptr ? family_->segments : family_->plans; }
  Key exact_key(const DeviceImpl& device, const std::vector<Tensor>& arguments) const;
  Shared find(Cache& cache, std::string_view key, Tuning tuning) const;
  Shared cached(Cache& cache, std::string_view key, Tuning tuning, const std::function<Specialization()>& make);
  Request request_for(DeviceImpl& device, const std::vector<Tensor>& arguments, Tuning tuning) const;
  Trace::Result trace(DeviceImpl& device, const std::vector<Tensor>& arguments, const Function::Body& body,
                      const RangedTrace* ranged = nullptr) const;
  Trace::Result trace(const std::vector<TensorSpec>& arguments) const;
  Specialization build_exact(const Request& request, Traced traced, const std::vector<Tensor>& destinations = {});
  /// `tuning` is null in the background, which never tunes.
  Specialization build(const Site& site, Graph graph, Specialization made, PlanSettings settings, const Tuning* tuning,
                       bool is_step = false);
  Specialization build_from_template(const Request& request, Traced traced);

  // In function_lengths.cpp.
  Shared find_step(DeviceImpl& device, const std::vector<Tensor>& arguments) const;
  /// A bucket's plan where that serves, and else one for `key` alone.
  Shared specialize_any(const Request& request, std::string_view key);
  /// Needs the plans' mutex.
  LengthHistory& history_for(const Site& site, const std::vector<Tensor>& arguments) const;
  Shared trace_range(const Request& request, std::string_view key, const AxisKinds& kinds, bool speculates);
  Shared bucket_for(const Site& site, const LengthHistory::Entry& entry, const RangedTrace::Lengths& lengths,
                    const Tuning* tuning, bool* was_built = nullptr);
  void look_ahead(const Site& site, const LengthHistory::Entry& entry, const Bucket& bucket,
                  const RangedTrace::Lengths& lengths, bool was_built);
  void build_later(const Site& site, const LengthHistory::Entry& entry, const RangedTrace::Lengths& lengths);
  void prepare_next_call(const Specialization& made, const std::vector<Tensor>& arguments);
  const LengthHints& hints_for(const Site& site) const;

  bool prove_batching(const std::vector<TensorSpec>& batch, int64_t rows, const std::vector<size_t>& results) const;
  PlanSettings settings_for(DeviceImpl* device, const Target& target) const;

  Function::Body body_;
  const SegmentedBody* segmented_;  ///< The body, if it is one.
  std::shared_ptr<Family> family_;
  std::uint64_t variant_ = 0;  ///< 0 for the original.
  std::atomic<bool> has_background_work_ = false;
  std::set<Usage> tuned_;  ///< The build mutex guards it.
};

}  // namespace rabbet::detail
