#include "api/call.h"

#include <algorithm>
#include <array>
#include <utility>

#include "api/backends.h"
#include "api/composites.h"
#include "api/trace.h"
#include "core/joined_capture.h"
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
  const auto moves = [&](const std::string& name) { return contains(movers, name); };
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

void gather_arguments(std::span<const Tensor> arguments, StreamImpl& stream, std::vector<std::byte*>& addresses) {
  addresses.clear();
  for (const Tensor& argument : arguments) {
    TensorImpl& impl = impl_of(argument);
    if (!impl.is_number()) impl.buffer->read_on(stream);
    addresses.push_back(impl.is_number() ? reinterpret_cast<std::byte*>(&impl.number) : impl.data);
  }
}

}  // namespace

void fail_outside_trace() { fail("a tensor from inside `compile` was used outside its trace: return it instead"); }

bool& checks_finite() {
  thread_local bool on = false;
  return on;
}

void add_device(Key& key, const DeviceImpl& device) {
  key.add(device.kind(), device.index(), device.is_cpu() ? device.target().processors : 0);
}

void add_layout(Key& key, const TensorImpl& tensor) {
  if (tensor.is_traced()) fail_outside_trace();
  key.add(tensor.dtype, tensor.is_number(), static_cast<std::uint8_t>(tensor.alignment()), tensor.shape.size());
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis)
    key.add(tensor.shape[axis], tensor.shape[axis] == 1 ? 0 : tensor.strides[axis]);
}

PlanSettings eager_settings(DeviceImpl& device) {
  return {&device, device.target(), providers_for(device.kind()), decompose};
}

std::vector<size_t> overlapping_updates(std::span<const Tensor> arguments, const std::vector<size_t>& updated,
                                        const std::vector<size_t>& late) {
  for (const size_t i : updated) {
    const TensorImpl& written = impl_of(arguments[i]);
    if (written.buffer->read_only() || may_overlap_itself(written.shape, written.strides))
      check_writable(cat("argument ", i), written);
  }
  // In the order of their addresses, each can overlap only those that start before its end.
  std::vector<std::pair<std::pair<const std::byte*, const std::byte*>, size_t>> ranges;
  ranges.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) ranges.emplace_back(byte_range(impl_of(arguments[i])), i);
  std::ranges::sort(ranges);
  std::vector<size_t> early;
  for (auto one = ranges.begin(); one != ranges.end(); ++one) {
    for (auto other = one + 1; other != ranges.end() && other->first.first < one->first.second; ++other) {
      auto [written, read] = std::pair(std::min(one->second, other->second), std::max(one->second, other->second));
      if (!contains(updated, written)) std::swap(written, read);
      if (!contains(updated, written) || !may_overlap(impl_of(arguments[written]), impl_of(arguments[read]))) continue;
      if (contains(late, read))
        fail("the function writes to argument ", written, ", which shares memory with argument ", read, ": clone one");
      if (!contains(early, read)) early.push_back(read);
    }
  }
  return early;
}

void gather_addresses(const Plan& plan, std::span<const Tensor> arguments, std::span<const Tensor> outputs,
                      StreamImpl& stream, std::vector<std::byte*>& addresses) {
  gather_arguments(arguments, stream, addresses);
  for (const auto& [i, layout] : plan.updates()) impl_of(arguments[i]).buffer->write_on(stream);
  for (const Tensor& output : outputs) {
    impl_of(output).buffer->write_on(stream);
    addresses.push_back(impl_of(output).data);
  }
}

std::vector<Tensor> call(const Plan& plan, std::span<const Tensor> arguments) {
  std::vector<Tensor> results(plan.results().size());
  call(plan, arguments, results);
  return results;
}

void call(const Plan& plan, std::span<const Tensor> arguments, std::span<Tensor> results) {
  DeviceImpl& device = plan.device();
  StreamImpl& stream = device.current_stream();
  check_may_launch(stream);
  const bool are_new = results.empty() || !results[0].defined();  // and so ready on this stream
  for (size_t i = 0; are_new && i < results.size(); ++i)
    results[i] = allocate_tensor(plan.results()[i].spec, plan.results()[i].strides, device);
  auto& addresses = per_thread<std::vector<std::byte*>, Plan>();
  gather_addresses(plan, arguments, are_new ? results.first(0) : results, stream, addresses);
  for (size_t i = 0; are_new && i < results.size(); ++i) addresses.push_back(impl_of(results[i]).data);
  if (checks_finite()) {
    plan.run(std::vector(addresses), stream, [&](const Step& step, const ValueLayout& layout, std::byte* address) {
      check_finite(step, layout, address, device);
    });
  } else {
    plan.run(addresses, stream);
  }
}

Explanation profile(const Plan& plan, std::span<const Tensor> arguments) {
  StreamImpl& stream = plan.device().current_stream();
  stream.check_not_captured();
  std::vector<std::byte*> addresses;
  gather_arguments(arguments, stream, addresses);
  return plan.profile(addresses, stream);
}

}  // namespace detail

FiniteCheck::FiniteCheck() : previous_(std::exchange(detail::checks_finite(), true)) {}
FiniteCheck::~FiniteCheck() { detail::checks_finite() = previous_; }

}  // namespace rabbet
