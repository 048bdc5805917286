// Kernels that are written for each group, and compiled by NVRTC.
#include <algorithm>
#include <array>

#include "backends/cuda/backend.h"
#include "backends/cuda/generated/generate.h"
#include "backends/cuda/runtime/compiler.h"
#include "core/text.h"

namespace rabbet::detail::cuda {
namespace {

struct Variant {
  std::string_view name;
  int64_t sweeping_blocks = 0;  ///< For an SM, or 0 for the general kernel.
  bool takes_most_shared_memory = false;
};

constexpr std::array variants{Variant{"default"},         Variant{"small-cache", 0, true},
                              Variant{"sweep4", 4, true}, Variant{"sweep2", 2, true},
                              Variant{"sweep8", 8, true}, Variant{"sweep4-large-cache", 4}};

class GeneratedProvider final : public Provider {
 public:
  std::string_view name() const override { return "generated"; }
  std::string version() const override { return compiler_version(); }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    const Node* anchor = group.anchor();
    if (group.has_several_results()) return Fit::declined();
    if (anchor != nullptr && anchor->role() == Role::contraction) return {Fit::last_resort};
    return {};
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune /*effort*/) const override {
    const bool is_narrow_work = std::ranges::any_of(group.graph.nodes, is_narrow, &Node::dtype);
    if (!is_narrow_work || device.properties().compute_capability != 90) return {"default"};
    const bool sweeps = can_sweep(group);
    std::vector<std::string> names;
    for (const Variant& variant : variants) {
      if (variant.sweeping_blocks == 0 || sweeps) names.emplace_back(variant.name);
    }
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const auto* variant = std::ranges::find(variants, candidate, &Variant::name);
    if (variant == variants.end() || (variant->sweeping_blocks > 0 && !can_sweep(group))) fail("it has no such kernel");
    const int processors = device.properties().processors;
    Program program = variant->sweeping_blocks > 0 ? generate_sweep(group, variant->sweeping_blocks * processors)
                                                   : generate(group, processors);
    program.takes_most_shared_memory = variant->takes_most_shared_memory;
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
