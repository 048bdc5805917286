#include "passes/packed_weights.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "passes/magnitude.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// With shorter blocks, the scales would take about as much memory as the codes save.
constexpr int64_t shortest_block = 16;
/// A scale that serves a longer run, of no power of two, is repeated at least this often.
constexpr int64_t longest_tile = 128;
/// Bounds the recursion.
constexpr int deepest_expression = 48;

bool is_byte(DType dtype) { return dtype == DType::u8 || dtype == DType::i8; }

NodeId whole_number(Graph& graph, int64_t value) { return graph.add_literal({.whole = value}, DType::i32); }

NodeId broadcast(Graph& graph, NodeId value, const Shape& shape) {
  return graph[value].shape == shape ? value : graph.add(Broadcast{shape}, {value});
}

/// (codes - zeros) * scales. Along each axis, one scale and one zero serve a run of codes. The last may be short.
struct Blocked {
  NodeId codes = no_node;
  NodeId scales = no_node;
  NodeId zeros = no_node;
  Shape runs;
};

/// The shape of the scales after a reshape, if each new axis still consists of runs.
std::optional<Shape> reshaped_counts(const Shape& from, const Shape& runs, const Shape& to) {
  struct Factor {
    int64_t size;
    bool is_shared;
  };
  std::vector<Factor> factors;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    const int64_t run = std::min(runs[axis], from[axis]);
    if (from[axis] % run != 0) return std::nullopt;
    for (const Factor factor : {Factor{from[axis] / run, false}, Factor{run, true}}) {
      if (factor.size == 1) continue;
      if (factors.empty() || factors.back().is_shared != factor.is_shared) factors.push_back({1, factor.is_shared});
      factors.back().size *= factor.size;
    }
  }
  Shape counts(to.size(), 1);
  for (size_t axis = to.size(); axis-- > 0;) {
    for (int64_t left = to[axis]; left > 1;) {
      Factor& factor = factors.back();
      const int64_t taken = std::min(left, factor.size);
      if (left % taken != 0 || factor.size % taken != 0 || (factor.is_shared && counts[axis] > 1)) return std::nullopt;
      if (!factor.is_shared) counts[axis] *= taken;
      left /= taken;
      factor.size /= taken;
      if (factor.size == 1) factors.pop_back();
    }
  }
  return counts;
}

std::optional<Blocked> viewed(Graph& graph, Blocked blocked, const Op& view) {
  const Shape shape = graph[blocked.codes].shape;
  Op of_parameters = view;
  if (const auto* permute = std::get_if<Permute>(&view)) {
    blocked.runs = permuted(blocked.runs, permute->order);
  } else if (const auto* reshape = std::get_if<Reshape>(&view)) {
    const std::optional<Shape> counts = reshaped_counts(shape, blocked.runs, reshape->shape);
    if (!counts) return std::nullopt;
    blocked.runs = reshape->shape;
    for (size_t axis = 0; axis < counts->size(); ++axis) blocked.runs[axis] /= (*counts)[axis];
    of_parameters = Reshape{*counts};
  } else if (const auto* slice = std::get_if<Slice>(&view)) {
    const int64_t run = blocked.runs[slice->axis];
    if (run >= shape[slice->axis]) {
      of_parameters = Slice{slice->axis, 0, 1};
    } else if (run > 1) {
      if (slice->step != 1 || slice->start % run != 0) return std::nullopt;
      of_parameters = Slice{slice->axis, slice->start / run, ceil_div(slice->count, run)};
    }
  } else {
    return std::nullopt;
  }
  blocked.codes = graph.add(view, {blocked.codes});
  for (NodeId* parameter : {&blocked.scales, &blocked.zeros}) *parameter = graph.add(of_parameters, {*parameter});
  return blocked;
}

std::optional<Blocked> as_blocked(Graph& graph, NodeId value, int depth) {
  const Node node = graph[before_float_casts(graph, value)];
  if (node.role() == Role::view && depth > 0) {
    const std::optional<Blocked> above = as_blocked(graph, node.operands[0], depth - 1);
    return above ? viewed(graph, *above, node.op) : std::nullopt;
  }
  if (!node.is(Fn::dequantize) || !is_byte(graph.operand(node, 0).dtype) ||
      graph.operand(node, 0).shape != node.shape || !is_floating(graph.operand(node, 1).dtype)) {
    return std::nullopt;
  }
  Shape counts(node.shape.size(), 1);
  for (const size_t i : {1, 2}) counts = broadcast_shapes(counts, graph.operand(node, i).shape).value_or(node.shape);
  Shape runs = node.shape;
  for (size_t axis = 0; axis < runs.size(); ++axis) runs[axis] /= counts[axis];
  return Blocked{node.operands[0], broadcast(graph, node.operands[1], counts),
                 broadcast(graph, node.operands[2], counts), runs};
}

