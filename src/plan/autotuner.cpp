// Decides which operations share a kernel. Each fused group gets a KernelSearch, which builds, checks and times its
// candidates (kernel_search.cpp). A group is split, or fused with the next (fusion_candidates.cpp), if that is faster.
#include "plan/autotuner.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <set>
#include <utility>

#include "core/engine_cache.h"
#include "core/parallel.h"
#include "graph/contraction.h"
#include "plan/fusion_candidates.h"

namespace rabbet::detail {
namespace {

using Clock = std::chrono::steady_clock;

// Under `quick`, compiling stops first, so that there is time left to run what was compiled.
constexpr auto quick_build_budget = std::chrono::seconds(8);
constexpr auto quick_measure_budget = std::chrono::seconds(12);
constexpr auto quick_total_budget = std::chrono::seconds(13);
/// A training step has three times the kinds of work, and runs for long.
constexpr int training_patience = 3;

bool can_be_split(const Piece& piece) { return piece.nodes.size() > 1 && !piece.group.has_several_results(); }

/// The candidates of a group that lost to its parts.
std::vector<Candidate> losers_of(const KernelSearch& search) {
  Step step;
  search.describe(step);
  std::erase_if(step.others, [](const Candidate& loser) { return loser.provider == split_provider; });
  return std::move(step.others);
}

class Autotuner {
 public:
  Autotuner(const Partition& partition, const PlanSettings& settings) : partition_(partition), settings_(settings) {}

  std::vector<Assignment> run(const Graph& graph, const TrialAssembler& assemble) {
    if (graph.trains()) patience_ = training_patience;
    const auto limit = [&](const Piece& piece) { return longest_accepted(piece, piece.nodes.size()); };
    std::vector<Piece> pieces = settings_.fuse ? partition_.fused(limit) : partition_.unfused();
    std::vector<FusionCandidate> fusions = propose_fusions(partition_, pieces, settings_);
    for (Piece& piece : pieces)
      first_pending_.push_back(pending_.insert(pending_.end(), {{std::move(piece)}, pending_.size()}));
    if (settings_.device == nullptr) {
      for (FusionCandidate& fusion : best_fusions(std::move(fusions))) merge(fusion);
      predict();
    } else {
      try_fusions(std::move(fusions));
      settle();
    }

    std::vector<Assignment> assignments;
    std::vector<KernelSearch*> searches;
    for (PendingStep& pending : pending_) {
      assignments.push_back(std::move(pending.assignment));
      searches.push_back(pending.search);
    }
    if (settings_.may_tune && settings_.target.is_gpu())
      tune_in_plan(graph, assignments, searches, assemble, settings_, [&] { return is_past(quick_total_budget); });
    if (engine_cache::is_recording()) {
      for (const auto& search : searches_) search.second->record_for_engine();
    }
    auto assignment = assignments.begin();
    for (const PendingStep& pending : pending_) {
      Step& step = assignment++->step;
      if (pending.search != nullptr) pending.search->describe(step);
      step.others.insert(step.others.end(), pending.fused_losers.begin(), pending.fused_losers.end());
    }
    return assignments;
  }

 private:
  struct PendingStep {
    Assignment assignment;
    size_t origin;  ///< The piece of the partition that it is, or is a part of.
    KernelSearch* search = nullptr;
    std::vector<Candidate> fused_losers;  ///< Of the larger groups that start with this one.
  };

  /// The searches of a group and of the two parts that it could run as.
  struct SplitTrial {
    KernelSearch* whole;
    KernelSearch* head;
    KernelSearch* tail;
  };

  /// The most leading nodes, up to `most`, that a provider takes as one group. One that the user prefers goes first.
  size_t longest_accepted(const Piece& piece, size_t most) const {
    size_t longest = 0;
    for (size_t count = most; count > 0; --count) {
      const Offers offers = Offers::of(partition_.piece_of(std::span(piece.nodes).first(count)).group, settings_);
      if (offers.are_wanted(settings_)) return count;
      if (!offers.regular.empty()) longest = std::max(longest, count);
    }
    return std::max<size_t>(longest, 1);
  }

  void predict() {
    for (auto pending = pending_.begin(); pending != pending_.end();) {
      const Piece& piece = pending->assignment.piece;
      const Offers offers = Offers::of(piece.group, settings_);
      if (offers.regular.empty() && can_be_split(piece)) {
        split(pending, longest_accepted(piece, piece.nodes.size() - 1));
        continue;
      }
      Step& step = pending->assignment.step;
      step = {.id = step_id(piece.group), .decision = Decision::predicted, .declined = offers.declined};
      for (const Provider* provider : offers.regular.empty() ? offers.last_resort : offers.regular)
        (step.winner.provider.empty() ? step.winner : step.others.emplace_back()).provider = provider->name();
      ++pending;
    }
  }

