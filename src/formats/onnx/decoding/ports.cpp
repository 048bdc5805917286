#include "formats/onnx/decoding/ports.h"

#include <algorithm>
#include <cctype>

namespace rabbet::detail::onnx {
namespace {

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::optional<std::size_t> place_of(const std::vector<Port>& ports, std::string_view name) {
  const auto found = std::ranges::find(ports, name, &Port::name);
  return found != ports.end() ? std::optional<std::size_t>(found - ports.begin()) : std::nullopt;
}

std::size_t named(const std::vector<Port>& ports, const std::string& name, std::string_view kind) {
  const std::optional<std::size_t> place = place_of(ports, name);
  if (!place) fail("there is no {} '{}'", kind, name);
  return *place;
}

/// The one that the caller named, or else the first with a usual name.
std::optional<std::size_t> find_port(const std::vector<Port>& ports, const std::string& given, std::string_view kind,
                                     std::initializer_list<std::string_view> usual) {
  if (!given.empty()) return named(ports, given, kind);
  for (const std::string_view name : usual) {
    if (const std::optional<std::size_t> place = place_of(ports, name)) return place;
  }
  return std::nullopt;
}

bool is_cross(std::string_view name) { return has(name, "encoder") || has(name, "cross"); }

/// What "past_key_values.3.key", "past_key_values_key_cache_3" and "present.3.key" have in common.
std::string layer_of(std::string name) {
  if (const std::size_t both = name.find("key_values"); both != std::string::npos) name.erase(both, 10);
  std::string layer = fmt::format("{} {} {} ", is_cross(name), has(name, "key"), has(name, "value"));
  std::ranges::copy_if(name, std::back_inserter(layer), [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return layer;
}

CachePort cache_port(const Graph& graph, std::size_t input, std::size_t output) {
  const Port& port = graph.inputs[input];
  std::vector<std::size_t> free;
  for (std::size_t axis = 0; port.dims && axis < port.dims->size(); ++axis) {
    if (!(*port.dims)[axis].size) free.push_back(axis);
  }
  const std::vector<Dimension> dims = port.dims.value_or(std::vector<Dimension>{});
  auto length = std::ranges::find_if(free, [&](std::size_t axis) {
    return !has(dims[axis].name, "batch") && (has(dims[axis].name, "past") || has(dims[axis].name, "seq"));
  });
  if (length == free.end()) length = std::ranges::find(free, dims.size() - 2);
  if (length == free.end() && !free.empty() && free.back() > 0) length = free.end() - 1;
  if (length == free.end())
    fail("the cache '{}' is {}, which has no free axis to grow along: export it with one", port.name, to_string(port));
  return {input, output, *length, length != free.begin() ? std::optional(free[0]) : std::nullopt};
}

/// By their names or, if those do not tell, in their order.
std::vector<CachePort> paired(const Graph& graph, const std::vector<std::size_t>& inputs, std::size_t logits) {
  std::vector<std::size_t> outputs;
  std::map<std::string, std::size_t> layers;
  for (std::size_t i = 0; i < graph.outputs.size(); ++i) {
    if (i != logits) outputs.push_back(i);
    const std::string& name = graph.outputs[i].name;
    if (has(name, "present") || has(name, "past") || has(name, "cache")) layers.emplace(layer_of(name), i);
  }
  std::set<std::string> wanted;
  const auto unnamed = std::ranges::find_if(inputs, [&](std::size_t i) {
    const std::string layer = layer_of(graph.inputs[i].name);
    return !layers.contains(layer) || !wanted.insert(layer).second;
  });
  if (unnamed != inputs.end() && outputs.size() != inputs.size()) {
    const std::string& name = graph.inputs[*unnamed].name;
    fail("no output is the next value of the cache '{}': {}", name,
         is_cross(name) ? "take the merged decoder, which computes it" : "name the cache's ports");
  }
  std::vector<CachePort> caches;
  for (const std::size_t i : inputs)
    caches.push_back(cache_port(
        graph, i, unnamed == inputs.end() ? layers[layer_of(graph.inputs[i].name)] : outputs[caches.size()]));
  return caches;
}

}  // namespace

DecoderPorts::DecoderPorts(const Graph& graph, const DecoderNames& names) {
  const std::vector<Port>& inputs = graph.inputs;
  const auto tokens = find_port(inputs, names.ids, "input", {"decoder_input_ids", "input_ids", "ids", "tokens"});
  if (!tokens) fail("it is no decoder: it has no input for token ids, such as 'input_ids'");
  ids = *tokens;
  mask = inputs[ids].name == "decoder_input_ids" ? find_port(inputs, names.mask, "input", {"decoder_attention_mask"})
                                                 : find_port(inputs, names.mask, "input", {"attention_mask", "mask"});
  positions = find_port(inputs, names.positions, "input", {"position_ids", "positions"});
  cache_positions = place_of(inputs, "cache_position");
  branch = place_of(inputs, "use_cache_branch");
  logits = find_port(graph.outputs, names.logits, "output", {"logits"}).value_or(0);

  std::vector<std::size_t> pasts;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (i == ids || i == mask || i == positions || i == cache_positions || i == branch) continue;
    const std::string& name = inputs[i].name;
    const bool is_cache = names.cache.empty()
                              ? is_floating(inputs[i].dtype) && (has(name, "past") || has(name, "cache"))
                              : names.cache.contains(name);
    (is_cache ? pasts : others).push_back(i);
  }
  std::vector<CachePort> all = names.cache.empty() ? paired(graph, pasts, logits) : std::vector<CachePort>{};
  for (const auto& [input, output] : names.cache)
    all.push_back(cache_port(graph, named(inputs, input, "input"), named(graph.outputs, output, "output")));
  for (const CachePort& cache : all) (is_cross(inputs[cache.input].name) ? cross_caches : caches).push_back(cache);
  if (caches.empty()) {
    fail(
        "it is no decoder with a cache: it has no input such as 'past_key_values.0.key'. Export it with its past, or "
        "name the cache's ports");
  }
}

LengthHints length_hints(const Graph& graph) try {
  const DecoderPorts ports(graph, {});
  LengthHints hints;
  std::vector<LengthHints::Axis> of_new_tokens{{ports.ids, 1}};
  if (ports.positions) of_new_tokens.push_back({*ports.positions, 1});
  if (ports.cache_positions) of_new_tokens.push_back({*ports.cache_positions, 0});
  hints.axes = of_new_tokens;
  if (ports.mask) hints.axes.push_back({*ports.mask, 1});
  for (const CachePort& cache : ports.caches) hints.axes.push_back({cache.input, cache.axis, true});
  if (ports.mask) hints.sum = {{{*ports.mask, 1}, {ports.caches[0].input, ports.caches[0].axis}, {ports.ids, 1}}};

  hints.next_call = [ports, of_new_tokens, axes = hints.axes, count = graph.inputs.size()](
                        const std::vector<Tensor>& arguments, const auto& result) {
    std::vector<TensorSpec> next;
    const auto has_axis = [&](const LengthHints::Axis& one) {
      return std::cmp_less(one.axis, arguments[one.argument].rank());
    };
    if (arguments.size() != count || !std::ranges::all_of(axes, has_axis)) return next;
    const CachePort& first = ports.caches[0];
    if (arguments[ports.ids].dim(1) == 1 && arguments[first.input].shape()[first.axis] > 0) return next;
    for (const Tensor& argument : arguments) next.push_back(argument.spec());
    for (const LengthHints::Axis& one : of_new_tokens) next[one.argument].shape[one.axis] = 1;
    if (ports.mask) ++next[*ports.mask].shape[1];
    for (const CachePort& cache : ports.caches) next[cache.input] = result(cache.output);
    return next;
  };
  return hints;
} catch (const Error&) {
  return {};
}

}  // namespace rabbet::detail::onnx
