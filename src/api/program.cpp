#include "api/program.h"

#include <algorithm>

#include "api/call.h"
#include "api/function.h"
#include "rabbet/views.h"

namespace rabbet::detail {

bool trace_can_be_cut() { return Trace::current() != nullptr && Trace::current()->can_be_cut(); }

ProgramCall::ProgramCall(FunctionImpl& function, DeviceImpl& device, bool tune_all, Explanation* explanation)
    : function_(function),
      device_(device),
      tune_all_(tune_all),
      explanation_(explanation),
      outer_(std::exchange(current(), this)) {
  if (explains()) explanation_->device = device.name();
}

ProgramCall::~ProgramCall() { current() = outer_; }

ProgramCall*& ProgramCall::current() {
  thread_local ProgramCall* call = nullptr;
  return call;
}

ProgramCall::Segment ProgramCall::run_segment(const void* site, std::string_view key,
                                              const std::vector<Tensor>& arguments, const SegmentBody& body) {
  using Tuning = FunctionImpl::Tuning;
  const Trace::Pause pause;
  const std::vector<Tensor> placed = on_device(arguments);
  const auto segment = function_.specialize_segment(
      device_, placed, tune_all_ ? Tuning::always : Tuning::first_shape_only, site, key, body);
  if (!segment->plan) return {{}, segment->notes};
  note_plan(segment->plan, false);
  return {call(*segment->plan, placed), segment->notes};
}

void ProgramCall::note_host_step(std::string_view operation, std::string_view purpose, std::vector<TensorSpec> inputs,
                                 std::vector<TensorSpec> outputs) {
  if (!explains() || !noted_.emplace(nullptr, cat(operation, ' ', current_label())).second) return;
  explanation_->steps.push_back({.operations = {std::string(operation)},
                                 .labels = {current_label()},
                                 .inputs = std::move(inputs),
                                 .outputs = std::move(outputs),
                                 .winner = {"host", std::string(purpose)}});
}

void ProgramCall::note_plan(const std::shared_ptr<const Plan>& plan, bool eager) {
  if (!explains() || !noted_.emplace(plan, eager ? current_label() : "").second) return;
  const Explanation& part = plan->explanation();
  for (Step step : part.steps) {
    if (eager) {
      // The whole process shares an eager plan, so it has no label of its own and offers nothing to pin.
      if (!current_label().empty()) step.labels = {current_label()};
      step.winner.step.clear();
      step.others.clear();
    }
    explanation_->steps.push_back(std::move(step));
  }
  explanation_->activation_bytes = std::max(explanation_->activation_bytes, part.activation_bytes);
  explanation_->workspace_bytes = std::max(explanation_->workspace_bytes, part.workspace_bytes);
  explanation_->constant_bytes += part.constant_bytes;
  explanation_->build_seconds += part.build_seconds;
}

std::vector<Tensor> ProgramCall::on_device(std::span<const Tensor> tensors) const {
  const Trace::Pause pause;
  std::vector<Tensor> placed;
  placed.reserve(tensors.size());
  for (const Tensor& tensor : tensors)
    placed.push_back(impl_of(tensor).is_number() ? tensor : tensor.to(Access::device(device_)));
  return placed;
}

std::vector<Tensor> ProgramCall::as_results(std::vector<Tensor> tensors) const {
  tensors = on_device(tensors);
  for (Tensor& tensor : tensors) {
    const bool shared = Access::shared_impl(tensor).use_count() > 1 || impl_of(tensor).buffer.use_count() > 1;
    if (shared || !tensor.is_contiguous()) tensor = clone(tensor);
  }
  return tensors;
}

}  // namespace rabbet::detail
