// Runs a KernelSpec.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "backends/cuda/codegen/kernel_spec.h"
#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/device.h"

namespace rabbet::detail::cuda {
namespace {

bool uses_pdl(const DeviceImpl& device) {
  const char* setting = std::getenv("RABBET_DEPENDENT_LAUNCH");
  // Graphs hold such launches from CUDA 12.3.
  return device.target().has_pdl && driver_cuda_version() >= 12030 &&
         (setting == nullptr || std::string_view(setting) != "0");
}

/// CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, which early headers and drivers of CUDA 12 lack.
constexpr auto carveout_attribute = static_cast<CUlaunchAttributeID>(14);
bool has_carveout_attribute() { return driver_cuda_version() >= 12060; }

/// Without that attribute the carveout is the function's, so this use of the source needs a function of its own.
CUfunction function_for(const KernelSpec& spec, DeviceImpl& device) {
  if (!spec.takes_most_shared_memory || has_carveout_attribute())
    return kernel_function(device, spec.source, spec.name);
  CUfunction function = kernel_function(device, spec.source + "// most shared memory\n", spec.name);
  const ContextScope scope(context_of(device));
  RABBET_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  return function;
}

class GeneratedKernel final : public Kernel {
 public:
  GeneratedKernel(KernelSpec spec, DeviceImpl& device)
      : function_(function_for(spec, device)),
        params_(std::move(spec.params)),
        patches_(std::move(spec.patches)),
        launches_(std::move(spec.launches)) {
    workspace_bytes = spec.workspace_bytes;
    overwritable = std::move(spec.overwritable);
    replaceable = std::move(spec.replaceable);
    only_launches = true;
    reversible = contains(patches_, ParamPatch::backward, &ParamPatch::kind);
    if (uses_pdl(device))
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
    if (spec.takes_most_shared_memory && has_carveout_attribute()) {
      const unsigned carveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
      std::memcpy(&add(carveout_attribute), &carveout, sizeof carveout);
    }
    if (spec.cluster > 1)
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {static_cast<unsigned>(spec.cluster), 1, 1};
    for (const KernelSpec::Grid& grid : launches_) {
      if (grid.blocks_x > device.properties().max_grid[0]) fail("it would take ", grid.blocks_x, " blocks of threads");
      if (grid.shared_bytes > 48 << 10) allow_shared_memory(device, grid.shared_bytes);
    }
  }

  void launch(const Launch& launch) const override {
    const CudaStream& stream = as_cuda(launch.stream);
    const LaunchScope scope(stream.context());
    KernelSpec::Params params;
    std::ranges::copy(params_, params.begin());
    void* parameters = params.data();
    for (const KernelSpec::Grid& grid : launches_) {
      for (const ParamPatch& patch : patches_) apply(patch, launch, grid, &params[patch.offset]);
      const size_t skipped =
          stream.follows_boxes() && uses_pdl(stream.device()) ? 1 : 0;  // that attribute is the first
      const CUlaunchConfig config{static_cast<unsigned>(grid.blocks_x),
                                  static_cast<unsigned>(grid.blocks_y),
                                  1,
                                  static_cast<unsigned>(grid.threads),
                                  1,
                                  1,
                                  static_cast<unsigned>(grid.shared_bytes),
                                  stream.handle(),
                                  const_cast<CUlaunchAttribute*>(attributes_.data() + skipped),
                                  static_cast<unsigned>(attributes_.size() - skipped)};
      RABBET_CU(cuLaunchKernelEx, &config, function_, &parameters, nullptr);
    }
  }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) { return attributes_.emplace_back(id).value; }

  /// Other kernels share the function, so it is allowed all that there is.
  void allow_shared_memory(DeviceImpl& device, size_t bytes) const {
    const size_t most = device.properties().max_shared_bytes_per_block;
    if (bytes > most) fail("it needs ", format_bytes(bytes), " of shared memory, and there is ", format_bytes(most));
    const ContextScope scope(context_of(device));
    int fixed = 0;
    RABBET_CU(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function_);
    RABBET_CU(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              static_cast<int>(most) - fixed);
  }

  static void apply(const ParamPatch& patch, const Launch& launch, const KernelSpec::Grid& grid, std::byte* to) {
    const void* address = nullptr;
    const void* value = &address;
    switch (patch.kind) {
      case ParamPatch::input: address = launch.inputs[patch.index]; break;
      case ParamPatch::output: address = launch.outputs[patch.index]; break;
      case ParamPatch::workspace: address = static_cast<std::byte*>(launch.workspace) + patch.index; break;
      case ParamPatch::fault: address = as_cuda(launch.stream).fault(); break;
      case ParamPatch::host_value: value = launch.inputs[patch.index]; break;
      case ParamPatch::backward: value = &launch.backward; break;
      case ParamPatch::grid_value: value = &grid.values.at(patch.index); break;
    }
    if (patch.map) return encode_tensor_map(*patch.map, address, to);
    std::memcpy(to, value, patch.bytes);
  }

  CUfunction function_;
  std::vector<std::byte> params_;
  std::vector<ParamPatch> patches_;
  std::vector<KernelSpec::Grid> launches_;
  std::vector<CUlaunchAttribute> attributes_;
};

class KernelSequence final : public Kernel {
 public:
  KernelSequence(std::vector<KernelSpec> specs, DeviceImpl& device) {
    for (KernelSpec& spec : specs)
      workspace_bytes =
          std::max(workspace_bytes, kernels_.emplace_back(load(std::move(spec), device))->workspace_bytes);
    only_launches = true;
  }

  void launch(const Launch& launch) const override {
    for (const std::unique_ptr<Kernel>& kernel : kernels_) kernel->launch(launch);
  }

 private:
  std::vector<std::unique_ptr<Kernel>> kernels_;
};

}  // namespace

std::unique_ptr<Kernel> load(std::vector<KernelSpec> specs, DeviceImpl& device) {
  return std::make_unique<KernelSequence>(std::move(specs), device);
}

std::unique_ptr<Kernel> load(KernelSpec spec, DeviceImpl& device) {
  return std::make_unique<GeneratedKernel>(std::move(spec), device);
}

Packing packing_by(KernelSpec spec, DeviceImpl& device, Packing packing) {
  packing.pack = [kernel = std::shared_ptr(load(std::move(spec), device))](auto from, void* to, StreamImpl& stream) {
    kernel->launch({from, {&to, 1}, nullptr, stream});
  };
  return packing;
}

}  // namespace rabbet::detail::cuda
