// A causal or padding mask hides whole tiles of keys, and adds nothing to others. The spans that say which are worked
// out from its values, so any spelling has them. That happens once for all layers, or never again if the mask is
// constant.
#include <algorithm>
#include <limits>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// A key with the one bias has no weight beside a key with the other, unless their scores differ by 55,000.
constexpr double most_hidden = -65504;
constexpr double least_shown = -1e4;

/// The spans take a few steps and a pass over the mask.
bool pays(const Graph& graph, const Node& attention, bool is_constant) {
  const Node& mask = graph[attention.bias()];
  const int64_t keys = graph.operand(attention, 1).shape.end()[-2];
  const int64_t scores = attention.size() / attention.shape.back() * keys;
  return mask.shape.back() == keys && keys >= 384 && keys < 1 << 30 && attention.shape.end()[-2] >= 128 &&
         is_16bit_float(attention.dtype) && (is_constant || 4 * mask.size() <= scores);
}

NodeId spans_of(Graph& out, const Node& attention) {
  const std::string& label = attention.label;
  NodeId mask = out.add_cast(attention.bias(), DType::f32, label);
  Shape shape = out[mask].shape;
  const int64_t last = std::ssize(shape) - 1;
  const auto real = [&](double value) { return out.add_literal({.real = value}, DType::f32); };
  const auto whole = [&](int64_t value) { return out.add_literal({.whole = value}, DType::i32); };
  const auto apply = [&](Fn fn, std::vector<NodeId> operands) { return out.add(fn, std::move(operands), label); };
  const auto reduce = [&](Reduction kind, NodeId values) {
    return out.add(Reduce{kind, {last}, out[values].dtype}, {values}, label);
  };
  const NodeId key = out.add_cast(out.add(Iota{shape.back()}, {}), DType::i32);
  const NodeId keys = whole(shape.back());
  if (attention.key_count() != no_node) {
    const NodeId is_real = apply(Fn::less, {key, out.add_reshape(attention.key_count(), {})});
    mask = apply(Fn::where, {is_real, mask, real(-std::numeric_limits<double>::infinity())});
  }
  const NodeId later_keys = apply(Fn::subtract, {whole(shape.back() - 1), key});
  const NodeId plain = reduce(Reduction::min, apply(Fn::where, {apply(Fn::equal, {mask, real(0)}), keys, key}));
  const NodeId hidden =
      reduce(Reduction::min, apply(Fn::where, {apply(Fn::less_equal, {mask, real(most_hidden)}), keys, later_keys}));
  // A row that shows no key weighs them all.
  const NodeId shows_a_key = apply(Fn::greater, {reduce(Reduction::max, mask), real(least_shown)});
  const NodeId rows = out.add(Concat{last}, {plain, apply(Fn::where, {shows_a_key, hidden, whole(0)})}, label);

  const int64_t queries = shape[last - 1];
  if (queries == 1) return rows;
  Pad pad{Shape(shape.size()), Shape(shape.size())};
  pad.after[last - 1] = round_up(queries, Attention::span_queries) - queries;
  const NodeId filled = pad.after[last - 1] > 0 ? out.add(pad, {rows, keys}, label) : rows;
  shape[last - 1] = ceil_div(queries, Attention::span_queries);
  shape[last] = 2;
  Shape blocks = shape;
  blocks.insert(blocks.end() - 1, Attention::span_queries);
  return out.add_reshape(reduce(Reduction::min, out.add_reshape(filled, blocks)), shape);
}

}  // namespace

Graph add_mask_spans(Graph graph) {
  if (std::ranges::none_of(graph.nodes, &Node::is<Attention>)) return graph;
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    if (node.is<Attention>() && node.bias() != no_node && pays(out, node, constant[graph[old].bias()])) {
      const NodeId spans = spans_of(out, node);
      node.operands.insert(node.operands.begin() + 4, spans);
      std::get<Attention>(node.op).has_spans = true;
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
