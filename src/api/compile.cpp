#include "rabbet/compile.h"

#include <algorithm>
#include <charconv>

#include "api/backends.h"
#include "api/call.h"
#include "api/function.h"
#include "core/joined_capture.h"

namespace rabbet {

using namespace detail;

/// Keeps alive all that its graphs point to.
class detail::BindingImpl {
 public:
  explicit BindingImpl(Function source) : function(std::move(source)) {}

  Function function;  ///< Runs in its place under a FiniteCheck.
  std::shared_ptr<const Specialization> specialization;
  std::vector<Tensor> inputs;
  std::vector<Tensor> arguments;  ///< The inputs, and then the specialization's numbers.
  std::vector<Tensor> outputs;

  std::mutex mutex;
  std::vector<std::byte*> addresses;
  StreamImpl* stream = nullptr;  ///< The one that the instance was recorded for.
  Plan::Instance instance;

  void record_for(StreamImpl& current) {
    current.check_not_captured();
    gather_addresses(*specialization->plan, arguments, outputs, current, addresses);
    if (stream == &current) return;
    instance = specialization->plan->bind(addresses, current);
    stream = &current;
  }
};

void detail::check_argument_count(size_t expected, size_t given) {
  if (expected != given) fail("the compiled function takes ", expected, " tensors, but got ", given);
}

namespace {

using Tuning = FunctionImpl::Tuning;

std::vector<Tensor> moved_to(DeviceImpl& device, std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.to(Access::device(device));
  return tensors;
}

/// Builds what a call would use. A function that runs in segments has to run for that, and has no one plan to return.
std::shared_ptr<const Specialization> prepared(FunctionImpl& function, const std::vector<Tensor>& arguments,
                                               Tuning tuning, Inquiry* segments = nullptr) {
  const Trace::Pause pause;
  DeviceImpl& device = function.device_for(arguments);
  const std::vector<Tensor> placed = moved_to(device, arguments);
  std::shared_ptr<const Specialization> specialization = function.specialize(device, placed, tuning);
  if (!specialization->plan) function.run_in_segments(device, placed, tuning, segments);
  return specialization;
}

/// Nothing if the call has to be made again.
std::optional<std::vector<Tensor>> call_bucket(FunctionImpl& function, const Specialization& specialization,
                                               const std::vector<Tensor>& arguments) {
  DeviceImpl& device = specialization.plan->device();
  try {
    std::optional<std::vector<Tensor>> results = specialization.bucket->call(*specialization.plan, arguments);
    if (!results) function.stop_speculating(device, arguments);
    return results;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    // The message for a bad index would give the capacity as the size of its axis.
    if (!device.is_cpu()) throw;
    return function.specialize_exactly(device, arguments)->call(arguments);
  }
}

/// Arguments that lie on another device get their new values from the copies that were `placed`.
std::vector<Tensor> call_updating(const Function& function, const Specialization& specialization,
                                  const std::vector<Tensor>& arguments, std::vector<Tensor> placed) {
  const std::vector<size_t>& updated = specialization.updated_arguments;
  const std::vector<size_t> early = overlapping_updates(arguments, updated, specialization.late_arguments);
  for (const size_t i : early) placed[i] = clone(placed[i]);
  std::vector<Tensor> results = early.empty() ? specialization.call(placed).value() : function.run(placed);
  for (const size_t i : updated) {
    if (placed[i].device() != arguments[i].device()) arguments[i].copy_from(placed[i]);
  }
  return results;
}

Target parse_target(std::string_view name) {
  if (name == "cpu") return cpu_device().target();
  int number = 0;
  if (constexpr std::string_view prefix = "sm_"; name.starts_with(prefix)) {
    const char* end = std::from_chars(name.begin() + prefix.size(), name.end(), number).ptr;
    if (const std::string_view rest(end, name.end()); !rest.empty() && rest != "a") number = 0;
  }
  if (number < 50) fail("unknown target '", name, "': expected cpu, or a GPU such as sm_90");
  if (providers_for(DeviceKind::cuda).empty())
    fail("cannot plan for ", name, ": this build of Rabbet has no CUDA back end");
  return Target::gpu(number);
}

}  // namespace

Function::Function(Body body, CompileOptions options)
    : impl_(std::make_shared<FunctionImpl>(std::move(body), std::move(options))) {}

Function Function::variant(Body body) const {
  Function other = *this;
  other.impl_ = std::make_shared<FunctionImpl>(std::move(body), *impl_);
  return other;
}

std::vector<Tensor> Function::run(const std::vector<Tensor>& arguments) const {
  if (Trace::current() != nullptr) return impl_->inline_into_trace(arguments);
  DeviceImpl& device = impl_->device_for(arguments);
  std::vector<Tensor> placed = moved_to(device, arguments);
  const auto specialization = impl_->specialize(device, placed, Tuning::first_shape_only);
  if (!specialization->plan) return impl_->run_in_segments(device, placed, Tuning::first_shape_only);
  specialization->check_captures();
  std::optional<JoinedCapture> capture;
  if (StreamImpl& stream = device.current_stream(); stream.is_captured() && !checks_finite()) {
    capture.emplace(stream).keep(specialization);
    for (const Tensor& argument : placed) {
      const BufferPtr& buffer = impl_of(argument).buffer;
      if (buffer && !buffer->is_callers()) capture->keep(buffer);
    }
    for (const size_t i : specialization->updated_arguments) {
      if (const BufferPtr& buffer = impl_of(arguments[i]).buffer) buffer->share();  // each replay writes it unseen
    }
  }
  if (specialization->bucket) {
    std::optional<std::vector<Tensor>> results = call_bucket(*impl_, *specialization, placed);
    return results ? *std::move(results) : run(placed);
  }

  if (!specialization->updated_arguments.empty())
    return call_updating(*this, *specialization, arguments, std::move(placed));
  return specialization->call(std::move(placed)).value();
}

void Function::warm_up(const std::vector<Tensor>& arguments) const {
  const std::shared_ptr<const Plan> plan = prepared(*impl_, arguments, Tuning::always)->plan;
  if (!plan) return;
  plan->device().current_stream().check_not_captured();
  plan->prepare(plan->device().current_stream());
}

Binding Function::bind(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) const {
  const Trace::Pause pause;
  if (outputs.empty() && inputs.empty()) fail("bind: there are no outputs");
  DeviceImpl& device = *impl_of(outputs.empty() ? inputs[0] : outputs[0]).device;
  for (const Tensor& output : outputs) check_writable("bind", impl_of(output));
  for (const auto* tensors : {&inputs, &outputs}) {
    for (const Tensor& tensor : *tensors) {
      if (impl_of(tensor).device != &device)
        fail("bind: one tensor is on ", device.name(), " and another on ", tensor.device().name());
    }
  }
  if (!inputs.empty() && &impl_->device_for(inputs) != &device)
    fail("bind: the tensors are on ", device.name(), ", but the function runs on ", impl_->device_for(inputs).name());
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    const auto overlaps = [&](const Tensor& other) { return may_overlap(impl_of(*output), impl_of(other)); };
    if (std::ranges::any_of(inputs, overlaps) || std::any_of(outputs.begin(), output, overlaps))
      fail("bind: an output overlaps another bound tensor");
  }
  auto binding = std::make_shared<BindingImpl>(*this);
  binding->specialization = impl_->specialize(device, inputs, Tuning::always, outputs);
  if (!binding->specialization->plan)
    fail("bind: the function runs in segments, which no one graph can hold: ", binding->specialization->cut);
  const Specialization& made = *binding->specialization;
  if (outputs.empty() && (made.updated_arguments.empty() || !made.plan->results().empty()))
    fail("bind: there are no outputs, which suits only a function that writes to its arguments and returns nothing");
  if (const auto early = overlapping_updates(inputs, made.updated_arguments, made.late_arguments); !early.empty())
    fail("bind: input ", early[0], " overlaps one that the function writes to");
  binding->inputs = binding->arguments = inputs;
  binding->arguments.insert(binding->arguments.end(), made.numbers.begin(), made.numbers.end());
  binding->outputs = outputs;
  binding->record_for(device.current_stream());
  return Binding(std::move(binding));
}

