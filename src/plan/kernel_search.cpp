#include "plan/kernel_search.h"

#include <array>
#include <limits>
#include <utility>

#include "core/engine_cache.h"
#include "core/key.h"
#include "core/text.h"
#include "core/warnings.h"
#include "plan/kernel_bench.h"

namespace rabbet::detail {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
constexpr double overlap_microseconds = 1.5;  ///< What a kernel can gain or lose by how it meets its neighbours.

/// Usable and timed first, fastest first.
std::pair<bool, double> standing(const Candidate& candidate) {
  return {!candidate.rejection.empty(), candidate.microseconds.value_or(never)};
}

}  // namespace

std::string step_id(const Group& group) { return digest(search_key(group)).substr(0, 12); }

KernelSearch::KernelSearch(Group group, const PlanSettings& settings)
    : group_(std::move(group)),
      settings_(settings),
      id_(step_id(group_)),
      offers_(Offers::of(group_, settings)),
      cache_(group_, settings, offers_.regular) {}

/// Turns a candidate's failure into its rejection. Running out of memory says nothing about the candidate, and after an
/// error that ends CUDA for the process every candidate would fail.
template <class F>
bool KernelSearch::attempt(Candidate& candidate, const F& work) const {
  try {
    work();
    return true;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    candidate.rejection = error.what();
  }
  try {
    settings_.device->current_stream().synchronize();
  } catch (const Error& error) {
    fail(settings_.device->name(), " was lost before or while ", candidate.provider, candidate.name.empty() ? "" : " ",
         candidate.name, " was tried, and cannot be used again in this process: ", error.what());
  }
  return false;
}

void KernelSearch::open() {
  if (const auto pin = settings_.pins.find(id_); pin != settings_.pins.end()) {
    if (take_known({pin->second}, Decision::pinned)) return;
    fail("pin: ", pin->second.provider, ' ', pin->second.name, " cannot run step ", id_, ": ",
         best_.ranking.empty() ? "no such provider takes it" : best_.ranking.back().rejection);
  }
  if (take_from_engine()) return;
  const Tune effort = settings_.options.tune;
  if (effort != Tune::off && KernelBench::suits(group_) && !offers_.regular.empty()) {
    // Asking a library for its version loads it, which a plan of Rabbet's own kernels should not pay for.
    if (take_cached({})) return;
    load_providers();
    if (take_cached(versions_)) return;
    if (settings_.may_tune) {
      for (const Provider* provider : offers_.regular)
        std::ranges::move(list(*provider, effort), std::back_inserter(entries_));
      return;
    }
    if (take_nearest()) return;
  }
  take_first_of(offers_.regular);
}

bool KernelSearch::take_cached(const std::string& versions) {
  return cache_.any_stored(versions, [&](const Ranking& known) {
    return (known.front().microseconds || !time_required_) && take_known(known, Decision::cached);
  });
}

const Provider* KernelSearch::provider_of(const Candidate& candidate) const {
  const auto found = std::ranges::find(settings_.providers, candidate.provider, &Provider::name);
  return found != settings_.providers.end() ? *found : nullptr;
}

bool KernelSearch::take_from_engine() {
  return cache_.any_from_engine([&](const std::string& version, const Ranking& known) {
    // In another version of a library, a candidate's name may stand for a kernel that was never checked.
    const Provider* winner = provider_of(known.front());
    if (!version.empty() && (winner == nullptr || version_of(*winner) != version)) return false;
    if (take_known(known, Decision::cached)) return true;
    best_ = {};
    return false;
  });
}

void KernelSearch::record_for_engine() const {
  Ranking ranking = best_.ranking;
  if (ranking.empty()) ranking.push_back({.provider = "none", .name = "none", .rejection = "no provider takes it"});
  if (!best_.kernel) return cache_.record({}, ranking);
  // Loading a library takes longer than all the rest of a start, so it must win clearly.
  const double nearly = 1.03 * ranking[0].microseconds.value_or(0) + overlap_microseconds;
  const auto own = std::ranges::find_if(ranking, [&](const Candidate& candidate) {
    const Provider* provider = provider_of(candidate);
    return provider != nullptr && !provider->is_library() && standing(candidate) < std::pair(false, nearly);
  });
  if (settings_.target.is_gpu() && own != ranking.end() && provider_of(ranking[0])->is_library()) {
    Entry entry{provider_of(*own), *own};
    build(entry);
    const std::scoped_lock lock(settings_.device->tuning_mutex());
    if (entry.kernel) {
      attempt(entry.candidate, [&] {
        KernelBench bench(group_, *settings_.device);
        entry.candidate.rejection = check(entry, bench);
      });
    }
    if (entry.candidate.rejection.empty()) std::rotate(ranking.begin(), own, own + 1);
  }
  const Provider& winner = *provider_of(ranking[0]);
  winner.build(group_, *settings_.device, ranking[0].name);  // which records its kernels
  cache_.record(winner.is_library() ? winner.version() : "", ranking);
}

