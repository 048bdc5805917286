// Finds softmax(q @ k^T * scale + bias) @ v. The scale may be in any of its usual places, the bias may be any run of
// additions and masked fills, and PyTorch's guard may follow the softmax. Where the keys have a tail that is hidden
// from the softmax and from the second product, their count takes the place of that.
#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <span>

#include "passes/capacity.h"
#include "passes/magnitude.h"
#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

bool computes_in_f32(const Node& node) { return compute_type(node.dtype) == DType::f32; }

std::span<const int64_t> leading(const Shape& shape) { return std::span(shape).first(shape.size() - 2); }

/// Any 16-bit score plus this rounds to it, so adding it does what filling with it does.
constexpr double deep_fill = -1e30;
/// A fill from here down, such as -1e9, gives its keys no weight beside any score that f16 can hold, and equal weights
/// in a row that has no others. So does a deep one, as long as no other mask competes with it.
constexpr double highest_fill = -65504;

/// A product times a number, plus a bias.
struct Scores {
  NodeId product = no_node;
  Shape shape;  ///< The product's, with the leading axes grouped as the bias needs.
  double scale = 1;
  NodeId factor = no_node;  ///< What a scale that changes from call to call adds: at most 1, and meant for the queries.
  NodeId bias = no_node;
  std::optional<double> shallow_fill;  ///< What the bias, which then holds nothing else, has a deep fill for.
  bool has_fill = false;
};

class AttentionMatcher {
 public:
  /// `in_f32` are the GEMMs that must stay f32, and the other values that 16 bits cannot hold.
  AttentionMatcher(Graph& graph, const CompileOptions& options, const PassHooks& hooks, const std::set<NodeId>& in_f32)
      : graph_(graph), options_(options), hooks_(hooks), in_f32_(in_f32) {}

  /// The fused form of a matmul, or no_node.
  NodeId fuse(const Node& weighted_sum) {
    is_16bit_ = will_be_16bit(weighted_sum.dtype, options_.precision);
    if (const auto tail = as_hidden_tail(graph_, weighted_sum.operands[0])) count_ = tail->count;
    const NodeId probabilities = without_tail(weighted_sum.operands[0], -1, 0);
    NodeId v = without_tail(weighted_sum.operands[1], -2, 0);
    if (probabilities == no_node || v == no_node) return no_node;
    const NodeId logits = without_tail(softmax_operand(graph_[unguarded(bare(probabilities))]), -1,
                                       -std::numeric_limits<double>::infinity());
    const std::optional<Scores> scores = logits == no_node ? std::nullopt : as_scores(logits, 8);
    if (!scores || in_f32_.contains(scores->product)) return no_node;
    const Node product = graph_[scores->product];
    const Shape weights = graph_.operand(weighted_sum, 0).shape;
    if (stays_f32(product) || !std::ranges::equal(leading(weights), leading(weighted_sum.shape))) return no_node;

    op_.scale = scores->scale;
    NodeId q = unscaled(product.operands[0], op_.scale, in_f32_);
    const NodeId k = unscaled(transposed(unscaled(product.operands[1], op_.scale, in_f32_)), op_.scale, in_f32_);
    const Shape shape = with_heads_apart(scores->shape, q);
    if (scores->factor != no_node)
      q = graph_.add_cast(graph_.add(Fn::multiply, {q, scores->factor}, product.label), graph_[q].dtype, product.label);
    // PyTorch's exporter gives a 16-bit model an f32 mask, and so casts the values up.
    if (graph_[v].is(Fn::cast) && is_16bit_float(product.dtype) && graph_.operand(graph_[v], 0).dtype == product.dtype)
      v = graph_[v].operands[0];
    std::vector operands{regrouped(q, product.shape, shape), regrouped(k, product.shape, shape),
                         regrouped(v, weights, shape)};
    const auto fits = [&](NodeId id) { return graph_[id].shape.size() == shape.size(); };
    if (!std::ranges::all_of(operands, fits)) return no_node;
    if (scores->bias != no_node) operands.push_back(regrouped(scores->bias, scores->shape, shape));
    op_.bias_fills = scores->has_fill;
    op_.has_count = count_ != no_node;
    if (op_.has_count) operands.push_back(count_);
    return in_place_of(weighted_sum, op_, operands);
  }

