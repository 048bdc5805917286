// 16-bit storage starts at convolutions and matrix products, and spreads through the full-size values that follow them.
// Statistics never meet it, and values that may be out of range stop it, so both stay f32. Arithmetic is f32 either
// way: a node's dtype only says how it is stored if it reaches memory.
#include <algorithm>
#include <cmath>
#include <set>

#include "passes/codes.h"
#include "passes/magnitude.h"
#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// The values from which a gather's indices are worked out. f16 is too coarse to place a sample in a wide image.
std::vector<bool> coordinates(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (node.is<Gather>()) found[node.operands[1]] = true;
    const bool passes_on = node.role() == Role::view || node.role() == Role::elementwise || node.role() == Role::fetch;
    if (!found[id] || !passes_on || node.dtype == DType::boolean) continue;
    for (const NodeId operand : node.operands) found[operand] = true;
  }
  return found;
}

bool is_one_of(const Node& node, std::initializer_list<Fn> functions) {
  return std::ranges::any_of(functions, [&](Fn fn) { return node.is(fn); });
}

/// Whether a node puts a floor that f16 would lose under its result, as one that guards a logarithm does.
bool guards_below_f16(const Graph& graph, const Node& node) {
  return is_one_of(node, {Fn::add, Fn::maximum, Fn::clip}) && std::ranges::any_of(node.operands, [&](NodeId id) {
           const Bounds number = bounds_of_number(graph, id).value_or(Bounds{0, 0});
           const double size = std::min(std::abs(number.low), std::abs(number.high));
           return size > 0 && size < 0x1p-14;
         });
}

/// The powers or products that a node adds up, under views and padding, or no_node. They may far exceed their operands.
NodeId summed_powers(const Graph& graph, const Node& node) {
  const bool sums = node.is<Reduce>() || node.is<Scan>() || (node.is<Pool>() && node.as<Pool>().kind != Pooling::max);
  if (!sums) return no_node;
  NodeId id = graph.root_of(node.operands[0]);
  if (graph[id].is<Pad>()) id = graph.root_of(graph[id].operands[0]);
  const Node& term = graph[id];
  const bool is_product = term.is(Fn::multiply) && (node.is<Reduce>() || term.operands[0] == term.operands[1]);
  return is_product || is_one_of(term, {Fn::square, Fn::pow, Fn::exp}) ? id : no_node;
}

/// A product times a small number, as a bias from relative positions is. It holds no mask, and may be as large as the
/// scores.
bool is_scaled_product(const Graph& graph, NodeId id) {
  const Node& node = graph[graph.root_of(id)];
  return node.is(Fn::multiply) && graph[graph.root_of(node.operands[0])].is<MatMul>() &&
         std::abs(graph.literal_value(node.operands[1]).value_or(2)) <= 1;
}

/// The values that must keep f32's range or precision.
std::vector<bool> wide_nodes(const Graph& graph, DType storage, const Ranges& ranges) {
  std::vector<bool> wide = coordinates(graph);
  for (const NodeId output : graph.outputs) wide[graph.root_of(output)] = true;
  const std::vector<bool> updates = graph.update_nodes();
  const bool trains = graph.trains();  // and so in bf16, where no power overflows
  std::vector<bool> feeds_a_maximum(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (ranges.of[id] != Range::fits || (storage == DType::f16 && guards_below_f16(graph, node))) wide[id] = true;
    if (node.is(Fn::quantize) || updates[id]) wide[id] = true;
    if (quantization_in(graph, node) != nullptr) wide[node.operands[0]] = true;
    if (const NodeId terms = summed_powers(graph, node); terms != no_node && !trains) wide[terms] = true;
    if (node.role() == Role::contraction && ranges.needs_f32(node)) {
      for (const NodeId operand : node.operands) wide[graph.root_of(operand)] = true;
    }
    if (node.is<Reduce>() && node.as<Reduce>().kind == Reduction::max)
      feeds_a_maximum[graph.root_of(node.operands[0])] = true;
    if (node.is<Attention>() && node.bias() != no_node && !is_scaled_product(graph, node.bias()))
      feeds_a_maximum[graph.root_of(node.bias())] = true;
    // Scores on their way to a softmax may have a mask added anywhere.
    const bool may_mask = is_one_of(node, {Fn::add, Fn::subtract, Fn::multiply, Fn::divide, Fn::negative, Fn::where,
                                           Fn::maximum, Fn::minimum, Fn::clip});
    const bool moves = node.is<Concat>() || node.is<Gather>() || node.is<Pad>() || node.is<Scatter>();
    if (!feeds_a_maximum[id] || !(may_mask || moves)) continue;
    wide[id] = true;
    for (const NodeId operand : node.operands) feeds_a_maximum[graph.root_of(operand)] = true;
  }
  return wide;
}

/// Whether a value is the sums of a product that widens, with their corrections.
bool follows_widening(const Graph& graph, NodeId id) {
  while (graph[id].is(Fn::fma)) id = graph[id].operands[2];
  return widens(graph[id].op);
}

