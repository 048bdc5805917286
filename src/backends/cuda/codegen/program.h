#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/runtime/device/sizes.h"
#include "backends/cuda/runtime/tensor_map.h"
#include "plan/provider.h"

namespace rabbet::detail::cuda {

/// The shared memory that the system takes for each block.
constexpr int64_t reserved_shared_bytes = 1024;

/// A generated kernel, and how to launch it for one group. The source depends only on the group's structure: sizes,
/// strides and numbers are parameters.
struct Program {
  /// A parameter that is known only at the launch. An address is added to the word that is there.
  struct Slot {
    enum Kind : std::uint8_t { input, output, host_value, workspace, fault, backward };
    Kind kind;
    size_t index;  ///< Of the input or the output.
    size_t word;
    size_t bytes = 0;  ///< Of a host value.
    /// For an input or an output that the kernel takes as a tensor map in place of an address.
    std::optional<TensorMapSpec> map;
  };

  struct Grid {
    int64_t blocks_x = 1;
    int64_t blocks_y = 1;
    int64_t threads = 1;
    size_t shared_bytes = 0;
    std::vector<int64_t> leading_words;  ///< Replace the first parameters.
  };

  static constexpr size_t most_words = 512;

  std::string name;
  std::string source;
  std::vector<int64_t> words;
  std::vector<Slot> slots;
  std::vector<Grid> launches;
  int64_t cluster = 1;
  size_t workspace_bytes = 0;
  std::vector<size_t> overwritable;
  /// Kernels that divide an SM's memory differently between shared memory and the cache cannot be on it together.
  /// The tensor-core kernels all take the most shared memory.
  bool takes_most_shared_memory = false;
};

/// Compiles a program, or finds it compiled.
std::unique_ptr<Kernel> load(Program program, DeviceImpl& device);

}  // namespace rabbet::detail::cuda