  /// The value of `node` as an Attention, or no_node if nobody keeps that.
  NodeId in_place_of(const Node& node, Attention op, std::vector<NodeId> operands) {
    for (NodeId& id : std::span(operands).first(2)) id = unscaled(id, op.scale, in_f32_);
    const auto is_alike = [&](NodeId id) { return graph_[id].dtype == graph_[operands[0]].dtype; };
    if (!std::isfinite(op.scale) || !is_alike(operands[1]) || !is_alike(operands[2])) return no_node;
    const int64_t value_size = graph_[operands[2]].shape.back();
    share_heads(std::span(operands).first(operands.size() - (op.has_count ? 1 : 0)));
    pad_heads(std::span(operands).first(3), node.label);
    if (!is_kept(graph_, {.op = op, .operands = operands, .label = node.label}, hooks_, options_)) return no_node;
    NodeId result = graph_.add_cast(graph_.add(op, operands, node.label), node.dtype, node.label);
    if (const Shape shape = graph_[result].shape; shape.back() > value_size)
      result = graph_.add(Slice{std::ssize(shape) - 1, 0, value_size}, {result});
    return graph_.add_reshape(result, node.shape);
  }

 private:
  bool stays_f32(const Node& node) const { return contains(options_.keep_f32, node.label); }

  /// What a value has before the keys' tail is hidden, if they have one. Else no_node.
  NodeId without_tail(NodeId id, int64_t axis, double fill) const {
    if (id == no_node || count_ == no_node) return id;
    const std::optional<HiddenTail> tail = as_hidden_tail(graph_, id);
    return tail && tail->count == count_ && tail->axis == axis && tail->fill == fill ? tail->value : no_node;
  }

  /// What lies under casts, and under reshapes that leave each matrix whole.
  NodeId bare(NodeId id) const {
    for (;; id = graph_[id].operands[0]) {
      const Node& node = graph_[id];
      if (!node.is(Fn::cast) && !node.is<Reshape>()) return id;
      const Node& source = graph_.operand(node, 0);
      if (!computes_in_f32(node) || !computes_in_f32(source) || source.shape.size() < 2 ||
          !std::ranges::equal(std::span(source.shape).last(2), std::span(node.shape).last(2)))
        return id;
    }
  }

  /// Looks for a product under at most `depth` additions and fills.
  std::optional<Scores> as_scores(NodeId id, int depth) {
    double scale = 1;
    const NodeId under = unscaled(bare(id), scale);
    const Node node = graph_[under];
    if (!computes_in_f32(node) || depth == 0) return std::nullopt;
    std::optional<Scores> scores;
    if (node.is<MatMul>()) scores = Scores{under, node.shape};
    if (bare(under) != under) scores = as_scores(under, depth - 1);
    for (size_t side = 0; side < 2 && !scores; ++side) {
      if (node.is(Fn::add)) scores = with_term(node, side, depth - 1);
      if (node.is(Fn::multiply) || (node.is(Fn::divide) && side == 0)) scores = with_factor(node, side, depth - 1);
      if (node.is(Fn::where)) scores = with_fill(node, 1 + side, depth - 1);
    }
    if (!scores || scale == 1) return scores;
    scores->scale *= scale;
    if (scores->shallow_fill) *scores->shallow_fill *= scale;
    if (scores->shallow_fill > highest_fill) return std::nullopt;
    if (scores->bias != no_node) scores->bias = graph_.add(Fn::multiply, {as_f32(scores->bias), number(scale)});
    return scores;
  }

  /// The scores that a node has as this operand, grouped as the node is.
  std::optional<Scores> operand_scores(const Node& node, size_t side, int depth) {
    if (graph_.operand(node, side).shape != node.shape) return std::nullopt;
    std::optional<Scores> scores = as_scores(node.operands[side], depth);
    if (!scores) return std::nullopt;
    if (scores->bias != no_node) scores->bias = regrouped(scores->bias, scores->shape, node.shape);
    scores->shape = node.shape;
    return scores;
  }

  std::optional<Scores> with_factor(const Node& scaled, size_t side, int depth) {
    const NodeId given = graph_.root_of(scaled.operands[1 - side]);
    const std::optional<Bounds> bounds = bounds_of_number(graph_, given);
    if (!bounds || graph_[given].size() != 1 || !(bounds->low * bounds->high > 0)) return std::nullopt;
    std::optional<Scores> scores = operand_scores(scaled, side, depth);
    if (!scores || scores->bias != no_node) return std::nullopt;
    const bool divides = scaled.is(Fn::divide);
    const double largest = divides ? 1 / std::min(std::abs(bounds->low), std::abs(bounds->high)) : bounds->magnitude();
    scores->scale *= largest;
    const NodeId rest =
        graph_.add(divides ? Fn::divide : Fn::multiply, {number(1 / largest), as_f32(graph_.add_reshape(given, {}))});
    scores->factor = scores->factor == no_node ? rest : graph_.add(Fn::multiply, {scores->factor, rest});
    return scores;
  }

