// GEMM, implicit-GEMM convolution and flash attention on Hopper: TMA and wgmma, with any elementwise epilogue.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/hopper/codes.h"
#include "backends/cuda/hopper/column_sums.h"
#include "backends/cuda/hopper/deferred_norm.h"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/hopper/operands.h"

namespace rabbet::detail::cuda {
namespace hopper {
namespace {

/// Where all its K tiles fit in any share of an SM, a split-K kernel is the same under several names.
bool are_alike(const Schedule& a, const Schedule& b) {
  const auto form = [](const Schedule& one) {
    return std::tuple(one.tiling.m(), one.tiling.n, one.tiling.splits, one.stages);
  };
  return a.tiling.splits > 0 && form(a) == form(b);
}

/// Others still run, for a new size that borrows its choice.
bool is_one_wave(const Schedule& schedule, int processors) {
  const int64_t splits = schedule.tiling.splits;
  return splits == 0 || schedule.ctas <= (splits > 1 ? processors * 11 / 10 : 2 * processors);
}

std::unique_ptr<Kernel> kernel_named(const std::string& name, const Group& group, const Problem& problem,
                                     DeviceImpl& device) {
  const Target target = device.target();
  for (const Schedule& schedule : schedules_for(problem, group, target)) {
    if (schedule.tiling.name() != name) continue;
    std::unique_ptr<Kernel> kernel = load_gemm(gemm_kernel(group, problem, schedule), group, problem, true, device);
    const auto pack = [&](const GemmProblem& gemm, const Schedule::Store& store) {
      if (packs_codes(gemm, store)) kernel->packings.push_back(packed_codes(group, gemm, store.run, device));
    };
    pack(problem.gemm, schedule.store);
    if (problem.gemm1) pack(*problem.gemm1, schedule.store1);
    return kernel;
  }
  for (const HaloSchedule& schedule : halo_schedules(group, problem, target)) {
    if (schedule.name() == name) return load(halo_kernel(group, problem, schedule, target), device);
  }
  fail("that tile does not suit these sizes");
}

class HopperProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "hopper"; }
  bool knows_quantized(const Op& op) const override { return widens(op); }

  bool keeps(const Op& composite, std::span<const TensorSpec> operands, const Target& target) const override {
    const auto* op = std::get_if<AttentionGradient>(&composite);
    return op != nullptr && target.has_wgmma && target.has_tma && suits_attention_gradient(*op, operands);
  }

  Fit accepts(const Group& group, const Target& target) const override {
    const Node* anchor = group.anchor();
    if (group.anchored_by<AttentionGradient>()) return {};
    if (anchor == nullptr ||
        (anchor->role() != Role::contraction && !anchor->is<Attention>() && !anchor->is<ConvWeightGradient>()))
      return Fit::declined();
    if (!target.has_wgmma || !target.has_tma) return Fit::declined("it runs only on sm_90");
    if (anchor->is<Attention>()) return attention_fit(group);
    if (is_weight_gradient(group)) return weight_gradient_fit(group);
    if (!suits_tensor_cores(group.graph, *anchor)) return Fit::declined(std::string(tensor_core_types));
    try {
      const Problem problem = problem_of(group);
      if (!pays(problem, target.processors)) return Fit::declined();
      if (schedules_for(problem, group, target).empty()) return Fit::declined("no tile fits");
      const bool is_thin = problem.dtype == DType::f32 && has_thin_taps(problem);
      return {leaves_f32_to_libraries(problem, target) || is_thin ? Fit::last_resort : Fit::yes};
    } catch (const Error& error) {
      return Fit::declined(error.what());
    }
  }

  Fit accepts_merged(const Group& group, const Target& target) const override {
    if (group.anchored_by<Attention>()) return accepts(group, target);
    if (!target.has_wgmma || !target.has_tma || group.anchor() == nullptr ||
        group.anchor()->role() != Role::contraction)
      return Fit::declined();
    if (has_deferred_norm(group))
      return is_16bit_float(group.anchor()->dtype) ? deferred_norm_fit(group, target) : Fit::declined();
    if (has_column_sums(group)) return column_sums_fit(group, target);
    const auto is_foreign = [&](const Node& node) {
      if (node.role() == Role::view || node.is<Attention>())
        return !group.output(0).is<Attention>() || (node.is<Attention>() && &node != &group.output(0));
      return node.role() != Role::source && node.role() != Role::elementwise && node.role() != Role::contraction;
    };
    const bool fits = std::ranges::none_of(group.graph.nodes, is_foreign) && accepts(group, target).kind == Fit::yes;
    return fits ? Fit{} : Fit::declined();
  }

