// Kernels that are written for each group, and compiled by NVRTC.
#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cuda/backend.h"
#include "backends/cuda/generated/program.h"
#include "backends/cuda/runtime/compiler.h"
#include "backends/cuda/runtime/device.h"

namespace rabbet::detail::cuda {
namespace {

class GeneratedKernel final : public Kernel {
 public:
  GeneratedKernel(Program program, DeviceImpl& device)
      : function_(kernel_function(device, program.source, program.name)),
        words_(std::move(program.words)),
        slots_(std::move(program.slots)),
        launches_(std::move(program.launches)),
        launches_early_(device.properties().compute_capability >= 90) {
    workspace_bytes = program.workspace_bytes;
    overwritable = std::move(program.overwritable);
    for (const Program::Grid& grid : launches_) {
      if (grid.blocks_x > device.properties().max_grid[0]) fail("it would take ", grid.blocks_x, " blocks of threads");
      if (grid.shared_bytes <= 48 << 10) continue;  // more has to be asked for
      const ContextScope scope(context_of(device));
      RABBET_CU(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                static_cast<int>(grid.shared_bytes));
    }
  }

  void launch(const Launch& launch) const override {
    const CudaStream& stream = as_cuda(launch.stream);
    std::array<int64_t, Program::most_words> words;
    std::ranges::copy(words_, words.begin());
    for (const Program::Slot& slot : slots_) {
      int64_t& word = words[slot.word];
      switch (slot.kind) {
        case Program::Slot::input: word += reinterpret_cast<std::intptr_t>(launch.inputs[slot.index]); break;
        case Program::Slot::output: word += reinterpret_cast<std::intptr_t>(launch.outputs[slot.index]); break;
        case Program::Slot::workspace: word += reinterpret_cast<std::intptr_t>(launch.workspace); break;
        case Program::Slot::fault: word += reinterpret_cast<std::intptr_t>(stream.fault()); break;
        case Program::Slot::host_value: std::memcpy(&word, launch.inputs[slot.index], slot.bytes); break;
      }
    }
    void* parameters = words.data();
    CUlaunchAttribute dependent{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    dependent.value.programmaticStreamSerializationAllowed = 1;
    const ContextScope scope(stream.context());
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
                                  &dependent,
                                  launches_early_ ? 1U : 0U};
      RABBET_CU(cuLaunchKernelEx, &config, function_, &parameters, nullptr);
    }
  }

 private:
  CUfunction function_;
  std::vector<int64_t> words_;
  std::vector<Program::Slot> slots_;
  std::vector<Program::Grid> launches_;
  bool launches_early_;
};

class GeneratedProvider final : public Provider {
 public:
  std::string_view name() const override { return "generated"; }
  std::string version() const override { return compiler_version(); }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    const Node* anchor = group.anchor();
    if (anchor != nullptr && has_several_results(anchor->op)) return Fit::declined();
    return {anchor != nullptr && anchor->role() == Role::contraction ? Fit::last_resort : Fit::yes};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device,
                                const std::string& /*candidate*/) const override {
    return std::make_unique<GeneratedKernel>(generate(group, device.properties().processors), device);
  }
};

}  // namespace

Program generate(const Group& group, int processors) {
  if (group.anchored_by<Reduce>()) return generate_reduction(group, processors);
  if (group.anchored_by<Scan>()) return generate_scan(group, processors);
  if (group.anchored_by<ArgSort>()) return generate_sort(group);
  if (group.anchored_by<Attention>()) return generate_attention(group);
  return generate_map(group);
}

const Provider& generated_provider() {
  static const auto* const instance = new GeneratedProvider;
  return *instance;
}

}  // namespace rabbet::detail::cuda
