#include "api/call.h"

#include <algorithm>
#include <array>
#include <utility>

#include "api/backends.h"
#include "api/trace.h"
#include "core/key.h"
#include "core/per_thread.h"
#include "rabbet/compile.h"
#include "rabbet/reductions.h"

namespace rabbet {
namespace detail {
namespace {

void check_finite(const Step& step, const ValueLayout& layout, std::byte* address, DeviceImpl& device) {
  // Moving a value makes nothing new, and an infinite mask may be moved about.
  constexpr std::array movers{"copy", "concat", "gather", "pad", "where"};
  const auto moves = [&](const std::string& name) { return std::ranges::count(movers, name) > 0; };
  if (!is_floating(layout.spec.dtype) || std::ranges::all_of(step.operations, moves)) return;
  struct Suspend {
    bool was = std::exchange(checks_finite(), false);
    ~Suspend() { checks_finite() = was; }
  } const suspend;
  const Tensor value = wrap(address, layout.spec.shape, layout.spec.dtype, Access::device(device), {layout.strides});
  const char* fault = has_nan(value).item<bool>() ? "NaN" : has_inf(value).item<bool>() ? "an infinity" : nullptr;
  if (fault == nullptr) return;
  const std::string label = current_label().empty() ? join(step.labels, ", ") : current_label();
  fail(join(step.operations, " + "), label.empty() ? "" : " in ", label, " gave ", fault, " in its result ",
       layout.spec);
}

}  // namespace

void fail_outside_trace() { fail("a tensor from inside `compile` was used outside its trace: return it instead"); }

bool& checks_finite() {
  thread_local bool on = false;
  return on;
}

void add_device(Key& key, const DeviceImpl& device) {
  key.add(device.kind(), device.index(), device.target().processors);
}

void add_layout(Key& key, const TensorImpl& tensor) {
  if (tensor.is_traced()) fail_outside_trace();
  key.add(tensor.dtype, tensor.is_number(), static_cast<std::uint8_t>(tensor.alignment()), tensor.shape);
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) key.add(tensor.shape[axis] == 1 ? 0 : tensor.strides[axis]);
}

PlanSettings eager_settings(DeviceImpl& device) { return {&device, device.target(), providers_for(device.kind())}; }

void gather_addresses(std::span<const Tensor> arguments, std::span<const Tensor> results, StreamImpl& stream,
                      std::vector<std::byte*>& addresses) {
  addresses.clear();
  for (const Tensor& argument : arguments) {
    TensorImpl& impl = impl_of(argument);
    if (!impl.is_number()) impl.buffer->read_on(stream);
    addresses.push_back(impl.is_number() ? reinterpret_cast<std::byte*>(&impl.number) : impl.data);
  }
  for (const Tensor& result : results) {
    impl_of(result).buffer->write_on(stream);
    addresses.push_back(impl_of(result).data);
  }
}

std::vector<Tensor> call(const Plan& plan, std::span<const Tensor> arguments, const Tensor* destination) {
  DeviceImpl& device = plan.device();
  std::vector<Tensor> results;
  results.reserve(plan.results().size());
  for (const ValueLayout& layout : plan.results()) {
    results.push_back(destination != nullptr ? *destination : allocate_tensor(layout.spec, layout.strides, device));
  }
  StreamImpl& stream = device.current_stream();
  auto& addresses = per_thread<std::vector<std::byte*>, Plan>();
  gather_addresses(arguments, results, stream, addresses);
  if (checks_finite()) {
    plan.run(std::vector(addresses), stream, [&](const Step& step, const ValueLayout& layout, std::byte* address) {
      check_finite(step, layout, address, device);
    });
  } else {
    plan.run(addresses, stream);
  }
  return results;
}

}  // namespace detail

FiniteCheck::FiniteCheck() : previous_(std::exchange(detail::checks_finite(), true)) {}

FiniteCheck::~FiniteCheck() { detail::checks_finite() = previous_; }

}  // namespace rabbet
