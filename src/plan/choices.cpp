#include "plan/choices.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <mutex>
#include <sstream>

#include "core/disk_cache.h"
#include "core/engine_cache.h"
#include "core/key.h"
#include "core/text.h"

namespace rabbet::detail {
namespace {

constexpr auto section = disk_cache::Section::tuning;

/// One line a candidate: provider, name, nanoseconds or -1, workspace, rejection.
std::string to_text(const Ranking& ranking) {
  std::string text;
  for (const Candidate& candidate : ranking) {
    std::string rejection = candidate.rejection;
    std::ranges::replace(rejection, '\n', ' ');
    const auto nanoseconds = candidate.microseconds ? std::llround(*candidate.microseconds * 1e3) : -1;
    text += cat(candidate.provider, ' ', candidate.name, ' ', nanoseconds, ' ', candidate.workspace_bytes, ' ',
                rejection, '\n');
  }
  return text;
}

Ranking from_text(const std::string& text) {
  Ranking ranking;
  std::istringstream lines(text);
  lines.exceptions(std::ios::badbit);  // or it would swallow bad_alloc, and a rejection could come back empty
  Candidate candidate;
  for (int64_t nanoseconds = 0;
       lines >> candidate.provider >> candidate.name >> nanoseconds >> candidate.workspace_bytes;) {
    std::getline(lines.ignore(), candidate.rejection);
    candidate.microseconds = nanoseconds < 0 ? std::nullopt : std::optional(static_cast<double>(nanoseconds) / 1e3);
    ranking.push_back(candidate);
  }
  return ranking;
}

struct Memory {
  struct Entry {
    double volume;
    std::string versions;
    Ranking ranking;
  };
  std::mutex mutex;
  std::map<std::string, std::map<std::string, Entry>> families;
  size_t kept = 0;

  void keep(const Group& group, const std::string& context, const std::string& versions, const Ranking& ranking) {
    const std::scoped_lock lock(mutex);
    constexpr size_t most_entries = 16384;  // the disk still has them
    if (++kept % most_entries == 0) families.clear();
    families[context + group.family_key()][search_key(group)] = {group.volume(), versions, ranking};
  }
};

std::optional<Ranking> find_ranking(const Group& group, const std::string& context, const std::string& versions) {
  Memory& memory = immortal<Memory>();
  const std::string key = search_key(group);
  {
    const std::scoped_lock lock(memory.mutex);
    const auto family = memory.families.find(context + group.family_key());
    if (family != memory.families.end() && family->second.contains(key) && family->second.at(key).versions == versions)
      return family->second.at(key).ranking;
  }
  Ranking ranking = from_text(disk_cache::load(section, context + versions + key).value_or(""));
  if (ranking.empty()) return std::nullopt;
  memory.keep(group, context, versions, ranking);
  return ranking;
}

std::optional<Ranking> nearest_ranking(const Group& group, const std::string& context) {
  Memory& memory = immortal<Memory>();
  const std::scoped_lock lock(memory.mutex);
  const auto family = memory.families.find(context + group.family_key());
  if (family == memory.families.end() || family->second.empty()) return std::nullopt;
  const double volume = group.volume();
  const auto distance = [&](const auto& entry) { return std::abs(std::log(entry.second.volume / volume)); };
  return std::ranges::min_element(family->second, {}, distance)->second.ranking;
}

}  // namespace

std::string search_key(const Group& group) {
  const auto is_code = [&](NodeId id) { return group.graph[id].is(Fn::cast) && is_8bit_number(group.graph[id].dtype); };
  if (!std::ranges::any_of(group.graph.outputs, is_code) && std::ranges::none_of(group.graph.nodes, widens, &Node::op))
    return group.key();
  Group blank = group;
  std::vector<int> other_uses = group.graph.use_counts();
  for (const Node& node : group.graph.nodes) {
    const auto is_its = [&](Fn fn) { return node.is(fn); };
    constexpr std::array scaling{Fn::multiply, Fn::fma, Fn::add, Fn::subtract, Fn::round_within, Fn::round_to_byte};
    if (std::ranges::none_of(scaling, is_its)) continue;
    for (const NodeId id : node.operands) {
      if (--other_uses[id] == 0 && group.graph[id].is<Literal>()) blank.graph[id].op = Literal{};
    }
  }
  return blank.key();
}

RankingCache::RankingCache(const Group& group, const PlanSettings& settings, const Providers& providers)
    : group_(group), settings_(settings) {
  for (const Provider* provider : providers) providers_ += cat(provider->name(), ';');
}

std::string RankingCache::context(Tune effort) const {
  const std::string& model = settings_.device->properties().model;
  constexpr int check_revision = 2;  // rankings hold the check's verdicts
  return Key()
      .add(check_revision, model, settings_.target.processors, providers_, settings_.options.workspace_limit, effort)
      .bytes();
}

void RankingCache::store(const std::string& versions, const Ranking& ranking) const {
  const std::string where = context(settings_.options.tune);
  immortal<Memory>().keep(group_, where, versions, ranking);
  disk_cache::store(section, where + versions + search_key(group_), to_text(ranking));
  // An entry without versions is looked up first, so an earlier winner of Rabbet's own would hide a library's.
  const std::string for_any_versions = where + search_key(group_);
  if (!versions.empty() && disk_cache::load(section, for_any_versions))
    disk_cache::store(section, for_any_versions, "");
}

bool RankingCache::any_stored(const std::string& versions, const Take& take) const {
  return std::ranges::any_of(std::array{Tune::full, Tune::quick}, [&](Tune effort) {
    if (effort < settings_.options.tune && settings_.may_tune) return false;
    const std::optional<Ranking> known = find_ranking(group_, context(effort), versions);
    return known && take(*known);
  });
}

bool RankingCache::any_nearest(const Take& take) const {
  return std::ranges::any_of(std::array{Tune::full, Tune::quick}, [&](Tune effort) {
    const std::optional<Ranking> nearest = nearest_ranking(group_, context(effort));
    return nearest && take(*nearest);
  });
}

void RankingCache::record(const std::string& version, const Ranking& ranking) const {
  engine_cache::record("choices", context(settings_.options.tune) + search_key(group_),
                       version + '\n' + to_text(ranking));
}

bool RankingCache::any_from_engine(const std::function<bool(const std::string&, const Ranking&)>& take) const {
  if (!engine_cache::has_engine_for(settings_.device->properties().model)) return false;
  return std::ranges::any_of(std::array{Tune::full, Tune::quick, Tune::off}, [&](Tune effort) {
    if (effort < settings_.options.tune) return false;
    const std::string entry = engine_cache::load("choices", context(effort) + search_key(group_)).value_or("");
    const size_t line = entry.find('\n');
    const Ranking ranking = from_text(entry.substr(line + 1));
    if (ranking.empty() || !take(entry.substr(0, line), ranking)) return false;
    // Other sizes may borrow it. No lookup has these versions, so it ends with its file.
    if (effort != Tune::off) immortal<Memory>().keep(group_, context(effort), "of an engine", ranking);
    return true;
  });
}

void forget_rankings() {
  const std::scoped_lock lock(immortal<Memory>().mutex);
  immortal<Memory>().families.clear();
}

}  // namespace rabbet::detail
