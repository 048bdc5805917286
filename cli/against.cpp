// One model run in two ways. If the outputs differ, it runs again with its nodes' results laid bare.
#include <algorithm>
#include <cstdio>
#include <span>

#include "comparison.h"
#include "inputs.h"
#include "rabbet/elementwise.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

/// Each pass keeps this many nodes' results in memory, for both runs.
constexpr std::size_t nodes_a_pass = 128;

std::string describe(const CompileOptions& options) {
  return fmt::format("{} in {}", options.device.value_or(Device::cpu()).name(), name_of(options.precision));
}

/// Another device runs in f32, and another precision on the same device.
CompileOptions reference_options(const CompileOptions& subject, const std::string& against) {
  CompileOptions options{.tune = Tune::off, .device = subject.device};
  for (const auto& [name, precision] : precisions) {
    if (name != against) continue;
    options.precision = precision;
    return options;
  }
  options.device = devices_named(against).front();
  return options;
}

class Rivals {
 public:
  Rivals(const Request& request, const CheckFlags& flags)
      : flags_(flags),
        model_(load_model(request)),
        arguments_(files_or_random(model_, request)),
        subject_(request.settings.compile) {
    subject_.device = devices_named(request.settings.device).front();
    reference_ = reference_options(subject_, flags.against);
  }

  std::string title() const { return fmt::format("{} against {}", describe(subject_), describe(reference_)); }

  /// Prints a verdict on the model's outputs.
  bool outputs_agree() const {
    const std::vector<Tensor> got = compile(model_, subject_).run(arguments_);
    const std::vector<Tensor> expected = compile(model_, reference_).run(arguments_);
    clear_progress();
    try {
      double worst = 0;
      for (std::size_t i = 0; i < got.size(); ++i)
        worst = std::max(worst, error_of(got[i], expected[i], "output '" + model_.outputs()[i].name + "'"));
      fmt::print("PASS {} (relative L2 error {:.1e})\n", title(), worst);
      return true;
    } catch (const Error& error) {
      fmt::print("FAIL {}: {}\n", title(), printable(error.what()));
      return false;
    }
  }

  std::string first_parting() const {
    for (std::span<const ModelNode> rest = model_.nodes(); !rest.empty();) {
      const auto nodes = rest.first(std::min(rest.size(), nodes_a_pass));
      if (std::optional<std::string> parting = parting_among(nodes)) return *std::move(parting);
      rest = rest.subspan(nodes.size());
    }
    return "no node's result differs when each is kept in memory in its own type, so the cause lies in how nodes are "
           "fused, or in a value that is stored in fewer bits";
  }

 private:
  std::optional<std::string> parting_among(std::span<const ModelNode> nodes) const {
    std::vector<std::string> names;
    for (const ModelNode& node : nodes) names.insert(names.end(), node.outputs.begin(), node.outputs.end());
    if (names.empty()) return std::nullopt;
    const std::vector<Tensor> got = compile(model_, names, subject_).run(arguments_);
    const std::vector<Tensor> expected = compile(model_, names, reference_).run(arguments_);
    clear_progress();
    std::size_t next = 0;
    for (const ModelNode& node : nodes) {
      try {
        for (const std::string& output : node.outputs) {
          error_of(got[next], expected[next], "'" + output + "'");
          ++next;
        }
      } catch (const Error& error) {
        return fmt::format("they first part at node '{}' ({}): {}", node.name, node.type, error.what());
      }
    }
    return std::nullopt;
  }

  double error_of(Tensor got, Tensor expected, const std::string& name) const {
    got = got.to(Device::cpu());
    expected = expected.to(Device::cpu());
    if (got.spec() == expected.spec() && got.dtype() == DType::f32) {
      // A mask means the same at f16's minimum as at f32's.
      const Tensor masked = (minimum(got, expected) < -1e30) & (maximum(got, expected) < -6e4);
      got = where(masked, 0, got);
      expected = where(masked, 0, expected);
    }
    return compare(got, expected, name, std::max(subject_.precision, reference_.precision), flags_);
  }

  const CheckFlags& flags_;
  Model model_;
  std::vector<Tensor> arguments_;
  CompileOptions subject_;
  CompileOptions reference_;
};

}  // namespace

int check_against(Request request, const CheckFlags& flags) {
  request.model = flags.paths.front();
  request.files.assign(flags.paths.begin() + 1, flags.paths.end());
  const Rivals rivals(request, flags);
  if (rivals.outputs_agree()) return exit_done;
  std::fflush(stdout);
  fmt::print("{}\n", printable(rivals.first_parting()));
  return exit_failed;
}

}  // namespace rabbet::cli
