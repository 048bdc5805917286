// What tuning found, kept in memory and on disk.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/settings.h"

namespace rabbet::detail {

/// A group's candidates, best first.
using Ranking = std::vector<Candidate>;

/// The provider of the candidate that runs a group in two parts. Its name is the number of nodes in the first.
inline constexpr std::string_view split_provider = "split";

/// Equal for groups that one search serves. Each layer of a quantised network has scales of its own, and those change
/// only a kernel's parameters.
std::string search_key(const Group& group);

/// One group's rankings. `versions` are those of the libraries, or empty for a ranking that holds whatever they are.
class RankingCache {
 public:
  /// `providers` are those that accept the group, whether they load or not.
  RankingCache(const Group& group, const PlanSettings& settings, const Providers& providers);

  void store(const std::string& versions, const Ranking& ranking) const;
  // These offer rankings, the most thorough first, until one is taken.
  using Take = std::function<bool(const Ranking&)>;
  bool any_stored(const std::string& versions, const Take& take) const;
  /// Those of the most similar group that this process has stored or found.
  bool any_nearest(const Take& take) const;

  /// For engine files. `version` is that of the library that won, or empty.
  void record(const std::string& version, const Ranking& ranking) const;
  bool any_from_engine(const std::function<bool(const std::string& version, const Ranking&)>& take) const;

 private:
  /// All else that a ranking depends on.
  std::string context(Tune effort) const;

  const Group& group_;
  const PlanSettings& settings_;
  std::string providers_;
};

/// Forgets what is in memory, as a new process would.
void forget_rankings();

}  // namespace rabbet::detail
