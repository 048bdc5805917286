#include "passes/capacity.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "passes/merged_axes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// What a reduction does not notice.
Value neutral_value(Reduction kind, DType dtype) {
  if (kind == Reduction::min || kind == Reduction::argmin) return highest_value(dtype);
  if (kind == Reduction::max || kind == Reduction::argmax) return lowest_value(dtype);
  return to_value(kind == Reduction::prod || kind == Reduction::all ? 1 : 0, dtype);
}

/// The axes along which an operation mixes or moves the elements of an operand.
Axes acted_on(const Node& node, size_t operand, size_t rank) {
  const auto from = [&](int64_t first) {
    const Axes all = row_major_order(rank);
    return Axes(all.begin() + std::clamp<int64_t>(first, 0, std::ssize(all)), all.end());
  };
  const auto last = static_cast<int64_t>(rank) - 1;
  return std::visit(
      [&]<class T>(const T& op) -> Axes {
        if constexpr (requires { op.axis; }) return {op.axis};
        if constexpr (std::is_same_v<T, Reduce>) return op.axes;
        if constexpr (std::is_same_v<T, MatMul>) return {last - static_cast<int64_t>(operand)};
        if constexpr (std::is_same_v<T, Attention> || std::is_same_v<T, Fft>) return from(last - 1);
        if constexpr (std::is_same_v<T, Recurrence>) return from(0);
        if constexpr (std::is_same_v<T, Conv> || std::is_same_v<T, Pool>) return from(1);
        return from(std::is_same_v<T, Pad> ? 0 : last + 1);
      },
      node.op);
}

class Padder {
 public:
  Padder(const SizedGraph& traced, std::span<const CacheLink> caches, std::span<const int64_t> capacity)
      : traced_(traced), graph_(traced.graph), capacity_(capacity), place_(graph_.nodes.size(), no_node) {
    for (const CacheLink& cache : caches) appended_[graph_.inputs[cache.argument]] = graph_.outputs[cache.result];
  }