/// Each row or column of a matrix `times` over, up to `count` of them.
NodeId repeated(Graph& graph, NodeId matrix, int64_t axis, int64_t times, int64_t count) {
  Shape shape = graph[matrix].shape;
  if (shape[axis] == count) return matrix;
  Shape spread = shape;
  spread.insert(spread.begin() + axis + 1, 1);
  matrix = graph.add_reshape(matrix, spread);
  spread[axis + 1] = times;
  shape[axis] *= times;
  return graph.add(Slice{axis, 0, count}, {graph.add_reshape(broadcast(graph, matrix, spread), shape)});
}

/// How many bits the codes had where they were stored.
int64_t bits_of(const Graph& graph, NodeId codes, int depth) {
  const Node& root = graph[graph.root_of(codes)];
  if (root.is(Fn::extract_bits)) {
    const double count = uniform_value(graph, root.operands[2]).value_or(8);
    return count <= 2 ? 2 : count <= 4 ? 4 : 8;
  }
  const bool pads_with_zeros = root.is<Pad>() && uniform_value(graph, root.operands[1]) == 0.0;
  if (depth == 0 || (!root.is<Concat>() && !pads_with_zeros)) return 8;
  int64_t bits = 2;
  for (const NodeId part : std::span(root.operands).first(pads_with_zeros ? 1 : root.operands.size()))
    bits = std::max(bits, graph[part].dtype == root.dtype ? bits_of(graph, part, depth - 1) : 8);
  return bits;
}

/// The bytes that unsigned codes [n, k] were taken from, if they hold just those, in order, in rows of `width`.
NodeId stored_bytes(const Graph& graph, NodeId codes, int64_t bits, int64_t width) {
  std::vector<NodeId> views;
  for (NodeId id = codes; graph[id].role() == Role::view; id = graph[id].operands[0]) views.push_back(id);
  const NodeId root = graph.root_of(codes);
  const Node& fields = graph[root];
  if (fields.dtype != DType::u8 || fields.size() != graph[codes].shape[0] * width) return no_node;
  Strides strides = row_major_strides(fields.shape);
  for (; !views.empty(); views.pop_back()) {
    const Node& view = graph[views.back()];
    const std::optional<ViewLayout> layout = view_layout(view.op, graph.operand(view, 0).shape, strides);
    if (!layout || layout->offset != 0) return no_node;
    strides = layout->strides;
  }
  if (!same_layout(graph[codes].shape, strides, {width, 1})) return no_node;
  if (bits == 8) return root;
  const bool is_unpacked = fields.is(Fn::extract_bits) && graph.operand(fields, 1).shape == Shape{8 / bits} &&
                           graph.operand(fields, 0).size() * (8 / bits) == fields.size();
  return is_unpacked ? fields.operands[0] : no_node;
}

/// The bytes of codes [n, k], each plus `offset`, in rows of `width` codes.
NodeId repacked(Graph& graph, NodeId codes, int64_t bits, int64_t offset, int64_t width) {
  const NodeId whole = padded_to(graph, codes, 1, width, {});
  const int64_t fields = 8 / bits;
  int64_t offsets = 0;
  for (int64_t i = 0; i < fields; ++i) offsets += offset << (i * bits);
  NodeId sum = whole_number(graph, offsets);
  for (int64_t i = 0; i < fields; ++i) {
    const NodeId field = graph.add(Slice{1, i, width / fields, fields}, {whole});
    sum = graph.add(Fn::add, {sum, graph.add(Fn::multiply, {field, whole_number(graph, int64_t{1} << (i * bits))})});
  }
  return graph.add_cast(sum, DType::u8);
}

