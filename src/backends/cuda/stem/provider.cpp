// Rabbet's own kernels for the start of an image network.
#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/stem/problem.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t most_k_tiles = 31;
constexpr int64_t smallest_patch_capacity = 384;
constexpr int64_t most_pool_cells = 16;
constexpr size_t quick_candidates = 4;

std::vector<StemCandidate> candidates_for(const Group& group, const DeviceProperties& device) {
  const std::optional<StemProblem> problem = StemProblem::of(group);
  if (!problem) fail("it is not the start of an image network");
  std::vector<StemCandidate> candidates = strip_candidates(*problem, device);
  if (problem->is_tf32) return candidates;
  const std::vector<StemCandidate> tiles = tile_candidates(*problem, device);
  // Both kernels get a place among the quick ones.
  const size_t leading_strips = std::min<size_t>(candidates.size(), problem->is_small_for(device) ? 2 : 3);
  candidates.insert(candidates.begin() + static_cast<std::ptrdiff_t>(leading_strips), tiles.begin(), tiles.end());
  return candidates;
}

class StemProvider final : public OwnProvider {
 public:
  std::string_view name() const override { return "stem"; }
  bool knows_quantized(const Op& op) const override { return widens(op); }

  Fit accepts(const Group& group, const Target& target) const override {
    const std::optional<StemProblem> problem = StemProblem::of(group);
    if (!problem || (problem->is_tf32 && !has_strips(*problem, target))) return Fit::declined();
    if (!target.has_mma_sync) return Fit::declined("it needs sm_80 or later");
    if (problem->channels() % 8 != 0) return Fit::declined("the output channels are no multiple of 8");
    if (problem->k_tiles() > most_k_tiles) return Fit::declined("the filters do not fit in registers");
    if (problem->y.patch(1) * problem->x.patch(1) > smallest_patch_capacity ||
        problem->y.pool * problem->x.pool > most_pool_cells) {
      return Fit::declined("one result depends on too large a patch of the image");
    }
    return fits_32_bits(group) ? Fit{} : Fit::declined("it counts elements in 32 bits");
  }

  Fit accepts_merged(const Group& group, const Target& target) const override { return accepts(group, target); }

  std::vector<std::string> candidates(const Group& group, DeviceImpl& device, Tune effort) const override {
    std::vector<std::string> names;
    for (const StemCandidate& candidate : candidates_for(group, device.properties())) names.push_back(candidate.name);
    if (effort != Tune::full) names.resize(std::min(names.size(), quick_candidates));
    return names;
  }

  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& name) const override {
    const std::vector<StemCandidate> candidates = candidates_for(group, device.properties());
    const auto candidate = std::ranges::find(candidates, name, &StemCandidate::name);
    if (candidate == candidates.end()) fail("it has no candidate named ", name, " for this convolution");
    return load(candidate->write(group), device);
  }
};

}  // namespace

const Provider& stem_provider() { return immortal<StemProvider>(); }

}  // namespace rabbet::detail::cuda