  PaddedGraph run() && {
    for (const NodeId id : graph_.inputs) place_[id] = input(id);
    const std::vector<bool> live = live_nodes();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (live[id] && place_[id] == no_node) place_[id] = padded(id);
    }
    for (const NodeId id : graph_.outputs) out_.outputs.push_back(without_gaps(id));
    return {inputs_first(pruned(std::move(out_))), std::move(lengths_)};
  }

 private:
  /// An axis size that has gaps wherever it occurs in one value.
  struct Gaps {
    Size size;
    Factors factors;
  };

  std::vector<bool> live_nodes() const {
    std::vector<bool> live(graph_.nodes.size());
    for (const NodeId id : graph_.outputs) live[id] = true;
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (!live[id] || traced_.values.contains(id)) continue;
      for (const NodeId operand : graph_[id].operands) live[operand] = true;
    }
    return live;
  }

  /// So that a pass may name a length from anywhere.
  static Graph inputs_first(const Graph& graph) {
    std::vector<bool> is_input(graph.nodes.size());
    for (const NodeId id : graph.inputs) is_input[id] = true;
    return moved_first(graph, is_input);
  }

  const Sizes& sizes_of(NodeId old) const { return traced_.shapes[old]; }

  Shape shape_of(NodeId old) const {
    Shape shape;
    for (const Size& size : sizes_of(old)) shape.push_back(size.at(capacity_));
    return shape;
  }

  /// A traced layout is one of these two.
  Strides strides_for(const Node& node, const Shape& shape) const {
    const bool is_channels = is_channels_last(node.shape, node.strides) && !is_row_major(node.shape, node.strides);
    return is_channels ? channels_last_strides(shape) : row_major_strides(shape);
  }

  NodeId input(NodeId old) {
    const Node& node = graph_[old];
    const auto cache = appended_.find(old);
    const bool is_cache = cache != appended_.end();
    const Shape shape = shape_of(is_cache ? cache->second : old);
    const NodeId id = out_.append({Input{.settled = is_cache, .trains = node.as<Input>().trains},
                                   {},
                                   node.dtype,
                                   shape,
                                   is_cache ? row_major_strides(shape) : strides_for(node, shape)});
    if (!is_cache) return id;
    const int64_t axis = graph_[cache->second].as<Concat>().axis;
    return out_.add(Slice{axis, 0, sizes_of(old)[axis].at(capacity_)}, {id});
  }

  NodeId number(int64_t value) { return out_.add_literal({.whole = value}, DType::i64); }

  /// As an i64 of rank 0.
  NodeId length(const Size& size) {
    if (!size.varies()) return number(size.example());
    const auto [known, is_new] = length_inputs_.try_emplace(size.polynomial(), out_.size());
    if (is_new) {
      const auto most = static_cast<double>(std::abs(size.at(capacity_)));
      out_.append({Input{.bounds = {-most, most}, .settled = true}, {}, DType::i64});
      lengths_.push_back(size);
    }
    return known->second;
  }

  NodeId apply(Fn fn, std::vector<NodeId> operands) { return out_.add(fn, std::move(operands), label_); }

  NodeId positions(int64_t count, int64_t axis, size_t rank) {
    Shape shape(rank, 1);
    shape[axis] = count;
    return out_.add_reshape(out_.add(Iota{count}, {}), shape);
  }

  NodeId hidden(NodeId value, int64_t axis, const Size& size, NodeId fill) {
    if (!size.varies()) return value;
    const NodeId is_real =
        apply(Fn::less, {positions(size.at(capacity_), axis, out_[value].shape.size()), length(size)});
    return out_.add(Elementwise{Fn::where, out_[value].dtype}, {is_real, value, fill}, label_);
  }

  /// Operand `i` of a node, with `fill` in the tails of these axes.
  void hide(Node& node, NodeId old, size_t i, const Axes& axes, Value fill = {}) {
    NodeId& value = node.operands[i];
    for (const int64_t axis : axes)
      value = hidden(value, axis, sizes_of(graph_[old].operands[i])[axis], out_.add_literal(fill, out_[value].dtype));
  }

  /// `indices` lie along the axis. Those of the tail may be out of range.
  NodeId picked(NodeId value, int64_t axis, NodeId indices) {
    const NodeId last = number(out_[value].shape[axis] - 1);
    return out_.add(Gather{axis}, {value, apply(Fn::clip, {indices, number(0), last})}, label_);
  }

  const Factors* gaps_of(NodeId old, const Size& size) const {
    const auto [first, last] = gaps_.equal_range(old);
    const auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second.size.is(size); });
    return found != last ? &found->second.factors : nullptr;
  }

  /// Where true positions lie on an axis with these factors. It is in range for any position.
  NodeId place_among(NodeId rest, const Factors& factors) {
    NodeId index = number(0);
    int64_t stride = 1;
    for (const Factor& factor : std::views::reverse(factors)) {
      const NodeId base = apply(Fn::floor_divide, {length(factor.size), number(factor.divisor)});
      index = apply(Fn::fma, {apply(Fn::remainder, {rest, base}), number(stride), index});
      rest = apply(Fn::floor_divide, {rest, base});
      stride *= factor.size.at(capacity_) / factor.divisor;
    }
    return index;
  }

  NodeId compacted(NodeId value, int64_t axis, const Factors& factors) {
    const NodeId places = positions(out_[value].shape[axis], axis, out_[value].shape.size());
    return out_.add(Gather{axis}, {value, place_among(places, factors)}, label_);
  }

  NodeId without_gaps(NodeId old) {
    NodeId value = place_[old];
    for (int64_t axis = 0; gaps_.contains(old) && axis < std::ssize(sizes_of(old)); ++axis) {
      if (const Factors* factors = gaps_of(old, sizes_of(old)[axis])) value = compacted(value, axis, *factors);
    }
    return value;
  }

  /// Whether a node treats each position of the axes with gaps alone, and all its operands have them alike.
  bool passes_gaps_on(NodeId old, const Gaps& gaps) const {
    const Node& node = graph_[old];
    const auto is_merged = [&](const Sizes& sizes, const Axes& axes) {
      return std::ranges::any_of(axes, [&](int64_t axis) { return sizes[axis].is(gaps.size); });
    };
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Sizes& sizes = sizes_of(node.operands[i]);
      const Factors* own = gaps_of(node.operands[i], gaps.size);
      // Indices have their tails hidden on every axis.
      const bool hides_all = (node.is<Gather>() || node.is<Scatter>()) && i == 1;
      const Axes all = row_major_order(sizes.size());
      if (is_merged(sizes, own == nullptr || *own != gaps.factors || hides_all ? all : acted_on(node, i, sizes.size())))
        return false;
    }
    // An axis that only the guards make equal to it may have lent its formula to the result.
    const auto is_twin = [&](const Size& size) {
      return size.example() == gaps.size.example() && size.varies() && !size.is(gaps.size);
    };
    const auto has_twin = [&](NodeId id) { return std::ranges::any_of(sizes_of(id), is_twin); };
    if (has_twin(old) || std::ranges::any_of(node.operands, has_twin)) return false;
    return node.is<MatMul>() || !is_merged(sizes_of(old), acted_on(node, 0, node.shape.size()));
  }

  /// The operands' replacements, whose gaps are closed unless the node can have them too.
  std::vector<NodeId> operands_of(NodeId old) {
    std::vector<Gaps> all;
    for (const NodeId operand : graph_[old].operands) {
      for (auto [entry, end] = gaps_.equal_range(operand); entry != end; ++entry) all.push_back(entry->second);
    }
    const bool keeps_gaps = std::ranges::all_of(all, [&](const Gaps& gaps) { return passes_gaps_on(old, gaps); });
    std::vector<NodeId> operands;
    for (const NodeId operand : graph_[old].operands)
      operands.push_back(keeps_gaps ? place_[operand] : without_gaps(operand));
    for (const Gaps& gaps : all) {
      if (keeps_gaps && gaps_of(old, gaps.size) == nullptr) gaps_.emplace(old, gaps);
    }
    return operands;
  }

  NodeId padded(NodeId old) {
    Node node = graph_[old];
    label_ = node.label;
    if (const auto known = traced_.values.find(old); known != traced_.values.end()) return listed(old, known->second);
    if (node.role() == Role::source) return out_.append(std::move(node));
    const auto varies = [&](NodeId id) { return any_varies(sizes_of(id)); };
    const bool is_fixed = !varies(old) && std::ranges::none_of(node.operands, varies) &&
                          !(node.is<Slice>() && traced_.starts.at(old).varies());
    if (node.is<Reshape>() && !is_fixed && node.size() > 0) return reshaped(old);
    node.operands = operands_of(old);
    if (is_fixed) return out_.append(std::move(node));
    if (node.size() == 0) return out_.add(Broadcast{shape_of(old)}, {out_.add_literal({}, node.dtype)});
    const NodeId made = std::visit([&](auto& op) { return rule(op, node, old); }, node.op);
    if (made != no_node) return made;
    const NodeId id = out_.add(node.op, node.operands, label_);
    if (!node.strides.empty()) out_[id].strides = strides_for(node, out_[id].shape);
    return id;
  }

  NodeId listed(NodeId old, const Sizes& values) {
    const DType dtype = graph_[old].dtype;
    const auto element = [&](const Size& size) {
      return size.varies() ? out_.add_cast(length(size), dtype, label_)
                           : out_.add_literal(to_value(size.example(), dtype), dtype);
    };
    if (values.size() == 1) return out_.add(Broadcast{shape_of(old)}, {element(values[0])});
    const NodeId places = out_.add(Iota{std::ssize(values)}, {});
    NodeId list = out_.add(Broadcast{{std::ssize(values)}}, {out_.add_literal({}, dtype)});
    for (int64_t i = 0; i < std::ssize(values); ++i)
      list = apply(Fn::where, {apply(Fn::equal, {places, number(i)}), element(values[i]), list});
    return out_.add_reshape(list, shape_of(old));
  }

  NodeId reshaped(NodeId old) {
    const NodeId source = graph_[old].operands[0];
    const Sizes& sizes = sizes_of(old);
    for (const bool keeps_gaps : {true, false}) {
      Factors all;
      for (const Size& size : sizes_of(source)) {
        const Factors* gaps = keeps_gaps ? gaps_of(source, size) : nullptr;
        std::ranges::copy(gaps != nullptr ? *gaps : factors_of(size), std::back_inserter(all));
      }
      const std::optional<std::vector<Factors>> axes = regroup(all, sizes, capacity_);
      if (!axes) continue;
      NodeId value = out_.add_reshape(keeps_gaps ? place_[source] : without_gaps(source), shape_of(old));
      for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
        if (!has_gaps((*axes)[axis])) continue;
        if (std::ranges::count_if(sizes, [&](const Size& size) { return size.is(sizes[axis]); }) > 1) {
          value = compacted(value, axis, (*axes)[axis]);
        } else {
          gaps_.emplace(old, Gaps{sizes[axis], (*axes)[axis]});
        }
      }
      return value;
    }
    return recut(old);
  }

  /// Any reshape, as a gather over the axes that it changes.
  NodeId recut(NodeId old) {
    const NodeId source = graph_[old].operands[0];
    std::span from = sizes_of(source);
    std::span to = sizes_of(old);
    int64_t outer = 1;
    for (; from.size() > 1 && to.size() > 1 && from.front().is(to.front()); from = from.subspan(1), to = to.subspan(1))
      outer *= from.front().at(capacity_);
    while (from.size() > 1 && to.size() > 1 && from.back().is(to.back()))
      from = from.first(from.size() - 1), to = to.first(to.size() - 1);
    NodeId position = number(0);
    for (int64_t axis = 0; axis < std::ssize(to); ++axis)
      position = apply(Fn::fma, {position, length(to[axis]), positions(to[axis].at(capacity_), axis, to.size())});
    Factors factors;
    for (const Size& size : from) factors.push_back({size});
    const int64_t count = out_[position].size();
    const NodeId value = without_gaps(source);
    const NodeId lines = out_.add_reshape(value, {outer, count, out_[value].size() / outer / count});
    const NodeId indices = out_.add_reshape(place_among(position, factors), {1, count, 1});
    return out_.add_reshape(out_.add(Gather{1}, {lines, indices}, label_), shape_of(old));
  }

  // A rule gives the replacement, or adjusts the node and gives no_node.

  template <class Other>
  NodeId rule(Other& /*op*/, Node& /*node*/, NodeId /*old*/) {
    return no_node;
  }

  NodeId rule(Iota& /*op*/, Node& /*node*/, NodeId old) { return out_.add(Iota{shape_of(old)[0]}, {}); }
  NodeId rule(Broadcast& /*op*/, Node& node, NodeId old) { return out_.add(Broadcast{shape_of(old)}, node.operands); }

  NodeId rule(Reduce& op, Node& node, NodeId old) {
    hide(node, old, 0, op.axes, neutral_value(op.kind, out_.operand(node, 0).dtype));
    return no_node;
  }

  NodeId rule(Softmax& op, Node& node, NodeId old) {
    hide(node, old, 0, {op.axis}, lowest_value(out_.operand(node, 0).dtype));
    return no_node;
  }

  /// The sort is stable, so a tail that ties with the last value stays behind it.
  NodeId rule(ArgSort& op, Node& node, NodeId old) {
    const DType dtype = out_.operand(node, 0).dtype;
    const Value largest =
        is_floating(dtype) ? Value{.real = std::numeric_limits<double>::quiet_NaN()} : highest_value(dtype);
    hide(node, old, 0, {op.axis}, op.descending ? lowest_value(dtype) : largest);
    return no_node;
  }

  NodeId rule(MatMul& /*op*/, Node& node, NodeId old) {
    for (const size_t i : {0, 1}) hide(node, old, i, acted_on(node, i, out_.operand(node, i).shape.size()));
    return no_node;
  }

  NodeId rule(Conv& /*op*/, Node& node, NodeId old) {
    hide(node, old, 0, acted_on(node, 0, node.shape.size()));
    return no_node;
  }

  NodeId rule(Pool& op, Node& node, NodeId old) {
    const Axes axes = acted_on(node, 0, node.shape.size());
    if (op.ceil_mode || op.window.after != Shape(op.size.size(), 0))
      hide(node, old, 0, {axes.begin() + 1, axes.end()}, op.kind == Pooling::max ? lowest_value(node.dtype) : Value{});
    return no_node;
  }

  NodeId rule(Attention& op, Node& node, NodeId old) {
    const Size& keys = sizes_of(graph_[old].operands[1]).end()[-2];
    op.has_count = keys.varies();
    if (op.has_count) node.operands.push_back(length(keys));
    return no_node;
  }

  NodeId rule(Slice& op, Node& node, NodeId old) {
    const Size& start = traced_.starts.at(old);
    op.count = shape_of(old)[op.axis];
    if (!start.varies()) return no_node;
    const NodeId source = node.operands[0];
    if (op.count == 1)
      return out_.add(Gather{op.axis}, {source, out_.add_reshape(length(start), Shape(node.shape.size(), 1))}, label_);
    const NodeId steps = positions(op.count, op.axis, node.shape.size());
    return picked(source, op.axis, apply(Fn::fma, {steps, number(op.step), length(start)}));
  }

  /// As i64 from 0 up. One that is out of range for the length becomes `outside`, so that it still is an error.
  NodeId checked(NodeId indices, const Size& size, int64_t outside) {
    NodeId index = out_.add_cast(indices, DType::i64, label_);
    if (is_signed_integer(out_[indices].dtype))
      index = apply(Fn::where, {apply(Fn::less, {index, number(0)}), apply(Fn::add, {index, length(size)}), index});
    const NodeId is_inside =
        apply(Fn::logical_and, {apply(Fn::less, {number(-1), index}), apply(Fn::less, {index, length(size)})});
    return apply(Fn::where, {is_inside, index, number(outside)});
  }

  NodeId rule(Gather& op, Node& node, NodeId old) {
    if (const Size& size = sizes_of(graph_[old].operands[0])[op.axis]; size.varies())
      node.operands[1] = checked(node.operands[1], size, size.at(capacity_));
    hide(node, old, 1, row_major_order(node.shape.size()));
    return no_node;
  }

  /// Each update of the tail goes to a spare place of its own after the data: a GPU works through repeats in turn.
  NodeId rule(Scatter& op, Node& node, NodeId old) {
    const Size& size = sizes_of(old)[op.axis];
    const Size& count = sizes_of(graph_[old].operands[1])[op.axis];
    const int64_t end = size.at(capacity_);
    const size_t rank = node.shape.size();
    Pad spare{Shape(rank), Shape(rank)};
    spare.after[op.axis] = count.varies() ? count.at(capacity_) : 0;
    NodeId& indices = node.operands[1];
    if (size.varies() || count.varies()) indices = checked(indices, size, end + spare.after[op.axis]);
    hide(node, old, 1, row_major_order(rank));
    if (!count.varies()) return no_node;
    indices =
        hidden(indices, op.axis, count, apply(Fn::add, {positions(count.at(capacity_), op.axis, rank), number(end)}));
    node.operands[0] = out_.add(spare, {node.operands[0], out_.add_literal({}, node.dtype)}, label_);
    return out_.add(Slice{op.axis, 0, end}, {out_.add(op, node.operands, label_)});
  }

  NodeId rule(Concat& op, Node& node, NodeId old) {
    const std::vector<NodeId>& parts = graph_[old].operands;
    if (const auto cache = appended_.find(parts[0]); cache != appended_.end() && cache->second == old) {
      const NodeId start = length(sizes_of(parts[0])[op.axis]);
      return out_.add(Append{op.axis}, {out_.root_of(node.operands[0]), node.operands[1], start}, label_);
    }
    // Each position moves past the tails before it.
    const NodeId joined = out_.add(op, node.operands, label_);
    const NodeId places = positions(out_[joined].shape[op.axis], op.axis, node.shape.size());
    NodeId index = places;
    NodeId end = number(0);
    for (const NodeId part : std::span(parts).first(parts.size() - 1)) {
      const Size& size = sizes_of(part)[op.axis];
      end = apply(Fn::add, {end, length(size)});
      if (!size.varies()) continue;
      const NodeId tail = apply(Fn::subtract, {number(size.at(capacity_)), length(size)});
      index = apply(Fn::add, {index, apply(Fn::where, {apply(Fn::less, {places, end}), number(0), tail})});
    }
    return index == places ? joined : picked(joined, op.axis, index);
  }

  NodeId rule(Pad& op, Node& node, NodeId old) {
    NodeId& value = node.operands[0];
    for (int64_t axis = 0; axis < std::ssize(node.shape); ++axis) {
      const Size& size = sizes_of(graph_[old].operands[0])[axis];
      if (op.mode == PadMode::constant && op.after[axis] > 0) value = hidden(value, axis, size, node.operands[1]);
      if (op.mode == PadMode::constant || !size.varies() || op.before[axis] + op.after[axis] == 0) continue;
      const NodeId place =
          apply(Fn::subtract, {positions(shape_of(old)[axis], axis, node.shape.size()), number(op.before[axis])});
      const NodeId last = apply(Fn::subtract, {length(size), number(1)});
      const auto mirrored = [&](NodeId at) { return apply(Fn::subtract, {last, apply(Fn::abs, {at})}); };
      value = picked(value, axis,
                     op.mode == PadMode::edge   ? apply(Fn::minimum, {place, last})
                     : op.mode == PadMode::wrap ? apply(Fn::remainder, {place, length(size)})
                                                : mirrored(mirrored(place)));
      op.before[axis] = op.after[axis] = 0;
    }
    return no_node;
  }

  const SizedGraph& traced_;
  const Graph& graph_;
  std::span<const int64_t> capacity_;
  std::map<NodeId, NodeId> appended_;  ///< From each cache to the concat that extends it.
  Graph out_;
  std::vector<NodeId> place_;
  std::multimap<NodeId, Gaps> gaps_;
  std::map<Polynomial, NodeId> length_inputs_;
  Sizes lengths_;
  std::string label_;
};

}  // namespace

