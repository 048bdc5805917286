#include "api/function.h"

#include <algorithm>
#include <unordered_set>

#include "api/backends.h"
#include "api/batching.h"
#include "api/call.h"
#include "api/composites.h"
#include "core/background.h"
#include "core/faulting_stream.h"
#include "core/key.h"
#include "plan/builder.h"

namespace rabbet::detail {
namespace {

constexpr size_t most_plans = 64;
constexpr size_t most_segments = 1024;
constexpr size_t spare_bytes = size_t{96} << 20;

Function::Body non_empty(Function::Body body) {
  if (!body) fail("compile: the function is empty");
  return body;
}

void check_providers(const CompileOptions& options) {
  const std::vector<std::string>& names = options.providers;
  std::vector<std::string_view> known;
  for (const DeviceKind kind : {DeviceKind::cuda, DeviceKind::cpu}) {
    for (const Provider* provider : providers_for(kind)) {
      known.push_back(provider->name());
      if (!options.libraries && provider->is_library() && contains(names, provider->name()))
        fail("compile: the provider '", provider->name(), "' is a library, but libraries are turned off");
    }
  }
  for (const std::string& name : names) {
    if (!contains(known, name)) fail("compile: there is no provider '", name, "': this build has ", join(known, ", "));
  }
}

std::vector<Destination> destinations_for(const Trace::Result& traced, const std::vector<Tensor>& outputs) {
  const Graph& graph = traced.graph;
  if (const size_t results = graph.outputs.size() - traced.updated_arguments.size(); outputs.size() != results)
    fail("bind: the function has ", results, " results, but ", outputs.size(), " outputs were given");
  std::vector<Destination> destinations;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const TensorImpl& output = impl_of(outputs[i]);
    const TensorSpec result = graph[graph.outputs[i]].spec();
    if (output.spec() != result) fail("bind: result ", i, " is ", result, ", but its output is ", output.spec());
    destinations.push_back({output.strides, output.alignment()});
  }
  return destinations;
}

/// One whose captures were written is there to report that.
bool serves(const Specialization& known, FunctionImpl::Tuning tuning) {
  return (known.tuned || tuning != FunctionImpl::Tuning::always) &&
         (!known.captures.were_shared() || known.captures.were_written());
}

/// Plans of one usage differ in their shapes, and so may their constants and kernels. The least recently used go when
/// all together hold much more than the largest does.
void bound_memory(LruCache<std::shared_ptr<const Specialization>>& cache, const Usage& usage) {
  const auto holdings_of = [&](const auto& known) {
    return known->usage == usage && known->plan ? std::span(known->plan->holdings()) : std::span<const Plan::Holding>();
  };
  size_t largest = 0;
  cache.for_each([&](const auto& known) {
    size_t bytes = 0;
    for (const Plan::Holding& holding : holdings_of(known)) bytes += holding.bytes;
    largest = std::max(largest, bytes);
  });
  std::unordered_set<const void*> counted;
  size_t total = 0;
  cache.erase_if([&](const auto& known) {
    const size_t before = total;
    for (const auto& [what, bytes] : holdings_of(known)) total += counted.insert(what).second ? bytes : 0;
    return total > before && total > 2 * largest + spare_bytes;
  });
}

Key key_for(const DeviceImpl& device, const std::vector<Tensor>& arguments) {
  Key key;
  add_device(key.add(checks_finite(), arguments.size()), device);
  for (const Tensor& argument : arguments) add_layout(key, header_of(argument));
  return key;
}

}  // namespace

void Specialization::check_captures() const {
  if (!captures.were_written()) return;
  fail(
      "a tensor that this function captured was written after it was compiled: compile it again, or pass the tensor as "
      "an argument");
}

std::optional<std::vector<Tensor>> Specialization::call(std::vector<Tensor> arguments) const {
  if (bucket) return bucket->call(*plan, arguments);
  arguments.insert(arguments.end(), numbers.begin(), numbers.end());
  return detail::call(*plan, arguments);
}

Explanation Specialization::explanation(const std::vector<Tensor>* timed_on) const {
  Explanation whole = plan->explanation();
  if (timed_on != nullptr) {
    std::vector<Tensor> arguments = *timed_on;
    arguments.insert(arguments.end(), numbers.begin(), numbers.end());
    whole = bucket ? bucket->profile(*plan, arguments) : profile(*plan, arguments);
  }
  whole.free_axes = free_axes;
  return whole;
}

