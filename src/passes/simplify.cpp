#include <algorithm>
#include <array>
#include <bit>

#include "core/key.h"
#include "graph/evaluator.h"
#include "graph/host_constant.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// Every reader of a view walks down to its root, so a longer chain is cut by a copy.
constexpr int longest_view_chain = 32;

NodeId filled(Graph& out, const Node& node, int value) {
  return out.add(Broadcast{node.shape}, {out.add_literal(to_value(value, node.dtype), node.dtype)});
}

/// The result of an operation on an empty operand, or no_node if it still has work to do.
NodeId without_empty_operands(Graph& out, Node& node) {
  const auto is_empty = [&](NodeId id) { return out[id].size() == 0; };
  if (node.role() == Role::source || has_several_results(node.op)) return no_node;
  if (node.size() == 0) return filled(out, node, 0);
  if (node.is<Pick>() || std::ranges::none_of(node.operands, is_empty)) return no_node;
  if (node.is<Concat>()) {
    std::erase_if(node.operands, is_empty);
    return no_node;
  }
  if (node.is<Scatter>()) return node.operands[0];
  if (node.is<Pad>()) return out.add(Broadcast{node.shape}, {out.add_cast(node.operands[1], node.dtype)});
  const bool starts_at_one =
      node.is<Reduce>() && (node.as<Reduce>().kind == Reduction::prod || node.as<Reduce>().kind == Reduction::all);
  return filled(out, node, starts_at_one ? 1 : 0);
}

/// Turns a reshape of a permutation of a reshape into a permutation of one reshape, where the outer reshape moves no
/// data. The one that remains needs a copy only if one of the two did.
void merge_reshapes_around_permute(Graph& out, Node& node) {
  const Node& middle = out.operand(node, 0);
  if (!node.is<Reshape>() || !middle.is<Permute>() || !out.operand(middle, 0).is<Reshape>()) return;
  const Node& inner = out.operand(middle, 0);
  const auto strides =
      reshape_strides(middle.shape, permuted(row_major_strides(inner.shape), middle.as<Permute>().order), node.shape);
  if (!strides) return;
  const Axes order = memory_order(node.shape, *strides);
  node.op = Permute{inverse_order(order)};
  node.operands = {out.add_reshape(inner.operands[0], permuted(node.shape, order))};
}

/// Merges a view with a view of its kind before it.
void merge_views(Graph& out, Node& node) {
  if (node.is<Reshape>() && out.operand(node, 0).is<Reshape>()) node.operands = out.operand(node, 0).operands;
  merge_reshapes_around_permute(out, node);
  if (const Node& source = out.operand(node, 0); node.is<Permute>() && source.is<Permute>()) {
    node.op = Permute{permuted(source.as<Permute>().order, node.as<Permute>().order)};
    node.operands = source.operands;
  }
}

std::optional<Value> host_element(const Node& node, int64_t offset) {
  const auto* constant = std::get_if<Constant>(&node.op);
  if (constant == nullptr || !constant->buffer->device().is_cpu()) return std::nullopt;
  return HostConstant(node).at(offset);
}

/// Where a view or a gather finds its one element, if that is known.
std::optional<int64_t> offset_picked(const Graph& out, const Node& node, const Strides& strides) {
  const Node& source = out.operand(node, 0);
  if (!node.is<Gather>()) return view_layout(node.op, source.shape, strides).value_or(ViewLayout{}).offset;
  const int64_t axis = node.as<Gather>().axis;
  const Node& given = out[out.root_of(node.operands[1])];
  if (given.size() != 1) return std::nullopt;
  const auto index = given.is<Literal>() ? given.as<Literal>().word.value(given.dtype) : host_element(given, 0);
  if (!index || index->whole < 0 || index->whole >= source.shape[axis]) return std::nullopt;
  return index->whole * strides[axis];
}

/// onnxruntime's optimiser turns the shape of a transposed value into a gather from the shape before it.
std::optional<Value> gathered_element(const Graph& out, const Node& list, int64_t position) {
  const Node& table = out.operand(list, 0);
  const Node& indices = out.operand(list, 1);
  if (!table.is<Constant>() || !indices.is<Constant>()) return std::nullopt;
  const std::optional<Value> index = host_element(indices, position * indices.strides[0]);
  if (!index || index->whole < 0 || index->whole >= table.size()) return std::nullopt;
  return host_element(table, index->whole * table.strides[0]);
}

