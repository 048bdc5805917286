#include <algorithm>
#include <filesystem>

#include "inputs.h"
#include "session.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

/// A shape for an input that has one already starts the next call.
std::vector<std::vector<NamedShape>> calls_among(const std::vector<NamedShape>& shapes, std::size_t inputs) {
  std::vector<std::vector<NamedShape>> calls(1);
  for (const NamedShape& shape : shapes) {
    const std::vector<NamedShape>& call = calls.back();
    const bool repeats = !shape.name.empty() && std::ranges::count(call, shape.name, &NamedShape::name) > 0;
    if (repeats || (!call.empty() && call.size() >= inputs)) calls.emplace_back();
    calls.back().push_back(shape);
  }
  return calls;
}

}  // namespace

int build(Request request, const std::string& out) {
  const Model model = inspect_onnx(request.model, request.settings.limits);
  std::vector<std::vector<NamedShape>> calls =
      calls_among(request.shapes, model.inputs().size() - request.files.size());
  if (model.engine() && request.shapes.empty() && request.files.empty()) {
    calls.clear();
    for (const std::vector<Shape>& shapes : model.engine()->shapes) calls.push_back(in_order(shapes));
  }
  std::vector<std::vector<Tensor>> examples;
  for (std::vector<NamedShape>& call : calls) {
    request.shapes = std::move(call);
    examples.push_back(files_or_random(model, request));
  }
  CompileOptions options = request.settings.compile;
  options.device = devices_named(request.settings.device).front();
  build_engine(request.model, out, examples, options, request.settings.limits);
  clear_progress();
  fmt::print("wrote {}, {}\n", printable(out), in_units(std::filesystem::file_size(out)));
  print_engine(inspect_engine(out).value());
  return exit_done;
}

}  // namespace rabbet::cli