FunctionImpl::Family::Family(CompileOptions chosen)
    : options(std::move(chosen)),
      templates(most_plans),
      proofs(most_plans),
      plans(most_plans),
      segments(most_segments),
      histories(most_segments) {
  check_providers(options);
}

FunctionImpl::FunctionImpl(Function::Body body, CompileOptions options)
    : body_(non_empty(std::move(body))),
      segmented_(body_.target<SegmentedBody>()),
      family_(std::make_shared<Family>(std::move(options))) {}

FunctionImpl::FunctionImpl(Function::Body body, const FunctionImpl& original)
    : body_(non_empty(std::move(body))),
      segmented_(nullptr),
      family_(original.family_),
      variant_(++family_->variants) {}

FunctionImpl::~FunctionImpl() {
  if (has_background_work_) background::cancel(this);
}

std::vector<Tensor> FunctionImpl::inline_into_trace(const std::vector<Tensor>& arguments) const {
  const std::scoped_lock lock(family_->build_mutex);
  std::vector<Tensor> results = body_(arguments);
  // Results are new tensors here too, even where the body returns an argument, or one value twice.
  for (Tensor& result : results) result = Trace::current()->detached(result);
  return results;
}

DeviceImpl& FunctionImpl::device_for(const std::vector<Tensor>& arguments) const {
  if (family_->options.device) return Access::impl(*family_->options.device);
  if (arguments.empty()) return Access::impl(Device::best());
  DeviceImpl& device = *header_of(arguments[0]).device;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (header_of(arguments[i]).device != &device) {
      fail("argument 0 is on ", device.name(), ", but argument ", i, " is on ", arguments[i].device().name(),
           ": move one with .to(device), or set CompileOptions::device");
    }
  }
  return device;
}

Key FunctionImpl::exact_key(const DeviceImpl& device, const std::vector<Tensor>& arguments) const {
  Key key = key_for(device, arguments);
  key.add(variant_);
  return key;
}

FunctionImpl::Shared FunctionImpl::find(Cache& cache, std::string_view key, Tuning tuning) const {
  const std::scoped_lock lock(family_->plans_mutex);
  const auto* found = cache.find(key);
  return found != nullptr && serves(**found, tuning) ? *found : nullptr;
}

FunctionImpl::Shared FunctionImpl::cached(Cache& cache, std::string_view key, Tuning tuning,
                                          const std::function<Specialization()>& make) {
  if (Shared found = find(cache, key, tuning)) return found;
  const std::scoped_lock build_lock(family_->build_mutex);
  if (Shared found = find(cache, key, tuning)) return found;
  auto made = std::make_shared<const Specialization>(make());
  const std::scoped_lock lock(family_->plans_mutex);
  cache.put(key, made);
  if (made->plan) bound_memory(cache, made->usage);
  return made;
}

FunctionImpl::Request FunctionImpl::request_for(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                Tuning tuning) const {
  const auto trace_whole = [this, &device, &arguments](const RangedTrace* ranged) -> Traced {
    device.current_stream().check_not_captured();
    const std::uint64_t moment = next_moment();
    try {
      return {trace(device, arguments, body_, ranged), {}, moment};
    } catch (const NeedsValues& cut) {
      if (segmented_ == nullptr) throw;
      return {.rest = {.cut = cut.what()}};
    }
  };
  return {{&device, device.target().processors}, arguments, tuning, trace_whole};
}

FunctionImpl::Shared FunctionImpl::specialize(DeviceImpl& device, const std::vector<Tensor>& arguments, Tuning tuning,
                                              const std::vector<Tensor>& destinations) {
  const auto is_cache = [](const Tensor& one) { return header_of(one).deferred != nullptr; };
  if (tuning == Tuning::first_shape_only && destinations.empty() && std::ranges::any_of(arguments, is_cache)) {
    if (Shared step = find_step(device, arguments)) return step;
  }
  Key key = exact_key(device, arguments);
  for (const Tensor& destination : destinations) add_layout(key, impl_of(destination));
  if (Shared found = find(family_->plans, key.view(), tuning)) return found;
  const Request request = request_for(device, arguments, tuning);
  if (!destinations.empty())
    return cached(family_->plans, key.view(), tuning,
                  [&] { return build_exact(request, request.trace(nullptr), destinations); });
  Shared made = specialize_any(request, key.view());
  if (made->plan) prepare_next_call(*made, arguments);
  return made;
}

