// A function whose shapes or branches may depend on data. Where one trace cannot hold it, it runs in segments:
// ordinary code on real tensors, which hands the stretches that can be traced back to the engine.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "rabbet/compile.h"

namespace rabbet::detail {

class Plan;

/// The most elements that a list of sizes, axes or pads has.
constexpr std::int64_t longest_shape_list = 32;

/// A trace was asked for values that only a call will have.
class NeedsValues : public Error {
 public:
  explicit NeedsValues(const std::string& message, std::vector<std::size_t> sources = {})
      : Error(message), arguments(std::move(sources)) {}

  /// If the values are only shape arithmetic on a few short arguments: which ones.
  std::vector<std::size_t> arguments;
};

/// Whether the current trace belongs to a function that can run in segments.
bool trace_can_be_cut();

/// Collects what such a call runs.
struct Inquiry {
  bool timed = false;
  Explanation explanation;
};

/// One call in segments. Meanwhile this thread's eager operations run on its device, wherever their operands are.
class SegmentedCall {
 public:
  struct Segment {
    std::vector<Tensor> results;
    std::shared_ptr<const void> notes;  ///< Whatever else tracing found out. It is cached with the plan.
  };
  using SegmentBody = std::function<Segment(const std::vector<Tensor>&)>;

  /// `inquiry` may be null.
  SegmentedCall(FunctionImpl& function, DeviceImpl& device, bool tune_all, Inquiry* inquiry);
  ~SegmentedCall();
  SegmentedCall(const SegmentedCall&) = delete;
  SegmentedCall& operator=(const SegmentedCall&) = delete;

  /// This thread's, or null.
  static SegmentedCall*& current();

  /// Runs `body`, compiled. `site` names its place in the function, and `key` all that it depends on besides the
  /// arguments' layouts. A site's first plan is tuned.
  Segment run_segment(const void* site, std::string_view key, const std::vector<Tensor>& arguments,
                      const SegmentBody& body);

  bool explains() const { return inquiry_ != nullptr; }
  /// Lists work of the host's under the current label.
  void note_host_step(std::string_view operation, std::string_view purpose, std::vector<TensorSpec> inputs,
                      std::vector<TensorSpec> outputs);
  /// Lists an eager plan's steps, once however often it runs.
  void note_plan(const std::shared_ptr<const Plan>& plan, std::span<const Tensor> arguments);

  DeviceImpl& device() const { return device_; }
  std::vector<Tensor> on_device(std::span<const Tensor> tensors) const;
  /// As a function must return them: on its device, and sharing memory with nothing.
  std::vector<Tensor> as_results(std::vector<Tensor> tensors) const;

 private:
  /// Counts a run of a plan's steps or, if it is null, of the host's step. False if they are not listed yet.
  bool count_repeat(const std::shared_ptr<const Plan>& plan, std::string label);
  void list(const Explanation& part, bool eager);

  FunctionImpl& function_;
  DeviceImpl& device_;
  bool tune_all_;
  Inquiry* inquiry_;
  std::map<std::pair<std::shared_ptr<const Plan>, std::string>, std::size_t> first_steps_;
  SegmentedCall* outer_;
};

/// What a model says about its lengths. A decoder's ports let its first call plan for a range of them.
struct LengthHints {
  struct Axis {
    std::size_t argument = 0;
    std::size_t axis = 0;
    bool is_cache = false;
  };
  std::vector<Axis> axes;
  /// An axis, and two that it is likely to be the sum of: the mask's, the cache's and the new tokens'.
  std::optional<std::array<Axis, 3>> sum;
  /// From a prompt's arguments and results to the arguments of the step after it. It gives nothing for a step's, and
  /// may be null.
  std::function<std::vector<TensorSpec>(const std::vector<Tensor>&, const std::function<TensorSpec(std::size_t)>&)>
      next_call;
  /// The arguments' shapes for which an engine file has kernels. Without `axes`, each keeps a plan of its own.
  std::vector<std::vector<Shape>> built_shapes;
};

/// A Function's body, with the code that takes over when tracing it throws NeedsValues.
struct SegmentedBody {
  Function::Body whole;
  std::function<std::vector<Tensor>(SegmentedCall&, const std::vector<Tensor>&)> in_segments;
  LengthHints hints;

  std::vector<Tensor> operator()(const std::vector<Tensor>& arguments) const { return whole(arguments); }
};

}  // namespace rabbet::detail
