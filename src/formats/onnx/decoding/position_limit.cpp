// Follows positions, and the lengths that they are counted from, to the tables that they are looked up in.
#include <algorithm>

#include "formats/onnx/decoding/ports.h"

namespace rabbet::detail::onnx {
namespace {

class Search {
 public:
  Search(const ModelImpl& model, const DecoderPorts& ports) : model_(model) {
    const std::vector<ValueId>& inputs = model.graph.parameters;
    for (const auto& port : {ports.positions, ports.cache_positions}) {
      if (port) positions_.insert(inputs[*port]);
    }
    for (const CachePort& cache : ports.caches) caches_.insert(inputs[cache.input]);
    visit(model.graph);
  }

  std::optional<std::int64_t> limit;

 private:
  void visit(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      for (const Attribute& attribute : node.attributes) {
        if (const auto* subgraph = subgraph_of(attribute)) visit(**subgraph);
      }
      if (!node.writes.empty()) visit(node);
    }
  }

  void visit(const Node& node) {
    const auto input = [&](std::size_t i) { return i < node.inputs.size() ? node.reads[i] : no_value; };
    const auto is_one_of = [&](std::initializer_list<std::string_view> types) {
      return std::ranges::count(types, node.type) > 0;
    };
    const bool keeps_values = is_one_of({"Cast", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze"});
    const bool is_sum = node.type == "Add" && (lengths_.contains(input(0)) || lengths_.contains(input(1)));
    if ((node.type == "Shape" && caches_.contains(input(0))) || is_sum ||
        ((keeps_values || node.type == "Gather") && lengths_.contains(input(0)))) {
      lengths_.insert(node.writes[0]);
    }
    if ((node.type == "Range" && lengths_.contains(input(1))) || (keeps_values && positions_.contains(input(0))))
      positions_.insert(node.writes[0]);

    const auto axis = std::ranges::find(node.attributes, "axis", &Attribute::name);
    const auto* gathered = axis != node.attributes.end() ? std::get_if<std::int64_t>(&axis->value) : nullptr;
    if (node.type == "Gather" && positions_.contains(input(1)) && (gathered == nullptr || *gathered == 0))
      bound_by(input(0));
    if (node.type == "Slice" && lengths_.contains(input(2)) && is_first_axis(input(3))) bound_by(input(0));
    if (node.type == "GroupQueryAttention") bound_by(input(7));
    if (node.type == "RotaryEmbedding") bound_by(input(2));
  }

  /// Undefined unless the file holds the value as it is.
  Tensor stored(ValueId id) const {
    if (id == no_value) return {};
    const Source& source = model_.sources[id];
    if (!source.recipe) return source.weight;
    const bool is_constant = source.recipe->type == "Constant" && source.recipe->attributes.size() == 1;
    const Tensor* value = is_constant ? std::get_if<Tensor>(&source.recipe->attributes[0].value) : nullptr;
    return value != nullptr ? *value : Tensor();
  }

  bool is_first_axis(ValueId axes) const {
    const Tensor given = stored(axes);
    return axes == no_value || (given.defined() && given.size() == 1 && given.item<std::int64_t>() == 0);
  }

  void bound_by(ValueId table) {
    if (const Tensor rows = stored(table); rows.defined() && rows.rank() == 2)
      limit = std::min(rows.dim(0), limit.value_or(rows.dim(0)));
  }

  const ModelImpl& model_;
  std::set<ValueId> caches_;
  std::set<ValueId> lengths_;  ///< From a cache's shape.
  std::set<ValueId> positions_;
};

}  // namespace

std::optional<std::int64_t> position_limit(const ModelImpl& model, const DecoderPorts& ports) {
  return Search(model, ports).limit;
}

}  // namespace rabbet::detail::onnx
