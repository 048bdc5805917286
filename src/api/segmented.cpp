#include "api/segmented.h"

#include <algorithm>

#include "api/call.h"
#include "api/function.h"
#include "rabbet/views.h"

namespace rabbet::detail {

bool trace_can_be_cut() { return Trace::current() != nullptr && Trace::current()->can_be_cut(); }

SegmentedCall::SegmentedCall(FunctionImpl& function, DeviceImpl& device, bool tune_all, Inquiry* inquiry)
    : function_(function),
      device_(device),
      tune_all_(tune_all),
      inquiry_(inquiry),
      outer_(std::exchange(current(), this)) {
  if (explains()) inquiry_->explanation.device = device.name();
}

SegmentedCall::~SegmentedCall() { current() = outer_; }

SegmentedCall*& SegmentedCall::current() {
  thread_local SegmentedCall* call = nullptr;
  return call;
}

SegmentedCall::Segment SegmentedCall::run_segment(const void* site, std::string_view key,
                                                  const std::vector<Tensor>& arguments, const SegmentBody& body) {
  using Tuning = FunctionImpl::Tuning;
  const Trace::Pause pause;
  const std::vector<Tensor> placed = on_device(arguments);
  const auto segment = function_.specialize_segment(
      device_, placed, tune_all_ ? Tuning::always : Tuning::first_shape_only, site, key, body);
  if (!segment->plan) return {{}, segment->notes};
  if (explains() && !count_repeat(segment->plan, ""))
    list(segment->explanation(inquiry_->timed ? &placed : nullptr), false);
  return {segment->call(placed).value(), segment->notes};
}

void SegmentedCall::note_host_step(std::string_view operation, std::string_view purpose, std::vector<TensorSpec> inputs,
                                   std::vector<TensorSpec> outputs) {
  if (!explains() || count_repeat(nullptr, cat(operation, ' ', current_label()))) return;
  inquiry_->explanation.steps.push_back({.operations = {std::string(operation)},
                                         .labels = {current_label()},
                                         .inputs = std::move(inputs),
                                         .outputs = std::move(outputs),
                                         .winner = {"host", std::string(purpose)}});
}

void SegmentedCall::note_plan(const std::shared_ptr<const Plan>& plan, std::span<const Tensor> arguments) {
  if (!explains() || count_repeat(plan, current_label())) return;
  list(inquiry_->timed ? profile(*plan, arguments) : plan->explanation(), true);
}

void SegmentedCall::list(const Explanation& part, bool eager) {
  Explanation& whole = inquiry_->explanation;
  whole.free_axes.insert(whole.free_axes.end(), part.free_axes.begin(), part.free_axes.end());
  for (Step step : part.steps) {
    if (eager) {
      // The whole process shares an eager plan, so it has no label of its own and offers nothing to pin.
      if (!current_label().empty()) step.labels = {current_label()};
      step.winner.step.clear();
      step.others.clear();
    }
    whole.steps.push_back(std::move(step));
  }
  whole.activation_bytes = std::max(whole.activation_bytes, part.activation_bytes);
  whole.workspace_bytes = std::max(whole.workspace_bytes, part.workspace_bytes);
  whole.constant_bytes += part.constant_bytes;
  whole.build_seconds += part.build_seconds;
}

bool SegmentedCall::count_repeat(const std::shared_ptr<const Plan>& plan, std::string label) {
  std::vector<Step>& steps = inquiry_->explanation.steps;
  const auto [first, is_new] = first_steps_.try_emplace({plan, std::move(label)}, steps.size());
  if (is_new) return false;
  for (Step& step : std::span(steps).subspan(first->second, plan ? plan->explanation().steps.size() : 1)) ++step.runs;
  return true;
}

std::vector<Tensor> SegmentedCall::on_device(std::span<const Tensor> tensors) const {
  const Trace::Pause pause;
  std::vector<Tensor> placed;
  placed.reserve(tensors.size());
  for (const Tensor& tensor : tensors)
    placed.push_back(header_of(tensor).is_number() ? tensor : tensor.to(Access::device(device_)));
  return placed;
}

std::vector<Tensor> SegmentedCall::as_results(std::vector<Tensor> tensors) const {
  tensors = on_device(tensors);
  for (Tensor& tensor : tensors) {
    if (has_other_holders(tensor) || !tensor.is_contiguous()) tensor = clone(tensor);
  }
  return tensors;
}

}  // namespace rabbet::detail
