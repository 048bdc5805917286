// Kernels that are written for each group, and compiled by NVRTC.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/generated/program.h"
#include "backends/cuda/runtime/compiler.h"

namespace rabbet::detail::cuda {
namespace {

constexpr std::string_view beside_tensor_cores = "small-cache";

class GeneratedProvider final : public Provider {
 public:
  std::string_view name() const override { return "generated"; }
  std::string version() const override { return compiler_version(); }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    const Node* anchor = group.anchor();
    if (anchor != nullptr && has_several_results(anchor->op)) return Fit::declined();
    return {anchor != nullptr && anchor->role() == Role::contraction ? Fit::last_resort : Fit::yes};
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune /*effort*/) const override {
    const bool is_narrow_work = std::ranges::any_of(group.graph.nodes, is_narrow, &Node::dtype);
    if (!is_narrow_work || device.properties().compute_capability != 90) return {"default"};
    return {"default", std::string(beside_tensor_cores)};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    Program program = generate(group, device.properties().processors);
    program.takes_most_shared_memory = candidate == beside_tensor_cores;
    return load(std::move(program), device);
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