FunctionImpl::Shared FunctionImpl::specialize_exactly(DeviceImpl& device, const std::vector<Tensor>& arguments) {
  const Request request = request_for(device, arguments, Tuning::first_shape_only);
  return cached(family_->plans, exact_key(device, arguments).view(), request.tuning,
                [&] { return build_exact(request, request.trace(nullptr)); });
}

FunctionImpl::Shared FunctionImpl::specialize_segment(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                      Tuning tuning, const void* site, std::string_view values,
                                                      const SegmentedCall::SegmentBody& body) {
  Key key = key_for(device, arguments);
  key.add(reinterpret_cast<std::uintptr_t>(site), values);
  if (Shared found = find(family_->segments, key.view(), tuning)) return found;
  const auto trace_segment = [&](const RangedTrace* ranged) {
    SegmentedCall::Segment segment;
    const auto noting = [&](const std::vector<Tensor>& inputs) { return (segment = body(inputs)).results; };
    Traced traced{trace(device, arguments, noting, ranged), {.notes = std::move(segment.notes)}};
    if (segment.results.empty()) traced.result.reset();
    return traced;
  };
  return specialize_any(
      {{&device, device.target().processors, site, std::string(values)}, arguments, tuning, trace_segment}, key.view());
}

std::vector<Tensor> FunctionImpl::run_in_segments(DeviceImpl& device, const std::vector<Tensor>& arguments,
                                                  Tuning tuning, Inquiry* inquiry) {
  SegmentedCall segmented(*this, device, tuning == Tuning::always, inquiry);
  return segmented.as_results(segmented_->in_segments(segmented, arguments));
}

Specialization FunctionImpl::build_exact(const Request& request, Traced traced,
                                         const std::vector<Tensor>& destinations) {
  Specialization& made = traced.rest;
  made.tuned = true;
  if (!traced.result) return std::move(made);
  Trace::Result& result = *traced.result;
  if (variant_ > 0 && destinations.empty() && traced.moment != 0)
    return build_from_template(request, std::move(traced));
  PlanSettings settings = settings_for(request.site.device, request.site.device->target());
  if (!destinations.empty()) settings.destinations = destinations_for(result, destinations);
  made.updated_arguments = std::move(result.updated_arguments);
  made.late_arguments = std::move(result.late_arguments);
  made.captures = std::move(result.captures);
  return build(request.site, std::move(result.graph), std::move(made), std::move(settings), &request.tuning);
}

Specialization FunctionImpl::build(const Site& site, Graph graph, Specialization made, PlanSettings settings,
                                   const Tuning* tuning, bool is_step) {
  settings.fuse = !checks_finite();
  made.usage = {variant_, site.device, site.processors, site.segment, is_step};
  settings.may_tune = settings.fuse && tuning != nullptr && (*tuning == Tuning::always || !tuned_.contains(made.usage));
  made.plan = build_plan(std::move(graph), settings);
  made.tuned = settings.may_tune || !settings.fuse;
  if (settings.may_tune) tuned_.insert(made.usage);
  return made;
}

Specialization FunctionImpl::build_from_template(const Request& request, Traced traced) {
  const std::uint64_t moment = std::exchange(traced.moment, 0);
  Trace::Result& result = traced.result.value();
  Numbers numbers(result.graph, moment, family_->options.precision);
  Key key = key_for(*request.site.device, request.arguments);
  key.add(numbers.structure(), result.updated_arguments, result.late_arguments);
  const Template* known = family_->templates.find(key.view());
  Specialization made = known != nullptr ? known->specialization : Specialization{};
  if (known != nullptr && numbers.lift_as(known->numbers)) made.plan = known->plan.lock();
  if (made.plan && serves(made, request.tuning) && !made.captures.were_written()) {
    made.captures.add(result.captures, moment);
  } else {
    numbers.lift(result.graph);
    made = build_exact(request, std::move(traced));
    family_->templates.put(key.view(), {numbers, made, made.plan}).specialization.plan.reset();
  }
  made.numbers = numbers.arguments(*request.site.device);
  return made;
}

