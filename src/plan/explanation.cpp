#include "rabbet/explanation.h"

#include <array>
#include <cmath>
#include <ostream>

#include "core/text.h"
#include "plan/choices.h"

namespace rabbet {
namespace {

using detail::cat;
using detail::format_bytes;
using detail::join;

std::string time_text(double microseconds) { return cat(std::round(microseconds * 10) / 10, " us"); }

std::string line_for(const Candidate& candidate, const Step& step) {
  std::string text = candidate.name.empty() ? candidate.provider : cat(candidate.provider, ' ', candidate.name);
  if (candidate.provider == detail::split_provider) text = cat("split after operation ", candidate.name);
  const bool same_work = candidate.step.empty() || candidate.step == step.id;
  if (!same_work) text += " (fused with the next step)";
  if (candidate.microseconds) text += cat(", ", time_text(*candidate.microseconds));
  if (candidate.microseconds && step.winner.microseconds && same_work && &candidate != &step.winner)
    text += cat(" (", std::round(100 * *candidate.microseconds / *step.winner.microseconds) / 100, "x)");
  if (candidate.workspace_bytes > 0) text += cat(", workspace ", format_bytes(candidate.workspace_bytes));
  return candidate.rejection.empty() ? text : cat(text, ": ", candidate.rejection);
}

/// Shows the first few of the candidates that were, or were not, rejected.
std::string lines_for(std::string_view heading, const std::vector<Candidate>& candidates, const Step& step,
                      bool rejected) {
  constexpr int most = 3;
  std::string text;
  int count = 0;
  for (const Candidate& candidate : candidates) {
    if (candidate.rejection.empty() == rejected) continue;
    if (++count <= most) text += cat("    ", heading, line_for(candidate, step), '\n');
  }
  return count > most ? cat(text, "    ", heading, "and ", count - most, " more\n") : text;
}

}  // namespace

std::string to_string(Decision decision) {
  constexpr std::array names{"predicted", "heuristic", "borrowed", "tuned", "cached", "pinned"};
  return names.at(static_cast<std::size_t>(decision));
}

std::string to_string(const Explanation& explanation) {
  std::string text;
  double total = 0;
  std::size_t timed = 0;
  for (std::size_t i = 0; i < explanation.steps.size(); ++i) {
    const Step& step = explanation.steps[i];
    text += cat(i + 1, ". ", join(step.operations, " + "), ": ", join(step.inputs, ", "),
                step.outputs.empty() ? "" : " -> ", join(step.outputs, ", "), '\n');
    if (!step.labels.empty()) text += cat("    nodes     ", join(step.labels, ", "), '\n');
    text += cat("    runs on   ", line_for(step.winner, step), " [", step.decision, "]\n");
    text += lines_for("rival     ", step.others, step, false);
    text += lines_for("rejected  ", step.others, step, true);
    text += lines_for("declined  ", step.declined, step, true);
    total += step.winner.microseconds.value_or(0);
    timed += step.winner.microseconds ? 1 : 0;
  }
  for (const FreeAxis& free : explanation.free_axes) {
    text += cat("Axis ", free.axis, " of argument ", free.argument,
                free.pinned_by.empty() ? " may be up to " : " is pinned to ", free.capacity,
                free.pinned_by.empty() ? "" : ": ", free.pinned_by, ".\n");
  }
  text += cat(explanation.steps.size(), explanation.steps.size() == 1 ? " step " : " steps ",
              explanation.predicted ? "predicted for " : "on ", explanation.device);
  if (timed > 0) text += cat("; the ", timed, " timed take ", time_text(total));
  return cat(text, ". Activations ", format_bytes(explanation.activation_bytes), ", workspace ",
             format_bytes(explanation.workspace_bytes), ", constants ", format_bytes(explanation.constant_bytes),
             ".\n");
}

std::ostream& operator<<(std::ostream& out, const Explanation& explanation) { return out << to_string(explanation); }

}  // namespace rabbet
