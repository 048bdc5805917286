#include "json.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <span>

#include "table.h"

namespace rabbet::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Names in a model need not be UTF-8.
std::string dump(const Json& json, int indent = 2) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// Takes its elements from `next`. The JSON library would not always give a number its fewest digits.
template <class Iterator>
std::string nested(std::span<const std::int64_t> shape, Iterator& next) {
  if (shape.empty()) {
    const std::iter_value_t<Iterator> value = *next++;
    return std::isfinite(static_cast<double>(value)) ? fmt::format("{}", value) : "null";
  }
  std::vector<std::string> items(shape.front());
  for (std::string& item : items) item = nested(shape.subspan(1), next);
  return fmt::format("[{}]", fmt::join(items, ","));
}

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

Json describe(const Placement& placement) {
  return {{"offset", placement.offset}, {"bytes", placement.bytes}, {"steps", placement.steps}};
}

Json describe(const Work& work) {
  return {{"operations", work.operations},
          {"precision", work.operations > 0 ? Json(precision_of(work)) : Json()},
          {"bytes", work.bytes}};
}

Json describe(const std::vector<std::pair<std::string, TensorSpec>>& named) {
  Json object = Json::object();
  for (const auto& [name, spec] : named) object[name] = describe(spec);
  return object;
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
          {"declined", describe(step.declined)},
          {"work", describe(step.work)},
          {"placements", describe(step.placements)},
          {"runs", step.runs}};
}

Json describe(const Profile& profile) {
  Json steps = Json::array();
  for (const Step& step : profile.plan.steps) {
    const Floor floor = profile.rates.floor_of(step.work);
    Json& entry = steps.emplace_back(describe(step));
    entry["microseconds"] = step.microseconds ? Json(*step.microseconds) : Json();
    entry["floor_us"] = {{"arithmetic", floor.arithmetic}, {"memory", floor.memory}};
  }
  return {{"model", profile.model},
          {"device", profile.device.name()},
          {"device_model", profile.device.properties().model},
          {"precision", profile.precision},
          {"inputs", describe(profile.inputs)},
          {"call_us", profile.call_time},
          {"steps_us", profile.steps_time()},
          {"floor_us", profile.floor()},
          {"warning", profile.warning()},
          {"bytes_per_second", profile.rates.bytes_per_second},
          {"operations_per_second", profile.rates.operations_per_second},
          {"activation_bytes", profile.plan.activation_bytes},
          {"workspace_bytes", profile.plan.workspace_bytes},
          {"constant_bytes", profile.plan.constant_bytes},
          {"steps", steps}};
}

/// A trace counts in microseconds, and Perfetto in nanoseconds. Times in eighths are exact in both, so that neighbours
/// never overlap.
double in_eighths(double microseconds) { return std::round(8 * microseconds) / 8; }

}  // namespace

std::string json_line(const std::string& file, std::size_t index, const Row& row,
                      const std::vector<std::string>& names) {
  std::vector<std::string> items;
  items.reserve(row.classes.size() + row.outputs.size());
  for (const auto& [number, label, probability] : row.classes) {
    items.push_back(fmt::format(R"({{"class":{},"label":{},"probability":{:.6g}}})", number,
                                dump(label.empty() ? Json() : Json(label)), probability));
  }
  for (std::size_t i = 0; i < row.outputs.size(); ++i) {
    items.push_back(dump(names[i]) + ':' + with_elements(row.outputs[i], [&](const auto& values) {
                      auto next = values.begin();
                      return nested(row.outputs[i].shape(), next);
                    }));
  }
  const std::string fields = row.classes.empty() ? fmt::format(R"("outputs":{{{}}})", fmt::join(items, ","))
                                                 : fmt::format(R"("top":[{}])", fmt::join(items, ","));
  return fmt::format("{{\"file\":{},\"row\":{},{}}}\n", dump(file), index, fields);
}

std::string json_line(const std::string& file, const std::string& error) {
  return dump({{"file", file}, {"error", error}}, -1) + '\n';
}

std::string to_json(const Measurement& measurement) {
  return dump({{"device", measurement.device.name()},
               {"device_model", measurement.device.properties().model},
               {"inputs", describe(measurement.inputs)},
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
  Json engine;
  if (const std::optional<EngineInfo>& info = model.engine()) {
    engine = {{"release", info->release},
              {"device", info->device},
              {"precision", name_of(info->options.precision)},
              {"shapes", info->shapes}};
  }
  return dump({{"inputs", describe(model.inputs())},
               {"optional_inputs", describe(model.optional_inputs())},
               {"outputs", describe(model.outputs())},
               {"opset", model.opset()},
               {"weight_bytes", model.weight_bytes()},
               {"nodes", model.nodes().size()},
               {"operators", operators},
               {"unsupported", unsupported},
               {"engine", engine}});
}

std::string to_json(const Profile& profile) { return dump(describe(profile)); }

std::string to_compact_json(const Profile& profile) { return dump(describe(profile), -1); }

std::string to_trace(const Profile& profile) {
  enum Track : std::uint8_t { call = 1, steps, floors };
  Json events = Json::array();
  const auto name = [&](const char* what, Track track, const std::string& text) {
    events.push_back({{"ph", "M"}, {"name", what}, {"pid", 1}, {"tid", track}, {"args", {{"name", text}}}});
  };
  const auto slice = [&](Track track, const std::string& text, double start, double length, const Json& details) {
    const double begin = in_eighths(start);
    events.push_back({{"ph", "X"},
                      {"name", text},
                      {"pid", 1},
                      {"tid", track},
                      {"ts", begin},
                      {"dur", in_eighths(start + length) - begin},
                      {"args", details}});
  };
  name("process_name", call, fmt::format("{} on {}", profile.model, profile.device.name()));
  name("thread_name", call, "Whole call");
  name("thread_name", steps, "Steps, each timed alone");
  name("thread_name", floors, "Floors");
  slice(call, profile.model, 0, profile.call_time, {{"inputs", describe(profile.inputs)}});

  double now = 0;
  for (const Step& step : profile.plan.steps) {
    const double time = Profile::time_of(step);
    const Floor floor = profile.rates.floor_of(step.work);
    slice(steps, fmt::format("{}", fmt::join(step.operations, " + ")), now, time,
          {{"nodes", step.labels},
           {"provider", step.winner.provider},
           {"kernel", step.winner.name},
           {"runs", step.runs},
           {"work", describe(step.work)},
           {"floor_us", floor.both()}});
    if (time > 0)
      slice(floors, floor.arithmetic > floor.memory ? "arithmetic" : "memory", now,
            std::min(time, profile.floor_of(step)), Json::object());
    now += time;
  }
  return dump({{"displayTimeUnit", "ns"}, {"traceEvents", events}}, -1) + '\n';
}

}  // namespace rabbet::cli