  /// Unlike the libraries, it takes some of the channels of a wider image where they lie.
  bool takes_strided(const Graph& graph, const Node& node, const Target& target) const override {
    return target.has_wgmma && target.has_tma && is_implicit_gemm(graph, node);
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    const Target target = device.target();
    if (group.anchored_by<Attention>()) return attention_candidates(group, target);
    if (group.anchored_by<AttentionGradient>()) return attention_gradient_candidates(group);
    if (is_weight_gradient(group)) return weight_gradient_candidates(group, target, effort);
    if (has_deferred_norm(group)) return deferred_norm_candidates(group, target, effort);
    if (has_column_sums(group)) return column_sums_candidates(group, target, effort);
    const Problem problem = problem_of(group);
    std::vector<Schedule> chosen;
    for (const Schedule& schedule : schedules_for(problem, group, target)) {
      if (!is_one_wave(schedule, target.processors)) continue;
      const auto is_alike = [&](const Schedule& other) { return are_alike(schedule, other); };
      const bool is_likely = chosen.empty() || schedule.predicted_cycles < 2.2 * chosen[0].predicted_cycles;
      const bool is_wanted = effort == Tune::full || (schedule.tiling.usual && chosen.size() < 8);
      if (is_likely && is_wanted && std::ranges::none_of(chosen, is_alike)) chosen.push_back(schedule);
    }
    if (chosen.empty() && effort != Tune::full) return candidates(group, device, Tune::full);
    std::vector<std::string> names;
    for (const Schedule& schedule : chosen) names.push_back(schedule.tiling.name());
    std::vector<HaloSchedule> halos = halo_schedules(group, problem, target);
    if (effort != Tune::full && !halos.empty()) {  // the best tall tile and the best short one
      const auto other =
          std::ranges::find_if(halos, [&](const auto& one) { return (one.rows > 16) != (halos[0].rows > 16); });
      halos = other != halos.end() ? std::vector{halos[0], *other} : std::vector{halos[0]};
    }
    for (const HaloSchedule& halo : halos) {
      const double ratio = chosen.empty() ? 0 : halo.predicted_cycles / chosen[0].predicted_cycles;
      if (effort == Tune::full || (ratio < 1.4 && halo.predicted_cycles < 1.25 * halos[0].predicted_cycles))
        names.insert(&halo == halos.data() && ratio < 0.9 ? names.begin() : names.end(), halo.name());
    }
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const Target target = device.target();
    if (group.anchored_by<Attention>()) return load(attention_kernel(group, target, candidate), device);
    if (group.anchored_by<AttentionGradient>())
      return load(attention_gradient_kernels(group, target, candidate), device);
    if (is_weight_gradient(group)) return load(weight_gradient_kernels(group, target, candidate), device);
    if (has_deferred_norm(group)) return deferred_norm_kernel(group, device, candidate);
    if (has_column_sums(group)) return column_sums_kernel(group, device, candidate);
    const Problem problem = problem_of(group);
    std::unique_ptr<Kernel> kernel = kernel_named(candidate, group, problem, device);
    if (const GemmInputs& inputs = problem.gemm.inputs[0]; inputs.groups == Groups::mixed)
      kernel->packings = {block_diagonal(group, inputs, device)};
    if (problem.gemm1 && problem.dtype == DType::f32) {
      kernel->packings = {permuted_weights(group, problem.gemm1->inputs[0], device)};
      if (problem.head) kernel->packings.push_back(permuted_weights(group, problem.gemm.inputs[0], device));
    }
    return kernel;
  }
};

}  // namespace
}  // namespace hopper

const Provider& hopper_provider() { return immortal<hopper::HopperProvider>(); }

}  // namespace rabbet::detail::cuda