/// Of a matrix [n, k].
std::optional<PackedWeights> in_blocks(Graph& graph, const Blocked& matrix) {
  const int64_t n = graph[matrix.codes].shape[0];
  const int64_t k = graph[matrix.codes].shape[1];
  const int64_t run = matrix.runs[1] >= k ? round_up(k, 2 * shortest_block) : matrix.runs[1];
  const int64_t block = std::has_single_bit(static_cast<std::uint64_t>(run)) ? run : std::gcd(run, longest_tile);
  if (block < shortest_block) return std::nullopt;
  const int64_t blocks = ceil_div(k, block);
  const int64_t bits = bits_of(graph, matrix.codes, 2);
  const int64_t middle = int64_t{1} << (bits - 1);
  const int64_t offset = graph[matrix.codes].dtype == DType::i8 ? middle : 0;
  const auto by_block = [&](NodeId parameter) {
    return repeated(graph, repeated(graph, parameter, 0, matrix.runs[0], n), 1, run / block, blocks);
  };

  NodeId bytes = stored_bytes(graph, matrix.codes, bits, blocks * block);
  if (bytes == no_node) bytes = repacked(graph, matrix.codes, bits, offset, blocks * block);
  PackedWeights packed{{bits, block}, graph.add_reshape(bytes, {n, blocks, block * bits / 8}), by_block(matrix.scales)};
  if (uniform_value(graph, matrix.zeros) == static_cast<double>(middle - offset)) return packed;
  packed.zeros = by_block(matrix.zeros);
  const DType given = graph[packed.zeros].dtype;
  if (offset != 0) packed.zeros = graph.add(Fn::add, {packed.zeros, whole_number(graph, offset)});
  const bool fits_a_byte =
      given == graph[matrix.codes].dtype && (offset == 0 || bits_of(graph, matrix.zeros, 2) <= bits);
  if (!is_floating(given)) packed.zeros = graph.add_cast(packed.zeros, fits_a_byte ? DType::u8 : DType::f32);
  return packed;
}

/// One after the other, in the type that holds them all.
NodeId stacked(Graph& graph, std::vector<NodeId> parts) {
  DType common = graph[parts[0]].dtype;
  for (const NodeId part : parts) common = promote(common, graph[part].dtype);
  for (NodeId& part : parts) part = graph.add_cast(part, common);
  return graph.add(Concat{0}, std::move(parts));
}

std::optional<PackedWeights> packed_within(Graph& graph, NodeId matrix, int depth);

std::optional<PackedWeights> joined(Graph& graph, const std::vector<NodeId>& matrices, int depth) {
  BlockFormat format;
  std::vector<NodeId> codes;
  std::vector<NodeId> scales;
  std::vector<NodeId> zeros;
  bool has_zeros = false;
  for (const NodeId matrix : matrices) {
    const std::optional<PackedWeights> part = packed_within(graph, matrix, depth);
    if (!part || (!codes.empty() && part->format.fields() != format.fields())) return std::nullopt;
    format = part->format;
    codes.push_back(part->codes);
    scales.push_back(part->scales);
    has_zeros = has_zeros || part->zeros != no_node;
    const NodeId middle = graph.add_literal({.whole = int64_t{1} << (format.bits - 1)}, DType::u8);
    zeros.push_back(broadcast(graph, part->zeros != no_node ? part->zeros : middle, Shape(graph[part->scales].shape)));
  }
  return PackedWeights{format, stacked(graph, codes), stacked(graph, scales),
                       has_zeros ? stacked(graph, zeros) : no_node};
}

std::optional<PackedWeights> packed_within(Graph& graph, NodeId matrix, int depth) {
  const Node node = graph[before_float_casts(graph, matrix)];
  if (depth == 0) return std::nullopt;
  if (node.is<Concat>() && node.as<Concat>().axis == 1) return joined(graph, node.operands, depth - 1);
  if (node.is(Fn::multiply) || node.is(Fn::divide)) {
    const Shape factor = graph.operand(node, 1).shape;
    const int64_t count = element_count(factor);
    if (graph.operand(node, 0).shape != node.shape || (count > 1 && factor.back() != count)) return std::nullopt;
    std::optional<PackedWeights> packed = packed_within(graph, node.operands[0], depth - 1);
    const Elementwise in_f32{node.as<Elementwise>().fn, DType::f32};
    if (packed) packed->scales = graph.add(in_f32, {packed->scales, graph.add_reshape(node.operands[1], {count, 1})});
    return packed;
  }
  std::optional<Blocked> blocked = as_blocked(graph, matrix, depth);
  if (blocked) blocked = viewed(graph, *blocked, last_two_swapped(2));
  return blocked ? in_blocks(graph, *blocked) : std::nullopt;
}

}  // namespace

std::optional<PackedWeights> packed_weights(Graph& graph, NodeId matrix) {
  return packed_within(graph, matrix, deepest_expression);
}

NodeId before_float_casts(const Graph& graph, NodeId value) {
  const auto is_wide = [](const Node& node) { return node.dtype == DType::f32 || is_16bit_float(node.dtype); };
  while (graph[value].is(Fn::cast) && is_wide(graph[value]) && is_wide(graph.operand(graph[value], 0)))
    value = graph[value].operands[0];
  return value;
}

}  // namespace rabbet::detail
