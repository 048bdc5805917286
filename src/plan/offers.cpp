#include "plan/offers.h"

#include <algorithm>

namespace rabbet::detail {

Offers Offers::of(const Group& group, const PlanSettings& settings) {
  Offers offers;
  Providers preferred;
  for (const Provider* provider : settings.providers) {
    const auto is_strange = [&](const Node& node) {
      return is_quantized(node.op) && !provider->knows_quantized(node.op);
    };
    if (std::ranges::any_of(group.graph.nodes, is_strange)) continue;
    Fit fit =
        group.merged ? provider->accepts_merged(group, settings.target) : provider->accepts(group, settings.target);
    if (fit.kind == Fit::no) {
      if (!fit.reason.empty())
        offers.declined.push_back({.provider = std::string(provider->name()), .rejection = std::move(fit.reason)});
      continue;
    }
    if (fit.is_poor_guess) offers.poor_guesses.push_back(provider);
    const bool is_preferred = contains(settings.options.providers, provider->name());
    (is_preferred ? preferred : fit.kind == Fit::yes ? offers.regular : offers.last_resort).push_back(provider);
  }
  if (!preferred.empty()) {
    offers.last_resort.insert(offers.last_resort.begin(), offers.regular.begin(), offers.regular.end());
    offers.regular = preferred;
  }
  std::ranges::stable_partition(offers.regular,
                                [&](const Provider* provider) { return !contains(offers.poor_guesses, provider); });
  return offers;
}

bool Offers::are_wanted(const PlanSettings& settings) const {
  const std::vector<std::string>& preferred = settings.options.providers;
  return !regular.empty() && (preferred.empty() || contains(preferred, regular[0]->name()));
}

}  // namespace rabbet::detail
