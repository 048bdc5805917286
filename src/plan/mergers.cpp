#include "plan/mergers.h"

#include <algorithm>
#include <map>

namespace rabbet::detail {
namespace {

constexpr size_t longest_run = 4;

/// In nanoseconds, and one for each launch that it saves. A pin outweighs any time.
int64_t worth(const Merger& merger) {
  constexpr int64_t an_hour = 3'600'000'000'000;
  const auto launches = static_cast<int64_t>(merger.end - merger.begin - 1);
  if (merger.contest == nullptr) return launches;
  return merger.contest->is_pinned() ? an_hour : merger.contest->nanoseconds_saved() + launches;
}

}  // namespace

std::vector<Merger> propose_mergers(const Partition& partition, const std::vector<Piece>& pieces,
                                    const PlanSettings& settings) {
  std::vector<Merger> mergers;
  if (!settings.fuse || !settings.target.is_gpu()) return mergers;
  for (size_t begin = 0; begin < pieces.size(); ++begin) {
    std::vector<const Piece*> run;
    for (size_t last = begin; last < std::min(begin + longest_run, pieces.size()); ++last) {
      if (!settings.pins.empty() && settings.pins.contains(step_id(pieces[last].group))) break;
      run.push_back(&pieces[last]);
      if (run.size() == 1 || std::ranges::none_of(run, &Piece::is_contraction)) continue;
      std::optional<Piece> piece = partition.merged(run);
      if (piece && Offers::of(piece->group, settings).are_wanted(settings))
        mergers.push_back({std::move(*piece), begin, last + 1});
    }
  }
  return mergers;
}

std::vector<Merger> best_mergers(std::vector<Merger> mergers) {
  struct Selection {
    int64_t worth = 0;
    Merger* last = nullptr;
  };
  std::map<size_t, Selection> improvements{{0, {}}};  // by the number of pieces that they reach over
  const auto best_within = [&](size_t pieces) { return std::prev(improvements.upper_bound(pieces))->second; };
  std::ranges::stable_sort(mergers, {}, &Merger::end);
  for (Merger& merger : mergers) {
    const Selection with_it{best_within(merger.begin).worth + worth(merger), &merger};
    if (with_it.worth > best_within(merger.end).worth) improvements[merger.end] = with_it;
  }
  std::vector<Merger> chosen;
  for (Merger* merger = best_within(SIZE_MAX).last; merger != nullptr; merger = best_within(merger->begin).last)
    chosen.push_back(std::move(*merger));
  return chosen;
}

}  // namespace rabbet::detail