bool FunctionImpl::can_batch(const std::vector<TensorSpec>& batch, int64_t rows, const std::vector<size_t>& results) {
  Key key;
  key.add(variant_, rows, results);
  for (const TensorSpec& spec : batch) {
    if (spec.shape.empty() || spec.shape[0] != batch[0].shape[0]) return false;
    key.add(spec.dtype, spec.shape);
  }
  if (batch.empty() || rows < 1 || rows > batch[0].shape[0]) return false;
  if (batch[0].shape[0] == 1) return true;
  const std::scoped_lock lock(family_->build_mutex);
  if (const bool* known = family_->proofs.find(key.view())) return *known;
  try {
    return family_->proofs.put(key.view(), prove_batching(batch, rows, results));
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    return family_->proofs.put(key.view(), false);  // it runs in segments, or a call will report this
  }
}

bool FunctionImpl::prove_batching(const std::vector<TensorSpec>& batch, int64_t rows,
                                  const std::vector<size_t>& results) const {
  const auto graph_for = [&](const std::vector<TensorSpec>& arguments) {
    Trace::Result traced = trace(arguments);
    if (!traced.updated_arguments.empty()) fail("it writes to an argument");
    std::vector<NodeId> wanted;
    for (const size_t result : results) {
      if (result >= traced.graph.outputs.size()) fail("it has no result ", result);
      wanted.push_back(traced.graph.outputs[result]);
    }
    if (!results.empty()) traced.graph.outputs = wanted;
    return std::move(traced.graph);
  };
  const std::uint64_t moment = next_moment();
  const int64_t all = batch[0].shape[0];
  const std::optional<std::string> among_others = formula_of_rows(graph_for(batch), moment, all, rows);
  if (!among_others || rows == all) return among_others.has_value();
  std::vector<TensorSpec> alone = batch;
  for (TensorSpec& spec : alone) spec.shape[0] = rows;
  return *among_others == formula_of(graph_for(alone), moment);
}

Explanation FunctionImpl::predict(const std::vector<TensorSpec>& arguments, const Target& target) {
  const std::scoped_lock lock(family_->build_mutex);
  try {
    return predict_plan(trace(arguments).graph, settings_for(nullptr, target));
  } catch (const NeedsValues& cut) {
    if (segmented_ == nullptr) throw;
    fail("predict: the function runs in segments, which only `explain` with real arguments can show: ", cut.what());
  }
}

void FunctionImpl::pin(const Candidate& candidate) {
  if (candidate.step.empty() || candidate.name.empty()) fail("pin: the candidate must be one that `explain` listed");
  if (!candidate.rejection.empty())
    fail("pin: ", candidate.provider, ' ', candidate.name, " was rejected: ", candidate.rejection);
  const std::scoped_lock lock(family_->build_mutex, family_->plans_mutex);
  family_->pins[candidate.step] = candidate;
  family_->templates.clear();
  family_->plans.clear();
  family_->segments.clear();
}

Trace::Result FunctionImpl::trace(DeviceImpl& device, const std::vector<Tensor>& arguments, const Function::Body& body,
                                  const RangedTrace* ranged) const {
  const LabelScope unlabelled("");  // the plan will serve calls under other labels
  family_->snapshots.prune();
  Trace trace(device, segmented_ != nullptr, &family_->snapshots);
  std::vector<Tensor> inputs;
  inputs.reserve(arguments.size());
  if (ranged != nullptr) trace.follow_sizes(ranged->speculates());
  for (const Tensor& argument : arguments) {
    const TensorImpl& like = header_of(argument);
    inputs.push_back(ranged != nullptr ? trace.input(like, ranged->argument_shape(inputs.size())) : trace.input(like));
  }
  return trace.finish(body(inputs));
}

Trace::Result FunctionImpl::trace(const std::vector<TensorSpec>& arguments) const {
  std::vector<Tensor> shapes;
  for (const TensorSpec& spec : arguments) {
    check_shape("predict", spec.shape);
    shapes.push_back(Access::tensor({spec.dtype, spec.shape, row_major_strides(spec.shape), &cpu_device()}));
  }
  return trace(cpu_device(), shapes, body_);
}

PlanSettings FunctionImpl::settings_for(DeviceImpl* device, const Target& target) const {
  Providers providers = providers_for(target.kind);
  if (!family_->options.libraries)
    std::erase_if(providers, [](const Provider* provider) { return provider->is_library(); });
  return {.device = device,
          .target = target,
          .providers = std::move(providers),
          .decompose = decompose,
          .options = family_->options,
          .pins = family_->pins,
          .persistent = true};
}

}  // namespace rabbet::detail
