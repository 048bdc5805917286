#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "api/captures.h"
#include "api/size_tracker.h"
#include "api/tensor_impl.h"

namespace rabbet::detail {

class SegmentedCall;

/// Records this thread's operations into a graph, from its construction to its destruction.
class Trace : Immovable {
 public:
  /// `device` is what traced tensors report.
  explicit Trace(DeviceImpl& device, bool can_be_cut = false, Snapshots* snapshots = nullptr);
  ~Trace();

  /// Null if operations should run.
  static Trace* current();

  /// Whether segments take over if tracing throws NeedsValues.
  bool can_be_cut() const { return can_be_cut_; }

  /// Lets real work run where it is asked to, in the middle of a trace or a call in segments.
  class Pause : Immovable {
   public:
    Pause();
    ~Pause();

   private:
    Trace* paused_;
    SegmentedCall* segmented_;
  };

  /// An argument with the layout of `like`, which needs no data.
  Tensor input(const TensorImpl& like);
  /// From here on it follows the sizes that vary. `speculates` allows `assume`.
  void follow_sizes(bool speculates);
  Tensor input(const TensorImpl& like, Sizes shape);
  Tensor record(const Op& op, std::span<const Tensor> operands);
  Tensor record(const Op& op, std::span<const Tensor> operands, const GivenSizes& given);
  std::vector<Tensor> record_several(const Op& op, std::span<const Tensor> operands);
  Tensor record_copy(const Tensor& source, Strides strides);
  /// Another tensor for the same value. A write to either leaves the other as it was.
  Tensor detached(const Tensor& value) { return tensor_for(node_of(value)); }
  /// From here on `target` stands for `value`, which has its shape and type.
  void write(const Tensor& target, const Tensor& value);
  /// Notes that the graph depends on a real tensor, and gives the one to read in its place.
  TensorImpl capture(const TensorImpl& tensor);
  /// Computes a value that depends on constants alone, on the CPU. Throws NeedsValues for any other.
  Tensor evaluate(const Tensor& value);

  // For gradients.
  const Graph& graph() const { return graph_; }
  NodeId node_of(const Tensor& tensor);
  Tensor tensor_at(NodeId id) { return tensor_for(id); }
  /// The same values in a node of their own, which the passes remove.
  Tensor identity(const Tensor& value) { return record(Elementwise{Fn::copy, value.dtype()}, {&value, 1}); }
  Tensor stop_gradient(const Tensor& value);
  bool stops_gradient(NodeId id) const { return stops_.contains(id); }
  /// Call ahead of a backward pass from this value. Its rules read sizes as numbers.
  void begin_backward(NodeId result);

  // See sizes.h.
  Tensor standing_for(const Tensor& example, Sizes values);
  const Sizes* values_of(const Tensor& tensor) const;
  bool assume(const Tensor& condition);

  struct Result {
    Graph graph;  ///< Its outputs are the results, and then the new values of the updated arguments.
    std::vector<size_t> updated_arguments;
    std::vector<size_t> late_arguments;  ///< Those that are read or written after the first write to any.
    Captures captures;
    std::optional<SizedGraph> sized;
    bool has_assumption = false;  ///< Then the last output is one boolean, which says whether the others are right.
  };
  Result finish(const std::vector<Tensor>& results);

 private:
  NodeId constant_node(const TensorImpl& captured);
  NodeId add(const Op& op, std::span<const Tensor> operands);
  Tensor tensor_for(NodeId id, const GivenSizes* given = nullptr);
  Tensor result_for(NodeId id, std::span<const Tensor> operands, const GivenSizes* given);
  std::vector<size_t> late_arguments() const;

  std::uint64_t id_;
  DeviceImpl& device_;
  bool can_be_cut_;
  Snapshots* snapshots_;
  Trace* outer_;
  Graph graph_;
  SmallConstants small_constants_{graph_};
  std::optional<SizeTracker> tracker_;
  bool speculates_ = false;
  std::vector<Tensor> assumptions_;
  std::vector<Tensor> arguments_;
  NodeId first_after_write_ = no_node;
  Captures captures_;
  std::set<NodeId> stops_;
  bool trains_ = false;
};

/// This thread's innermost LabelScope.
std::string& current_label();

}  // namespace rabbet::detail