  /// The parts of a fusion are built only if it has to be timed against them.
  void try_fusions(std::vector<FusionCandidate> fusions) {
    for (FusionCandidate& fusion : fusions) fusion.search = search_for(fusion.piece.group);
    const std::vector<KernelSearch*> open = start_new_searches();
    for (const FusionCandidate& fusion : fusions) {
      if (!fusion.search->is_open()) continue;
      fusion.search->require_time();
      for (size_t origin = fusion.begin; origin < fusion.end; ++origin) timed_origins_.insert(origin);
    }
    if (!open.empty()) {
      settle(open);
      for (const FusionCandidate& fusion : fusions) fusion.search->conclude(0, microseconds_of_parts(fusion));
    }
    std::vector<FusionCandidate> winners;
    for (FusionCandidate& fusion : fusions) {
      if (fusion.search->selection().kernel) {
        winners.push_back(std::move(fusion));
      } else {
        std::ranges::copy(losers_of(*fusion.search), std::back_inserter(first_step_of(fusion)->fused_losers));
      }
    }
    for (FusionCandidate& fusion : best_fusions(std::move(winners))) merge(fusion);
  }

  std::list<PendingStep>::iterator first_step_of(const FusionCandidate& fusion) { return first_pending_[fusion.begin]; }

  std::optional<double> microseconds_of_parts(const FusionCandidate& fusion) {
    double sum = 0;
    for (auto pending = first_step_of(fusion); pending != pending_.end() && pending->origin < fusion.end; ++pending) {
      if (pending->search == nullptr || !pending->search->selection().microseconds()) return std::nullopt;
      sum += pending->search->selection().microseconds().value_or(0);
    }
    return sum;
  }

  void merge(FusionCandidate& fusion) {
    auto pending = first_step_of(fusion);
    while (pending != pending_.end() && pending->origin < fusion.end) pending = pending_.erase(pending);
    const auto kernel = fusion.search != nullptr
                            ? fusion.search->adapted(fusion.search->selection().kernel, fusion.piece.group)
                            : nullptr;
    pending_.insert(pending, {{std::move(fusion.piece), kernel}, fusion.begin, fusion.search});
  }

  /// `extra` belong to no step. They are built and measured with the first round, and left to be concluded.
  void settle(std::vector<KernelSearch*> extra = {}) {
    while (std::ranges::any_of(pending_, [](const PendingStep& pending) { return !pending.assignment.kernel; }))
      run_round(std::exchange(extra, {}));
  }

  /// Settles or splits every step that has no kernel.
  void run_round(std::vector<KernelSearch*> extra) {
    for (PendingStep& pending : pending_) {
      if (!pending.assignment.kernel) pending.search = search_for(pending.assignment.piece.group);
      if (timed_origins_.contains(pending.origin)) pending.search->require_time();
    }
    std::vector<KernelSearch*> searches = start_new_searches();
    const std::vector<SplitTrial> split_trials = enter_splits();
    std::ranges::copy(start_new_searches(), std::back_inserter(searches));

    extra.insert(extra.end(), searches.begin(), searches.end());
    build_and_measure(extra);
    for (const auto& [whole, head, tail] : split_trials) {
      const auto first = head->selection().microseconds();
      const auto second = tail->selection().microseconds();
      whole->conclude(1, first && second ? std::optional(*first + *second) : std::nullopt);
    }
    for (KernelSearch* search : searches) search->conclude(0, std::nullopt);

    for (auto pending = pending_.begin(); pending != pending_.end(); ++pending) {
      if (pending->assignment.kernel || pending->search == nullptr) continue;
      const Piece& piece = pending->assignment.piece;
      if (!can_be_split(piece)) pending->search->take_last_resort();
      pending->assignment.kernel = pending->search->adapted(pending->search->selection().kernel, piece.group);
      if (pending->assignment.kernel) continue;
      const size_t cut = pending->search->selection().best_split();
      split(pending, cut > 0 && cut < piece.nodes.size() ? cut : longest_accepted(piece, piece.nodes.size() - 1));
    }
  }

