#include <algorithm>
#include <map>

#include "commands.h"
#include "json.h"
#include "terminal.h"

namespace rabbet::cli {
namespace {

void print(const Model& model) {
  for (const Port& port : model.inputs())
    fmt::print("input        {} {}\n", printable(port.name), printable(to_string(port)));
  for (const Port& port : model.optional_inputs())
    fmt::print("optional     {} {}\n", printable(port.name), printable(to_string(port)));
  for (const Port& port : model.outputs())
    fmt::print("output       {} {}\n", printable(port.name), printable(to_string(port)));
  fmt::print("opset        {}\n", model.opset());
  fmt::print("weights      {}\n", in_units(model.weight_bytes()));

  std::map<std::string, std::size_t> counts;
  for (const ModelNode& node : model.nodes()) ++counts[node.type];
  std::string list;
  for (const auto& [type, count] : counts) list += fmt::format("{} {} {}", list.empty() ? ":" : ",", count, type);
  fmt::print("nodes        {}{}\n", model.nodes().size(), printable(list));
  for (const ModelNode& node : model.nodes()) {
    if (!node.supported) fmt::print("unsupported  {} ({})\n", printable(node.name), printable(node.type));
  }
  if (model.engine()) print_engine(*model.engine());
}

}  // namespace

void print_engine(const EngineInfo& engine) {
  fmt::print("engine       {} on {}, by Rabbet {}\n", name_of(engine.options.precision), printable(engine.device),
             printable(engine.release));
  for (const std::vector<Shape>& shapes : engine.shapes) {
    std::string list;
    for (const Shape& shape : shapes) list += ' ' + to_string(shape);
    fmt::print("built for   {}\n", list);
  }
}

int inspect(const Request& request, bool json) {
  const Model model = inspect_onnx(request.model, request.settings.limits);
  if (json) {
    fmt::print("{}\n", to_json(model));
  } else {
    print(model);
  }
  if (!std::ranges::all_of(model.nodes(), &ModelNode::supported)) return exit_failed;
  compile(model);  // refuses an opset that is out of range, and touches no device
  return exit_done;
}

}  // namespace rabbet::cli