bool KernelSearch::take_nearest() {
  return cache_.any_nearest([&](const Ranking& nearest) {
    const Candidate& best = nearest.front();
    if (contains(offers_.poor_guesses, best.provider, &Provider::name)) return false;
    // Where every candidate was wrong, this size does without them too, if it can.
    if (!best.rejection.empty() && offers_.last_resort.empty()) return false;
    return take_known({{.provider = best.provider, .name = best.name, .rejection = best.rejection}},
                      Decision::borrowed);
  });
}

std::optional<std::string> KernelSearch::version_of(const Provider& provider) {
  Candidate failure{.provider = std::string(provider.name())};
  std::string version;
  if (attempt(failure, [&] { version = provider.version(); })) return version;
  offers_.declined.push_back(failure);
  unusable_.push_back(failure.rejection);
  return std::nullopt;
}

void KernelSearch::load_providers() {
  std::erase_if(offers_.regular, [&](const Provider* provider) {
    const std::optional<std::string> version = version_of(*provider);
    versions_ += cat(provider->name(), ' ', version.value_or("none"), ';');
    return !version;
  });
}

std::vector<KernelSearch::Entry> KernelSearch::list(const Provider& provider, Tune effort) {
  if (provider.is_library() && !version_of(provider)) return {};
  std::vector<Entry> entries;
  Candidate failure{.provider = std::string(provider.name())};
  attempt(failure, [&] {
    for (std::string& name : provider.candidates(group_, *settings_.device, effort))
      entries.push_back({&provider, {failure.provider, std::move(name)}});
    if (entries.empty()) fail("it has no kernel for these sizes and types");
  });
  if (entries.empty()) offers_.declined.push_back(failure);
  return entries;
}

void KernelSearch::build_entry(size_t i) {
  const engine_cache::Unrecorded may_lose;
  build(entries_[i]);
}

void KernelSearch::build(Entry& entry) const {
  attempt(entry.candidate, [&] {
    std::shared_ptr<const Kernel> kernel = entry.provider->build(group_, *settings_.device, entry.candidate.name);
    entry.candidate.workspace_bytes = kernel->workspace_bytes;
    if (kernel->workspace_bytes > settings_.options.workspace_limit) {
      fail("it needs ", format_bytes(kernel->workspace_bytes), " of workspace, and the limit is ",
           format_bytes(settings_.options.workspace_limit));
    }
    entry.kernel = std::move(kernel);
  });
}

/// Some of cuDNN's engines turn minus infinity into 0, and some spread a NaN through their tiles' padding.
bool KernelSearch::is_library_conv_on_gpu(const Provider& provider) const {
  return provider.is_library() && settings_.target.is_gpu() &&
         (group_.anchored_by<Conv>() || group_.anchored_by<ConvWeightGradient>());
}

bool KernelSearch::needs_check(const Provider& provider) const {
  const auto may_lose_nan = [](const Node& node) {
    return node.is(Fn::relu) || node.is(Fn::minimum) || node.is(Fn::maximum) || node.is(Fn::clip) || node.is<Pool>();
  };
  return is_library_conv_on_gpu(provider) ||
         (provider.is_library() && std::ranges::any_of(group_.graph.nodes, may_lose_nan));
}

std::string KernelSearch::check(const Entry& entry, KernelBench& bench) const {
  return bench.check(*entry.kernel, is_library_conv_on_gpu(*entry.provider));
}

