// What tuning found, kept in memory and on disk.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/group.h"
#include "rabbet/explanation.h"

namespace rabbet::detail {

/// A group's candidates, best first.
using Ranking = std::vector<Candidate>;

/// The provider of the candidate that runs a group in two parts. Its name is the number of nodes in the first.
inline constexpr std::string_view split_provider = "split";

/// `context` holds all else that the result depends on: the device, the providers, the limits. `versions` are those of
/// the libraries, or empty for a ranking that holds whatever they are.
void store_ranking(const Group& group, const std::string& context, const std::string& versions, const Ranking& ranking);
std::optional<Ranking> find_ranking(const Group& group, const std::string& context, const std::string& versions);
/// The ranking of the most similar group that this process has stored or found.
std::optional<Ranking> nearest_ranking(const Group& group, const std::string& context);

/// Forgets what is in memory, as a new process would.
void forget_rankings();

}  // namespace rabbet::detail
