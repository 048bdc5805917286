#include "plan/tuner.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <set>
#include <utility>

#include "core/parallel.h"
#include "plan/chain.h"
#include "plan/contest.h"
#include "plan/mergers.h"

namespace rabbet::detail {
namespace {

using Clock = std::chrono::steady_clock;

// Under `quick`, compiling stops first, so that there is time left to run what was compiled.
constexpr auto quick_build_budget = std::chrono::seconds(8);
constexpr auto quick_judge_budget = std::chrono::seconds(12);
constexpr auto quick_total_budget = std::chrono::seconds(13);

bool can_be_split(const Piece& piece) { return piece.nodes.size() > 1 && !piece.group.has_several_results(); }

/// The candidates of a group that lost to its parts.
std::vector<Candidate> rivals_from(const Contest& contest) {
  Step step;
  contest.describe(step);
  std::erase_if(step.others, [](const Candidate& rival) { return rival.provider == split_provider; });
  return std::move(step.others);
}

class Tuner {
 public:
  Tuner(const Partition& partition, const PlanSettings& settings) : partition_(partition), settings_(settings) {}

  std::vector<Assignment> run(const Graph& graph, const TrialAssembler& assemble) {
    const auto limit = [&](const Piece& piece) { return longest_accepted(piece, piece.nodes.size()); };
    std::vector<Piece> pieces = settings_.fuse ? partition_.fused(limit) : partition_.unfused();
    std::vector<Merger> mergers = propose_mergers(partition_, pieces, settings_);
    for (Piece& piece : pieces)
      first_slots_.push_back(slots_.insert(slots_.end(), {{std::move(piece)}, slots_.size()}));
    if (settings_.device == nullptr) {
      for (Merger& merger : best_mergers(std::move(mergers))) merge(merger);
      predict();
    } else {
      try_mergers(std::move(mergers));
      settle();
    }

    std::vector<Assignment> assignments;
    std::vector<Contest*> contests;
    for (Slot& slot : slots_) {
      assignments.push_back(std::move(slot.assignment));
      contests.push_back(slot.contest);
    }
    if (settings_.may_tune && settings_.target.is_gpu())
      tune_in_chain(graph, assignments, contests, assemble, settings_, [&] { return is_past(quick_total_budget); });
    auto assignment = assignments.begin();
    for (const Slot& slot : slots_) {
      Step& step = assignment++->step;
      if (slot.contest != nullptr) slot.contest->describe(step);
      step.others.insert(step.others.end(), slot.fused_rivals.begin(), slot.fused_rivals.end());
    }
    return assignments;
  }

 private:
  struct Slot {
    Assignment assignment;
    size_t origin;  ///< The piece of the partition that it is, or is a part of.
    Contest* contest = nullptr;
    std::vector<Candidate> fused_rivals;  ///< Of the larger groups that start with this one.
  };

  /// The contests of a group and of the two parts that it could run as.
  struct Rivalry {
    Contest* whole;
    Contest* head;
    Contest* tail;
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
    for (auto slot = slots_.begin(); slot != slots_.end();) {
      const Piece& piece = slot->assignment.piece;
      const Offers offers = Offers::of(piece.group, settings_);
      if (offers.regular.empty() && can_be_split(piece)) {
        split(slot, longest_accepted(piece, piece.nodes.size() - 1));
        continue;
      }
      Step& step = slot->assignment.step;
      step = {.id = step_id(piece.group), .decision = Decision::predicted, .declined = offers.declined};
      for (const Provider* provider : offers.regular.empty() ? offers.last_resort : offers.regular) {
        (step.winner.provider.empty() ? step.winner : step.others.emplace_back()).provider = provider->name();
      }
      ++slot;
    }
  }

  /// The parts of a merger are built only if it has to be timed against them.
  void try_mergers(std::vector<Merger> mergers) {
    for (Merger& merger : mergers) merger.contest = contest_for(merger.piece.group);
    const std::vector<Contest*> open = open_new_contests();
    for (const Merger& merger : mergers) {
      if (!merger.contest->is_open()) continue;
      merger.contest->require_time();
      for (size_t origin = merger.begin; origin < merger.end; ++origin) timed_origins_.insert(origin);
    }
    if (!open.empty()) {
      settle(open);
      for (const Merger& merger : mergers) merger.contest->conclude(0, microseconds_of_parts(merger));
    }
    std::vector<Merger> winners;
    for (Merger& merger : mergers) {
      if (merger.contest->kernel()) {
        winners.push_back(std::move(merger));
      } else {
        std::ranges::copy(rivals_from(*merger.contest), std::back_inserter(first_slot_of(merger)->fused_rivals));
      }
    }
    for (Merger& merger : best_mergers(std::move(winners))) merge(merger);
  }

  std::list<Slot>::iterator first_slot_of(const Merger& merger) { return first_slots_[merger.begin]; }

  std::optional<double> microseconds_of_parts(const Merger& merger) {
    double sum = 0;
    for (auto slot = first_slot_of(merger); slot != slots_.end() && slot->origin < merger.end; ++slot) {
      if (slot->contest == nullptr || !slot->contest->microseconds()) return std::nullopt;
      sum += slot->contest->microseconds().value_or(0);
    }
    return sum;
  }

  void merge(Merger& merger) {
    auto slot = first_slot_of(merger);
    while (slot != slots_.end() && slot->origin < merger.end) slot = slots_.erase(slot);
    const auto kernel = merger.contest != nullptr ? merger.contest->kernel() : nullptr;
    slots_.insert(slot, {{std::move(merger.piece), kernel}, merger.begin, merger.contest});
  }

