#include "api/function.h"

#include <algorithm>

#include "api/backends.h"
#include "api/call.h"
#include "core/key.h"
#include "plan/builder.h"

namespace rabbet::detail {
namespace {

constexpr size_t most_plans = 64;
constexpr size_t most_segments = 1024;

void check_providers(const CompileOptions& options) {
  const std::vector<std::string>& names = options.providers;
  std::vector<std::string_view> known;
  for (const DeviceKind kind : {DeviceKind::cuda, DeviceKind::cpu}) {
    for (const Provider* provider : providers_for(kind)) {
      known.push_back(provider->name());
      if (!options.libraries && provider->is_library() && std::ranges::count(names, provider->name()) > 0)
        fail("compile: the provider '", provider->name(), "' is a library, but libraries are turned off");
    }
  }
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0)
      fail("compile: there is no provider '", name, "': this build has ", join(known, ", "));
  }
}

std::vector<Destination> destinations_for(const Trace::Result& traced, const std::vector<Tensor>& outputs) {
  const Graph& graph = traced.graph;
  if (!traced.updated_arguments.empty()) fail("bind: the function writes to an argument: return the new value instead");
  if (outputs.size() != graph.outputs.size()) {
    fail("bind: the function has ", graph.outputs.size(), " results, but ", outputs.size(), " outputs were given");
  }
  std::vector<Destination> destinations;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const TensorImpl& output = impl_of(outputs[i]);
    const TensorSpec result = graph[graph.outputs[i]].spec();
    if (output.spec() != result) fail("bind: result ", i, " is ", result, ", but its output is ", output.spec());
    destinations.push_back({output.strides, output.alignment()});
  }
  return destinations;
}

Key key_for(const DeviceImpl& device, const std::vector<Tensor>& arguments) {
  Key key;
  add_device(key.add(checks_finite(), arguments.size()), device);
  for (const Tensor& argument : arguments) add_layout(key, impl_of(argument));
  return key;
}

}  // namespace

void Specialization::check_captures() const {
  for (const Capture& capture : captures) {
    if (capture.buffer->version() != capture.version) {
      fail(
          "a tensor that this function captured was written after it was compiled: compile it again, or pass the "
          "tensor as an argument");
    }
  }
}

FunctionImpl::FunctionImpl(Function::Body body, CompileOptions options)
    : body_(std::move(body)),
      program_(body_.target<Program>()),
      options_(std::move(options)),
      plans_(most_plans),
      segments_(most_segments) {
  if (!body_) fail("compile: the function is empty");
  check_providers(options_);
}

std::vector<Tensor> FunctionImpl::inline_into_trace(const std::vector<Tensor>& arguments) const {
  const std::scoped_lock lock(build_mutex_);
  std::vector<Tensor> results = body_(arguments);
  // Results are new tensors here too, even where the body returns an argument, or one value twice.
  for (Tensor& result : results) result = Trace::current()->detached(result);
  return results;
}

DeviceImpl& FunctionImpl::device_for(const std::vector<Tensor>& arguments) const {
  if (options_.device) return Access::impl(*options_.device);
  if (arguments.empty()) return Access::impl(Device::best());
  DeviceImpl& device = *impl_of(arguments[0]).device;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (impl_of(arguments[i]).device != &device) {
      fail("argument 0 is on ", device.name(), ", but argument ", i, " is on ", arguments[i].device().name(),
           ": move one with .to(device), or set CompileOptions::device");
    }
  }
  return device;
}

template <class Make>
std::shared_ptr<const Specialization> FunctionImpl::cached(Cache& cache, std::string_view key, Tuning tuning,
                                                           const Make& make) {
  const auto find = [&] {
    const std::scoped_lock lock(plans_mutex_);
    const auto* found = cache.find(key);
    return found != nullptr && ((*found)->tuned || tuning != Tuning::always) ? *found : nullptr;
  };
  if (auto found = find()) return found;
  const std::scoped_lock build_lock(build_mutex_);
  if (auto found = find()) return found;
  auto made = std::make_shared<const Specialization>(make());
  const std::scoped_lock lock(plans_mutex_);
  return cache.put(key, std::move(made));
}

