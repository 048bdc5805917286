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

/// `context` holds all else that the result depends on: the device, the libraries' versions, the limits.
void store_ranking(const Group& group, const std::string& context, const Ranking& ranking);
std::optional<Ranking> find_ranking(const Group& group, const std::string& context);
/// The ranking of the most similar group that this process has stored or found.
std::optional<Ranking> nearest_ranking(const Group& group, const std::string& context);

/// Forgets what is in memory, as a new process would.
void forget_rankings();

}  // namespace rabbet::detail
