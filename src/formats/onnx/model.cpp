// A model as a function.
#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "formats/onnx/decoding/ports.h"
#include "formats/onnx/editing.h"
#include "formats/onnx/registry.h"
#include "formats/onnx/segments.h"
#include "rabbet/creation.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

struct Uses {
  std::size_t count = 0;
  std::string_view first;
};

/// The labels of the nodes that a graph runs and that no operator here can.
class UnsupportedNodes {
 public:
  UnsupportedNodes(const ModelImpl& model, const Graph& graph) : model_(model) { visit(graph); }

  bool contains(std::string_view label) const { return labels_.contains(label); }

 private:
  void visit(const Graph& graph) {
    for (const Node& node : graph.nodes) visit(node);
    for (const ValueId id : graph.results) visit(id);
  }

  void visit(const Node& node) {
    if (find_operator(node, node.opset) == nullptr) labels_.insert(node.label());
    for (const ValueId id : node.reads) visit(id);
    for (const Attribute& attribute : node.attributes) {
      if (const auto* subgraph = subgraph_of(attribute)) visit(**subgraph);
    }
  }

  void visit(ValueId id) {
    const Node* recipe = id != no_value ? model_.sources[id].recipe.get() : nullptr;
    if (recipe != nullptr && seen_.insert(recipe).second) visit(*recipe);
  }

  const ModelImpl& model_;
  std::set<const Node*> seen_;
  std::set<std::string_view> labels_;
};

void check_support(const ModelImpl& model, const Graph& graph) {
  if (model.opset != 0 && (model.opset < oldest_opset || model.opset > newest_opset))
    fail("uses opset {}; opsets {} to {} are supported. onnx.version_converter may convert it", model.opset,
         oldest_opset, newest_opset);
  if (std::ranges::all_of(model.nodes, &ModelNode::supported)) return;
  const UnsupportedNodes needed(model, graph);
  std::map<std::string, Uses> unsupported;
  for (const ModelNode& node : model.nodes) {
    if (node.supported || !needed.contains(node.name)) continue;
    if (unsupported[node.type].count++ == 0) unsupported[node.type].first = node.name;
  }
  if (unsupported.empty()) return;
  std::string list;
  for (const auto& [type, uses] : unsupported) {
    list += fmt::format("{}{} (node '{}'", list.empty() ? "" : ", ", type, uses.first);
    list += uses.count > 1 ? fmt::format(" and {} more)", uses.count - 1) : ")";
  }
  if (std::ranges::any_of(unsupported, [](const auto& entry) { return entry.first.starts_with("ai.onnx.ml."); }))
    list +=
        ". Rabbet runs no classical models of ai.onnx.ml: use onnxruntime, or convert it to tensors with Hummingbird";
  fail("{}{}", unsupported.size() == 1 ? "unsupported operator: " : "unsupported operators: ", list);
}

/// Free sizes that share a name may differ: exporters reuse names too carelessly to hold a caller to them.
bool accepts(const Port& port, const Tensor& tensor) {
  const auto fits = [](const Dimension& dim, const Size& size) { return !dim.size || *dim.size == size; };
  return port.dtype == tensor.dtype() && (!port.dims || std::ranges::equal(*port.dims, followed_shape(tensor), fits));
}

void check_arguments(const std::vector<Port>& inputs, const std::vector<Tensor>& arguments) {
  if (arguments.size() != inputs.size()) {
    std::string names;
    for (const Port& input : inputs) names += fmt::format("{}{}'", names.empty() ? " ('" : ", '", input.name);
    fail("takes {}{}{}{}, but got {}", inputs.size(), inputs.size() == 1 ? " input" : " inputs", names,
         names.empty() ? "" : ")", arguments.size());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (accepts(inputs[i], arguments[i])) continue;
    fail("input '{}' expects {}, but got {}", inputs[i].name, to_string(inputs[i]), to_string(arguments[i].spec()));
  }
}

