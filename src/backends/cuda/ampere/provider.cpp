// GEMM and implicit-GEMM convolution on cp.async and mma.sync, which every GPU has from sm_80 on.
#include <algorithm>

#include "backends/cuda/ampere/device/params.h"
#include "backends/cuda/ampere/tiling.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/codegen/gemm_operands.h"

namespace rabbet::detail::cuda {
namespace ampere {
namespace {

constexpr size_t quick_candidates = 6;

/// Throws an Error that says why if the kernel cannot do it.
GemmChain problem_of(const Group& group) {
  const GemmChain chain = gemm_chain_of(group, group.graph.outputs.back());
  if (chain.gemm1 || chain.gemm.prologue) fail("a GEMM has only an epilogue here");
  for (const GemmInputs& inputs : chain.gemm.inputs) {
    if (inputs.b_mn_major) fail("B must be column-major");
    if (inputs.groups == Groups::mixed) fail("its groups must be multiples of 64 wide");
    if (inputs.channels * size_of(chain.dtype) % vector_bytes != 0) fail("K must be a multiple of 16 bytes");
  }
  return chain;
}

KernelSpec gemm_kernel(const Group& group, const GemmChain& chain, const Schedule& schedule) {
  const Tiling& tiling = schedule.tiling;
  const GemmProblem& gemm = chain.gemm;
  int rank = 0;
  for (const GemmInputs& inputs : gemm.inputs)
    rank = std::max(rank, inputs.has_depth() ? 3 : inputs.a_map.im2col ? 2 : 0);

  Writer writer(group);
  auto& params = writer.param<TileParams>("TileParams", "tiles");
  params.tiles_m = fast_divmod(schedule.tiles_m);
  params.tiles_n = fast_divmod(schedule.tiles_n);
  writer.bind_backward(params.backward);
  const std::string sources = declare_sources(writer, chain, false);
  writer.line("using Config = ",
              instance("GemmConfig", chain.element(group.graph), chain.splits_f32, rank, has_thin_taps(chain),
                       tiling.warps_m, tiling.warps_n, tiling.warp_m, tiling.warp_n, tiling.slices, tiling.stages),
              ';');
  writer.define_immediates();
  const std::string epilogue =
      declare_epilogue(writer, group.graph, gemm, {direct_store_mode(group.graph, gemm, 4), 4, false});
  writer.line("multistage_gemm<Config>(p.tiles, ", sources, ", ", epilogue, ");");

  const int64_t ctas = gemm.batch * schedule.tiles_m * schedule.tiles_n;
  KernelSpec spec = writer.finish({"ampere/device/gemm.cuh"}, {tiling.threads(), schedule.ctas_per_sm},
                                  {{ctas, 1, tiling.threads(), static_cast<size_t>(schedule.shared_bytes)}});
  spec.takes_most_shared_memory = !has_thin_taps(chain);
  spec.overwritable = overwritable_of(group, gemm);
  return spec;
}

class AmpereProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "ampere"; }
  bool knows_quantized(const Op& op) const override { return widens(op); }

  Fit accepts(const Group& group, const Target& target) const override {
    const Node* anchor = group.anchor();
    if (anchor == nullptr || anchor->role() != Role::contraction) return Fit::declined();
    if (!target.has_mma_sync) return Fit::declined("it needs sm_80 or later");
    // Where there is wgmma, `hopper` is faster at all else, and gives the reasons.
    const auto declined = [&](const std::string& reason) { return Fit::declined(target.has_wgmma ? "" : reason); };
    if (!suits_tensor_cores(group.graph, *anchor)) return declined(std::string(tensor_core_types));
    try {
      const GemmChain chain = problem_of(group);
      if (schedules_for(chain, target).empty()) return declined("no tile fits");
      const bool is_outdone = target.has_wgmma && !has_thin_taps(chain);
      // On sm_100 the libraries have tcgen05, so this must win a tuning to run.
      return {.kind = is_outdone || leaves_f32_to_libraries(chain, target) ? Fit::last_resort : Fit::yes,
              .is_poor_guess = target.has_fast_tensor_cores && target.compute_capability >= 100};
    } catch (const Error& error) {
      return declined(error.what());
    }
  }

  Fit accepts_merged(const Group& group, const Target& target) const override {
    const auto belongs = [](const Node& node) {
      return node.role() == Role::source || node.role() == Role::elementwise || node.role() == Role::contraction;
    };
    const bool fits = std::ranges::all_of(group.graph.nodes, belongs) && accepts(group, target).kind == Fit::yes;
    return fits ? Fit{} : Fit::declined();
  }

  bool takes_strided(const Graph& graph, const Node& node, const Target& target) const override {
    return target.has_mma_sync && is_implicit_gemm(graph, node);
  }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    const std::vector<Schedule> schedules = schedules_for(problem_of(group), device.target());
    std::vector<std::string> names;
    for (const Schedule& schedule : schedules) {
      const bool is_likely =
          names.size() < quick_candidates && schedule.predicted_cycles < 1.6 * schedules[0].predicted_cycles;
      if (effort == Tune::full || is_likely) names.push_back(schedule.tiling.name());
    }
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& candidate) const override {
    const GemmChain chain = problem_of(group);
    for (const Schedule& schedule : schedules_for(chain, device.target())) {
      if (schedule.tiling.name() == candidate)
        return load_gemm(gemm_kernel(group, chain, schedule), group, chain, false, device);
    }
    fail("that tile does not suit these sizes");
  }
};

}  // namespace
}  // namespace ampere

const Provider& ampere_provider() { return immortal<ampere::AmpereProvider>(); }

}  // namespace rabbet::detail::cuda