  /// `guests` belong to no slot. They are built and judged with the first round, and left to be concluded.
  void settle(std::vector<Contest*> guests = {}) {
    while (std::ranges::any_of(slots_, [](const Slot& slot) { return !slot.assignment.kernel; }))
      hold_round(std::exchange(guests, {}));
  }

  /// Settles or splits every slot that has no kernel.
  void hold_round(std::vector<Contest*> guests) {
    for (Slot& slot : slots_) {
      if (!slot.assignment.kernel) slot.contest = contest_for(slot.assignment.piece.group);
      if (timed_origins_.contains(slot.origin)) slot.contest->require_time();
    }
    std::vector<Contest*> contests = open_new_contests();
    const std::vector<Rivalry> rivalries = enter_splits();
    std::ranges::copy(open_new_contests(), std::back_inserter(contests));

    guests.insert(guests.end(), contests.begin(), contests.end());
    build_and_judge(guests);
    for (const auto& [whole, head, tail] : rivalries) {
      const auto first = head->microseconds();
      const auto second = tail->microseconds();
      whole->conclude(1, first && second ? std::optional(*first + *second) : std::nullopt);
    }
    for (Contest* contest : contests) contest->conclude(0, std::nullopt);

    for (auto slot = slots_.begin(); slot != slots_.end(); ++slot) {
      if (slot->assignment.kernel || slot->contest == nullptr) continue;
      const Piece& piece = slot->assignment.piece;
      if (!can_be_split(piece)) slot->contest->take_last_resort();
      slot->assignment.kernel = slot->contest->kernel();
      if (slot->assignment.kernel) continue;
      const size_t cut = slot->contest->best_split();
      split(slot, cut > 0 && cut < piece.nodes.size() ? cut : longest_accepted(piece, piece.nodes.size() - 1));
    }
  }

  /// Equal groups share one.
  Contest* contest_for(const Group& group) {
    std::unique_ptr<Contest>& contest = contests_[group.key()];
    if (!contest) {
      contest = std::make_unique<Contest>(group, settings_);
      unopened_.push_back(contest.get());
    }
    return contest.get();
  }

  /// Returns those that still have to be judged.
  std::vector<Contest*> open_new_contests() {
    std::vector<Contest*> contests = std::exchange(unopened_, {});
    parallel_tasks(contests.size(), [&](size_t i) { contests[i]->open(); });
    std::erase_if(contests, [](const Contest* contest) { return !contest->is_open(); });
    return contests;
  }

  /// A library's fused kernel can be far slower than its plain one, so each epilogue is also tried apart.
  std::vector<Rivalry> enter_splits() {
    std::vector<Rivalry> rivalries;
    for (const Slot& slot : slots_) {
      const Piece& piece = slot.assignment.piece;
      if (slot.assignment.kernel || !slot.contest->is_open() || !piece.is_contraction() || !can_be_split(piece))
        continue;
      if (settings_.target.is_gpu() && slot.contest->has_own_offer()) continue;
      const std::span nodes(piece.nodes);
      rivalries.push_back({slot.contest, contest_for(partition_.piece_of(nodes.first(1)).group),
                           contest_for(partition_.piece_of(nodes.subspan(1)).group)});
      for (Contest* contest : {slot.contest, rivalries.back().head, rivalries.back().tail}) contest->require_time();
    }
    return rivalries;
  }

  bool is_past(Clock::duration budget) const {
    return settings_.options.tune == Tune::quick && Clock::now() - start_ > budget;
  }

  void build_and_judge(const std::vector<Contest*>& contests) {
    const auto report = [&](size_t done) {
      if (settings_.options.on_progress && !contests.empty()) settings_.options.on_progress(done, contests.size());
    };
    // Every group's best guess comes before any group's second.
    std::vector<std::pair<size_t, Contest*>> builds;
    for (Contest* contest : contests) {
      for (size_t i = 0; i < contest->entry_count(); ++i) builds.emplace_back(i, contest);
    }
    std::ranges::stable_sort(builds, {}, [](const auto& build) { return build.first; });
    report(0);
    parallel_tasks(builds.size(), [&](size_t i) {
      if (builds[i].first == 0 || !is_past(quick_build_budget)) builds[i].second->build_entry(builds[i].first);
    });
    for (size_t i = 0; i < contests.size(); ++i) {
      contests[i]->judge(is_past(quick_judge_budget));
      report(i + 1);
    }
  }

  /// The slot keeps the first part.
  void split(std::list<Slot>::iterator slot, size_t head_nodes) {
    const std::vector<NodeId> nodes = slot->assignment.piece.nodes;
    std::vector<Candidate> rivals = slot->contest != nullptr ? rivals_from(*slot->contest) : std::vector<Candidate>{};
    rivals.insert(rivals.end(), slot->fused_rivals.begin(), slot->fused_rivals.end());
    slots_.insert(std::next(slot), {{partition_.piece_of(std::span(nodes).subspan(head_nodes))}, slot->origin});
    *slot = {{partition_.piece_of(std::span(nodes).first(head_nodes))}, slot->origin, nullptr, std::move(rivals)};
  }

  const Partition& partition_;
  const PlanSettings& settings_;
  Clock::time_point start_ = Clock::now();
  std::list<Slot> slots_;
  std::vector<std::list<Slot>::iterator> first_slots_;  ///< By origin, for those that have not been merged.
  std::map<std::string, std::unique_ptr<Contest>> contests_;
  std::vector<Contest*> unopened_;
  std::set<size_t> timed_origins_;
};

}  // namespace

std::vector<Assignment> assign_kernels(const Graph& graph, const Partition& partition, const PlanSettings& settings,
                                       const TrialAssembler& assemble) {
  return Tuner(partition, settings).run(graph, assemble);
}

}  // namespace rabbet::detail
