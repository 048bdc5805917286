#include "backends/cuda/runtime/compiler.h"

#include <nvrtc.h>

#include <unordered_map>

#include "backends/cuda/backend.h"
#include "backends/cuda/runtime/device.h"
#include "backends/cuda/runtime/device_code.h"
#include "backends/cuda/runtime/nvrtc.h"
#include "core/disk_cache.h"
#include "core/engine_cache.h"
#include "core/key.h"

namespace rabbet::detail::cuda {
namespace {

const std::string& device_code_digest() {
  static const auto* const result = [] {
    Key key;
    for (const DeviceFile& file : device_files()) key.add(file.text);
    return new std::string(digest(key.view()));
  }();
  return *result;
}

}  // namespace

std::string compiler_version() { return any_nvrtc().name(); }

void check_compiler(const DeviceImpl& device) { toolchain_for(architecture_of(device)); }

std::string compile_cubin(const std::string& source, int compute_capability, const std::vector<std::string>& options) {
  const Toolchain toolchain = toolchain_for(compute_capability);
  const Nvrtc& nvrtc = toolchain.nvrtc;
  const auto text_of = RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetErrorString);
  const auto check_call = [&](nvrtcResult result) {
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) throw OutOfMemory("NVRTC: out of memory");
    if (result != NVRTC_SUCCESS) fail("NVRTC: ", text_of(result));
  };
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const DeviceFile& file : device_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  nvrtcProgram program = nullptr;
  check_call(RABBET_NVRTC_SYMBOL(nvrtc, nvrtcCreateProgram)(
      &program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
      &program, RABBET_NVRTC_SYMBOL(nvrtc, nvrtcDestroyProgram));
  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    check_call(get_size(program, &size));
    std::string bytes(size, '\0');
    check_call(get(program, bytes.data()));
    return bytes;
  };

  // Hopper's own instructions need the target that runs on Hopper alone.
  const std::string target = cat("--gpu-architecture=", toolchain.gives_ptx ? "compute_" : "sm_",
                                 toolchain.architecture, compute_capability == 90 ? "a" : "");
  std::vector<const char*> arguments{target.c_str()};
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const nvrtcResult result =
      RABBET_NVRTC_SYMBOL(nvrtc, nvrtcCompileProgram)(program, static_cast<int>(arguments.size()), arguments.data());
  if (result == NVRTC_ERROR_OUT_OF_MEMORY) check_call(result);
  if (result != NVRTC_SUCCESS) {
    const std::string log =
        fetch(RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetProgramLogSize), RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetProgramLog));
    fail("the CUDA source does not compile (", text_of(result), "):\n", log.substr(0, log.find('\0')));
  }
  return toolchain.gives_ptx
             ? fetch(RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetPTXSize), RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetPTX))
             : fetch(RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetCUBINSize), RABBET_NVRTC_SYMBOL(nvrtc, nvrtcGetCUBIN));
}

std::string kernel_cubin(const std::string& source, int compute_capability) {
  const std::vector<std::string> options{"--std=c++20", "--device-as-default-execution-space"};
  // Not NVRTC's version, since asking would load it. The driver's says that it can load the result.
  const std::string key =
      Key().add(source, compute_capability, options, device_code_digest(), driver_cuda_version()).bytes();
  if (std::optional<std::string> cached = disk_cache::load(disk_cache::Section::kernels, key))
    return std::move(*cached);
  std::string cubin = compile_cubin(source, compute_capability, options);
  disk_cache::store(disk_cache::Section::kernels, key, cubin);
  return cubin;
}

CUfunction kernel_function(DeviceImpl& device, const std::string& source, const std::string& name) {
  struct Entry {
    std::mutex mutex;  // others who want this kernel wait for it; those who want another compile beside it
    CUfunction function = nullptr;
  };
  static std::mutex mutex;
  static auto* const loaded = new std::unordered_map<std::string, Entry>;
  std::unique_lock lock(mutex);
  Entry& entry = (*loaded)[device.name() + source];
  lock.unlock();

  const std::scoped_lock compiling(entry.mutex);
  const bool is_recorded = engine_cache::is_recording();
  if (entry.function != nullptr && !is_recorded) return entry.function;

  const int passes_for = device.properties().compute_capability;
  const int architecture = architecture_of(device);
  const std::string limit = passes_for < architecture ? cat("#define RABBET_ARCH ", 10 * passes_for, '\n') : "";
  const std::string key = Key().add(limit + source, architecture, device_code_digest()).bytes();
  const auto load = [&](const std::string& cubin) {
    if (entry.function == nullptr) {
      const ContextScope scope(context_of(device));
      CUmodule module = nullptr;
      RABBET_CU(cuModuleLoadData, &module, cubin.data());
      RABBET_CU(cuModuleGetFunction, &entry.function, module, name.c_str());
    }
    if (is_recorded) engine_cache::record("kernels", key, cubin);
    return entry.function;
  };
  if (const std::optional<std::string> brought = engine_cache::load("kernels", key)) {
    try {
      return load(*brought);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver may be older than the NVRTC that made it
    }
  }
  return load(kernel_cubin(limit + source, architecture));
}

}  // namespace rabbet::detail::cuda
