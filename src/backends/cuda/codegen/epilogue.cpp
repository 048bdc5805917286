#include "backends/cuda/codegen/epilogue.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "backends/cuda/codegen/leading_to.h"

namespace rabbet::detail::cuda {
namespace {

template <class T>
std::vector<T> moved_last(std::vector<T> values, size_t axis) {
  std::rotate(values.begin() + axis, values.begin() + axis + 1, values.end());
  return values;
}

/// What a cast to codes rounds, since one instruction rounds, saturates and packs. Else no_node.
NodeId unrounded_codes(const Graph& graph, const Node& last) {
  if (!last.is(Fn::cast) || !is_8bit_integer(last.dtype)) return no_node;
  const Node& whole = graph.operand(last, 0);
  if (whole.dtype != DType::f32) return no_node;
  return whole.is(Fn::round) ? whole.operands[0] : whole.is(Fn::quantize) ? last.operands[0] : no_node;
}

}  // namespace

std::optional<Epilogue> Epilogue::of(const Group& group, NodeId result, bool takes_residual) {
  const Graph& graph = group.graph;
  const std::set<NodeId> all = elementwise_leading_to(graph, result);
  std::vector<NodeId> gemms;
  std::vector<int> outside_uses = graph.use_counts();
  for (const NodeId id : all) {
    if (graph[id].role() == Role::contraction) gemms.push_back(id);
    if (!graph[id].is<Elementwise>()) continue;
    for (const NodeId operand : graph[id].operands) --outside_uses[operand];
  }
  for (const NodeId id : all) {
    if (graph[id].role() == Role::source) continue;
    const bool belongs = graph[id].is<Elementwise>() || graph[id].role() == Role::contraction;
    if (!belongs || graph[id].shape != graph[result].shape || (id != result && outside_uses[id] > 0))
      return std::nullopt;
  }
  if (gemms.empty()) return std::nullopt;
  const bool is_wide = widens(graph[gemms[0]].op);

  // A value can vanish into the sum if nothing else reads it, and it need not be rounded.
  std::vector<bool> is_free = group.rounded_nodes();
  const std::vector<int> uses = graph.use_counts();
  for (NodeId id = 0; id < graph.size(); ++id) is_free[id] = !is_free[id] && uses[id] == 1;

  for (const NodeId sum : std::views::reverse(all)) {
    if (is_wide && sum != gemms[0]) continue;  // its scale comes before any bias
    Epilogue epilogue(graph, result);
    epilogue.sum_ = sum;
    epilogue.gemms = gemms;
    if (!epilogue.gather_sum(sum, is_free)) continue;
    const std::set<NodeId> rest = elementwise_leading_to(graph, result, sum);
    if (std::ranges::any_of(gemms, [&](NodeId id) { return id != sum && rest.contains(id); })) continue;
    for (const NodeId id : rest) {
      const Node& node = graph[id];
      epilogue.nodes_.push_back(id);
      if (!node.is<Input>()) continue;
      const bool is_residual = takes_residual && epilogue.residual == no_node && node.shape == graph[result].shape &&
                               (is_wide ? size_of(node.dtype) <= 4 : node.dtype == graph[gemms[0]].dtype) &&
                               node.alignment == vector_bytes &&
                               epilogue.row_stride(id).value_or(1) * size_of(node.dtype) % vector_bytes == 0;
      (is_residual ? epilogue.residual : epilogue.loads_.emplace_back()) = id;
    }
    return epilogue;
  }
  return std::nullopt;
}

std::optional<Epilogue> Epilogue::before(const Group& group, NodeId gemm) {
  const Graph& graph = group.graph;
  Epilogue prologue(graph, graph[gemm].operands[0]);
  const Node& result = graph[prologue.result];
  if (!result.is<Elementwise>() || graph.use_counts()[prologue.result] > 1) return std::nullopt;
  prologue.gemms = {gemm};
  for (const NodeId id : elementwise_leading_to(graph, prologue.result)) {
    const Node& node = graph[id];
    prologue.nodes_.push_back(id);
    if (node.is<Elementwise>() && node.shape == result.shape) continue;
    if (!node.is<Input>()) return std::nullopt;
    const bool is_source = prologue.sum_ == no_node && node.spec() == result.spec();
    if (!is_source && 16 * node.size() > result.size()) return std::nullopt;
    (is_source ? prologue.sum_ : prologue.loads_.emplace_back()) = id;
  }
  return prologue.sum_ != no_node ? std::optional(prologue) : std::nullopt;
}

bool Epilogue::gather_sum(NodeId id, const std::vector<bool>& is_free) {
  const Node& node = (*graph_)[id];
  if (node.is<Input>()) {
    Strides along_columns((*graph_)[result].shape.size());
    along_columns.back() = 1;
    // Beside weights that change, a kernel has nothing to gain by starting early.
    const auto* weights = std::get_if<Input>(&graph_->operand((*graph_)[gemms[0]], 1).op);
    const bool is_steady = node.as<Input>().constant || (weights != nullptr && !weights->constant);
    const bool is_bias = id != sum_ && bias == no_node && is_steady && !node.is_immediate() &&
                         compute_type(node.dtype) == DType::f32 && node.alignment == vector_bytes &&
                         strides_of(id) == along_columns;
    if (is_bias) bias = id;
    return is_bias;
  }
  if (id != sum_ && !is_free[id]) return false;
  if (node.role() == Role::contraction) return node.op.index() == (*graph_)[gemms[0]].op.index();
  return node.is(Fn::add) && compute_type(node.dtype) == DType::f32 &&
         std::ranges::all_of(node.operands, [&](NodeId operand) { return gather_sum(operand, is_free); });
}

size_t Epilogue::column_axis() const { return (*graph_)[gemms[0]].is<Conv>() ? 1 : (*graph_)[result].shape.size() - 1; }

Strides Epilogue::strides_of(NodeId id) const {
  const Node& node = (*graph_)[id];
  return moved_last(broadcast_strides(node.shape, node.strides, (*graph_)[result].shape.size()), column_axis());
}

Shape Epilogue::row_shape() const {
  Shape shape = moved_last((*graph_)[result].shape, column_axis());
  shape.pop_back();
  return shape;
}

std::optional<int64_t> Epilogue::row_stride(NodeId id) const {
  if (rows_in_one > 1) return columns();
  const Strides strides = strides_of(id);
  if (strides.back() != 1 && columns() > 1) return std::nullopt;
  if (rows() == 1) return round_up(columns(), vector_bytes);
  const LoopNest nest = coalesce(row_shape(), row_major_order(strides.size() - 1), {strides});
  if (nest.sizes.size() > 1 || nest.strides[0][0] < columns()) return std::nullopt;
  return nest.strides[0][0];
}

std::string Epilogue::write(Writer& writer, int64_t vector_width) const {
  const Graph& graph = *graph_;
  const std::string name = cat("epilogue", result);
  if (bias != no_node && !graph[bias].as<Input>().constant) writer.wait_first();
  writer.line("const auto ", name, " = [&](const Array<", sum_type(), ", ", vector_width,
              ">& acc, Index row, Index column, const Array<", residual_type(), ", ", vector_width,
              ">& residual = {}) {");
  if (rows_in_one > 1) {
    // The mask shows the compiler which columns fall on the same side.
    const std::string width = writer.integer(columns() / 2);
    writer.line("const bool is_second = (column & -", std::gcd(columns() / 2, 128), ") >= ", width, ';');
    writer.line("row = 2 * row + is_second, column -= is_second ? Index(", width, ") : 0;");
  }
  for (const NodeId id : loads_) {
    const Strides strides = strides_of(id);
    const LoopNest nest = coalesce(row_shape(), row_major_order(strides.size() - 1), {strides});
    OperandLayout layout{&graph[id], nest.strides[0]};
    layout.strides.push_back(strides.back());
    const size_t last = nest.sizes.size();
    const std::string tensor = writer.operand(id, layout.strides);
    std::string first =
        cat(tensor, ".data + column * ",
            layout.is_vector(last, vector_width) && vector_width > 1 ? "1" : cat(tensor, ".stride(", last, ')'));
    if (std::ranges::any_of(nest.strides[0], [](int64_t stride) { return stride != 0; }))
      first += cat(" + ", tensor, ".offset(", writer.space(nest.sizes), ".coords(row))");
    writer.line("const auto x", id, " = load_elements<", layout.access(last, vector_width), ", ", vector_width, ">(",
                first, ", ", tensor, ".stride(", last, "), ", vector_width, ");");
  }

  const Node& last = graph[result];
  const bool has_relu = last.is(Fn::relu) && is_floating(last.dtype);
  const NodeId steps = unrounded_codes(graph, last);
  std::map<NodeId, std::string> values = read_residual(writer);
  values[sum_] = "acc[i]";
  for (const NodeId id : loads_) values[id] = cat("to_compute(x", id, "[i])");
  if (steps != no_node) values[result] = writer.value_as(steps, DType::f32);
  if (has_relu) values[result] = writer.value_as(last.operands[0], last.dtype);

  writer.line("Array<", steps != no_node ? DType::f32 : compute_type(last.dtype), ", ", vector_width, "> y;");
  writer.line("UNROLL for (int i = 0; i < ", vector_width, "; ++i) {");
  for (const NodeId id : nodes_) {
    const std::string value = values.contains(id) ? values[id] : writer.formula(id);
    if (id == residual)
      writer.line("const auto ", Writer::value(id), " = ", value, ';');
    else
      id == result ? writer.line("y[i] = ", value, ';') : writer.define(id, value);
  }
  writer.line('}');
  writer.line("return ",
              steps != no_node ? instance("to_codes", last.dtype) : instance("to_storage", last.dtype, has_relu),
              "(y);");
  writer.line("};");
  return name;
}

std::map<NodeId, std::string> Epilogue::read_residual(Writer& writer) const {
  const Graph& graph = *graph_;
  if (residual == no_node) return {};
  std::vector<NodeId> readers;
  std::ranges::copy_if(nodes_, std::back_inserter(readers),
                       [&](NodeId id) { return id != sum_ && contains(graph[id].operands, residual); });
  const auto reads_floats = [&](NodeId id) {
    return compute_type(graph[id].as<Elementwise>().operand_type) == DType::f32;
  };
  if (!is_8bit_integer(residual_type()) || !std::ranges::all_of(readers, reads_floats))
    return {{residual, "to_compute(residual[i])"}};
  const Node& reader = graph[readers[0]];
  if (readers.size() > 1 || residual_type() != DType::u8 || !reader.is(Fn::fma) ||
      !graph.operand(reader, 1).is<Literal>() || reader.operands[2] == residual) {
    writer.line("const auto codes = from_codes(residual);");
    return {{residual, "codes[i]"}};
  }
  writer.line("const auto scaled = from_codes(residual, ", writer.value_as(reader.operands[1], DType::f32), ");");
  return {{residual, "scaled[i]"},
          {readers[0], cat(Writer::value(residual), " + ", writer.value_as(reader.operands[2], DType::f32))}};
}

}  // namespace rabbet::detail::cuda
