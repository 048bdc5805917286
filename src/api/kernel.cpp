#include "rabbet/kernel.h"

#include <algorithm>

#include "api/backends.h"
#include "api/call.h"
#include "api/dispatch.h"
#include "api/trace.h"

namespace rabbet {

using namespace detail;

namespace {

DeviceImpl& gpu_for(std::string_view operation, Device device) {
  if (device.kind() != DeviceKind::cuda) fail(operation, ": CUDA kernels need a CUDA device, not ", device.name());
  return Access::impl(device);
}

/// With no plan, and in place where the tensors allow it.
std::vector<Tensor> launch_now(const ModuleImpl& module, const Routine& call,
                               const std::vector<KernelParameter>& parameters, Operands operands) {
  const Device device = Access::device(module.device());
  std::vector<Tensor> inputs;  // alive until the launch is queued
  std::vector<Tensor> results;
  for (const KernelParameter& parameter : parameters) {
    if (parameter.operand != KernelParameter::none) {
      const Tensor& operand = operands[parameter.operand];
      if (operand.device() != device)
        fail(call.name, ": its module is on ", device.name(), ", but a tensor is on ", operand.device().name());
      if (parameter.result != KernelParameter::none) check_writable(call.name, impl_of(operand));
      inputs.push_back(contiguous(operand));
    }
    if (parameter.result == KernelParameter::none) continue;
    const TensorSpec& spec = call.results[parameter.result];
    results.push_back(parameter.operand != KernelParameter::none ? inputs.back()
                                                                 : empty(spec.shape, spec.dtype, device));
  }
  std::vector<void*> addresses;
  for (const KernelParameter& parameter : parameters) {
    void*& address = addresses.emplace_back();
    if (parameter.operand != KernelParameter::none) address = const_cast<void*>(inputs[parameter.operand].data());
    if (parameter.result != KernelParameter::none) address = results[parameter.result].mutable_data();
  }
  module.launch(call, addresses, module.device().current_stream());
  return results;
}

}  // namespace

LaunchConfig LaunchConfig::cover(int64_t count, Device device) {
  const DeviceProperties& limits = gpu_for("LaunchConfig::cover", device).properties();
  const int64_t most = int64_t{limits.max_grid[0]} * limits.max_threads_per_block;
  if (count < 0 || count > most) fail("LaunchConfig::cover: ", count, " is not between 0 and ", most, " threads");
  int64_t threads = std::clamp<int64_t>(round_up(count, limits.warp_size), limits.warp_size, 256);
  if (ceil_div(count, threads) > limits.max_grid[0]) threads = limits.max_threads_per_block;
  const int64_t blocks = std::max<int64_t>(ceil_div(count, threads), 1);
  return {{static_cast<std::uint32_t>(blocks), 1, 1}, {static_cast<std::uint32_t>(threads), 1, 1}};
}

Module Module::from_source(const std::string& source, Device device, const std::vector<std::string>& options) {
  return Module(load_module(gpu_for("Module", device), CodeKind::source, source, options));
}

Module Module::from_ptx(const std::string& ptx, Device device) {
  return Module(load_module(gpu_for("Module", device), CodeKind::ptx, ptx, {}));
}

Module Module::from_cubin(std::span<const std::byte> cubin, Device device) {
  const std::string image(reinterpret_cast<const char*>(cubin.data()), cubin.size());
  return Module(load_module(gpu_for("Module", device), CodeKind::cubin, image, {}));
}

bool Module::has_function(std::string_view name) const { return impl_->has_function(name); }

std::vector<Tensor> Module::launch(std::string_view name, const LaunchConfig& config,
                                   const std::vector<KernelArgument>& arguments) const {
  using Kind = KernelArgument::Kind;
  std::vector<KernelParameter> parameters;
  std::vector<Tensor> operands;
  std::vector<TensorSpec> specs;
  for (const KernelArgument& argument : arguments) {
    KernelParameter& parameter = parameters.emplace_back();
    parameter.value = argument.value_;
    if (argument.kind_ == Kind::input || argument.kind_ == Kind::updated) {
      parameter.operand = operands.size();
      operands.push_back(argument.tensor_);
    }
    if (argument.kind_ == Kind::result || argument.kind_ == Kind::updated) {
      parameter.result = specs.size();
      specs.push_back(argument.kind_ == Kind::result ? argument.result_ : argument.tensor_.spec());
      check_shape(name, specs.back().shape);
    }
  }
  if (specs.empty()) fail(name, ": the kernel has no result: pass a TensorSpec, or mark a tensor InOut");

  const Custom call = impl_->call(name, config, parameters, specs);
  const bool planned = Trace::current() != nullptr || checks_finite();
  const std::vector<Tensor> values = planned ? dispatch_several(call, operands, &impl_->device())
                                             : launch_now(*impl_, *call.routine, parameters, operands);
  std::vector<Tensor> results;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].kind_ == Kind::result) results.push_back(values[parameters[i].result]);
    if (arguments[i].kind_ == Kind::updated && (planned || !arguments[i].tensor_.is_contiguous()))
      arguments[i].tensor_.copy_from(values[parameters[i].result]);
  }
  return results;
}

}  // namespace rabbet
