#include "api/dispatch.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include "api/backends.h"
#include "api/call.h"
#include "api/segmented.h"
#include "api/trace.h"
#include "core/engine_cache.h"
#include "core/lru.h"
#include "core/per_thread.h"
#include "graph/shape_rules.h"
#include "plan/builder.h"
#include "rabbet/compile.h"

namespace rabbet::detail {
namespace {

using Body = std::function<std::vector<Tensor>(Trace&, Operands)>;

enum class KeyKind : std::uint8_t { primitive, fused };

/// Such as an FFT's tables.
size_t held_bytes(const Plan& plan) {
  size_t bytes = 0;
  for (const Plan::Holding& holding : plan.holdings()) bytes += holding.bytes;
  return bytes;
}

constexpr size_t most_held_bytes = size_t{64} << 20;
constexpr size_t recent_plans = 256;

class EagerPlans {
 public:
  std::shared_ptr<const Plan> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto* plan = plans_.find(key);
    return plan != nullptr ? *plan : nullptr;
  }

  void put(const std::string& key, std::shared_ptr<const Plan> plan) {
    const std::scoped_lock lock(mutex_);
    if (held_bytes(*plans_.put(key, std::move(plan))) == 0) return;
    size_t total = 0;
    plans_.erase_if([&](const auto& known) {
      const size_t before = std::exchange(total, total + held_bytes(*known));
      return before > 0 && total > before && total > most_held_bytes;
    });
  }

 private:
  std::mutex mutex_;
  LruCache<std::shared_ptr<const Plan>> plans_{4096};
};

/// A thread's own memory of a plan, which it finds with no lock and no shared count.
struct RecentPlan {
  std::string key;
  std::shared_ptr<const Plan> plan;

  static std::unique_ptr<RecentPlan>& bucket_for(const Key& key) {
    return per_thread<std::array<std::unique_ptr<RecentPlan>, recent_plans>, RecentPlan>()[key.hash() % recent_plans];
  }
};

/// Kept between calls: an eager operation has no time to allocate.
Key& fresh_key(KeyKind kind) {
  Key& key = per_thread<Key, EagerPlans>();
  key.clear();
  return key.add(kind);
}

[[gnu::noinline]] std::shared_ptr<const Plan> plan_eagerly(const std::string& key, DeviceImpl& device,
                                                           Operands operands, const Tensor* out, const Body& body) {
  Graph graph;
  {
    const LabelScope unlabelled("");  // the plan will serve calls under other labels
    Trace trace(device);
    std::vector<Tensor> inputs;
    for (const Tensor& operand : operands) inputs.push_back(trace.input(impl_of(operand)));
    graph = trace.finish(body(trace, inputs)).graph;
  }
  PlanSettings settings = eager_settings(device);
  if (out != nullptr) settings.destinations = {{impl_of(*out).strides, impl_of(*out).alignment()}};
  std::shared_ptr<const Plan> plan = build_plan(std::move(graph), settings);
  immortal<EagerPlans>().put(key, plan);
  return plan;
}

/// `key` says what `body` does; the operands' layouts complete it. `Results` is one Tensor, or a vector of them.
template <class Results = Tensor, class F>
Results run_eagerly(std::string_view name, Key& key, Operands operands, DeviceImpl* wanted, const Tensor* out,
                    const F& body) {
  SegmentedCall* const segmented = SegmentedCall::current();
  std::vector<Tensor> placed;
  if (segmented != nullptr && out == nullptr) {
    const Key unfinished = key;  // moving an operand may run another operation, which reuses the key
    placed = segmented->on_device(operands);
    key = unfinished;
    operands = placed;
    wanted = &segmented->device();
  }
  DeviceImpl& device = common_device(name, operands, wanted);
  add_device(key.add(operands.size()), device);
  for (const Tensor& operand : operands) add_layout(key, impl_of(operand));
  if (out != nullptr) add_layout(key, impl_of(*out));
  // The bucket is left empty meanwhile, since planning and checking may run other operations.
  std::unique_ptr<RecentPlan>& bucket = RecentPlan::bucket_for(key);
  std::unique_ptr<RecentPlan> recent = std::move(bucket);
  const bool plans_anew = engine_cache::is_recording();  // an engine file needs the kernels of old plans too
  if (recent == nullptr || recent->key != key.view() || plans_anew) {
    recent = std::make_unique<RecentPlan>(key.bytes());
    if (!plans_anew) recent->plan = immortal<EagerPlans>().find(recent->key);
    if (!recent->plan) recent->plan = plan_eagerly(recent->key, device, operands, out, body);
  }
  if (segmented != nullptr) segmented->note_plan(recent->plan, operands);
  Results results;
  if constexpr (std::is_same_v<Results, Tensor>) {
    if (out != nullptr) results = *out;
    call(*recent->plan, operands, {&results, 1});
  } else {
    results = call(*recent->plan, operands);
  }
  if (held_bytes(*recent->plan) <= most_held_bytes / recent_plans) bucket = std::move(recent);
  return results;
}

Key& key_for(const Op& op) {
  Key& key = fresh_key(KeyKind::primitive);
  add_to_key(key, op);
  return key;
}

Tensor view_of(const Tensor& x, const Op& view) {
  const TensorImpl& source = impl_of(x);
  if (source.is_traced()) fail_outside_trace();
  const TensorSpec operand = source.spec();
  TensorSpec spec = result_spec(view, {&operand, 1});
  std::optional<ViewLayout> layout = view_layout(view, source.shape, source.strides);
  if (!layout) return view_of(copy_with_strides(x, row_major_strides(source.shape)), view);
  std::byte* data = source.data + layout->offset * static_cast<int64_t>(size_of(source.dtype));
  return Access::tensor(
      {source.dtype, std::move(spec.shape), std::move(layout->strides), source.device, source.buffer, data});
}

/// Whether a kernel could write an element of `out` before it has read the same memory through `operand`.
bool is_hazard(const TensorImpl& out, const TensorImpl& operand) {
  if (operand.is_number() || !may_overlap(out, operand)) return false;
  return operand.data != out.data || operand.shape != out.shape || size_of(operand.dtype) != size_of(out.dtype) ||
         !same_layout(out.shape, operand.strides, out.strides);
}

/// A traced result as the new value of `out`.
Tensor fitted_to(const Tensor& out, const Tensor& result, const Elementwise& op) {
  if (!broadcasts_to(result, out))
    fail(info_of(op.fn).name, ": the result has shape ", result.shape(), ", but the output has ", out.shape());
  if (kind_of(result.dtype()) > kind_of(out.dtype())) {
    fail(info_of(op.fn).name, ": the result is ", result.dtype(), ", which an output of ", out.dtype(),
         " cannot hold: cast it first");
  }
  return cast(expand_to(result, followed_shape(out)), out.dtype());
}

}  // namespace

