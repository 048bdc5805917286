#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/codegen/device/params.h"
#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/tensor_map.h"
#include "plan/provider.h"

namespace rabbet::detail::cuda {

/// The shared memory that the system takes for each block.
constexpr int64_t reserved_shared_bytes = 1024;

/// A parameter that is known only at the launch.
struct ParamPatch {
  enum Kind : std::uint8_t { input, output, host_value, workspace, fault, backward, grid_value };
  Kind kind;
  size_t index = 0;  ///< Of the input, the output or the grid's value; or an offset into the workspace.
  size_t offset = 0;
  size_t bytes = 0;
  std::optional<TensorMapSpec> map;  ///< For an input or an output that the kernel takes as a tensor map.
};

/// A generated kernel, and how to launch it for one group. The source depends only on the group's structure: sizes,
/// strides and numbers are parameters.
struct KernelSpec {
  struct Grid {
    int64_t blocks_x = 1;
    int64_t blocks_y = 1;
    int64_t threads = 1;
    size_t shared_bytes = 0;
    std::vector<int64_t> values;  ///< For the parameters that differ from launch to launch.
  };

  struct alignas(TensorMap) Params : std::array<std::byte, 4096> {};

  std::string name;
  std::string source;
  std::vector<std::byte> params;
  std::vector<ParamPatch> patches;
  std::vector<Grid> launches;
  int64_t cluster = 1;
  size_t workspace_bytes = 0;
  std::vector<size_t> overwritable;
  std::vector<size_t> replaceable;
  /// Kernels that divide an SM's memory differently between shared memory and the cache cannot be on it together.
  /// The tensor-core kernels all take the most shared memory.
  bool takes_most_shared_memory = false;
};

class OwnProvider : public Provider {
  std::string version() const final { return compiler_version(); }
};

/// Compiles the kernel, or finds it compiled.
std::unique_ptr<Kernel> load(KernelSpec spec, DeviceImpl& device);
/// Kernels that run one after the other, on the same operands and the same workspace.
std::unique_ptr<Kernel> load(std::vector<KernelSpec> specs, DeviceImpl& device);
/// Completes a packing with a kernel, whose inputs are its sources.
Packing packing_by(KernelSpec spec, DeviceImpl& device, Packing packing);

}  // namespace rabbet::detail::cuda