std::shared_ptr<const Specialization> FunctionImpl::specialize(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                               Tuning tuning, const std::vector<Tensor>& destinations) {
  Key key = key_for(device, arguments);
  for (const Tensor& destination : destinations) add_layout(key, impl_of(destination));
  return cached(plans_, key.view(), tuning, [&] {
    try {
      return build(device, trace(device, arguments, body_), tuning, nullptr, destinations);
    } catch (const NeedsValues& cut) {
      if (program_ == nullptr) throw;
      return Specialization{.tuned = true, .cut = cut.what()};
    }
  });
}

std::shared_ptr<const Specialization> FunctionImpl::specialize_segment(DeviceImpl& device,
                                                                       const std::vector<Tensor>& arguments,
                                                                       Tuning tuning, const void* site,
                                                                       std::string_view values,
                                                                       const ProgramCall::SegmentBody& body) {
  Key key = key_for(device, arguments);
  return cached(segments_, key.add(reinterpret_cast<std::uintptr_t>(site), values).view(), tuning, [&] {
    ProgramCall::Segment segment;
    Trace::Result traced = trace(device, arguments, [&](const std::vector<Tensor>& inputs) {
      segment = body(inputs);
      return segment.results;
    });
    Specialization made =
        segment.results.empty() ? Specialization{.tuned = true} : build(device, std::move(traced), tuning, site, {});
    made.notes = std::move(segment.notes);
    return made;
  });
}

std::vector<Tensor> FunctionImpl::run_in_segments(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                  Tuning tuning, Inquiry* inquiry) {
  ProgramCall program(*this, device, tuning == Tuning::always, inquiry);
  return program.as_results(program_->in_segments(program, arguments));
}

Specialization FunctionImpl::build(DeviceImpl& device, Trace::Result traced, Tuning tuning, const void* site,
                                   const std::vector<Tensor>& destinations) {
  PlanSettings settings = settings_for(&device, device.target());
  settings.fuse = !checks_finite();
  const std::tuple<const DeviceImpl*, int, const void*> place(&device, settings.target.processors, site);
  settings.may_tune = settings.fuse && (tuning == Tuning::always || !tuned_.contains(place));
  if (!destinations.empty()) settings.destinations = destinations_for(traced, destinations);
  Specialization built{build_plan(std::move(traced.graph), settings), std::move(traced.updated_arguments),
                       std::move(traced.late_arguments), std::move(traced.captures),
                       settings.may_tune || !settings.fuse};
  if (settings.may_tune) tuned_.insert(place);
  return built;
}

Explanation FunctionImpl::predict(const std::vector<TensorSpec>& arguments, const Target& target) {
  std::vector<Tensor> shapes;
  for (const TensorSpec& spec : arguments) {
    check_shape("predict", spec.shape);
    shapes.push_back(Access::tensor({spec.dtype, spec.shape, row_major_strides(spec.shape), &cpu_device()}));
  }
  const std::scoped_lock lock(build_mutex_);
  try {
    return predict_plan(trace(cpu_device(), shapes, body_).graph, settings_for(nullptr, target));
  } catch (const NeedsValues& cut) {
    if (program_ == nullptr) throw;
    fail("predict: the function runs in segments, which only `explain` with real arguments can show: ", cut.what());
  }
}

void FunctionImpl::pin(const Candidate& candidate) {
  if (candidate.step.empty() || candidate.name.empty()) fail("pin: the candidate must be one that `explain` listed");
  if (!candidate.rejection.empty())
    fail("pin: ", candidate.provider, ' ', candidate.name, " was rejected: ", candidate.rejection);
  const std::scoped_lock lock(build_mutex_, plans_mutex_);
  pins_[candidate.step] = candidate;
  plans_.clear();
  segments_.clear();
}

Trace::Result FunctionImpl::trace(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                  const Function::Body& body) const {
  const LabelScope unlabelled("");  // the plan will serve calls under other labels
  Trace trace(device, program_ != nullptr);
  std::vector<Tensor> inputs;
  inputs.reserve(arguments.size());
  for (const Tensor& argument : arguments) inputs.push_back(trace.input(impl_of(argument)));
  return trace.finish(body(inputs));
}

PlanSettings FunctionImpl::settings_for(DeviceImpl* device, const Target& target) const {
  Providers providers = providers_for(target.kind);
  if (!options_.libraries) std::erase_if(providers, [](const Provider* provider) { return provider->is_library(); });
  return {.device = device,
          .target = target,
          .providers = std::move(providers),
          .options = options_,
          .pins = pins_,
          .persistent = true};
}

}  // namespace rabbet::detail