DeviceImpl& common_device(std::string_view name, Operands operands, DeviceImpl* device) {
  for (const Tensor& operand : operands) {
    DeviceImpl* own = impl_of(operand).device;
    if (own != nullptr && device != nullptr && own != device)
      fail(name, ": one tensor is on ", device->name(), " and another on ", own->name(), ": move one with .to(device)");
    if (own != nullptr) device = own;
  }
  return device != nullptr ? *device : cpu_device();
}

Tensor dispatch(const Op& op, Operands operands) {
  if (Trace* trace = Trace::current()) return trace->record(op, operands);
  if (role_of(op) == Role::view) return view_of(operands[0], op);
  const auto body = [&](Trace& trace, Operands inputs) { return std::vector{trace.record(op, inputs)}; };
  return run_eagerly(name_of(op), key_for(op), operands, nullptr, nullptr, body);
}

Tensor dispatch(const Op& view, const Tensor& x, const GivenSizes& given) {
  Trace* trace = Trace::current();
  return trace != nullptr ? trace->record(view, {&x, 1}, given) : view_of(x, view);
}

std::vector<Tensor> dispatch_several(const Op& op, Operands operands, DeviceImpl* device) {
  if (Trace* trace = Trace::current()) return trace->record_several(op, operands);
  const auto body = [&](Trace& trace, Operands inputs) { return trace.record_several(op, inputs); };
  return run_eagerly<std::vector<Tensor>>(name_of(op), key_for(op), operands, device, nullptr, body);
}

void dispatch_into(const Tensor& out, const Elementwise& op, Operands operands) {
  const auto body = [&](Trace& trace, Operands inputs) {
    return std::vector{fitted_to(out, trace.record(op, inputs), op)};
  };
  if (Trace* trace = Trace::current()) {
    trace->write(out, body(*trace, operands)[0]);
    return;
  }
  const TensorImpl& target = impl_of(out);
  const std::string_view name = info_of(op.fn).name;
  check_writable(name, target);
  std::vector<Tensor> detached;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!is_hazard(target, impl_of(operands[i]))) continue;
    if (detached.empty()) detached.assign(operands.begin(), operands.end());
    detached[i] = clone(operands[i]);
  }
  run_eagerly(name, key_for(op), detached.empty() ? operands : Operands(detached), target.device, &out, body);
}

Tensor copy_with_strides(const Tensor& x, const Strides& strides) {
  if (Trace* trace = Trace::current()) return trace->record_copy(x, strides);
  if (impl_of(x).is_traced()) fail_outside_trace();
  Tensor result = allocate_tensor(x.spec(), strides, *impl_of(x).device);
  dispatch_into(result, {Fn::copy, x.dtype()}, {&x, 1});
  return result;
}

Tensor dispatch(const Fused& fused, std::initializer_list<Tensor> operands, const FusedBody& body) {
  const auto labelled_body = [&](Operands all) {
    const LabelScope label(current_label().empty() ? std::string(fused.name) : current_label());
    return body(all);
  };
  if (Trace::current() != nullptr) return labelled_body(operands);

  Key& key = fresh_key(KeyKind::fused).add(fused.name, fused.parameters.view());
  return run_eagerly(fused.name, key, operands, fused.device, nullptr,
                     [&](Trace& /*trace*/, Operands inputs) { return std::vector{labelled_body(inputs)}; });
}

}  // namespace rabbet::detail
