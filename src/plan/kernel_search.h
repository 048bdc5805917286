#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "plan/choices.h"
#include "plan/offers.h"
#include "plan/settings.h"

namespace rabbet::detail {

class KernelBench;

/// The outcome of a KernelSearch.
struct Selection {
  std::shared_ptr<const Kernel> kernel;  ///< Null if the group must be split.
  Ranking ranking;
  Decision decision = Decision::heuristic;

  std::optional<double> microseconds() const { return kernel ? ranking[0].microseconds : std::nullopt; }
  /// The number of nodes in the first part, if a split was the best candidate. Otherwise 0.
  size_t best_split() const {
    return !ranking.empty() && ranking[0].provider == split_provider
               ? std::strtoul(ranking[0].name.c_str(), nullptr, 10)
               : 0;
  }
};

/// Lists, builds, times and checks one group's candidates. Its stages are separate so that many groups can compile side
/// by side, and still be timed one at a time.
class KernelSearch {
 public:
  KernelSearch(Group group, const PlanSettings& settings);

  /// Takes a pinned, cached or borrowed candidate or, without tuning, the first that works. Else lists them all.
  void open();
  size_t entry_count() const { return entries_.size(); }
  void build_entry(size_t i);
  /// Times the entries and takes the fastest that is right. In a hurry it takes the first.
  void measure(bool in_a_hurry);
  /// Offers to run the group in two parts, which together take this long. Then stores the result.
  void conclude(size_t head_nodes, std::optional<double> split_microseconds);
  /// The kernels that are close enough to beat the winner among other kernels. None unless this search timed them.
  std::vector<std::shared_ptr<const Kernel>> runners_up() const;
  /// Makes a runner-up the winner, if it is right.
  bool promote(const std::shared_ptr<const Kernel>& runner_up);
  /// The winner or a runner-up, built again if need be for a group with the same `search_key`.
  std::shared_ptr<const Kernel> adapted(const std::shared_ptr<const Kernel>& kernel, const Group& group) const;
  /// For a single operation that nothing else could run. Throws if this cannot either.
  void take_last_resort();
  /// Puts the outcome, and the winner's kernels, into the engine file that is being built.
  void record_for_engine() const;

  /// Has it timed even if it is alone, because a split depends on it.
  void require_time() { time_required_ = true; }
  bool has_own_offer() const { return !std::ranges::all_of(offers_.regular, &Provider::is_library); }
  bool is_open() const { return !entries_.empty(); }
  const Selection& selection() const { return best_; }
  /// Fills in the id, the decision and the candidates.
  void describe(Step& step) const;

 private:
  struct Entry {
    const Provider* provider;
    Candidate candidate;
    std::shared_ptr<const Kernel> kernel;
  };

  template <class F>
  bool attempt(Candidate& candidate, const F& work) const;
  /// Loads it. If that fails, it has declined.
  std::optional<std::string> version_of(const Provider& provider);
  void load_providers();
  bool take_cached(const std::string& versions);
  bool take_from_engine();
  bool take_nearest();
  /// Null for a split.
  const Provider* provider_of(const Candidate& candidate) const;
  void store() const;
  std::vector<Entry> list(const Provider& provider, Tune effort);
  void build(Entry& entry) const;
  /// Builds an untimed entry, and makes it the winner if that works.
  bool take(Entry entry);
  bool take_first_of(const Providers& providers);
  bool take_known(const Ranking& ranking, Decision decision);
  bool is_library_conv_on_gpu(const Provider& provider) const;
  /// Whether its kernel is checked even where it is not timed.
  bool needs_check(const Provider& provider) const;
  /// What is wrong with a built entry, or nothing.
  std::string check(const Entry& entry, KernelBench& bench) const;

  Group group_;
  const PlanSettings& settings_;
  std::string id_;
  Offers offers_;
  RankingCache cache_;
  std::string versions_;
  std::vector<std::string> unusable_;  ///< Why those that did not load did not.
  std::vector<Entry> entries_;
  std::vector<Entry> runners_up_;
  bool time_required_ = false;
  bool worth_storing_ = false;
  Selection best_;
};

/// A short id for `explain` and `pin`.
std::string step_id(const Group& group);

}  // namespace rabbet::detail
