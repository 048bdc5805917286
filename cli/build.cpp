#include <algorithm>
#include <filesystem>
#include <map>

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

/// Bare shapes that disagree on a named size may be meant as two calls, or as one of a model that reuses the name.
void refuse_ambiguous(const std::vector<NamedShape>& call, const std::vector<Port>& ports) {
  if (!std::ranges::all_of(call, &std::string::empty, &NamedShape::name)) return;
  std::map<std::string, std::int64_t> sizes;
  for (std::size_t i = 0; i < std::min(call.size(), ports.size()); ++i) {
    const std::vector<Dimension> dims = ports[i].dims.value_or(std::vector<Dimension>());
    for (std::size_t axis = 0; axis < std::min(dims.size(), call[i].shape.size()); ++axis) {
      const std::int64_t size = call[i].shape[axis];
      const std::int64_t earlier = sizes.emplace(dims[axis].name, size).first->second;
      if (dims[axis].name.empty() || earlier == size) continue;
      fail(
          "--shape: one call would have '{0}' as {1}, and as {2} in input '{3}'. Name the input of each shape: a "
          "second --shape {4}=AxBx... starts another call",
          dims[axis].name, earlier, size, ports[i].name, ports.front().name);
    }
  }
}

}  // namespace

int build(Request request, const std::string& out) {
  const Model model = inspect_onnx(request.model, request.settings.limits);
  std::vector<std::vector<NamedShape>> calls =
      calls_among(request.shapes, model.inputs().size() - request.files.size());
  if (request.files.empty()) {
    for (const std::vector<NamedShape>& call : calls) refuse_ambiguous(call, model.inputs());
  }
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