Tensor checked_output(const Port& output, const Value& value) {
  if (!value.tensor.defined()) fail("output '{}' is declared {}, but is no tensor", output.name, to_string(output));
  // Declared output shapes often describe only the example that was exported, so just the type is held to.
  if (value.tensor.dtype() == output.dtype) return value.tensor;
  fail("output '{}' is declared {}, but comes out as {}", output.name, to_string(output),
       to_string(value.tensor.spec()));
}

std::vector<Tensor> run_model(Walker&& walker, const Graph& graph, const std::vector<Tensor>& arguments) {
  return within(walker.model().path, [&] {
    if (!walker.model().has_weights) fail("it was read by inspect_onnx, without its weights: use load_onnx");
    check_arguments(graph.inputs, arguments);
    std::vector<Value> inputs;
    inputs.reserve(arguments.size());
    for (const Tensor& argument : arguments) inputs.push_back({argument});
    std::vector<Tensor> results;
    for (const Value& value : walker.run(graph, std::move(inputs))) {
      const std::size_t index = results.size();
      if (graph.outputs.empty()) {  // values that the caller named
        results.push_back(value.tensor.defined() ? value.tensor : zeros({0}));
      } else if (!graph.untyped_outputs.contains(index)) {
        results.push_back(checked_output(graph.outputs[index], value));
      } else {
        if (!value.tensor.defined()) fail("output '{}' is no tensor", graph.outputs[index].name);
        results.push_back(value.tensor);
      }
    }
    return results;
  });
}

Function compile_graph(const std::shared_ptr<const ModelImpl>& model, const std::shared_ptr<const Graph>& graph,
                       CompileOptions options) {
  within(model->path, [&] {
    check_support(*model, *graph);
    for (const std::string& name : options.keep_f32) {
      if (std::ranges::count(model->nodes, name, &ModelNode::name) == 0)
        fail("there is no node '{}' to keep in f32", name);
    }
  });
  // A spectrum spans more than f16 does, and the product that gives it would otherwise be 16-bit.
  for (const ModelNode& node : model->nodes) {
    if (node.type == "DFT" || node.type == "STFT") options.keep_f32.push_back(node.name);
  }
  const auto whole = [model, graph](const std::vector<Tensor>& arguments) {
    return run_model(Walker(*model), *graph, arguments);
  };
  const auto in_segments = [model, graph, sites = std::make_shared<Sites>()](SegmentedCall& call,
                                                                             const std::vector<Tensor>& arguments) {
    return run_model(SegmentWalker(*model, *sites, call), *graph, arguments);
  };
  LengthHints hints = length_hints(*graph);
  if (model->engine) hints.built_shapes = model->engine->shapes;
  return Function(SegmentedBody{whole, in_segments, std::move(hints)}, std::move(options));
}

std::shared_ptr<const ModelImpl> relinked(const ModelImpl& old, Unlinked source) {
  auto model = std::make_shared<ModelImpl>(
      ModelImpl{old.path, old.limits, old.outline, old.opset, old.has_weights, old.files, old.engine, old.tuning});
  within(model->path, [&] { link(*model, std::move(source)); });
  return model;
}

/// The model's graph with other results, and without the nodes that those do not need.
Graph graph_for(const ModelImpl& model, const std::vector<std::string>& names) {
  std::set<ValueId> own(model.graph.parameters.begin(), model.graph.parameters.end());
  for (const Node& node : model.graph.nodes) own.insert(node.writes.begin(), node.writes.end());
  std::map<std::string_view, ValueId> ids;
  for (ValueId id = 0; id < model.sources.size(); ++id) {
    if (own.contains(id) || model.sources[id].is_fixed()) ids.emplace(model.sources[id].name, id);
  }
  Graph graph{.inputs = model.graph.inputs, .parameters = model.graph.parameters};
  for (const std::string& name : names) {
    if (!ids.contains(name)) fail("{}: there is no value '{}' outside subgraphs", model.path, name);
    graph.results.push_back(ids[name]);
  }
  std::set<ValueId> needed(graph.results.begin(), graph.results.end());
  for (const Node& node : std::views::reverse(model.graph.nodes)) {
    if (std::ranges::none_of(node.writes, [&](ValueId id) { return id != no_value && needed.contains(id); })) continue;
    needed.insert(node.reads.begin(), node.reads.end());
    graph.nodes.push_back(node);
  }
  std::ranges::reverse(graph.nodes);
  plan_releases(graph);
  return graph;
}

}  // namespace

