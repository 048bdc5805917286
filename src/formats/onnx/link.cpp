// From names to ids, with the model's own functions expanded where they are called.
#include <algorithm>
#include <unordered_map>

#include "formats/limits.h"
#include "formats/onnx/graph.h"
#include "formats/onnx/packing.h"
#include "formats/onnx/registry.h"

namespace rabbet::detail::onnx {
namespace {

/// Recipes are followed by recursion. Past this depth a node stays in its graph.
constexpr int deepest_recipe = 32;

/// The names of one graph, or of one call of a function.
struct Scope {
  const Scope* outer = nullptr;
  std::size_t depth = 0;
  std::int64_t opset = 0;
  std::string prefix;                ///< The labels of the calls that lead here.
  std::vector<Attribute> arguments;  ///< The innermost call's attributes, and then its function's defaults.
  std::unordered_map<std::string_view, ValueId> ids;

  std::optional<ValueId> find(std::string_view name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->outer) {
      if (const auto found = scope->ids.find(name); found != scope->ids.end()) return found->second;
    }
    return std::nullopt;
  }
};

std::size_t bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype()); }

void check_depth(std::size_t depth, const ReadLimits& limits) {
  if (depth <= limits.max_nesting) return;
  formats::fail_past_limit("max_nesting", "functions and subgraphs are nested more than {} deep", limits.max_nesting);
}

void check_node_count(std::size_t count, const ReadLimits& limits) {
  if (count <= limits.max_nodes) return;
  formats::fail_past_limit("max_nodes", "with its functions expanded it has more than {} nodes", limits.max_nodes);
}

/// Counts nodes ahead of linking, since a few functions that call each other twice expand to any number.
/// It leaves a graph that is a function's argument to the linker.
class Census {
 public:
  Census(const LocalFunctions& functions, const ReadLimits& limits) : functions_(functions), limits_(limits) {}

  std::size_t count(const Graph& graph, std::size_t depth) {
    check_depth(depth, limits_);
    std::size_t total = graph.nodes.size();
    for (const Node& node : graph.nodes) {
      total += count_inside(node, depth + 1);
      check_node_count(total, limits_);
    }
    return total;
  }

 private:
  std::size_t count_inside(const Node& node, std::size_t depth) {
    if (const auto function = functions_.find({node.domain, node.type, node.overload}); function != functions_.end()) {
      const auto [known, is_new] = counts_.try_emplace(&function->second);
      if (is_new) known->second = count(function->second.body, depth);
      if (!known->second) fail("the function '{}' calls itself", node.type);
      return *known->second;
    }
    std::size_t total = 0;
    for (const Attribute& attribute : node.attributes) {
      if (const auto* subgraph = subgraph_of(attribute)) total += count(**subgraph, depth);
    }
    return total;
  }

  const LocalFunctions& functions_;
  const ReadLimits& limits_;
  std::map<const LocalFunction*, std::optional<std::size_t>> counts_;  ///< Empty while it is being counted.
};

class Linker {
 public:
  Linker(ModelImpl& model, const LocalFunctions& functions) : model_(model), functions_(functions) {}

  /// Adds the values that the graph takes from around it to `captures`.
  Graph link_graph(const Graph& source, Scope scope, std::vector<ValueId>& captures) {
    const ValueId first_own = model_.sources.size();
    Graph graph{source.inputs, source.outputs, source.untyped_outputs};
    for (const Port& input : source.inputs) graph.parameters.push_back(define(scope, input.name));
    for (const auto& [name, weight] : source.initializers) {
      const ValueId id = define(scope, name);
      if (id != no_value) model_.sources[id].weight = weight;
      model_.weight_bytes += bytes_of(weight);
    }
    for (const auto& [name, packing] : source.packings) {
      if (const auto own = scope.ids.find(name); own != scope.ids.end()) model_.sources[own->second].packing = packing;
    }
    define_outputs(source, scope);
    for (const Port& output : source.outputs) graph.results.push_back(find_output(scope, output));
    for (const Node& node : source.nodes) add_node(node, scope, graph);
    sort_nodes(graph);

    const auto capture = [&](ValueId id) {
      if (id < first_own) captures.push_back(id);
    };
    for (const Node& node : graph.nodes) std::ranges::for_each(node.reads, capture);
    std::ranges::for_each(graph.results, capture);
    return graph;
  }