class Lowering {
 public:
  Lowering(const Graph& graph, DType storage, const std::vector<std::string>& kept, const PassHooks& hooks)
      : graph_(graph),
        hooks_(hooks),
        kept_(kept.begin(), kept.end()),
        storage_(storage),
        ranges_(graph, storage),
        wide_(wide_nodes(graph, storage, ranges_)),
        constant_(graph.constant_nodes()),
        trains_(graph.trains()) {}

  NodeId operator()(Graph& out, Node& node, NodeId old) const {
    if (node.is<Pick>() && out.operand(node, 0).is<AttentionGradient>()) {
      node.dtype = out.operand(node, 0).dtype;
    } else if (node.is<AttentionGradient>() || node.is<ConvWeightGradient>()) {
      if (node.dtype == DType::f32) node.dtype = storage_;
      for (size_t i = 0; i < std::min<size_t>(node.operands.size(), 5); ++i) cast(out, node, i, node.dtype);
    } else if (has_several_results(node.op) || node.is<Append>() || node.is<Fft>() ||
               (kept_.contains(node.label) && node.role() != Role::view)) {
      for (size_t i = 0; i < node.operands.size(); ++i) cast(out, node, i, graph_.operand(graph_[old], i).dtype);
    } else if (node.dtype == DType::f32 && !constant_[old] && !widens(node.op)) {
      lower(out, node, old);
    }
    return out.append(std::move(node));
  }

 private:
  void lower(Graph& out, Node& node, NodeId old) const {
    const auto is_lowered = [&](size_t i) {
      return out.operand(node, i).dtype != graph_.operand(graph_[old], i).dtype;
    };
    const auto is_constant = [&](size_t i) -> bool { return constant_[graph_[old].operands[i]]; };
    std::vector<size_t> data;  // the operands that are not indices or conditions
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (graph_.operand(graph_[old], i).dtype == DType::f32) data.push_back(i);
    }

    if (node.role() == Role::view) {
      node.dtype = out.operand(node, 0).dtype;
    } else if (node.is(Fn::dequantize)) {
      if (!wide_[old] && follows_widening(out, node.operands[0])) node.dtype = storage_;
    } else if (node.is<Recurrence>()) {
      if (!ranges_.needs_f32(graph_[old])) node.dtype = storage_;
      for (const size_t i : data) cast(out, node, i, i == 2 ? DType::f32 : node.dtype);
    } else if (node.is<Attention>()) {
      node.dtype = storage_;
      cast(out, node, 0, storage_);
      // A cache keeps its type, and converting all of it for each token would cost more than reading it as it is.
      const auto is_cache = [&](size_t i) { return out[out.root_of(node.operands[i])].is<Append>(); };
      if (is_cache(1) && is_cache(2) && hooks_.keeps(node.op, out.specs_of(node.operands))) return;
      for (const size_t i : {1, 2}) cast(out, node, i, storage_);
    } else if (node.role() == Role::contraction || node.role() == Role::fetch || node.is<Unpool>()) {
      const auto can_be_lowered = [&](size_t i) { return is_lowered(i) || (is_constant(i) && !wide_[old]); };
      if (node.role() == Role::contraction
              ? !ranges_.needs_f32(graph_[old])
              : std::ranges::any_of(data, is_lowered) && std::ranges::all_of(data, can_be_lowered)) {
        node.dtype = storage_;
      }
      for (const size_t i : data) {
        if (!node.is<Pad>() || i == 0) cast(out, node, i, node.dtype);
      }
    } else if (node.role() == Role::elementwise && !wide_[old] && std::ranges::any_of(data, [&](size_t i) {
                 return is_lowered(i) && out.operand(node, i).size() == node.size();
               })) {
      node.dtype = storage_;
      // Libraries want a bias in the output's type.
      const auto is_product = [&](NodeId id) { return out[out.root_of(id)].role() == Role::contraction; };
      if (!node.is(Fn::add) || std::ranges::none_of(node.operands, is_product)) return;
      for (const size_t i : data) {
        if (is_constant(i) && !out.literal_value(node.operands[i])) cast(out, node, i, storage_);
      }
    }
  }

  void cast(Graph& out, Node& node, size_t i, DType dtype) const {
    node.operands[i] = converted(out, node.operands[i], dtype, node.label);
  }

  /// A backward pass reads a value and its transposition, which should share one cast.
  NodeId converted(Graph& out, NodeId id, DType dtype, const std::string& label) const {
    if (!trains_ || out[id].dtype == dtype || !(out[id].is<Reshape>() || out[id].is<Permute>()))
      return out.add_cast(id, dtype, label);
    const Op view = out[id].op;
    return out.add(view, {converted(out, out[id].operands[0], dtype, label)});
  }

  const Graph& graph_;
  const PassHooks& hooks_;
  std::set<std::string> kept_;
  DType storage_;
  Ranges ranges_;
  std::vector<bool> wide_;
  std::vector<bool> constant_;
  bool trains_;
};

}  // namespace

Graph lower_precision(const Graph& graph, DType storage, const std::vector<std::string>& kept, const PassHooks& hooks) {
  Graph out = rewrite(graph, Lowering(graph, storage, kept, hooks));
  for (size_t i = 0; i < out.outputs.size(); ++i)
    out.outputs[i] = out.add_cast(out.outputs[i], graph[graph.outputs[i]].dtype);
  return out;
}

}  // namespace rabbet::detail
