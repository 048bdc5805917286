// ONNX does not mark parameters, so they are told from other constants by what reads them.
#include <algorithm>
#include <initializer_list>

#include "formats/onnx/editing.h"
#include "formats/onnx/registry.h"
#include "formats/onnx/tensor_reader.h"
#include "rabbet/elementwise.h"
#include "rabbet/reductions.h"

namespace rabbet::detail::onnx {
namespace {

enum class InputRole : std::uint8_t {
  learnable,
  passive,  ///< No parameter as a rule, though it may be computed from one, as a norm is.
  fixed,    ///< Must not change, whatever else reads it.
};

/// The inputs from `first` to `last` of some operators.
struct InputRule {
  InputRole role;
  std::size_t first;
  std::size_t last;
  std::vector<std::string_view> types;
};

InputRole role_of(const Node& node, std::size_t input) {
  using enum InputRole;
  constexpr std::size_t rest = SIZE_MAX;
  static const InputRule rules[] = {
      {fixed, 3, 4, {"BatchNormalization"}},
      {fixed, 1, rest, {"Resize", "Upsample", "Pad", "Dropout", "RoiAlign", "MaxRoiPool"}},
      {fixed, 0, rest, {"Range", "OneHot", "MelWeightMatrix", "NonMaxSuppression", "NonZero", "Unique"}},
      {passive, 0, rest, {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Sign"}},
      {passive, 0, rest, {"ArgMin", "ArgMax", "Floor", "Ceil", "Round", "Min", "Max", "Loop", "Scan"}},
      {passive, 0, rest, {"Sqrt", "Reciprocal", "Sin", "Cos"}},
      {passive, 1, rest, {"Sub", "Div", "Pow", "Clip", "CastLike", "GridSample", "STFT", "RotaryEmbedding"}},
      {passive, 1, rest, {"com.microsoft.RotaryEmbedding", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"}},
      {passive, 5, 6, {"RNN", "GRU", "LSTM"}},  // the first state
      {passive, 3, rest, {"Attention", "com.microsoft.Attention", "com.microsoft.GroupQueryAttention"}},
      {passive, 4, rest, {"com.microsoft.MultiHeadAttention"}},
  };
  const std::string type = node.full_type();
  const auto has_part = [&](std::string_view part) { return node.type.find(part) != std::string_view::npos; };
  const auto quantised = {"uantize", "QLinear", "QGemm", "QAttention", "NBits", "Integer"};
  if (std::ranges::any_of(quantised, has_part)) return fixed;
  if (const Operator* row = find_operator(node, node.opset); row != nullptr && !row->reads_values) return passive;
  if (const auto to = std::ranges::find(node.attributes, "to", &Attribute::name); to != node.attributes.end()) {
    const auto* code = std::get_if<std::int64_t>(&to->value);
    if (code == nullptr || !is_supported_type(*code) || !is_floating(element_type(*code).dtype)) return fixed;
  }
  for (const InputRule& rule : rules) {
    if (rule.first <= input && input <= rule.last && std::ranges::count(rule.types, type) > 0) return rule.role;
  }
  return learnable;
}

bool is_product(const Node* node) {
  return node != nullptr && (node->type.ends_with("MatMul") || node->type.ends_with("Gemm") ||
                             node->type.ends_with("Conv") || node->type == "ConvTranspose");
}

/// Follows each use of a constant back through the nodes that prepare it, such as transposes.
class ConstantUses {
 public:
  struct State {
    const Node* producer = nullptr;
    bool is_data = false;  ///< The values of the model's inputs reach it.
    bool is_learnable = false;
    bool is_fixed = false;
    bool is_in_layer = false;  ///< A layer reads it as it is.
  };

  explicit ConstantUses(const ModelImpl& model) : states_(model.sources.size()) {
    for (const Source& source : model.sources) {
      if (source.recipe && source.recipe.get() != (nodes_.empty() ? nullptr : nodes_.back())) add(*source.recipe);
    }
    add(model.graph);
    for (const Node* node : nodes_) {
      for (std::size_t i = 0; i < node->inputs.size(); ++i) note_use(*node, i);
    }
    for (const ValueId id : results_) spread(id, &State::is_learnable);
  }

  const State& operator[](ValueId id) const { return states_[id]; }

 private:
  bool is_data(ValueId id) const { return id != no_value && states_[id].is_data; }

  void add(const Graph& graph) {
    for (const ValueId id : graph.parameters) {
      if (id != no_value) states_[id].is_data = true;
    }
    for (const Node& node : graph.nodes) add(node);
    results_.insert(results_.end(), graph.results.begin(), graph.results.end());
  }

  void add(const Node& node) {
    nodes_.push_back(&node);
    const Operator* row = find_operator(node, node.opset);
    bool gives_data = (row == nullptr || row->reads_values) &&
                      std::ranges::any_of(node.reads, [&](ValueId id) { return is_data(id); });
    for (const Attribute& attribute : node.attributes) {
      if (const auto* subgraph = subgraph_of(attribute)) {
        add(**subgraph);
        gives_data = true;
      }
    }
    for (const ValueId id : node.writes) {
      if (id != no_value) states_[id] = {&node, gives_data};
    }
  }

  void note_use(const Node& node, std::size_t input) {
    const ValueId id = node.reads[input];
    if (id == no_value || is_data(id)) return;
    const InputRole role = role_of(node, input);
    if (role == InputRole::fixed) spread(id, &State::is_fixed);
    if (role != InputRole::learnable) return;
    if (std::ranges::any_of(node.writes, [&](ValueId result) { return is_data(result); }))
      spread(id, &State::is_learnable);
    const ValueId other = node.type == "Add" && node.reads.size() == 2 ? node.reads[1 - input] : no_value;
    states_[id].is_in_layer |= is_product(&node) || node.type == "PRelu" || node.type.ends_with("Normalization") ||
                               (other != no_value && is_product(states_[other].producer));
  }

  void spread(ValueId start, bool State::* mark) {
    for (std::vector<ValueId> pending{start}; !pending.empty();) {
      const ValueId id = pending.back();
      pending.pop_back();
      if (id == no_value || is_data(id) || std::exchange(states_[id].*mark, true)) continue;
      const Node* node = states_[id].producer;
      if (node == nullptr) continue;
      if (const Operator* row = find_operator(*node, node->opset); row != nullptr && !row->reads_values) continue;
      for (std::size_t i = 0; i < node->inputs.size(); ++i) {
        if (mark == &State::is_fixed || role_of(*node, i) == InputRole::learnable) pending.push_back(node->reads[i]);
      }
    }
  }

  std::vector<State> states_;  ///< By id.
  std::vector<const Node*> nodes_;
  std::vector<ValueId> results_;
};

/// A mask holds zeros, and numbers that are low enough to hide a score.
bool looks_like_mask(const Tensor& x) {
  constexpr double hiding = -100;
  return any(x <= hiding).item<bool>() && all((x <= hiding) | (x == 0)).item<bool>();
}

}  // namespace

std::set<std::string_view> likely_parameters(const ModelImpl& model,
                                             const std::map<std::string_view, Tensor>& constants) {
  const ConstantUses uses(model);
  std::set<std::string_view> seen;  // the outermost graph's values come first
  std::set<std::string_view> parameters;
  for (ValueId id = 0; id < model.sources.size(); ++id) {
    const auto found = constants.find(model.sources[id].name);
    if (found == constants.end() || !seen.insert(found->first).second) continue;
    const Tensor& x = found->second;
    const bool is_number = x.rank() == 0 || x.size() == 0 || (x.size() == 1 && !uses[id].is_in_layer);
    if (uses[id].is_learnable && !uses[id].is_fixed && !is_number && !looks_like_mask(x))
      parameters.insert(found->first);
  }
  return parameters;
}

}  // namespace rabbet::detail::onnx
