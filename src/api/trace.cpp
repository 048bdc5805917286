#include "api/trace.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "api/backends.h"
#include "api/call.h"
#include "api/segmented.h"
#include "api/sizes.h"
#include "core/per_thread.h"
#include "graph/shape_rules.h"
#include "passes/rewrite.h"
#include "plan/builder.h"
#include "rabbet/compile.h"
#include "rabbet/reductions.h"

namespace rabbet {
namespace detail {
namespace {

thread_local Trace* current_trace = nullptr;

std::uint64_t next_trace_id() {
  static std::atomic<std::uint64_t> count = 0;
  return ++count;
}

/// The arguments that a value comes from, if it does so by shape arithmetic alone. Otherwise none.
std::vector<size_t> short_sources(const Graph& graph, NodeId value) {
  const std::vector<bool> constant = graph.constant_nodes();
  std::vector<size_t> sources;
  for (std::set<NodeId> pending{value}; !pending.empty();) {
    const NodeId id = pending.extract(std::prev(pending.end())).value();
    if (constant[id]) continue;
    const Node& node = graph[id];
    const bool is_arithmetic = node.role() == Role::view || node.role() == Role::elementwise || node.is<Gather>() ||
                               node.is<Concat>() || node.is<Input>();
    if (!is_arithmetic || node.size() > longest_shape_list) return {};
    if (node.is<Input>()) sources.push_back(std::ranges::find(graph.inputs, id) - graph.inputs.begin());
    pending.insert(node.operands.begin(), node.operands.end());
  }
  return sources;
}

}  // namespace

std::string& current_label() { return per_thread<std::string, LabelScope>(); }

Trace::Trace(DeviceImpl& device, bool can_be_cut, Snapshots* snapshots)
    : id_(next_trace_id()),
      device_(device),
      can_be_cut_(can_be_cut),
      snapshots_(snapshots),
      outer_(std::exchange(current_trace, this)) {}

Trace::~Trace() { current_trace = outer_; }
Trace* Trace::current() { return current_trace; }

Trace::Pause::Pause()
    : paused_(std::exchange(current_trace, nullptr)), segmented_(std::exchange(SegmentedCall::current(), nullptr)) {}

Trace::Pause::~Pause() {
  current_trace = paused_;
  SegmentedCall::current() = segmented_;
}

Tensor Trace::input(const TensorImpl& like) {
  const NodeId id =
      graph_.append({Input{.on_host = like.is_number()}, {}, like.dtype, like.shape, like.strides, like.alignment()});
  return arguments_.emplace_back(tensor_for(id));
}

void Trace::follow_sizes(bool speculates) {
  tracker_.emplace(graph_, small_constants_);
  speculates_ = speculates;
}

Tensor Trace::input(const TensorImpl& like, Sizes shape) {
  const GivenSizes given{std::move(shape)};
  const NodeId id = graph_.append({Input{}, {}, like.dtype, like.shape, like.strides, like.alignment()});
  return arguments_.emplace_back(tensor_for(id, &given));
}

Tensor Trace::record(const Op& op, std::span<const Tensor> operands) {
  return result_for(add(op, operands), operands, nullptr);
}

Tensor Trace::record(const Op& op, std::span<const Tensor> operands, const GivenSizes& given) {
  return result_for(add(op, operands), operands, &given);
}

NodeId Trace::add(const Op& op, std::span<const Tensor> operands) {
  std::vector<NodeId> ids;
  for (const Tensor& operand : operands) ids.push_back(node_of(operand));
  try {
    return graph_.add(op, std::move(ids), current_label());
  } catch (const Error&) {
    // The function may catch this and go on, which tells it something about these sizes.
    for (const Tensor& operand : operands) {
      for (const Size& size : followed_shape(operand)) size.pinned();
    }
    throw;
  }
}

Tensor Trace::result_for(NodeId id, std::span<const Tensor> operands, const GivenSizes* given) {
  Tensor result = tensor_for(id, given);
  if (graph_[id].role() == Role::view) {
    const TensorImpl& source = impl_of(operands[0]);
    impl_of(result).base = source.base ? source.base : Access::shared_impl(operands[0]);
    impl_of(result).writes = source.writes;
  }
  return result;
}

Tensor Trace::standing_for(const Tensor& example, Sizes values) {
  const NodeId id = node_of(example);
  tracker_.value().catch_up();
  tracker_.value().set_values(id, std::move(values));
  return tensor_for(id);
}

const Sizes* Trace::values_of(const Tensor& tensor) const {
  const TensorImpl& impl = header_of(tensor);
  return tracker_ && impl.trace == id_ ? tracker_->values_of(impl.node) : nullptr;
}

bool Trace::assume(const Tensor& condition) {
  const Tensor holds = all(condition);
  if (const Sizes* known = values_of(holds)) return known->front() != 0;
  if (speculates_) assumptions_.push_back(holds);
  return speculates_;
}

std::vector<Tensor> Trace::record_several(const Op& op, std::span<const Tensor> operands) {
  const Tensor all = record(op, operands);
  std::vector<TensorSpec> specs;
  for (const Tensor& operand : operands) specs.push_back(header_of(operand).spec());
  std::vector<Tensor> results(result_specs(op, specs).size());
  for (size_t i = 0; i < results.size(); ++i) results[i] = record(Pick{i}, {&all, 1});
  return results;
}

Tensor Trace::record_copy(const Tensor& source, Strides strides) {
  return tensor_for(graph_.add_copy(node_of(source), std::move(strides), current_label()));
}

void Trace::write(const Tensor& target, const Tensor& value) {
  TensorImpl& impl = impl_of(target);
  if (!impl.is_traced()) fail("compile: a captured tensor is a constant and cannot be written: pass it as an argument");
  // A reduction's result is a view too, but of a value that nobody else can see.
  if (impl.base && (impl.base.use_count() > 1 || !impl.base->is_traced())) {
    fail(
        "compile: a write must target a whole tensor, not a view of one. A reduction's result counts as a view while "
        "another view of it is held: write to its clone");
  }
  node_of(target);  // checks that it belongs to this trace
  impl.base.reset();
  impl.node = node_of(value);
  ++impl.writes;
  const auto is_target = [&](const Tensor& argument) { return &impl_of(argument) == &impl; };
  if (first_after_write_ == no_node && std::ranges::any_of(arguments_, is_target)) first_after_write_ = graph_.size();
}

Tensor Trace::stop_gradient(const Tensor& value) {
  Tensor stopped = identity(value);
  stops_.insert(node_of(stopped));
  return stopped;
}

void Trace::begin_backward(NodeId result) {
  trains_ = true;
  if (!tracker_) return;
  tracker_->catch_up();
  tracker_->pin(result);
}

TensorImpl Trace::capture(const TensorImpl& tensor) { return captures_.add(tensor, snapshots_); }

Tensor Trace::evaluate(const Tensor& value) {
  const NodeId id = node_of(value);
  const auto pin = [&] {
    if (tracker_) tracker_->pin(id);
  };
  if (std::optional<Tensor> small = small_constants_.evaluate(id)) return pin(), *std::move(small);
  Graph graph = ancestry(graph_, id);
  if (!graph.constant_nodes().back()) {
    throw NeedsValues(cat("compile: the values of a traced ", graph_[id].spec(),
                          " are not known yet, since they depend on an argument"),
                      short_sources(graph_, id));
  }
  pin();
  const Pause pause;
  return call(*build_plan(std::move(graph), eager_settings(cpu_device())), {})[0];
}

Trace::Result Trace::finish(const std::vector<Tensor>& results) {
  Result result;
  for (const Tensor& tensor : results) graph_.outputs.push_back(node_of(tensor));
  for (size_t i = 0; i < arguments_.size(); ++i) {
    auto& input = std::get<Input>(graph_[graph_.inputs[i]].op);
    input.trains = trains_;
    if (impl_of(arguments_[i]).writes == 0) continue;
    input.updated_by = static_cast<int>(graph_.outputs.size());
    graph_.outputs.push_back(node_of(arguments_[i]));
    result.updated_arguments.push_back(i);
  }
  result.late_arguments = late_arguments();
  result.has_assumption = !assumptions_.empty();
  if (result.has_assumption) {
    Tensor holds = assumptions_[0];
    for (const Tensor& other : assumptions_) holds = logical_and(holds, other);
    graph_.outputs.push_back(node_of(holds));
  }
  if (tracker_) {
    tracker_->catch_up();
    result.sized = {tracker_->sizes(), graph_};
  }
  result.captures = std::move(captures_);
  result.graph = pruned(std::move(graph_));
  return result;
}

std::vector<size_t> Trace::late_arguments() const {
  if (first_after_write_ == no_node) return {};
  std::vector<bool> read(graph_.nodes.size());
  for (const Node& node : std::span(graph_.nodes).subspan(first_after_write_)) {
    for (const NodeId operand : node.operands) read[graph_.root_of(operand)] = true;
  }
  for (const NodeId output : graph_.outputs) read[graph_.root_of(output)] = true;
  std::vector<size_t> late;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (read[graph_.inputs[i]] || impl_of(arguments_[i]).writes > 0) late.push_back(i);
  }
  return late;
}

NodeId Trace::node_of(const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  if (impl.is_number()) return graph_.append({.op = Literal{impl.number}, .dtype = impl.dtype});
  if (!impl.is_traced()) return constant_node(impl);
  if (impl.trace != id_) fail_outside_trace();
  if (impl.base && impl.base->writes != impl.writes)
    fail("compile: a view was taken before its tensor was written: take it again after the write");
  return impl.node;
}

NodeId Trace::constant_node(const TensorImpl& captured) {
  const TensorImpl tensor = capture(captured);
  Buffer& buffer = *tensor.buffer;
  if (tensor.device->is_cpu() && element_count(tensor.shape) == 1) {
    buffer.read_on(tensor.device->current_stream());
    return graph_.add_reshape(graph_.add_literal(load_value(tensor.dtype, tensor.data), tensor.dtype), tensor.shape);
  }
  const Constant constant{tensor.buffer, buffer.id(), buffer.version(), tensor.data - buffer.data()};
  return graph_.append({constant, {}, tensor.dtype, tensor.shape, tensor.strides, tensor.alignment()});
}

Tensor Trace::tensor_for(NodeId id, const GivenSizes* given) {
  const Node& node = graph_[id];
  TensorImpl impl{node.dtype, node.shape, row_major_strides(node.shape), &device_, nullptr, nullptr, {}, id_, id};
  if (tracker_) {
    tracker_->catch_up(given);
    if (const Sizes& shape = tracker_->sizes().shapes[id]; any_varies(shape))
      impl.sizes = std::make_shared<Sizes>(shape);
  }
  return Access::tensor(std::move(impl));
}

}  // namespace detail

LabelScope::LabelScope(std::string label) : previous_(std::exchange(detail::current_label(), std::move(label))) {}
LabelScope::~LabelScope() { detail::current_label() = std::move(previous_); }

}  // namespace rabbet