bool KernelSearch::take(Entry entry) {
  if (!entry.kernel) build(entry);
  // A cached winner has passed this check before. A borrowed name may stand for another kernel at these sizes.
  if (entry.kernel && best_.decision != Decision::cached && needs_check(*entry.provider)) {
    const std::scoped_lock lock(settings_.device->tuning_mutex());
    try {
      attempt(entry.candidate, [&] {
        KernelBench bench(group_, *settings_.device);
        entry.candidate.rejection = check(entry, bench);
      });
    } catch (const OutOfMemory&) {
      entry.candidate.rejection = "there is no memory to check that it keeps NaN";
      worth_storing_ = false;
    }
  }
  const bool works = entry.candidate.rejection.empty();
  best_.ranking.insert(works ? best_.ranking.begin() : best_.ranking.end(), entry.candidate);
  if (works) best_.kernel = entry.kernel;
  return works;
}

bool KernelSearch::take_first_of(const Providers& providers) {
  best_.decision = Decision::heuristic;
  for (const Provider* provider : providers) {
    for (Entry& entry : list(*provider, Tune::off)) {
      if (take(std::move(entry))) return true;
    }
  }
  return false;
}

bool KernelSearch::take_known(const Ranking& ranking, Decision decision) {
  best_.decision = decision;
  const Candidate& best = ranking.front();
  if (best.provider == split_provider || !best.rejection.empty()) {
    best_.ranking = ranking;
    return true;
  }
  for (const Providers* providers : {&offers_.regular, &offers_.last_resort}) {
    const auto provider = std::ranges::find(*providers, best.provider, &Provider::name);
    if (provider == providers->end() || !take({*provider, best})) continue;
    best_.ranking.insert(best_.ranking.end(), ranking.begin() + 1, ranking.end());
    return true;
  }
  return false;
}

void KernelSearch::measure(bool in_a_hurry) {
  std::vector<Entry> entries = std::exchange(entries_, {});
  const auto is_built = [](const Entry& entry) { return entry.kernel != nullptr; };
  const bool alone =
      std::ranges::count_if(entries, is_built) <= 1 && !time_required_ && settings_.options.tune != Tune::full;
  best_.decision = Decision::heuristic;
  worth_storing_ = entries.size() > 1 || time_required_;  // or the next process might time it, and choose otherwise
  if (!alone && !in_a_hurry) {
    const std::scoped_lock lock(settings_.device->tuning_mutex());
    try {
      KernelBench bench(group_, *settings_.device);
      double best = never;
      bool all_ran = true;
      for (Entry& entry : entries) {
        if (entry.kernel)
          all_ran &= attempt(entry.candidate, [&] { entry.candidate.microseconds = bench.time(*entry.kernel, best); });
        best = std::min(best, entry.candidate.microseconds.value_or(never));
      }
      std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return standing(entry.candidate); });
      for (Entry& entry : entries) {
        if (!best_.kernel && entry.kernel && entry.candidate.rejection.empty()) {
          all_ran &= attempt(entry.candidate, [&] { entry.candidate.rejection = check(entry, bench); });
          if (entry.candidate.rejection.empty()) best_.kernel = entry.kernel;
        }
        if (entry.kernel || !entry.candidate.rejection.empty()) best_.ranking.push_back(entry.candidate);
      }
      std::ranges::stable_sort(best_.ranking, {}, standing);
      const size_t most_runners_up = settings_.options.tune == Tune::full ? 24 : 7;
      // Made-up spans hide no key, so that there a time says little.
      const double slack = group_.anchored_by<Attention>() && group_.anchor()->spans() != no_node ? 2 : 1.15;
      std::ranges::copy_if(entries, std::back_inserter(runners_up_), [&](const Entry& entry) {
        return best_.kernel && runners_up_.size() < most_runners_up &&
               standing(entry.candidate) <
                   std::pair(false, slack * best_.microseconds().value_or(0) + overlap_microseconds);
      });
      best_.decision = Decision::tuned;
      worth_storing_ =
          best_.kernel || all_ran;  // a launch may fail for a passing reason, which must not bar the step for good
      return;
    } catch (const OutOfMemory&) {
      best_.ranking.clear();  // there is no room for made-up operands beside the real ones, so it goes untimed
      worth_storing_ = false;
    }
  }
  for (Entry& entry : entries) {
    if (!entry.candidate.rejection.empty()) {
      best_.ranking.push_back(entry.candidate);
    } else if (!best_.kernel) {
      take(std::move(entry));
    }
  }
}

