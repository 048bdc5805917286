#include "rabbet/kernel.h"

#include <algorithm>

#include "api/backends.h"
#include "api/dispatch.h"

namespace rabbet {

using namespace detail;

namespace {

DeviceImpl& gpu_for(std::string_view operation, Device device) {
  if (device.kind() != DeviceKind::cuda) fail(operation, ": CUDA kernels need a CUDA device, not ", device.name());
  return Access::impl(device);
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

  const std::vector<Tensor> values =
      dispatch_several(impl_->call(name, config, parameters, specs), operands, &impl_->device());
  std::vector<Tensor> results;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].kind_ == Kind::result) results.push_back(values[parameters[i].result]);
    if (arguments[i].kind_ == Kind::updated) arguments[i].tensor_.copy_from(values[parameters[i].result]);
  }
  return results;
}

}  // namespace rabbet
