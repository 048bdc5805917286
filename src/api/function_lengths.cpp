// How a function serves lengths that change: which calls get a bucket's plan, and which buckets are built ahead.
#include <algorithm>

#include "api/call.h"
#include "api/function.h"
#include "core/background.h"
#include "core/key.h"
#include "core/parallel.h"

namespace rabbet::detail {
namespace {

/// A decoder takes longer over so many tokens than the background does to build a plan.
constexpr int64_t least_lead = 512;
/// Once calls have waited for so many buckets, the lengths are taken to be all over the place.
constexpr size_t scattered_buckets = 3;
constexpr const char* exact_is_cheaper = "a plan for each size costs less here";

/// The same, but for one length. Nothing if the trace does not serve that.
std::optional<RangedTrace::Lengths> with_length(const RangedTrace& trace, RangedTrace::Lengths lengths, size_t symbol,
                                                int64_t length) {
  lengths[symbol] = length;
  lengths = trace.symbols().completed(std::move(lengths));
  return trace.symbols().evaluate(lengths) ? std::optional(lengths) : std::nullopt;
}

Key bucket_key(const RangedTrace& trace, const RangedTrace::Lengths& lengths) {
  Key key;
  key.add("bucket", trace.id(), trace.buckets(lengths));
  return key;
}

}  // namespace

const LengthHints& FunctionImpl::hints_for(const Site& site) const {
  return segmented_ != nullptr && site.segment == nullptr ? segmented_->hints : immortal<LengthHints>();
}

LengthHistory& FunctionImpl::history_for(const Site& site, const std::vector<Tensor>& arguments) const {
  Key key;
  add_device(key.add(variant_, reinterpret_cast<std::uintptr_t>(site.segment), site.values), *site.device);
  for (const Tensor& argument : arguments) {
    const TensorImpl& given = header_of(argument);
    key.add(
        given.dtype, given.shape.size(),
        !given.deferred && !is_row_major(given.shape, given.strides) && is_channels_last(given.shape, given.strides));
  }
  LengthHistory* known = family_->histories.find(key.view());
  return known != nullptr ? *known : family_->histories.put(key.view(), LengthHistory(site.segment == nullptr));
}

void FunctionImpl::stop_speculating(DeviceImpl& device, const std::vector<Tensor>& arguments) {
  const std::scoped_lock lock(family_->plans_mutex);
  history_for({&device}, arguments).stop_speculating();
}

/// A decoder's step, with no key of all its arguments' layouts: the device waits while that is made.
FunctionImpl::Shared FunctionImpl::find_step(DeviceImpl& device, const std::vector<Tensor>& arguments) const {
  const Site site{&device, device.target().processors};
  const LengthHints& hints = hints_for(site);
  const auto is_plain = [](const Tensor& one) { return !header_of(one).is_traced() && !header_of(one).is_number(); };
  if (hints.axes.empty() || checks_finite() || !std::ranges::all_of(arguments, is_plain)) return nullptr;
  std::unique_lock lock(family_->plans_mutex);
  LengthHistory& history = history_for(site, arguments);
  if (!history.speculates()) return nullptr;
  const auto [entry, match] = history.find(arguments);
  if (entry == nullptr || entry->trace->graph() == nullptr || !entry->trace->is_step(match.lengths)) return nullptr;
  const Key key = bucket_key(*entry->trace, match.lengths);
  lock.unlock();
  Shared found = find(cache_for(site), key.view(), Tuning::first_shape_only);
  return found && found->bucket->was_used() && found->bucket->holds(match.values) ? found : nullptr;
}

FunctionImpl::Shared FunctionImpl::specialize_any(const Request& request, std::string_view key) {
  const auto& [site, arguments, tuning, trace] = request;
  const auto exact = [&](const std::vector<FreeAxis>& free_axes = {}) {
    return cached(cache_for(request.site), key, request.tuning, [&] {
      Specialization made = build_exact(request, request.trace(nullptr));
      made.free_axes = free_axes;
      return made;
    });
  };
  if (checks_finite() || std::ranges::any_of(arguments, [](const Tensor& one) { return header_of(one).is_number(); }))
    return exact();

  std::unique_lock lock(family_->plans_mutex);
  const LengthHints& hints = hints_for(site);
  LengthHistory* history = &history_for(site, arguments);
  const auto are_its = [&](const std::vector<Shape>& shapes) {
    return std::ranges::equal(shapes, request.arguments, {}, {}, [](const Tensor& one) { return one.shape(); });
  };
  if (!history->wants_range(arguments, key, hints) ||
      (hints.axes.empty() && (tuning == Tuning::always || std::ranges::any_of(hints.built_shapes, are_its))))
    return lock.unlock(), exact();
  auto found = history->find(arguments);
  while (found.first == nullptr) {
    lock.unlock();
    const std::scoped_lock build_lock(family_->build_mutex);
    if (Shared other = find(cache_for(site), key, tuning)) return other;
    lock.lock();
    history = &history_for(site, arguments);
    found = history->find(arguments);
    if (found.first != nullptr) break;
    if (history->kinds().size() != arguments.size()) return lock.unlock(), exact();  // it was forgotten meanwhile
    const AxisKinds kinds = history->kinds();
    const bool speculates = history->speculates();
    lock.unlock();
    if (Shared made = trace_range(request, key, kinds, speculates)) return made;
    lock.lock();
    found = history_for(site, arguments).find(arguments);
    if (found.first == nullptr) return lock.unlock(), exact();
  }
  const LengthHistory::Entry entry = *found.first;
  const RangedTrace::Match& match = found.second;
  lock.unlock();

  if (entry.trace->graph() == nullptr) return entry.common;
  if (!entry.trace->pays(match, site.device->target()))
    return exact(entry.trace->free_axes(match.lengths, exact_is_cheaper));
  bool was_built = false;
  Shared bucket = bucket_for(site, entry, match.lengths, &tuning, &was_built);
  if (!bucket->bucket->holds(match.values)) return exact();
  if (was_built) {
    lock.lock();
    if (LengthHistory::Entry* kept = history_for(site, arguments).find(*entry.trace)) ++kept->buckets;
    lock.unlock();
  }
  if (bucket->bucket->is_first_use()) look_ahead(site, entry, *bucket->bucket, match.lengths, was_built);
  return bucket;
}

/// Gives the call's own plan if the trace serves no range, so that it is not made twice. Else the history has it.
FunctionImpl::Shared FunctionImpl::trace_range(const Request& request, std::string_view key, const AxisKinds& kinds,
                                               bool speculates) {
  const auto ranged = std::make_shared<RangedTrace>(request.arguments, kinds, speculates);
  if (const auto& sum = hints_for(request.site).sum) ranged->guard_sum(*sum);
  const bool has_symbols = ranged->symbols().count() > 0;
  Traced traced = request.trace(has_symbols ? ranged.get() : nullptr);
  std::optional<Trace::Result>& result = traced.result;
  const bool writes = result && !result->updated_arguments.empty();
  const bool assumes = result && result->has_assumption;
  ranged->finish(result && !writes ? std::move(result->sized) : std::nullopt, assumes);
  const std::optional<RangedTrace::Match> match = ranged->match(request.arguments);

  const bool has_range = match && !writes && !ranged->free_symbols().empty();
  if (has_range) {
    auto common = std::make_shared<Specialization>(traced.rest);
    common->tuned = true;
    if (result) common->captures = result->captures;
    const std::scoped_lock lock(family_->plans_mutex);
    history_for(request.site, request.arguments).add({ranged, std::move(common)});
  }
  if (has_range && ranged->pays(*match, request.site.device->target())) return nullptr;
  return cached(cache_for(request.site), key, request.tuning, [&] {
    Specialization made = build_exact(request, assumes ? request.trace(nullptr) : std::move(traced));
    if (match)
      made.free_axes =
          ranged->free_axes(match->lengths, has_range ? exact_is_cheaper : "the function writes to an argument");
    return made;
  });
}

FunctionImpl::Shared FunctionImpl::bucket_for(const Site& site, const LengthHistory::Entry& entry,
                                              const RangedTrace::Lengths& lengths, const Tuning* tuning,
                                              bool* was_built) {
  const RangedTrace& trace = *entry.trace;
  const Key key = bucket_key(trace, lengths);
  return cached(cache_for(site), key.view(), tuning != nullptr ? *tuning : Tuning::first_shape_only, [&] {
    const auto bucket = std::make_shared<Bucket>(entry.trace, trace.capacity(lengths));
    Specialization made = (std::scoped_lock(family_->plans_mutex), *entry.common);
    site.device->current_stream().copy_boxes({});  // loads that kernel, so that no call waits for it
    made.bucket = bucket;
    made.free_axes = trace.free_axes(bucket->capacity());
    PlanSettings settings = settings_for(site.device, site.device->target());
    settings.passing = bucket->passing();
    if (tuning == nullptr) settings.options.on_progress = nullptr;
    if (was_built != nullptr) *was_built = true;
    return build(site, bucket->take_graph(), std::move(made), std::move(settings), tuning, trace.is_step(lengths));
  });
}

/// A call always runs on its own bucket's plan, and waits if it has to, so its bits never depend on timing.
void FunctionImpl::look_ahead(const Site& site, const LengthHistory::Entry& entry, const Bucket& bucket,
                              const RangedTrace::Lengths& lengths, bool was_built) {
  const RangedTrace& trace = *entry.trace;
  if (const std::optional<size_t> symbol = trace.cache_symbol(); symbol && trace.is_step(lengths)) {
    for (int64_t end = bucket.capacity()[*symbol];;) {
      const auto next = with_length(trace, lengths, *symbol, end + 1);
      if (!next) return;
      if (!was_built || end - lengths[*symbol] >= least_lead) return build_later(site, entry, *next);
      try {
        end = bucket_for(site, entry, *next, nullptr)->bucket->capacity()[*symbol];
      } catch (const Error&) {
        return;  // the call that needs it will report this
      }
      if (end < (*next)[*symbol]) return;
    }
  }
  // On the CPU a plan takes less time to build than to run, and the background would take a core from the calls.
  if (site.device->is_cpu() || !was_built || entry.buckets + 1 < scattered_buckets || trace.free_symbols().size() != 1)
    return;
  const size_t symbol = trace.free_symbols()[0];
  RangedTrace::Lengths other = lengths;
  for (int64_t length = 8; length <= bucket.capacity()[symbol] + 1; length = trace.buckets(other)[symbol] + 1) {
    other[symbol] = length;
    if (const auto served = with_length(trace, lengths, symbol, length)) build_later(site, entry, *served);
  }
}

void FunctionImpl::build_later(const Site& site, const LengthHistory::Entry& entry,
                               const RangedTrace::Lengths& lengths) {
  has_background_work_ = true;
  background::submit(this, [this, site, entry, lengths, threads = thread_count()] {
    const std::unique_lock lock(family_->build_mutex, std::try_to_lock);
    if (!lock) return false;
    set_thread_count(threads);
    bucket_for(site, entry, lengths, nullptr);
    return true;
  });
}

void FunctionImpl::prepare_next_call(const Specialization& made, const std::vector<Tensor>& arguments) {
  if (segmented_ == nullptr || !segmented_->hints.next_call || checks_finite()) return;
  DeviceImpl& device = made.plan->device();
  std::optional<RangedTrace::Match> match;
  const auto result = [&](size_t i) {
    TensorSpec spec = made.plan->results()[i].spec;
    if (made.bucket && !match) match = made.bucket->trace().match(arguments);
    for (size_t axis = 0; match && axis < spec.shape.size(); ++axis)
      spec.shape[axis] = made.bucket->trace().result_shape(i)[axis].at(match->values);
    return spec;
  };
  std::vector<Tensor> next;
  for (const auto& [shape, dtype] : segmented_->hints.next_call(arguments, result))
    next.push_back(Access::tensor({dtype, shape, row_major_strides(shape), &device}));
  if (next.empty()) return;
  try {
    const Key key = exact_key(device, next);
    if (!find(family_->plans, key.view(), Tuning::first_shape_only))
      specialize_any(request_for(device, next, Tuning::first_shape_only), key.view());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that call may never come, and will report this if it does
  }
}

}  // namespace rabbet::detail
