// Runs a Program.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "backends/cuda/codegen/program.h"
#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/device.h"

namespace rabbet::detail::cuda {
namespace {

using Slot = Program::Slot;

bool launches_early(const DeviceImpl& device) {
  const char* setting = std::getenv("RABBET_DEPENDENT_LAUNCH");
  // Graphs hold such launches from CUDA 12.3.
  return device.properties().compute_capability >= 90 && driver_cuda_version() >= 12030 &&
         (setting == nullptr || std::string_view(setting) != "0");
}

/// CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, which early headers and drivers of CUDA 12 lack.
constexpr auto carveout_attribute = static_cast<CUlaunchAttributeID>(14);
bool has_carveout_attribute() { return driver_cuda_version() >= 12060; }

/// Without that attribute the carveout is the function's, so this use of the source needs a function of its own.
CUfunction function_for(const Program& program, DeviceImpl& device) {
  if (!program.takes_most_shared_memory || has_carveout_attribute())
    return kernel_function(device, program.source, program.name);
  CUfunction function = kernel_function(device, program.source + "// most shared memory\n", program.name);
  const ContextScope scope(context_of(device));
  RABBET_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  return function;
}

class ProgramKernel final : public Kernel {
 public:
  ProgramKernel(Program program, DeviceImpl& device)
      : function_(function_for(program, device)),
        words_(std::move(program.words)),
        slots_(std::move(program.slots)),
        launches_(std::move(program.launches)) {
    workspace_bytes = program.workspace_bytes;
    overwritable = std::move(program.overwritable);
    only_launches = true;
    reversible = std::ranges::count(slots_, Slot::backward, &Slot::kind) > 0;
    if (launches_early(device))
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
    if (program.takes_most_shared_memory && has_carveout_attribute()) {
      const unsigned carveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
      std::memcpy(&add(carveout_attribute), &carveout, sizeof carveout);
    }
    if (program.cluster > 1)
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {static_cast<unsigned>(program.cluster), 1, 1};
    for (const Program::Grid& grid : launches_) {
      if (grid.blocks_x > device.properties().max_grid[0]) fail("it would take ", grid.blocks_x, " blocks of threads");
      if (grid.shared_bytes > 48 << 10) allow_shared_memory(device, grid.shared_bytes);
    }
  }

  void launch(const Launch& launch) const override {
    const CudaStream& stream = as_cuda(launch.stream);
    const LaunchScope scope(stream.context());
    alignas(tensor_map_alignment) std::array<int64_t, Program::most_words> words;
    std::ranges::copy(words_, words.begin());
    for (const Slot& slot : slots_) fill(slot, launch, words[slot.word]);
    void* parameters = words.data();
    for (const Program::Grid& grid : launches_) {
      std::ranges::copy(grid.leading_words, words.begin());
      const CUlaunchConfig config{static_cast<unsigned>(grid.blocks_x),
                                  static_cast<unsigned>(grid.blocks_y),
                                  1,
                                  static_cast<unsigned>(grid.threads),
                                  1,
                                  1,
                                  static_cast<unsigned>(grid.shared_bytes),
                                  stream.handle(),
                                  const_cast<CUlaunchAttribute*>(attributes_.data()),
                                  static_cast<unsigned>(attributes_.size())};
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

  static void fill(const Slot& slot, const Launch& launch, int64_t& word) {
    const void* address = nullptr;
    switch (slot.kind) {
      case Slot::input: address = launch.inputs[slot.index]; break;
      case Slot::output: address = launch.outputs[slot.index]; break;
      case Slot::workspace: address = launch.workspace; break;
      case Slot::fault: address = as_cuda(launch.stream).fault(); break;
      case Slot::host_value: std::memcpy(&word, launch.inputs[slot.index], slot.bytes); return;
      case Slot::backward: word = static_cast<int64_t>(launch.backward); return;
    }
    if (slot.map) {
      encode_tensor_map(*slot.map, address, &word);
    } else {
      word += reinterpret_cast<std::intptr_t>(address);
    }
  }

  CUfunction function_;
  std::vector<int64_t> words_;
  std::vector<Slot> slots_;
  std::vector<Program::Grid> launches_;
  std::vector<CUlaunchAttribute> attributes_;
};

}  // namespace

std::unique_ptr<Kernel> load(Program program, DeviceImpl& device) {
  return std::make_unique<ProgramKernel>(std::move(program), device);
}

}  // namespace rabbet::detail::cuda
