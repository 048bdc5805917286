#include "inputs.h"
#include "json.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

Explanation predicted(const Request& request, const std::string& target) {
  const Model model = load_model(request);
  const Function function = compile(model, request.settings.compile);
  return function.predict(input_specs(model, request), target);
}

Explanation built(const Request& request) {
  const Model model = load_model(request);
  const Session session(model, request.settings, devices_named(request.settings.device).front());
  return session.function.explain(session.on_device(files_or_random(session.model, request)));
}

}  // namespace

int explain(const Request& request, const std::string& target, bool json) {
  const Explanation explanation = target.empty() ? built(request) : predicted(request, target);
  clear_progress();
  const std::string text = json ? to_json(explanation) : printable(to_string(explanation));
  fmt::print("{}{}", text, text.ends_with('\n') ? "" : "\n");
  return exit_done;
}

}  // namespace rabbet::cli