void KernelSearch::conclude(size_t head_nodes, std::optional<double> split_microseconds) {
  if (!std::exchange(worth_storing_, false) || best_.ranking.empty()) return;
  if (split_microseconds) {
    // The parts were timed apart, each with its operands in the cache: they must win clearly. All the more where the
    // whole outgrows the half of the cache that an SM is near, as the parts will in a plan.
    const auto cache_bytes = static_cast<double>(settings_.device->properties().l2_bytes);
    const bool outgrows = group_.merged && cache_bytes > 0 && 4 * group_.volume() > cache_bytes;
    const bool wins =
        !best_.microseconds() || *split_microseconds < (outgrows ? 0.87 : 0.95) * best_.microseconds().value_or(never);
    const Candidate split{std::string(split_provider), cat(head_nodes), split_microseconds};
    best_.ranking.insert(
        wins ? best_.ranking.begin()
             : std::ranges::upper_bound(best_.ranking.begin() + 1, best_.ranking.end(), standing(split), {}, standing),
        split);
    if (wins) best_.kernel = nullptr;
  }
  store();
}

void KernelSearch::store() const {
  const Candidate& best = best_.ranking.front();
  const auto winner = std::ranges::find(offers_.regular, best.provider, &Provider::name);
  // A win over a library that was missing must not outlast its installation.
  const bool is_own =
      unusable_.empty() && best.rejection.empty() && (winner == offers_.regular.end() || !(*winner)->is_library());
  cache_.store(is_own ? "" : versions_, best_.ranking);
}

std::vector<std::shared_ptr<const Kernel>> KernelSearch::runners_up() const {
  std::vector<std::shared_ptr<const Kernel>> kernels;
  for (const Entry& entry : runners_up_) {
    if (entry.kernel != best_.kernel && entry.candidate.rejection.empty()) kernels.push_back(entry.kernel);
  }
  return kernels;
}

bool KernelSearch::promote(const std::shared_ptr<const Kernel>& runner_up) {
  Entry& entry = *std::ranges::find(runners_up_, runner_up, &Entry::kernel);
  Candidate& candidate = entry.candidate;
  attempt(candidate, [&] {
    KernelBench bench(group_, *settings_.device);
    candidate.rejection = check(entry, bench);
  });
  if (!candidate.rejection.empty()) return false;
  const auto place = std::ranges::find_if(best_.ranking, [&](const Candidate& other) {
    return other.provider == candidate.provider && other.name == candidate.name;
  });
  std::rotate(best_.ranking.begin(), place, place + 1);
  std::ranges::stable_sort(best_.ranking.begin() + 1, best_.ranking.end(), {}, standing);
  best_.kernel = runner_up;
  store();
  return true;
}

std::shared_ptr<const Kernel> KernelSearch::adapted(const std::shared_ptr<const Kernel>& kernel,
                                                    const Group& group) const {
  const auto is_alike = [](const Node& a, const Node& b) {
    return !a.is<Literal>() || a.as<Literal>().word.bits == b.as<Literal>().word.bits;
  };
  if (!kernel || std::ranges::equal(group.graph.nodes, group_.graph.nodes, is_alike)) return kernel;
  const Candidate& candidate =
      kernel == best_.kernel ? best_.ranking[0] : std::ranges::find(runners_up_, kernel, &Entry::kernel)->candidate;
  return provider_of(candidate)->build(group, *settings_.device, candidate.name);
}

void KernelSearch::take_last_resort() {
  if (best_.kernel) return;
  const Node* anchor = group_.anchor();
  const std::string_view operation = name_of((anchor != nullptr ? *anchor : group_.output(0)).op);
  if (take_first_of(offers_.last_resort)) {
    if (!unusable_.empty()) warn(cat(operation, " runs on a slow fallback kernel. ", join(unusable_, " ")));
    return;
  }
  std::vector<std::string> reasons;
  for (const auto* failures : {&best_.ranking, &offers_.declined}) {
    for (const Candidate& failure : *failures) reasons.push_back(cat(failure.provider, ": ", failure.rejection));
  }
  if (!settings_.options.libraries) reasons.emplace_back("libraries are turned off");
  fail(operation, ": nothing on ", settings_.device->name(), " can run it (", join(reasons, "; "), ')');
}

void KernelSearch::describe(Step& step) const {
  step.id = id_;
  step.decision = best_.decision;
  step.others = best_.ranking;
  for (Candidate& candidate : step.others) candidate.step = id_;
  if (best_.kernel) {
    step.winner = step.others.front();
    step.others.erase(step.others.begin());
  }
  step.declined = offers_.declined;
}

}  // namespace rabbet::detail
