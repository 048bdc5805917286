#include "plan/fusion_candidates.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace rabbet::detail {
namespace {

constexpr size_t longest_gemm_run = 4;
/// Attention may have a rotary embedding and an append before each of its operands.
constexpr size_t longest_run = 10;

bool is_worth_offering(const std::vector<const Piece*>& run) {
  if (std::ranges::any_of(run, &Piece::is_contraction)) return run.size() <= longest_gemm_run;
  const bool quantizes = run.size() == 2 && is_8bit_number(run[1]->group.output(0).dtype);
  return (quantizes ? run[0] : run.back())->group.anchored_by<Attention>();
}

/// In nanoseconds, and one for each launch that it saves. A pin outweighs any time. It goes by the fastest candidate,
/// so that a warm cache gives the same number, even after a promotion.
int64_t worth(const FusionCandidate& fusion) {
  constexpr int64_t an_hour = 3'600'000'000'000;
  const auto launches = static_cast<int64_t>(fusion.end - fusion.begin - 1);
  if (fusion.search == nullptr) return launches;
  if (fusion.search->selection().decision == Decision::pinned) return an_hour;
  int64_t whole = an_hour;
  int64_t parts = an_hour;
  for (const Candidate& candidate : fusion.search->selection().ranking) {
    int64_t& best = candidate.provider == split_provider ? parts : whole;
    if (candidate.rejection.empty() && candidate.microseconds)
      best = std::min<int64_t>(best, std::llround(*candidate.microseconds * 1e3));
  }
  return launches + (whole < parts && parts < an_hour ? parts - whole : 0);
}

}  // namespace

std::vector<FusionCandidate> propose_fusions(const Partition& partition, const std::vector<Piece>& pieces,
                                             const PlanSettings& settings) {
  std::vector<FusionCandidate> fusions;
  if (!settings.fuse || !settings.target.is_gpu()) return fusions;
  for (size_t begin = 0; begin < pieces.size(); ++begin) {
    std::vector<const Piece*> run;
    for (size_t last = begin; last < std::min(begin + longest_run, pieces.size()); ++last) {
      if (!settings.pins.empty() && settings.pins.contains(step_id(pieces[last].group))) break;
      run.push_back(&pieces[last]);
      if (run.size() == 1 || !is_worth_offering(run)) continue;
      std::optional<Piece> piece = partition.merged(run);
      if (piece && Offers::of(piece->group, settings).are_wanted(settings))
        fusions.push_back({std::move(*piece), begin, last + 1});
    }
  }
  return fusions;
}

std::vector<FusionCandidate> best_fusions(std::vector<FusionCandidate> fusions) {
  struct Choice {
    int64_t worth = 0;
    FusionCandidate* last = nullptr;
  };
  std::map<size_t, Choice> improvements{{0, {}}};  // by the number of pieces that they reach over
  const auto best_within = [&](size_t pieces) { return std::prev(improvements.upper_bound(pieces))->second; };
  std::ranges::stable_sort(fusions, {}, &FusionCandidate::end);
  for (FusionCandidate& fusion : fusions) {
    const Choice with_it{best_within(fusion.begin).worth + worth(fusion), &fusion};
    if (with_it.worth > best_within(fusion.end).worth) improvements[fusion.end] = with_it;
  }
  std::vector<FusionCandidate> chosen;
  for (FusionCandidate* fusion = best_within(SIZE_MAX).last; fusion != nullptr;
       fusion = best_within(fusion->begin).last)
    chosen.push_back(std::move(*fusion));
  return chosen;
}

}  // namespace rabbet::detail
