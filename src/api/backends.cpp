// The one file that knows which back ends and providers were built.
#include "api/backends.h"

#include "api/transports.h"
#include "backends/cpu/cpu.h"
#include "core/engine_cache.h"
#include "core/text.h"
#include "core/warnings.h"

#ifdef RABBET_WITH_CUDA
#include "backends/cuda/backend.h"
#endif

namespace rabbet::detail {

DeviceImpl& cpu_device() { return cpu::device(); }

namespace {

Providers cpu_providers() {
  Providers providers{&cpu::gemm_provider()};
#ifdef RABBET_WITH_ONEDNN
  providers.push_back(&cpu::onednn_provider());
#endif
#ifdef RABBET_WITH_GLOO
  providers.push_back(&gloo_provider());
#endif
  providers.insert(providers.end(), {&cpu::fused_provider(), &cpu::eigen_provider(), &cpu::reference_provider()});
  return providers;
}

#ifdef RABBET_WITH_CUDA
Providers gpu_providers() {
  return {&cuda::stem_provider(),      &cuda::few_rows_provider(),   &cuda::flash_decoding_provider(),
          &cuda::hopper_provider(),    &cuda::ampere_provider(),     &cuda::depthwise_provider(),
          &cuda::direct_provider(),    &cuda::recurrence_provider(), &cuda::cudnn_provider(),
          &cuda::cublaslt_provider(),  &cuda::cufft_provider(),      &cuda::cusolver_provider(),
          &cuda::generated_provider(), &cuda::custom_provider(),     &nccl_provider()};
}
std::string driver_version() { return cuda::driver_version(); }
#else
Providers gpu_providers() { return {}; }
[[noreturn]] std::string driver_version() { fail("this build of Rabbet has no CUDA back end"); }
#endif

}  // namespace

#ifdef RABBET_WITH_CUDA
int gpu_count() { return cuda::device_count(); }
DeviceImpl& gpu_device(int index) { return cuda::device(index); }

std::vector<DeviceImpl*> usable_gpus() {
  std::vector<DeviceImpl*> usable;
  const auto attempt = [](const std::string& name, const auto& work) {
    try {
      work();
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      warn(cat(name, " is not used: ", error.what()));
    }
  };
  if (gpu_count() == 0 && cuda::may_have_gpu()) attempt("the GPU", driver_version);
  for (int index = 0; index < gpu_count(); ++index) {
    DeviceImpl& device = gpu_device(index);
    attempt(cat(device.name(), " (", device.properties().model, ')'), [&] {
      if (!engine_cache::has_engine_for(device.properties().model)) cuda::check_compiler(device);
      usable.push_back(&device);
    });
  }
  return usable;
}

Arena* pinned_arena() { return gpu_count() > 0 ? &cuda::pinned_arena() : nullptr; }
std::shared_ptr<ModuleImpl> load_module(DeviceImpl& device, CodeKind kind, const std::string& code,
                                        const std::vector<std::string>& options) {
  return cuda::load_module(device, kind, code, options);
}
#else
int gpu_count() { return 0; }
DeviceImpl& gpu_device(int index) { fail("cannot use cuda:", index, ": this build of Rabbet has no CUDA back end"); }
std::vector<DeviceImpl*> usable_gpus() { return {}; }
Arena* pinned_arena() { return nullptr; }
std::shared_ptr<ModuleImpl> load_module(DeviceImpl& /*device*/, CodeKind /*kind*/, const std::string& /*code*/,
                                        const std::vector<std::string>& /*options*/) {
  driver_version();
}
#endif

const Providers& providers_for(DeviceKind kind) {
  static const auto* const on_cpu = new Providers(cpu_providers());
  static const auto* const on_gpu = new Providers(gpu_providers());
  return kind == DeviceKind::cpu ? *on_cpu : *on_gpu;
}

const CollectiveProvider& collective_provider(DeviceKind kind) {
  for (const Provider* provider : providers_for(kind)) {
    if (const auto* found = dynamic_cast<const CollectiveProvider*>(provider)) return *found;
  }
  fail(
      "Communicator: several ranks on the CPU need Gloo, which this build of Rabbet lacks. Build it from source, with "
      "libgloo-dev installed");
}

}  // namespace rabbet::detail

std::vector<rabbet::BackendStatus> rabbet::backends() {
  std::vector<BackendStatus> list;
  const auto probe = [&](std::string_view name, const auto& version) {
    try {
      list.push_back({std::string(name), true, version()});
    } catch (const Error& error) {
      list.push_back({std::string(name), false, error.what()});
    }
  };
  probe("cuda", detail::driver_version);
  for (const DeviceKind kind : {DeviceKind::cuda, DeviceKind::cpu}) {
    for (const detail::Provider* provider : detail::providers_for(kind))
      probe(provider->name(), [&] { return provider->version(); });
  }
  return list;
}