Function compile_relinked(const ModelImpl& model, Unlinked source, CompileOptions options) {
  const std::shared_ptr<const ModelImpl> linked = relinked(model, std::move(source));
  return compile_graph(linked, {linked, &linked->graph}, std::move(options));
}

}  // namespace rabbet::detail::onnx

namespace rabbet {

using namespace detail::onnx;

std::string to_string(const Port& port) {
  if (!port.dims) return to_string(port.dtype) + "[...]";
  std::string sizes;
  for (const Dimension& dim : *port.dims) {
    if (!sizes.empty()) sizes += ',';
    sizes += dim.size ? std::to_string(*dim.size) : dim.name.empty() ? "?" : dim.name;
  }
  return fmt::format("{}[{}]", to_string(port.dtype), sizes);
}

const std::vector<Port>& Model::inputs() const& { return impl_->graph.inputs; }
const std::vector<Port>& Model::outputs() const& { return impl_->graph.outputs; }
const std::vector<Port>& Model::optional_inputs() const& { return impl_->optional_inputs; }
std::vector<std::string> Model::files() const { return impl_->files; }
const std::optional<EngineInfo>& Model::engine() const& { return impl_->engine; }
CompileOptions Model::options() const { return impl_->engine ? impl_->engine->options : CompileOptions{}; }
std::int64_t Model::opset() const { return impl_->opset; }
std::size_t Model::weight_bytes() const { return impl_->weight_bytes; }
const std::vector<ModelNode>& Model::nodes() const& { return impl_->nodes; }

Model Model::with_inputs(const std::vector<std::string>& names) const {
  std::set<std::string_view> given(names.begin(), names.end());
  for (const Port& input : inputs()) given.insert(input.name);
  if (given.size() == inputs().size()) return *this;
  for (const std::string& name : names) {
    if (std::ranges::count(inputs(), name, &Port::name) + std::ranges::count(optional_inputs(), name, &Port::name) == 0)
      fail("{}: there is no input '{}'", impl_->path, name);
  }
  Unlinked source = *impl_->unlinked;
  Graph& graph = source.graph;
  graph.inputs.clear();
  std::ranges::copy_if(graph.declared_inputs, std::back_inserter(graph.inputs),
                       [&](const Port& input) { return given.contains(input.name); });
  std::erase_if(graph.initializers, [&](const auto& initializer) { return given.contains(initializer.first); });
  return Model(relinked(*impl_, std::move(source)));
}

Model Model::with_defaults(const std::map<std::string, Tensor>& defaults) const {
  if (defaults.empty()) return *this;
  for (const auto& [name, value] : defaults) {
    const auto port = std::ranges::find(optional_inputs(), name, &Port::name);
    if (port == optional_inputs().end()) fail("{}: there is no optional input '{}'", impl_->path, name);
    const std::vector arguments{value};
    within(impl_->path, [&] { check_arguments({*port}, arguments); });
  }
  Unlinked source = *impl_->unlinked;
  for (auto& [name, weight] : source.graph.initializers) {
    if (const auto given = defaults.find(std::string(name)); given != defaults.end()) {
      weight = clone(given->second);
      if (source.graph.packings.contains(name)) source.graph.packings[name].shape.reset();
    }
  }
  return Model(relinked(*impl_, std::move(source)));
}

Function compile(const Model& model, CompileOptions options) {
  return compile_graph(model.impl_, {model.impl_, &model.impl_->graph}, std::move(options));
}

Function compile(const Model& model, const std::vector<std::string>& values, CompileOptions options) {
  return compile_graph(model.impl_, std::make_shared<const Graph>(graph_for(*model.impl_, values)), std::move(options));
}

}  // namespace rabbet
