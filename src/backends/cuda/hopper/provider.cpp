// Convolutions and matrix products on Hopper's tensor cores, with any elementwise epilogue, and attention.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/hopper/program.h"
#include "backends/cuda/runtime/compiler.h"

namespace rabbet::detail::cuda {
namespace hopper {
namespace {

/// Where its depth fits in any share of an SM, a split kernel is the same under several names.
bool are_alike(const Schedule& a, const Schedule& b) {
  const auto form = [](const Schedule& one) {
    return std::tuple(one.tiling.rows(), one.tiling.columns, one.tiling.parts, one.stages);
  };
  return a.tiling.parts > 0 && form(a) == form(b);
}

/// Others still run, for a new size that borrows its choice.
bool is_one_wave(const Schedule& schedule, int processors) {
  const int64_t parts = schedule.tiling.parts;
  return parts == 0 || schedule.blocks <= (parts > 1 ? processors * 11 / 10 : 2 * processors);
}

/// A chain of two products has no tiles across, so it needs rows for every SM. It rereads its weights for each tile.
bool pays(const Problem& problem, int64_t processors) {
  const Layer& layer = problem.layer;
  return !problem.sequel || (layer.rows >= slab_rows * processors && layer.columns() * layer.steps() <= 4096);
}

class HopperProvider final : public Provider {
 public:
  std::string_view name() const override { return "hopper"; }
  std::string version() const override { return compiler_version(); }

  Fit accepts(const Group& group, const Target& target) const override {
    const Node* anchor = group.anchor();
    if (anchor == nullptr || (anchor->role() != Role::contraction && !anchor->is<Attention>())) return Fit::declined();
    if (target.compute_capability != 90) return Fit::declined("it runs only on sm_90");
    if (anchor->is<Attention>()) return attention_fit(group);
    if (!is_narrow(anchor->dtype)) return Fit::declined("it multiplies only f16 and bf16");
    try {
      const Problem problem = problem_of(group);
      if (!pays(problem, target.processors)) return Fit::declined();
      return schedules_for(problem, group, target.processors).empty() ? Fit::declined("no tile fits") : Fit{};
    } catch (const Error& error) {
      return Fit::declined(error.what());
    }
  }

  Fit accepts_merged(const Group& group, const Target& target) const override {
    const auto is_foreign = [](const Node& node) {
      return node.role() != Role::source && node.role() != Role::elementwise && node.role() != Role::contraction;
    };
    const bool fits = std::ranges::none_of(group.graph.nodes, is_foreign) && accepts(group, target).kind != Fit::no;
    return fits ? Fit{} : Fit::declined();
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    const int processors = device.properties().processors;
    if (group.anchored_by<Attention>()) return attention_candidates(group, processors);
    std::vector<Schedule> chosen;
    for (const Schedule& schedule : schedules_for(problem_of(group), group, processors)) {
      if (!is_one_wave(schedule, processors)) continue;
      const auto is_alike = [&](const Schedule& other) { return are_alike(schedule, other); };
      const bool is_likely = chosen.empty() || schedule.predicted_cycles < 2.2 * chosen[0].predicted_cycles;
      const bool is_wanted = effort == Tune::full || (schedule.tiling.usual && chosen.size() < 8);
      if (is_likely && is_wanted && std::ranges::none_of(chosen, is_alike)) chosen.push_back(schedule);
    }
    if (chosen.empty() && effort != Tune::full) return candidates(group, device, Tune::full);
    std::vector<std::string> names;
    for (const Schedule& schedule : chosen) names.push_back(schedule.tiling.name());
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const int processors = device.properties().processors;
    if (group.anchored_by<Attention>()) return load(attention_program(group, processors, candidate), device);
    const Problem problem = problem_of(group);
    for (const Schedule& schedule : schedules_for(problem, group, processors)) {
      if (schedule.tiling.name() == candidate) return load(program_for(group, problem, schedule), device);
    }
    fail("that tile does not suit these sizes");
  }
};

}  // namespace
}  // namespace hopper

const Provider& hopper_provider() {
  static const auto* const instance = new hopper::HopperProvider;
  return *instance;
}

}  // namespace rabbet::detail::cuda