  /// Equal groups share one.
  KernelSearch* search_for(const Group& group) {
    std::unique_ptr<KernelSearch>& search = searches_[search_key(group)];
    if (!search) {
      search = std::make_unique<KernelSearch>(group, settings_);
      unstarted_.push_back(search.get());
    }
    return search.get();
  }

  /// Returns those that still have to be measured.
  std::vector<KernelSearch*> start_new_searches() {
    std::vector<KernelSearch*> searches = std::exchange(unstarted_, {});
    parallel_tasks(searches.size(), [&](size_t i) { searches[i]->open(); });
    std::erase_if(searches, [](const KernelSearch* search) { return !search->is_open(); });
    return searches;
  }

  /// Libraries fuse nothing into an 8-bit product, so only a deep one can pay for writing its sums out.
  bool library_may_win_apart(const Piece& piece) const {
    const Node& product = *piece.group.anchor();
    return widens(product.op) && summed_terms(product, piece.group.graph.operand(product, 1)) >= 4096 &&
           std::ranges::any_of(
               Offers::of(partition_.piece_of(std::span(piece.nodes).first(1)).group, settings_).regular,
               &Provider::is_library);
  }

  /// A library's fused kernel can be far slower than its plain one, so each epilogue is also tried apart.
  std::vector<SplitTrial> enter_splits() {
    std::vector<SplitTrial> split_trials;
    for (const PendingStep& pending : pending_) {
      const Piece& piece = pending.assignment.piece;
      if (pending.assignment.kernel || !pending.search->is_open() || !piece.is_contraction() || !can_be_split(piece))
        continue;
      if (settings_.target.is_gpu() && pending.search->has_own_offer() && !library_may_win_apart(piece)) continue;
      const std::span nodes(piece.nodes);
      split_trials.push_back({pending.search, search_for(partition_.piece_of(nodes.first(1)).group),
                              search_for(partition_.piece_of(nodes.subspan(1)).group)});
      for (KernelSearch* search : {pending.search, split_trials.back().head, split_trials.back().tail})
        search->require_time();
    }
    return split_trials;
  }

  bool is_past(Clock::duration budget) const {
    return settings_.options.tune == Tune::quick && Clock::now() - start_ > patience_ * budget;
  }

  void build_and_measure(const std::vector<KernelSearch*>& searches) {
    const auto report = [&](size_t done) {
      if (settings_.options.on_progress && !searches.empty()) settings_.options.on_progress(done, searches.size());
    };
    // Every group's best guess comes before any group's second.
    std::vector<std::pair<size_t, KernelSearch*>> builds;
    for (KernelSearch* search : searches) {
      for (size_t i = 0; i < search->entry_count(); ++i) builds.emplace_back(i, search);
    }
    std::ranges::stable_sort(builds, {}, [](const auto& build) { return build.first; });
    report(0);
    parallel_tasks(builds.size(), [&](size_t i) {
      if (builds[i].first == 0 || !is_past(quick_build_budget)) builds[i].second->build_entry(builds[i].first);
    });
    for (size_t i = 0; i < searches.size(); ++i) {
      searches[i]->measure(is_past(quick_measure_budget));
      report(i + 1);
    }
  }

  /// The step keeps the first part.
  void split(std::list<PendingStep>::iterator pending, size_t head_nodes) {
    const std::vector<NodeId> nodes = pending->assignment.piece.nodes;
    std::vector<Candidate> losers = pending->search != nullptr ? losers_of(*pending->search) : std::vector<Candidate>{};
    losers.insert(losers.end(), pending->fused_losers.begin(), pending->fused_losers.end());
    pending_.insert(std::next(pending), {{partition_.piece_of(std::span(nodes).subspan(head_nodes))}, pending->origin});
    *pending = {{partition_.piece_of(std::span(nodes).first(head_nodes))}, pending->origin, nullptr, std::move(losers)};
  }

  const Partition& partition_;
  const PlanSettings& settings_;
  Clock::time_point start_ = Clock::now();
  int patience_ = 1;
  std::list<PendingStep> pending_;
  std::vector<std::list<PendingStep>::iterator> first_pending_;  ///< By origin, for those that have not been merged.
  std::map<std::string, std::unique_ptr<KernelSearch>> searches_;
  std::vector<KernelSearch*> unstarted_;
  std::set<size_t> timed_origins_;
};

}  // namespace

std::vector<Assignment> assign_kernels(const Graph& graph, const Partition& partition, const PlanSettings& settings,
                                       const TrialAssembler& assemble) {
  return Autotuner(partition, settings).run(graph, assemble);
}

}  // namespace rabbet::detail
