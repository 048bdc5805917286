#include "c_api/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <ranges>

using namespace rabbet;

namespace {

size_t position_among(const std::string& name, const std::string& value, std::initializer_list<const char*> words) {
  const auto* const found = std::ranges::find(words, value);
  if (found == words.end())
    throw Error(fmt::format("{} is '{}', and not one of {}", name, value, fmt::join(words, ", ")));
  return found - words.begin();
}

size_t whole_number(const std::string& name, const std::string& value) {
  size_t number = 0;
  const char* const last = value.data() + value.size();
  const auto [end, error] = std::from_chars(value.data(), last, number);
  if (error != std::errc() || end != last) throw Error(fmt::format("{} is '{}', and not a whole number", name, value));
  return number;
}

std::vector<std::string> names_in(const std::string& list) {
  std::vector<std::string> names;
  for (const auto name : std::views::split(list, ',')) names.emplace_back(name.begin(), name.end());
  return names;
}

}  // namespace

void RabbetOptions::apply(CompileOptions& options, ReadLimits& limits) const {
  const std::map<std::string, size_t*> numbers{{"workspace_limit", &options.workspace_limit},
                                               {"max_tensor_bytes", &limits.max_tensor_bytes},
                                               {"max_nodes", &limits.max_nodes},
                                               {"max_nesting", &limits.max_nesting},
                                               {"max_rank", &limits.max_rank},
                                               {"max_loop_trips", &limits.max_loop_trips}};
  for (const auto& [name, value] : values) {
    if (name == "precision") {
      options.precision = static_cast<Precision>(position_among(name, value, {"f32", "tf32", "f16", "bf16"}));
    } else if (name == "tune") {
      options.tune = static_cast<Tune>(position_among(name, value, {"off", "quick", "full"}));
    } else if (name == "libraries") {
      options.libraries = position_among(name, value, {"false", "true"}) == 1;
    } else if (name == "providers" || name == "keep_f32") {
      (name == "providers" ? options.providers : options.keep_f32) = names_in(value);
    } else if (numbers.contains(name)) {
      *numbers.at(name) = whole_number(name, value);
    } else if (name != "device") {
      throw Error(
          fmt::format("there is no option '{}': there are device, precision, tune, libraries, providers, keep_f32, {}",
                      name, fmt::join(std::views::keys(numbers), ", ")));
    }
  }
}

Device RabbetOptions::device() const { return Device::parse(values.contains("device") ? values.at("device") : "auto"); }

RabbetStatus* rabbet_options_create(RabbetOptions** options) {
  return detail::c_api::guarded(__func__, [&] {
    RabbetOptions*& made = *RABBET_REQUIRED(options);
    made = new RabbetOptions;
  });
}

RabbetStatus* rabbet_options_set(RabbetOptions* options, const char* name, const char* value) {
  return detail::c_api::guarded(__func__, [&] {
    RabbetOptions alone;
    alone.values[RABBET_REQUIRED(name)] = RABBET_REQUIRED(value);
    CompileOptions tried;
    ReadLimits limits;
    alone.apply(tried, limits);
    RABBET_REQUIRED(options)->values[name] = value;
  });
}

void rabbet_options_free(RabbetOptions* options) { delete options; }