/// One element of a constant in host memory, such as one size of a shape, is as good as a literal.
NodeId as_element(Graph& out, const Node& node) {
  const Node& source = out.operand(node, 0);
  const bool is_gathered = source.is<Gather>() && source.shape.size() == 1;
  if (node.size() != 1 || (!source.is<Constant>() && !is_gathered)) return no_node;
  const std::optional<int64_t> offset = offset_picked(out, node, is_gathered ? Strides{1} : source.strides);
  if (!offset) return no_node;
  const std::optional<Value> value =
      is_gathered ? gathered_element(out, source, *offset) : host_element(source, *offset);
  return value ? out.add_reshape(out.add_literal(*value, node.dtype), node.shape) : no_node;
}

/// Arithmetic on literals, such as the scale of attention, gives a literal that later passes can read.
NodeId as_literal(Graph& out, const Node& node) {
  const auto& op = node.as<Elementwise>();
  const DType type = compute_type(op.operand_type);
  std::array<Value, 3> values{};
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Node& root = out[out.root_of(node.operands[i])];
    if (!root.is<Literal>()) return no_node;
    values.at(i) = convert_value(root.as<Literal>().word.value(root.dtype), root.dtype, type);
  }
  const NodeId literal = out.add_literal(apply_fn(op.fn, type, values[0], values[1], values[2]), node.dtype);
  return node.shape.empty() ? literal : out.add(Broadcast{node.shape}, {literal});
}

/// A rotary embedding joins one half of a value to the other, negated. Negating after the join saves a step.
NodeId with_signs_last(Graph& out, const Node& concat) {
  const auto is_negated = [&](NodeId id) { return out[id].is(Fn::negative) && out.operand(out[id], 0).is<Slice>(); };
  if (!is_floating(concat.dtype) || std::ranges::none_of(concat.operands, is_negated)) return no_node;
  const int64_t axis = concat.as<Concat>().axis;
  std::vector<NodeId> parts;
  std::vector<NodeId> signs;
  for (const NodeId id : concat.operands) {
    if (out[id].dtype != concat.dtype) return no_node;
    Shape shape(concat.shape.size(), 1);
    shape[axis] = out[id].shape[axis];
    parts.push_back(is_negated(id) ? out[id].operands[0] : id);
    signs.push_back(out.add(Broadcast{shape}, {out.add_literal({.real = is_negated(id) ? -1.0 : 1.0}, concat.dtype)}));
  }
  return out.add(Fn::multiply, {out.add(concat.op, parts, concat.label), out.add(concat.op, signs)}, concat.label);
}

bool does_nothing(const Graph& out, const Node& node) {
  if (node.operands.empty() || out.operand(node, 0).spec() != node.spec()) return false;
  if (node.is<Permute>()) return std::ranges::is_sorted(node.as<Permute>().order);
  if (node.is<Slice>()) return node.as<Slice>().step > 0;
  return node.is<Reshape>() || node.is<Broadcast>() || node.is<Concat>() || node.is<Pad>() || node.is(Fn::cast) ||
         (node.is(Fn::copy) && node.strides.empty());
}

/// Whether a 16-bit value is cast to f32 and straight back.
bool is_round_trip(const Graph& out, const Node& node) {
  if (!node.is(Fn::cast) || !is_16bit_float(node.dtype)) return false;
  const Node& wide = out.operand(node, 0);
  return wide.is(Fn::cast) && wide.dtype == DType::f32 && out.operand(wide, 0).spec() == node.spec();
}

/// Zeros around an image become its convolution's own padding, where overlapping windows reach past them.
void absorb_padding(const Graph& out, Node& node) {
  const Node& image = out.operand(node, 0);
  const auto* pad = std::get_if<Pad>(&image.op);
  if (pad == nullptr || pad->mode != PadMode::constant || out.literal_value(image.operands[1]) != 0.0 ||
      node.as<Conv>().transposed || pad->before[0] + pad->after[0] + pad->before[1] + pad->after[1] > 0) {
    return;
  }
  Window window = node.as<Conv>().window;
  for (size_t i = 0; i < window.stride.size(); ++i) {
    if (pad->before[i + 2] + pad->after[i + 2] == 0) continue;
    const int64_t reach = (out.operand(node, 1).shape[i + 2] - 1) * window.dilation[i];
    window.before[i] += pad->before[i + 2];
    window.after[i] += pad->after[i + 2];
    if (reach < std::max({window.stride[i], window.before[i], window.after[i]})) return;
  }
  std::get<Conv>(node.op).window = std::move(window);
  node.operands[0] = image.operands[0];
}

