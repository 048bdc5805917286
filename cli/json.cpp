#include "json.h"

#include <map>
#include <nlohmann/json.hpp>

namespace rabbet::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Names in a model need not be UTF-8.
std::string dump(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace); }

Json describe(const TensorSpec& spec) { return {{"dtype", to_string(spec.dtype)}, {"shape", spec.shape}}; }

Json describe(const Candidate& candidate) {
  return {{"provider", candidate.provider},
          {"name", candidate.name},
          {"step", candidate.step},
          {"microseconds", candidate.microseconds ? Json(*candidate.microseconds) : Json()},
          {"workspace_bytes", candidate.workspace_bytes},
          {"rejection", candidate.rejection.empty() ? Json() : Json(candidate.rejection)}};
}

/// A size is a number, the name of a free one, or null.
Json describe(const Port& port) {
  Json shape = port.dims ? Json::array() : Json();
  for (const Dimension& dim : port.dims.value_or(std::vector<Dimension>{}))
    shape.push_back(dim.size ? Json(*dim.size) : dim.name.empty() ? Json() : Json(dim.name));
  return {{"name", port.name}, {"dtype", to_string(port.dtype)}, {"shape", shape}};
}

Json describe(const Step& step);

template <class T>
Json describe(const std::vector<T>& items) {
  Json list = Json::array();
  for (const T& item : items) list.push_back(describe(item));
  return list;
}

Json describe(const Step& step) {
  return {{"id", step.id},
          {"operations", step.operations},
          {"labels", step.labels},
          {"inputs", describe(step.inputs)},
          {"outputs", describe(step.outputs)},
          {"decision", to_string(step.decision)},
          {"winner", describe(step.winner)},
          {"others", describe(step.others)},
          {"declined", describe(step.declined)}};
}

}  // namespace

std::string json_string(const std::string& text) { return dump(text); }

std::string to_json(const Measurement& measurement) {
  Json inputs = Json::object();
  for (const auto& [name, spec] : measurement.inputs) inputs[name] = describe(spec);
  return dump({{"device", measurement.device.name()},
               {"device_model", measurement.device.properties().model},
               {"inputs", inputs},
               {"median_ms", measurement.median_ms},
               {"min_ms", measurement.min_ms},
               {"max_ms", measurement.max_ms},
               {"calls", measurement.calls},
               {"latency_ms", measurement.latency_ms},
               {"load_s", measurement.load_s},
               {"build_s", measurement.build_s},
               {"peak_device_bytes", measurement.peak_device_bytes},
               {"activation_bytes", measurement.activation_bytes},
               {"steps", measurement.steps}});
}

std::string to_json(const Explanation& explanation) {
  return dump({{"device", explanation.device},
               {"predicted", explanation.predicted},
               {"activation_bytes", explanation.activation_bytes},
               {"workspace_bytes", explanation.workspace_bytes},
               {"constant_bytes", explanation.constant_bytes},
               {"build_s", explanation.build_seconds},
               {"steps", describe(explanation.steps)}});
}

std::string to_json(const Model& model) {
  std::map<std::string, std::size_t> operators;
  Json unsupported = Json::array();
  for (const ModelNode& node : model.nodes()) {
    ++operators[node.type];
    if (!node.supported) unsupported.push_back({{"name", node.name}, {"type", node.type}});
  }
  return dump({{"inputs", describe(model.inputs())},
               {"outputs", describe(model.outputs())},
               {"opset", model.opset()},
               {"weight_bytes", model.weight_bytes()},
               {"nodes", model.nodes().size()},
               {"operators", operators},
               {"unsupported", unsupported}});
}

}  // namespace rabbet::cli