  std::optional<Scores> with_term(const Node& sum, size_t side, int depth) {
    if (!computes_in_f32(graph_.operand(sum, 1 - side))) return std::nullopt;
    std::optional<Scores> scores = operand_scores(sum, side, depth);
    if (!scores || scores->shallow_fill) return std::nullopt;
    const NodeId term = compact(sum.operands[1 - side], sum.shape.size());
    scores->bias = scores->bias == no_node ? term : graph_.add(Fn::add, {as_f32(scores->bias), term}, sum.label);
    return scores;
  }

  std::optional<Scores> with_fill(const Node& choice, size_t side, int depth) {
    const double fill = graph_.literal_value(choice.operands[3 - side]).value_or(0);
    std::optional<Scores> scores =
        fill <= (is_16bit_ ? highest_fill : deep_fill) ? operand_scores(choice, side, depth) : std::nullopt;
    if (!scores) return std::nullopt;
    const std::optional<double> shallow_fill = fill > deep_fill ? std::optional(fill) : std::nullopt;
    if (scores->bias != no_node && scores->shallow_fill != shallow_fill) return std::nullopt;
    scores->shallow_fill = shallow_fill;
    scores->has_fill = true;
    const NodeId hidden = number(std::min(fill, deep_fill));
    std::vector operands{compact(choice.operands[0], choice.shape.size()), hidden, hidden};
    operands[side] = scores->bias == no_node ? number(0) : scores->bias;
    scores->bias = graph_.add(Fn::where, operands, choice.label);
    return scores;
  }

  NodeId number(double value) { return graph_.add_literal({.real = value}, DType::f32); }
  NodeId as_f32(NodeId id) { return graph_.add_cast(id, DType::f32); }

  /// A value that broadcasts as this one does, with `rank` axes and no repeats.
  NodeId compact(NodeId id, size_t rank) {
    while (graph_[id].is<Broadcast>()) id = graph_[id].operands[0];
    Shape shape = graph_[id].shape;
    shape.insert(shape.begin(), rank - shape.size(), 1);
    return graph_.add_reshape(id, shape);
  }

  /// Models that call bmm join the batch and the heads into one axis, which takes a copy of each operand. The
  /// projection that the queries were cut from tells how many heads there are.
  Shape with_heads_apart(const Shape& scores, NodeId q) const {
    NodeId projection = q;
    while (graph_[projection].is<Reshape>() || graph_[projection].is<Permute>())
      projection = graph_[projection].operands[0];
    const int64_t heads = graph_[projection].shape.back() / graph_[q].shape.back();
    if (scores.size() != 3 || heads < 2 || scores[0] % heads != 0) return scores;
    return {scores[0] / heads, heads, scores[1], scores[2]};
  }

  /// Matrices whose leading axes broadcast to those of `from`, for leading axes that are grouped as in `to`.
  NodeId regrouped(NodeId id, Shape from, Shape to) {
    if (from == to) return id;
    for (Shape* shape : {&from, &to}) std::ranges::copy(std::span(graph_[id].shape).last(2), shape->end() - 2);
    const NodeId view = reshape_broadcast(graph_, id, from, to);
    return view != no_node ? view : graph_.add_reshape(graph_.add(Broadcast{from}, {id}), to);
  }

  /// p, if the node is where(isnan(p), 0, p).
  NodeId unguarded(NodeId id) {
    const Node& node = graph_[id];
    if (!node.is(Fn::where) || !graph_.operand(node, 0).is(Fn::isnan) || graph_.operand(node, 2).shape != node.shape ||
        graph_.operand(node, 0).operands[0] != node.operands[2] || graph_.literal_value(node.operands[1]) != 0.0) {
      return id;
    }
    op_.zero_for_nan = true;
    return bare(node.operands[2]);
  }

  /// x, if the node is softmax(x) over the last axis, or exp(x - max(x)) times the reciprocal of its sum. Or no_node.
  NodeId softmax_operand(const Node& node) const {
    const Axes last{std::ssize(node.shape) - 1};
    if (stays_f32(node)) return no_node;
    if (const auto* op = std::get_if<Softmax>(&node.op))
      return op->axis == last[0] && !op->logarithm ? node.operands[0] : no_node;
    const auto under = [&](const Node& by, size_t side, Fn fn) {
      return by.is(fn) && !stays_f32(by) ? &graph_.operand(by, side) : nullptr;
    };
    const auto reduces = [&](const Node* by, Reduction kind, NodeId values) {
      const auto* op = by != nullptr && !stays_f32(*by) ? std::get_if<Reduce>(&by->op) : nullptr;
      return op != nullptr && op->kind == kind && op->axes == last && by->operands[0] == values;
    };
    const Node* shifted = node.is(Fn::multiply) ? under(graph_.operand(node, 0), 0, Fn::exp) : nullptr;
    const bool matches = shifted != nullptr && shifted->is(Fn::subtract) &&
                         reduces(under(*shifted, 1, Fn::subtract), Reduction::max, shifted->operands[0]) &&
                         reduces(under(graph_.operand(node, 1), 0, Fn::reciprocal), Reduction::sum, node.operands[0]);
    return matches ? shifted->operands[0] : no_node;
  }

