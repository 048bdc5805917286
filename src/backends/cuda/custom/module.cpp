#include "backends/cuda/custom/module.h"

#include <elf.h>

#include <array>
#include <cstring>

#include "backends/cuda/backend.h"
#include "backends/cuda/runtime/compiler.h"
#include "core/key.h"

namespace rabbet::detail::cuda {
namespace {

/// The driver is given no length, and would read past the end of a file that was cut short.
void check_cubin(const std::string& image) {
  Elf64_Ehdr header{};
  if (image.size() < sizeof header || !image.starts_with(ELFMAG)) fail("Module: the bytes are not a cubin");
  std::memcpy(&header, image.data(), sizeof header);
  const auto fits = [&](size_t offset, size_t bytes) {
    return offset <= image.size() && bytes <= image.size() - offset;
  };
  if (!fits(header.e_shoff, size_t{header.e_shnum} * header.e_shentsize) ||
      !fits(header.e_phoff, size_t{header.e_phnum} * header.e_phentsize)) {
    fail("Module: the cubin is cut short");
  }
}

class CudaModule final : public ModuleImpl, public std::enable_shared_from_this<CudaModule> {
 public:
  CudaModule(DeviceImpl& device, const std::string& image)
      : device_(device),
        identity_(device.name() + digest(image)),
        module_(nullptr, {context_of(device), RABBET_SYMBOL(driver, cuModuleUnload)}) {
    const ContextScope scope(context_of(device));
    std::array<char, 4096> log{};
    std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    std::array<void*, 2> values{log.data(),
                                reinterpret_cast<void*>(log.size() - 1)};  // NOLINT(performance-no-int-to-ptr)
    CUmodule module = nullptr;
    const CUresult result = RABBET_SYMBOL(driver, cuModuleLoadDataEx)(&module, image.c_str(), options.size(),
                                                                      options.data(), values.data());
    check(result,
          cat("Module: the code does not load on ", device.name(), log[0] != 0 ? ":\n" : "", log.data()).c_str());
    module_.reset(module);
    identity_ += cat(reinterpret_cast<std::uintptr_t>(module));  // two loads of one image have globals of their own
  }

  DeviceImpl& device() const override { return device_; }
  bool has_function(std::string_view name) const override { return find(name) != nullptr; }

  Custom call(std::string_view name, const LaunchConfig& config, std::vector<KernelParameter> parameters,
              std::vector<TensorSpec> results) override {
    const ContextScope scope(context_of(device_));
    auto call = std::make_shared<KernelCall>();
    call->function = find(name);
    if (call->function == nullptr) fail("Module: there is no function '", name, "': is it declared extern \"C\"?");
    check_parameters(name, call->function, parameters);
    check_config(name, call->function, config);

    Key key;
    key.add(identity_, name, config.grid, config.block, config.shared_bytes, parameters);
    for (const TensorSpec& result : results) key.add(result.shape, result.dtype);
    call->name = name;
    call->results = std::move(results);
    call->module = shared_from_this();
    call->config = config;
    call->parameters = std::move(parameters);
    return {std::move(call), key.bytes()};
  }

  void launch(const Routine& routine, std::span<void*> addresses, StreamImpl& stream) const override {
    const auto& call = static_cast<const KernelCall&>(routine);
    std::vector<void*> arguments(addresses.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const std::string& value = call.parameters[i].value;
      arguments[i] = value.empty() ? static_cast<void*>(&addresses[i]) : const_cast<char*>(value.data());
    }
    const auto& [grid, block, shared_bytes] = call.config;
    stream.check_not_captured();
    const LaunchScope scope(as_cuda(stream).context());
    RABBET_CU(cuLaunchKernel, call.function, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared_bytes,
              as_cuda(stream).handle(), arguments.data(), nullptr);
  }

 private:
  CUfunction find(std::string_view name) const {
    const ContextScope scope(context_of(device_));
    CUfunction function = nullptr;
    const CUresult result =
        RABBET_SYMBOL(driver, cuModuleGetFunction)(&function, module_.get(), std::string(name).c_str());
    if (result == CUDA_ERROR_NOT_FOUND || result == CUDA_ERROR_INVALID_VALUE) return nullptr;
    check(result, "cuModuleGetFunction");
    return function;
  }

  static void check_parameters(std::string_view name, CUfunction function,
                               const std::vector<KernelParameter>& parameters) {
    if (driver_cuda_version() < 12040)
      fail(name, ": its arguments cannot be checked under a driver before CUDA 12.4. Install driver 550 or later.");
    static auto* const parameter_info =  // headers before 12.4 lack it
        reinterpret_cast<CUresult (*)(CUfunction, size_t, size_t*, size_t*)>(driver().symbol("cuFuncGetParamInfo"));
    std::vector<size_t> sizes;
    size_t offset = 0;
    size_t size = 0;
    while (parameter_info(function, sizes.size(), &offset, &size) == CUDA_SUCCESS) sizes.push_back(size);
    if (sizes.size() != parameters.size())
      fail(name, ": the kernel takes ", sizes.size(), " arguments, but got ", parameters.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      const size_t given = parameters[i].value.empty() ? sizeof(void*) : parameters[i].value.size();
      if (given != sizes[i]) fail(name, ": parameter ", i, " has ", sizes[i], " bytes, but its argument has ", given);
    }
  }

  void check_config(std::string_view name, CUfunction function, const LaunchConfig& config) const {
    const DeviceProperties& limits = device_.properties();
    const auto attribute = [&](CUfunction_attribute which) {
      int value = 0;
      RABBET_CU(cuFuncGetAttribute, &value, which, function);
      return static_cast<size_t>(value);
    };
    size_t threads = 1;
    for (size_t axis = 0; axis < 3; ++axis) {
      if (config.grid.at(axis) < 1 || config.grid.at(axis) > limits.max_grid.at(axis) || config.block.at(axis) < 1 ||
          config.block.at(axis) > limits.max_block.at(axis)) {
        fail(name, ": grid ", join(config.grid, "x"), " and block ", join(config.block, "x"),
             " must be positive, and within ", join(limits.max_grid, "x"), " and ", join(limits.max_block, "x"));
      }
      threads *= config.block.at(axis);
    }
    const size_t most_threads = attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    if (threads > most_threads)
      fail(name, ": a block has ", threads, " threads, but this kernel allows ", most_threads);
    const size_t most_shared = limits.max_shared_bytes_per_block - attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    if (config.shared_bytes > most_shared)
      fail(name, ": ", config.shared_bytes, " bytes of shared memory are more than the ", most_shared, " there are");
    if (config.shared_bytes > attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)) {
      RABBET_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                static_cast<int>(most_shared));
    }
  }

  DeviceImpl& device_;
  std::string identity_;
  OwnedInContext<CUmodule> module_;
};

}  // namespace

std::shared_ptr<ModuleImpl> load_module(DeviceImpl& device, CodeKind kind, const std::string& code,
                                        const std::vector<std::string>& options) {
  if (kind == CodeKind::cubin) check_cubin(code);
  return std::make_shared<CudaModule>(
      device, kind == CodeKind::source ? compile_cubin(code, architecture_of(device), options) : code);
}

}  // namespace rabbet::detail::cuda
