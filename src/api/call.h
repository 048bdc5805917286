// Running a plan on tensors.
#pragma once

#include <span>
#include <vector>

#include "api/tensor_impl.h"
#include "plan/plan.h"
#include "plan/settings.h"

namespace rabbet::detail {

/// Runs on the current stream. It writes to the `results`, or makes them if they are undefined, and to the arguments
/// that the plan updates.
void call(const Plan& plan, std::span<const Tensor> arguments, std::span<Tensor> results);
std::vector<Tensor> call(const Plan& plan, std::span<const Tensor> arguments);

/// Times each step, and writes to no tensor.
Explanation profile(const Plan& plan, std::span<const Tensor> arguments);

/// Announces a call to the tensors' buffers, and lists their addresses.
void gather_addresses(const Plan& plan, std::span<const Tensor> arguments, std::span<const Tensor> outputs,
                      StreamImpl& stream, std::vector<std::byte*>& addresses);

/// A graph takes its arguments for separate values, so a write to one would not show in another. This throws if one
/// that is `updated` cannot be written, or overlaps one of the `late`. It returns the others that overlap one, which
/// were read before any write, and so need only a copy.
std::vector<size_t> overlapping_updates(std::span<const Tensor> arguments, const std::vector<size_t>& updated,
                                        const std::vector<size_t>& late);

/// All about a device that a plan is specialised to. CPU kernels are built for a number of threads.
void add_device(Key& key, const DeviceImpl& device);
/// All about a tensor that a plan is specialised to.
void add_layout(Key& key, const TensorImpl& tensor);

/// For work that is not tuned and keeps no memory.
PlanSettings eager_settings(DeviceImpl& device);

/// Whether a FiniteCheck is in force on this thread.
bool& checks_finite();

[[noreturn]] void fail_outside_trace();

}  // namespace rabbet::detail
