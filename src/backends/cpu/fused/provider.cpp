// Every group without a conv or a matmul, through the tile interpreter.
#include <algorithm>

#include "backends/cpu/cpu.h"
#include "backends/cpu/fused/kernels.h"

namespace rabbet::detail::cpu {
namespace {

class FusedProvider final : public Provider {
 public:
  std::string_view name() const override { return "cpu_fused"; }
  std::string version() const override { return rabbet::version(); }

  Fit accepts(const Group& group, const Target& /*target*/) const override {
    const Node* anchor = group.anchor();
    if (group.has_several_results() || group.anchored_by<Attention>() || group.anchored_by<Recurrence>() ||
        group.anchored_by<Fft>() || (anchor != nullptr && anchor->role() == Role::contraction))
      return Fit::declined();
    return {};
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& /*device*/,
                                const std::string& /*candidate*/) const override {
    if (group.anchored_by<Reduce>()) return make_reduction(group);
    if (group.anchored_by<Append>()) return make_append(group);
    if (group.anchored_by<Scan>()) return make_scan(group);
    if (group.anchored_by<ArgSort>()) return make_argsort(group);
    return std::ranges::any_of(group.graph.nodes, &Node::is<Scatter>) ? make_scatter(group) : make_map(group);
  }
};

}  // namespace

const Provider& fused_provider() { return immortal<FusedProvider>(); }

}  // namespace rabbet::detail::cpu