  /// Moves the nodes that weights alone decide to the model's sources.
  void extract_recipes(Graph& graph) {
    std::vector<Node> kept;
    for (Node& node : graph.nodes) {
      for (Attribute& attribute : node.attributes) {
        if (subgraph_of(attribute) == nullptr) continue;
        Graph subgraph = **subgraph_of(attribute);
        extract_recipes(subgraph);
        attribute.value = std::make_shared<const Graph>(std::move(subgraph));
      }
      const int depth = recipe_depth(node);
      if (depth > deepest_recipe) {
        kept.push_back(std::move(node));
        continue;
      }
      const auto recipe = std::make_shared<const Node>(std::move(node));
      for (const ValueId id : recipe->writes) {
        if (id == no_value) continue;
        model_.sources[id].recipe = recipe;
        recipe_depths_[id] = depth;
      }
    }
    graph.nodes = std::move(kept);
    plan_releases(graph);
  }

  void list_nodes(const Graph& graph, bool outermost) {
    for (const Node& node : graph.nodes) {
      ModelNode listed{std::string(node.label()), node.full_type(), {}, find_operator(node, node.opset) != nullptr};
      for (const ValueId id : node.writes) {
        if (outermost && id != no_value) listed.outputs.emplace_back(model_.sources[id].name);
      }
      model_.nodes.push_back(std::move(listed));
      for (const Attribute& attribute : node.attributes) {
        if (const auto* subgraph = subgraph_of(attribute)) list_nodes(**subgraph, false);
      }
    }
  }

 private:
  std::string_view qualified(const Scope& scope, std::string_view name) {
    return scope.prefix.empty() ? name : model_.names.emplace_back(fmt::format("{}{}", scope.prefix, name));
  }

  ValueId define(Scope& scope, std::string_view name) {
    if (name.empty()) return no_value;
    if (!scope.ids.emplace(name, model_.sources.size()).second) fail("the value '{}' is defined twice", name);
    model_.sources.push_back({model_.names.emplace_back(fmt::format("{}{}", scope.prefix, name))});
    return model_.sources.size() - 1;
  }

  /// Ahead of the nodes, which may come in any order.
  void define_outputs(const Graph& source, Scope& scope) {
    for (const Node& node : source.nodes) {
      for (const std::string_view output : node.outputs) define(scope, output);
    }
  }

  static ValueId find_output(const Scope& scope, const Port& output) {
    const ValueId id = scope.find(output.name).value_or(no_value);
    if (id == no_value) fail("nothing computes the output '{}'", output.name);
    return id;
  }

  Scope nested(const Scope& scope) const {
    check_depth(scope.depth + 1, model_.limits);
    return {&scope, scope.depth + 1, scope.opset, scope.prefix, scope.arguments};
  }

  void add_node(const Node& source, const Scope& scope, Graph& graph) {
    check_node_count(++node_count_, model_.limits);
    Node node{
        qualified(scope, source.label()), source.domain, source.type, source.overload, source.inputs, source.outputs};
    node.opset = scope.opset;
    for (const std::string_view input : source.inputs) {
      const std::optional<ValueId> id = input.empty() ? no_value : scope.find(input);
      if (!id) fail("{} reads '{}', which nothing defines", node.description(), input);
      node.reads.push_back(*id);
    }
    for (const std::string_view output : source.outputs) node.writes.push_back(scope.find(output).value_or(no_value));
    for (const Attribute& attribute : source.attributes) add_attribute(attribute, scope, node);

    if (const auto function = functions_.find({node.domain, node.type, node.overload}); function != functions_.end()) {
      expand(node, function->second, scope, graph);
      return;
    }
    for (Attribute& attribute : node.attributes) {
      if (const auto* subgraph = subgraph_of(attribute))
        attribute.value = std::make_shared<const Graph>(link_graph(**subgraph, nested(scope), node.reads));
    }
    graph.nodes.push_back(std::move(node));
  }