/// An equal value that costs less, or no_node.
NodeId cheaper(Graph& out, Node& node) {
  if (const NodeId result = without_empty_operands(out, node); result != no_node) return result;
  if (node.role() == Role::view || node.is<Gather>()) {
    if (const NodeId result = as_element(out, node); result != no_node) return result;
  }
  if (node.role() == Role::view) merge_views(out, node);
  if (does_nothing(out, node)) return node.operands[0];
  if (is_round_trip(out, node)) return out.operand(node, 0).operands[0];
  if (node.is<Conv>()) absorb_padding(out, node);
  if (node.is<Concat>()) return with_signs_last(out, node);
  if (node.is<Elementwise>() && node.strides.empty()) {
    if (const NodeId result = as_literal(out, node); result != no_node) return result;
  }
  if (const auto condition = node.is(Fn::where) ? out.literal_value(node.operands[0]) : std::nullopt) {
    const NodeId chosen = node.operands[*condition != 0 ? 1 : 2];
    if (node.strides.empty() && out[chosen].spec() == node.spec()) return chosen;
  }
  if (node.is<Reduce>() && out.operand(node, 0).shape == node.shape) {
    const Reduction kind = node.as<Reduce>().kind;
    if (kind == Reduction::argmin || kind == Reduction::argmax) return filled(out, node, 0);
    return out.add_cast(node.operands[0], node.dtype, node.label);
  }
  // An outer product. As a product of elements it fuses, and keeps f32 where positions meet rotary frequencies.
  if (node.is<MatMul>() && out.operand(node, 0).shape.back() == 1) node.op = Elementwise{Fn::multiply, node.dtype};
  if (node.is(Fn::pow) && out.literal_value(node.operands[1]) == 2.0) {
    node.op = Elementwise{Fn::square, node.as<Elementwise>().operand_type};
    node.operands = {out[node.operands[0]].shape == node.shape ? node.operands[0]
                                                               : out.add(Broadcast{node.shape}, {node.operands[0]})};
  }
  return no_node;
}

bool ends_long_view_chain(const Graph& out, NodeId id) {
  int views = 0;
  for (; out[id].role() == Role::view; id = out[id].operands[0]) ++views;
  return views >= longest_view_chain;
}

/// Appends no node twice. The table is flat and holds no keys: a large graph's keys would not stay in the cache.
class DistinctNodes {
 public:
  explicit DistinctNodes(size_t most) : table_(std::bit_ceil(2 * most)) {}

  NodeId append(Graph& out, Node&& node) {
    const auto hash = static_cast<std::uint32_t>(std::hash<std::string_view>()(key_of(node, wanted_)));
    for (size_t place = hash;; ++place) {
      Entry& entry = table_[place & (table_.size() - 1)];
      if (entry.id == no_node) return (entry = {hash, out.append(std::move(node))}).id;
      if (entry.hash == hash && key_of(out[entry.id], found_) == wanted_.view()) return entry.id;
    }
  }

 private:
  struct Entry {
    std::uint32_t hash = 0;
    NodeId id = no_node;
  };

  static std::string_view key_of(const Node& node, Key& key) {
    key.clear();
    add_to_key(key, node);
    return key.add(node.operands).view();
  }

  std::vector<Entry> table_;
  Key wanted_;
  Key found_;
};

}  // namespace

Graph simplify(Graph graph) {
  DistinctNodes distinct(graph.nodes.size());
  return rewrite(std::move(graph), [&](Graph& out, Node& node, NodeId /*old*/) {
    if (const NodeId result = cheaper(out, node); result != no_node) return result;
    if (node.is<Input>() || node.is<Custom>()) return out.append(std::move(node));
    if (node.role() == Role::view && ends_long_view_chain(out, node.operands[0]))
      node.operands[0] = out.add(Fn::copy, {node.operands[0]}, node.label);
    return distinct.append(out, std::move(node));
  });
}

}  // namespace rabbet::detail