std::vector<CacheLink> find_caches(const SizedGraph& traced) {
  const Graph& graph = traced.graph;
  std::vector<CacheLink> caches;
  for (size_t result = 0; result < graph.outputs.size(); ++result) {
    const Node& node = graph[graph.outputs[result]];
    if (!node.is<Concat>() || node.operands.size() != 2 || !graph.operand(node, 0).is<Input>()) continue;
    const size_t argument = std::ranges::find(graph.inputs, node.operands[0]) - graph.inputs.begin();
    const int64_t axis = node.as<Concat>().axis;
    const Node& cache = graph.operand(node, 0);
    if (traced.shapes[node.operands[0]][axis].varies() && graph.operand(node, 1).size() > 0 &&
        is_row_major(cache.shape, cache.strides) && !contains(caches, argument, &CacheLink::argument)) {
      caches.push_back({argument, result, axis});
    }
  }
  return caches;
}

PaddedGraph pad_to_capacity(const SizedGraph& traced, std::span<const CacheLink> caches,
                            std::span<const int64_t> capacity) {
  return Padder(traced, caches, capacity).run();
}

std::optional<HiddenTail> as_hidden_tail(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (!node.is(Fn::where) || graph.operand(node, 1).spec() != node.spec()) return std::nullopt;
  const Node& is_real = graph.operand(node, 0);
  const std::optional<double> fill = graph.literal_value(node.operands[2]);
  if (!fill || !is_real.is(Fn::less)) return std::nullopt;
  const Node& places = graph.operand(is_real, 0);
  const Node& count = graph.operand(is_real, 1);
  const Node& counter = places.is<Reshape>() ? graph.operand(places, 0) : places;
  if (!counter.is<Iota>() || !count.is<Input>() || !count.as<Input>().settled || !count.shape.empty())
    return std::nullopt;
  const int64_t axis = std::ranges::find(places.shape, counter.size()) - places.shape.end();
  if (axis == 0 || node.shape.end()[axis] != counter.size()) return std::nullopt;
  return HiddenTail{node.operands[1], is_real.operands[1], axis, *fill};
}

}  // namespace rabbet::detail