Explanation Function::explain(const std::vector<Tensor>& arguments) const {
  Inquiry segments;
  const auto specialization = prepared(*impl_, arguments, Tuning::first_shape_only, &segments);
  return specialization->plan ? specialization->explanation() : segments.explanation;
}

Explanation Function::profile(const std::vector<Tensor>& arguments) const {
  const Trace::Pause pause;
  DeviceImpl& device = impl_->device_for(arguments);
  const std::vector<Tensor> placed = moved_to(device, arguments);
  const auto specialization = impl_->specialize(device, placed, Tuning::first_shape_only);
  specialization->check_captures();
  if (specialization->plan) return specialization->explanation(&placed);
  Inquiry segments{.timed = true};
  impl_->run_in_segments(device, placed, Tuning::first_shape_only, &segments);
  return segments.explanation;
}

Explanation Function::predict(const std::vector<TensorSpec>& arguments, std::string_view target) const {
  Explanation explanation = impl_->predict(arguments, parse_target(target));
  explanation.device = target;
  return explanation;
}

bool Function::can_batch(const std::vector<TensorSpec>& batch, std::int64_t rows,
                         const std::vector<std::size_t>& results) const {
  return impl_->can_batch(batch, rows, results);
}

void Function::pin(const Candidate& candidate) const { impl_->pin(candidate); }

Tensor Function::only_result(std::vector<Tensor> results) {
  if (results.size() > 1) fail("the compiled function has ", results.size(), " results: call run() to get them all");
  return results.empty() ? Tensor() : std::move(results[0]);
}

void Binding::operator()() const {
  if (Trace::current() != nullptr) fail("a Binding cannot be called inside `compile`: call its Function");
  const std::scoped_lock lock(impl_->mutex);
  impl_->specialization->check_captures();
  if (impl_->specialization->captures.were_shared()) {
    const Binding renewed = impl_->function.bind(impl_->inputs, impl_->outputs);
    impl_->specialization = renewed.impl_->specialization;
    impl_->arguments = renewed.impl_->arguments;
    impl_->stream = nullptr;
  }
  if (checks_finite()) {
    const std::vector<Tensor> results = impl_->function.run(impl_->inputs);
    for (size_t i = 0; i < results.size(); ++i) impl_->outputs[i].copy_from(results[i]);
    return;
  }
  const Plan& plan = *impl_->specialization->plan;
  StreamImpl& stream = plan.device().current_stream();
  impl_->record_for(stream);
  plan.run_bound(impl_->instance, impl_->addresses, stream);
}

}  // namespace rabbet
