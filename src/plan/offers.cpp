#include "plan/offers.h"

#include <algorithm>

namespace rabbet::detail {

Offers Offers::of(const Group& group, const PlanSettings& settings) {
  Offers offers;
  Providers preferred;
  for (const Provider* provider : settings.providers) {
    Fit fit =
        group.merged ? provider->accepts_merged(group, settings.target) : provider->accepts(group, settings.target);
    if (fit.kind == Fit::no) {
      if (!fit.reason.empty())
        offers.declined.push_back({.provider = std::string(provider->name()), .rejection = std::move(fit.reason)});
      continue;
    }
    if (fit.slow_to_build) offers.slow_to_build.push_back(provider);
    const bool is_preferred = std::ranges::count(settings.options.providers, provider->name()) > 0;
    (is_preferred ? preferred : fit.kind == Fit::yes ? offers.regular : offers.last_resort).push_back(provider);
  }
  if (!preferred.empty()) {
    offers.last_resort.insert(offers.last_resort.begin(), offers.regular.begin(), offers.regular.end());
    offers.regular = preferred;
  }
  std::ranges::stable_partition(offers.regular, [&](const Provider* provider) {
    return std::ranges::count(offers.slow_to_build, provider) == 0;
  });
  return offers;
}

bool Offers::are_wanted(const PlanSettings& settings) const {
  const std::vector<std::string>& preferred = settings.options.providers;
  return !regular.empty() && (preferred.empty() || std::ranges::count(preferred, regular[0]->name()) > 0);
}

}  // namespace rabbet::detail