  /// What is left of a value without the numbers that multiply it, which go into `scale`. It is none of `barred`.
  NodeId unscaled(NodeId id, double& scale, const std::set<NodeId>& barred = {}) const {
    for (;;) {
      const Node& node = graph_[id];
      if (!node.is(Fn::multiply) && !node.is(Fn::divide)) return id;
      const size_t side = node.is(Fn::multiply) && graph_.literal_value(node.operands[0]) ? 1 : 0;
      const std::optional<double> number = graph_.literal_value(node.operands[1 - side]);
      if (!number || graph_.operand(node, side).spec() != node.spec() || barred.contains(node.operands[side]))
        return id;
      scale = node.is(Fn::multiply) ? scale * *number : scale / *number;
      id = node.operands[side];
    }
  }

  NodeId transposed(NodeId id) {
    return is_transposition(graph_[id]) ? graph_[id].operands[0]
                                        : graph_.add(last_two_swapped(graph_[id].shape.size()), {id});
  }

  /// [batch, groups, copies, length, size], if a value merges that broadcast's groups and copies into its heads.
  std::optional<Shape> repeated_heads(NodeId id) const {
    const Node& node = graph_[id];
    if (!node.is<Reshape>() || !graph_.operand(node, 0).is<Broadcast>()) return std::nullopt;
    const Shape& spread = graph_.operand(node, 0).shape;
    if (spread.size() != 5 || node.shape != Shape{spread[0], spread[1] * spread[2], spread[3], spread[4]})
      return std::nullopt;
    return spread;
  }

  /// With many scores, copies of q, k and v cost less than storing those.
  void pad_heads(std::span<NodeId> qkv, const std::string& label) {
    const auto rows = [&](size_t i) { return graph_[qkv[i]].shape.end()[-2]; };
    if (!will_be_16bit(graph_[qkv[0]].dtype, options_.precision) || std::min(rows(0), rows(1)) < 64) return;
    for (NodeId& id : qkv) id = with_whole_vectors(graph_, id, label);
  }

  /// Splits the heads of all operands into groups, so that keys and values need not be copied for each head.
  void share_heads(std::span<NodeId> operands) {
    const std::optional<Shape> keys = repeated_heads(operands[1]);
    const std::optional<Shape> values = repeated_heads(operands[2]);
    if (!keys || !values || (*keys)[1] != (*values)[1] || (*keys)[2] != (*values)[2] || (*keys)[1] * (*keys)[2] == 1)
      return;
    for (NodeId& id : operands) {
      const Shape shape = graph_[id].shape;
      const bool per_head = shape[1] > 1;
      id = graph_.add_reshape(id, {shape[0], per_head ? (*keys)[1] : 1, per_head ? (*keys)[2] : 1, shape[2], shape[3]});
    }
  }

  Graph& graph_;
  const CompileOptions& options_;
  const PassHooks& hooks_;
  const std::set<NodeId>& in_f32_;
  Attention op_;
  NodeId count_ = no_node;
  bool is_16bit_ = true;
};

}  // namespace

Graph recognize_attention(Graph graph, const CompileOptions& options, const PassHooks& hooks) {
  const std::vector<bool> constant = graph.constant_nodes();
  std::vector<bool> needs_f32(graph.nodes.size());
  if (will_be_16bit(DType::f32, options.precision)) {
    const Ranges ranges(graph, stored_type(DType::f32, options.precision));
    for (NodeId id = 0; id < graph.size(); ++id) {
      const bool is_gemm = graph[id].is<MatMul>() || graph[id].is<Attention>();
      needs_f32[id] =
          graph[id].dtype == DType::f32 && (is_gemm ? ranges.needs_f32(graph[id]) : ranges.of[id] >= Range::unbounded);
    }
  }
  std::set<NodeId> in_f32;
  return rewrite(std::move(graph), [&](Graph& out, Node& node, NodeId old) {
    AttentionMatcher matcher(out, options, hooks, in_f32);
    const bool may_fuse = !needs_f32[old] && !constant[old] && computes_in_f32(node);
    NodeId made = may_fuse && node.is<MatMul>() ? matcher.fuse(node) : no_node;
    if (may_fuse && node.is<Attention>()) made = matcher.in_place_of(node, node.as<Attention>(), node.operands);
    if (made == no_node) made = node.is<Attention>() ? inline_composite(out, node, hooks, options) : out.append(node);
    if (needs_f32[old]) in_f32.insert(made);
    return made;
  });
}

}  // namespace rabbet::detail