  void add_attribute(const Attribute& attribute, const Scope& scope, Node& node) {
    if (attribute.reference.empty()) {
      if (const auto* tensor = std::get_if<Tensor>(&attribute.value)) model_.weight_bytes += bytes_of(*tensor);
      if (const auto* held = std::get_if<PackedTensor>(&attribute.value)) model_.weight_bytes += bytes_of(held->bytes);
      node.attributes.push_back(attribute);
    } else if (const auto given = std::ranges::find(scope.arguments, attribute.reference, &Attribute::name);
               given != scope.arguments.end()) {
      node.attributes.push_back({attribute.name, given->value});
    }
  }

  void expand(const Node& call, const LocalFunction& function, const Scope& caller, Graph& graph) {
    const Graph& body = function.body;
    if (call.inputs.size() > body.inputs.size() || call.outputs.size() > body.outputs.size())
      fail("{} has more inputs or outputs than its function", call.description());
    for (const Attribute& attribute : call.attributes) {
      std::vector<ValueId> captures;
      const std::size_t weight_bytes = model_.weight_bytes;  // they count where the graph is used
      if (const auto* subgraph = subgraph_of(attribute)) link_graph(**subgraph, nested(caller), captures);
      model_.weight_bytes = weight_bytes;
      if (!captures.empty())
        fail("{} gives its function a graph that reads values around the call, which is not supported",
             call.description());
    }
    Scope scope{nullptr, nested(caller).depth, function.opset, fmt::format("{}/", call.label()), call.attributes};
    scope.arguments.insert(scope.arguments.end(), function.defaults.begin(), function.defaults.end());
    for (std::size_t i = 0; i < body.inputs.size(); ++i)
      scope.ids[body.inputs[i].name] = i < call.reads.size() ? call.reads[i] : no_value;
    define_outputs(body, scope);
    for (const Node& node : body.nodes) add_node(node, scope, graph);
    for (std::size_t i = 0; i < call.outputs.size(); ++i) {
      if (call.writes[i] == no_value) continue;
      const ValueId result = find_output(scope, body.outputs[i]);
      graph.nodes.push_back({.name = call.name,
                             .type = "Identity",
                             .inputs = {model_.sources[result].name},
                             .outputs = {call.outputs[i]},
                             .opset = newest_opset,
                             .reads = {result},
                             .writes = {call.writes[i]}});
    }
  }

  /// More than `deepest_recipe` for a node that cannot be one. A loop stays in its graph, where it can be cut.
  int recipe_depth(const Node& node) const {
    constexpr int never = deepest_recipe + 1;
    if (std::ranges::any_of(node.attributes, subgraph_of)) return never;
    if (const Operator* row = find_operator(node, node.opset); row != nullptr && row->is_random) return never;
    int depth = 0;
    for (const ValueId id : node.reads) {
      if (id == no_value || model_.sources[id].weight.defined()) continue;
      const auto found = recipe_depths_.find(id);
      depth = std::max(depth, found == recipe_depths_.end() ? never : found->second);
    }
    return depth + 1;
  }

  ModelImpl& model_;
  const LocalFunctions& functions_;
  std::size_t node_count_ = 0;
  std::unordered_map<ValueId, int> recipe_depths_;
};

}  // namespace

void link(ModelImpl& model, Unlinked source) {
  Census(source.functions, model.limits).count(source.graph, 0);
  Linker linker(model, source.functions);
  std::vector<ValueId> captures;
  model.graph = linker.link_graph(source.graph, {.opset = model.opset}, captures);
  follow_bits(model, model.graph);
  linker.list_nodes(model.graph, true);
  linker.extract_recipes(model.graph);

  std::set<std::string_view> required;
  for (const Port& input : model.graph.inputs) required.insert(input.name);
  std::ranges::copy_if(source.graph.declared_inputs, std::back_inserter(model.optional_inputs),
                       [&](const Port& input) { return !required.contains(input.name); });
  if (!model.optional_inputs.empty()) model.unlinked = std::make_shared<const Unlinked>(std::move(source));
}

}  // namespace rabbet::detail::onnx
