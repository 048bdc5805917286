#include "profile.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <numeric>

#include "inputs.h"
#include "json.h"
#include "output.h"
#include "session.h"
#include "terminal.h"
#include "timer.h"

namespace rabbet::cli {
namespace {

constexpr double profile_warm_up_ms = 200;
constexpr std::int64_t most_profile_batches = 11;
constexpr std::size_t listed_steps = 12;
constexpr double plausible_ratio = 10;
constexpr double plausible_overhead_us = 1000;

Profile measure(const Request& request, const ProfileFlags& flags) {
  const CompileOptions& options = request.settings.compile;
  const Model model = load_model(request);
  Profile result{std::filesystem::path(request.model).filename(), devices_named(request.settings.device).front()};
  result.precision = name_of(options.precision);
  const Session session(model, request.settings, result.device);
  refuse_overwriting({flags.html, flags.trace}, inputs_of(request, session.model));
  const std::vector<Tensor> arguments = session.on_device(files_or_random(session.model, request));
  result.inputs = session.named_specs(arguments);

  const Timer timer(result.device, [&] { session.function.run(arguments); });
  timer.call_and_wait();  // builds the plan
  clear_progress();
  result.call_time = 1e3 * median(timer.back_to_back(profile_warm_up_ms, most_profile_batches).times);
  result.plan = session.function.profile(arguments);
  result.rates = measure_rates(result.device, result.plan, options);
  return result;
}

/// page.html, with each {{NAME}} replaced by that file, and {{profile}} by the data.
std::string to_page(const Profile& profile) {
  std::map<std::string_view, std::string> parts;
  for (const PageFile& file : page_files()) parts[file.name] = file.text;
  // With no '<' in it, no name can end the script element that holds the data, or open a comment there.
  std::string& data = parts["profile"];
  for (const char character : to_compact_json(profile))
    data += character == '<' ? "\\u003c" : std::string(1, character);

  std::string page;
  std::string_view rest = parts.at("page.html");
  for (std::size_t open = rest.find("{{"); open != std::string_view::npos; open = rest.find("{{")) {
    const std::size_t close = rest.find("}}", open);
    page.append(rest.substr(0, open)).append(parts.at(rest.substr(open + 2, close - open - 2)));
    rest.remove_prefix(close + 2);
  }
  return page.append(rest);
}

std::string one_line(std::string text, std::size_t width) {
  std::ranges::replace_if(text, [](char character) { return character == '\n' || character == '\t'; }, ' ');
  text = printable(text);
  if (text.size() <= width) return text;
  std::size_t end = width - 3;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;  // not inside a UTF-8 sequence
  return text.substr(0, end) + "...";
}

void print(const Profile& profile) {
  const std::vector<Step>& steps = profile.plan.steps;
  const double total = profile.steps_time();
  fmt::print("device  {} ({})\n", profile.device.name(), profile.device.properties().model);
  fmt::print("call    {:.1f} us\n", profile.call_time);
  fmt::print("steps   {:.1f} us for {}, each timed alone\n", total, steps.size());
  fmt::print("floor   {:.1f} us, at {:.1f} GB/s", profile.floor(), profile.rates.bytes_per_second / 1e9);
  for (const auto& [precision, rate] : profile.rates.operations_per_second)
    fmt::print(" and {:.3f} TFLOP/s in {}", rate / 1e12, precision);

  std::vector<std::size_t> order(steps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](std::size_t i) { return Profile::time_of(steps[i]); });
  order.resize(std::min(order.size(), listed_steps));
  constexpr std::string_view row = "{:>4}  {:>9}  {:>5}  {:>9}  {:<10}  {:<28}  {}\n";
  fmt::print("\n\n");
  fmt::print(row, "step", "us", "share", "floor", "runs on", "operations", "first node");
  for (const std::size_t i : order) {
    const Step& step = steps[i];
    const double time = Profile::time_of(step);
    fmt::print(row, i + 1, step.microseconds ? fmt::format("{:.1f}", time) : "-",
               fmt::format("{:.0f}%", total > 0 ? 100 * time / total : 0),
               fmt::format("{:.1f}", profile.floor_of(step)), step.winner.provider,
               one_line(fmt::format("{}", fmt::join(step.operations, " + ")), 28),
               step.labels.empty() ? "" : one_line(step.labels.front(), 48));
  }
  if (steps.size() > order.size())
    fmt::print("and {} faster steps: --html shows them all\n", steps.size() - order.size());
}

void write_whole(const std::string& path, std::string_view text) {
  Output output(path);
  output.write(text);
  output.commit();
}

}  // namespace

double Profile::steps_time() const {
  double sum = 0;
  for (const Step& step : plan.steps) sum += time_of(step);
  return sum;
}

double Profile::floor() const {
  double sum = 0;
  for (const Step& step : plan.steps) sum += floor_of(step);
  return sum;
}

std::string Profile::warning() const {
  const auto says = [](std::string_view longer, double ratio, std::string_view shorter) {
    return fmt::format(
        "the measurements disagree: {} is {:.0f} times {}. Other programs may be keeping the device busy", longer,
        ratio, shorter);
  };
  const double steps = steps_time();
  if (steps > plausible_ratio * call_time) return says("the sum of the steps", steps / call_time, "the call");
  if (floor() > plausible_ratio * call_time) return says("the floor", floor() / call_time, "the call");
  const bool all_timed =
      std::ranges::all_of(plan.steps, [](const Step& step) { return step.microseconds.has_value(); });
  if (all_timed && steps > 0 && call_time > plausible_ratio * steps + plausible_overhead_us)
    return says("the call", call_time / steps, "the sum of the steps");
  return "";
}

int profile(const Request& request, const ProfileFlags& flags, bool json) {
  for (const std::string& path : {flags.html, flags.trace}) {
    const Output trial(path);  // a bad path should not cost a whole measurement
  }
  const Profile result = measure(request, flags);
  if (!flags.html.empty()) write_whole(flags.html, to_page(result));
  if (!flags.trace.empty()) write_whole(flags.trace, to_trace(result));
  if (json) {
    fmt::print("{}\n", to_json(result));
  } else if (flags.html.empty() && flags.trace.empty()) {
    print(result);
  }
  if (const std::string warning = result.warning(); !warning.empty()) print_error("warning: " + warning);
  return exit_done;
}

}  // namespace rabbet::cli
