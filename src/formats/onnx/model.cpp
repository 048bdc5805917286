// A model as a function: each trace walks its nodes and calls the public operations, as a user's own code would.
#include <algorithm>
#include <map>
#include <unordered_map>

#include "formats/onnx/registry.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {
namespace {

struct Uses {
  std::size_t count = 0;
  std::string_view first;
};

void find_unsupported(const Graph& graph, std::int64_t opset, std::map<std::string, Uses>& unsupported) {
  for (const Node& node : graph.nodes) {
    if (find_operator(node, opset) == nullptr) {
      Uses& uses = unsupported[text(node.domain, node.domain.empty() ? "" : ".", node.type)];
      if (uses.count++ == 0) uses.first = node.label();
    }
    for (const Attribute& attribute : node.attributes) {
      const auto* subgraph = std::get_if<std::shared_ptr<const Graph>>(&attribute.value);
      if (subgraph != nullptr) find_unsupported(**subgraph, opset, unsupported);
    }
  }
}

void check_support(const ModelImpl& model) {
  const bool uses_opset = std::ranges::any_of(model.graph.nodes, [](const Node& node) { return node.domain.empty(); });
  if (uses_opset && (model.opset < oldest_opset || model.opset > newest_opset)) {
    fail("uses opset ", model.opset, "; opsets ", oldest_opset, " to ", newest_opset, " are supported");
  }
  std::map<std::string, Uses> unsupported;
  find_unsupported(model.graph, model.opset, unsupported);
  if (unsupported.empty()) return;
  std::string list;
  for (const auto& [type, uses] : unsupported) {
    list += text(list.empty() ? "" : ", ", type, " (node '", uses.first, "'");
    list += uses.count > 1 ? text(" and ", uses.count - 1, " more)") : ")";
  }
  fail(unsupported.size() == 1 ? "unsupported operator: " : "unsupported operators: ", list);
}

/// Free sizes that share a name may differ: exporters reuse names too carelessly to hold a caller to them.
bool accepts(const Port& port, const Tensor& tensor) {
  const auto fits = [](const Dimension& dim, std::int64_t size) { return dim.size.value_or(size) == size; };
  return port.dtype == tensor.dtype() && (!port.dims || std::ranges::equal(*port.dims, tensor.shape(), fits));
}

void check_arguments(const std::vector<Port>& inputs, const std::vector<Tensor>& arguments) {
  if (arguments.size() != inputs.size()) {
    std::string names;
    for (const Port& input : inputs) names += text(names.empty() ? " ('" : ", '", input.name, "'");
    fail("takes ", inputs.size(), inputs.size() == 1 ? " input" : " inputs", names, names.empty() ? "" : ")",
         ", but got ", arguments.size());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (accepts(inputs[i], arguments[i])) continue;
    fail("input '", inputs[i].name, "' expects ", to_string(inputs[i]), ", but got ", to_string(arguments[i].spec()));
  }
}

class Trace {
 public:
  explicit Trace(const ModelImpl& model) : model_(model) {}

  std::vector<Tensor> run(const std::vector<Tensor>& arguments) {
    const Graph& graph = model_.graph;
    check_arguments(graph.inputs, arguments);
    for (std::size_t i = 0; i < arguments.size(); ++i) values_[graph.inputs[i].name] = {arguments[i], false};
    for (const auto& [name, tensor] : graph.initializers) values_[name] = {tensor, true};
    for (const Node& node : graph.nodes) within(node.description(), [&] { add(node); });

    std::vector<Tensor> results;
    for (const Port& output : graph.outputs) {
      const Tensor& result = results.emplace_back(values_.at(output.name).tensor);
      // Declared output shapes often describe only the example that was exported, so just the type is held to.
      if (result.dtype() == output.dtype) continue;
      fail("output '", output.name, "' is declared ", to_string(output), ", but comes out as ",
           to_string(result.spec()));
    }
    return results;
  }

 private:
  void add(const Node& node) {
    const Operator& row = *find_operator(node, model_.opset);
    std::vector<Value> inputs;
    for (const std::string_view name : node.inputs) inputs.push_back(name.empty() ? Value{{}, true} : values_.at(name));
    const bool constant = !row.reads_values || std::ranges::all_of(inputs, &Value::constant);

    const LabelScope label{std::string(node.label())};
    Call call(node, model_.opset, std::move(inputs));
    const std::vector<Tensor> results = row.trace(call).tensors;
    call.finish();

    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (!call.wants_output(i)) continue;
      if (i >= results.size()) fail("output ", i, " ('", node.outputs[i], "') is not supported");
      formats::checked_bytes(results[i].spec(), model_.limits);
      values_[node.outputs[i]] = {results[i], constant};
    }
  }

  const ModelImpl& model_;
  std::unordered_map<std::string_view, Value> values_;
};

}  // namespace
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
  return text(to_string(port.dtype), "[", sizes, "]");
}

const std::vector<Port>& Model::inputs() const { return impl_->graph.inputs; }
const std::vector<Port>& Model::outputs() const { return impl_->graph.outputs; }

Function compile(const Model& model, CompileOptions options) {
  within(model.impl_->path, [&] { check_support(*model.impl_); });
  const auto body = [impl = model.impl_](const std::vector<Tensor>& arguments) {
    return within(impl->path, [&] { return Trace(*impl).run(arguments); });
  };
  return Function(body, std::move(options));
}

}  // namespace rabbet
