#include "backends/cuda/runtime/compiler.h"

#include <nvrtc.h>

#include <unordered_map>

#include "backends/cuda/runtime/device.h"
#include "backends/cuda/runtime/device_code.h"
#include "core/disk_cache.h"
#include "core/key.h"

namespace rabbet::detail::cuda {
namespace {

const Library& nvrtc() {
  static const auto* const library =
      new Library(toolkit_soname("nvrtc"), {cat(toolkit_soname("nvrtc-builtins"), '.', CUDA_VERSION % 1000 / 10)});
  return *library;
}

#define RABBET_NVRTC(function, ...) RABBET_CHECKED(nvrtc, function, __VA_ARGS__)

const std::string& device_code_digest() {
  static const auto* const result = [] {
    Key key;
    for (const DeviceFile& file : device_files()) key.add(file.text);
    return new std::string(digest(key.view()));
  }();
  return *result;
}

}  // namespace

static void check(nvrtcResult result, const char* call) {
  if (result != NVRTC_SUCCESS) fail(call, ": ", RABBET_SYMBOL(nvrtc, nvrtcGetErrorString)(result));
}

std::string compiler_version() {
  int major = 0;
  int minor = 0;
  RABBET_NVRTC(nvrtcVersion, &major, &minor);
  return cat("NVRTC ", major, '.', minor);
}

std::string compile_cubin(const std::string& source, int compute_capability, const std::vector<std::string>& options) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const DeviceFile& file : device_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  nvrtcProgram program = nullptr;
  RABBET_NVRTC(nvrtcCreateProgram, &program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
               names.data());
  const Owned<nvrtcProgram> owner(program, [](nvrtcProgram old) { RABBET_SYMBOL(nvrtc, nvrtcDestroyProgram)(&old); });

  // Hopper's own instructions need the target that runs on Hopper alone.
  const std::string target = cat("--gpu-architecture=sm_", compute_capability, compute_capability == 90 ? "a" : "");
  std::vector<const char*> arguments{target.c_str()};
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const nvrtcResult result =
      RABBET_SYMBOL(nvrtc, nvrtcCompileProgram)(program, static_cast<int>(arguments.size()), arguments.data());
  size_t size = 0;
  if (result != NVRTC_SUCCESS) {
    RABBET_NVRTC(nvrtcGetProgramLogSize, program, &size);
    std::string log(size, '\0');
    RABBET_NVRTC(nvrtcGetProgramLog, program, log.data());
    fail("the CUDA source does not compile (", RABBET_SYMBOL(nvrtc, nvrtcGetErrorString)(result), "):\n",
         log.substr(0, log.find('\0')));
  }
  RABBET_NVRTC(nvrtcGetCUBINSize, program, &size);
  std::string cubin(size, '\0');
  RABBET_NVRTC(nvrtcGetCUBIN, program, cubin.data());
  return cubin;
}

std::string kernel_cubin(const std::string& source, int compute_capability) {
  const std::vector<std::string> options{"--std=c++20", "--device-as-default-execution-space"};
  const std::string key = Key().add(source, compute_capability, options, device_code_digest(), CUDA_VERSION).bytes();
  if (std::optional<std::string> cached = disk_cache::load("kernels", key)) return std::move(*cached);
  std::string cubin = compile_cubin(source, compute_capability, options);
  disk_cache::store("kernels", key, cubin);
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
  if (entry.function == nullptr) {
    const std::string cubin = kernel_cubin(source, device.properties().compute_capability);
    const ContextScope scope(context_of(device));
    CUmodule module = nullptr;
    RABBET_CU(cuModuleLoadData, &module, cubin.data());
    RABBET_CU(cuModuleGetFunction, &entry.function, module, name.c_str());
  }
  return entry.function;
}

}  // namespace rabbet::detail::cuda
