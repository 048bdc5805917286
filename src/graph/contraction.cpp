#include "graph/contraction.h"

#include <algorithm>

namespace rabbet::detail {
namespace {

bool is_vector_along(const Node& operand, const Node& result, size_t axis) {
  const Strides strides = broadcast_strides(operand.shape, operand.strides, result.shape.size());
  Strides expected(result.shape.size(), 0);
  expected[axis] = 1;
  return same_layout(result.shape, strides, expected);
}

std::optional<MatrixLayout> matrix_layout(const Node& node, const Shape& result_shape) {
  const size_t rank = result_shape.size();
  const Strides strides = broadcast_strides(node.shape, node.strides, rank);
  const LoopNest batch = coalesce(result_shape, row_major_order(rank - 2), {strides});
  const int64_t batch_stride = batch.strides[0][0];
  if (batch.sizes.size() > 1 || batch_stride < 0) return std::nullopt;

  const int64_t rows = node.shape[node.shape.size() - 2];
  const int64_t columns = node.shape.back();
  const int64_t row_stride = rows == 1 ? columns : strides[rank - 2];
  const int64_t column_stride = columns == 1 ? rows : strides[rank - 1];
  if ((columns == 1 || column_stride == 1) && row_stride >= columns) return MatrixLayout{row_stride, 1, batch_stride};
  if ((rows == 1 || row_stride == 1) && column_stride >= rows) return MatrixLayout{1, column_stride, batch_stride};
  return std::nullopt;
}

std::optional<Gemm> conv_as_gemm(const Conv& conv, const Node& x, const Node& w, const Node& y) {
  const auto all_are = [](std::span<const int64_t> values, int64_t value) {
    return std::ranges::count(values, value) == std::ssize(values);
  };
  const bool pointwise = !conv.transposed && conv.groups == 1 && all_are(std::span(w.shape).subspan(2), 1) &&
                         all_are(conv.window.stride, 1) && all_are(conv.window.before, 0) &&
                         all_are(conv.window.after, 0);
  if (!pointwise || !is_channels_last(x.shape, x.strides) || !is_channels_last(y.shape, y.strides) ||
      !is_row_major(w.shape, w.strides)) {
    return std::nullopt;
  }
  const int64_t n = w.shape[0];
  const int64_t k = w.shape[1];
  return Gemm{1, y.size() / n, n, k, {k, 1, 0}, k == 1 ? MatrixLayout{n, 1, 0} : MatrixLayout{1, k, 0}, {n, 1, 0}};
}

}  // namespace

std::optional<std::vector<EpilogueLink>> epilogue_chain(const Group& group) {
  const Graph& graph = group.graph;
  const Node* running = group.anchor();
  if (running == nullptr || running->role() != Role::contraction || graph.outputs.size() != 1) return std::nullopt;
  std::vector<EpilogueLink> chain;
  for (const Node& node : graph.nodes) {
    if (node.role() != Role::elementwise) continue;
    const auto is_inner = [&](NodeId id) { return graph[id].role() != Role::source; };
    const auto link = std::ranges::find_if(node.operands, is_inner);
    if (std::ranges::count_if(node.operands, is_inner) != 1 || &graph[*link] != running) return std::nullopt;
    if (!node.is(Fn::copy)) chain.push_back({&node, static_cast<size_t>(link - node.operands.begin())});
    running = &node;
  }
  return chain;
}

std::optional<LinearEpilogue> linear_epilogue(const Group& group, const std::vector<Fn>& activations) {
  const auto chain = epilogue_chain(group);
  if (!chain) return std::nullopt;
  const Node& result = group.output(0);
  const size_t channel_axis = group.anchored_by<Conv>() ? 1 : result.shape.size() - 1;
  LinearEpilogue epilogue;
  for (const auto& [node, chain_operand] : *chain) {
    if (node->is(Fn::cast) && is_16bit_float(group.anchor()->dtype) && node->dtype == DType::f32) continue;
    if (epilogue.activation != nullptr || compute_type(node->dtype) != compute_type(group.anchor()->dtype))
      return std::nullopt;
    const auto is_literal = [&](NodeId id) { return group.graph[id].is<Literal>(); };
    if (contains(activations, node->as<Elementwise>().fn) &&
        std::ranges::all_of(std::span(node->operands).subspan(1), is_literal)) {
      epilogue.activation = node;
      continue;
    }
    if (!node->is(Fn::add)) return std::nullopt;
    const NodeId id = node->operands[1 - chain_operand];
    const Node& addend = group.graph[id];
    if (addend.is_immediate()) return std::nullopt;
    if (epilogue.bias == no_node && is_vector_along(addend, result, channel_axis)) {
      epilogue.bias = id;
    } else if (epilogue.residual == no_node &&
               same_layout(result.shape, broadcast_strides(addend.shape, addend.strides, result.shape.size()),
                           result.strides)) {
      epilogue.residual = id;
    } else {
      return std::nullopt;
    }
  }
  return epilogue;
}

int64_t summed_terms(const Node& product, const Node& weights) {
  return product.is<Conv>() ? weights.size() / weights.shape[0] : weights.shape.end()[-2];
}

bool is_bare_library_product(const Group& group) {
  const Node& product = *group.anchor();
  const DType dtype = group.graph.operand(product, 0).dtype;
  return &group.output(0) == &product && group.graph.outputs.size() == 1 &&
         group.graph.operand(product, 1).dtype == dtype && (dtype == DType::i8 || dtype == DType::f8e4m3);
}

std::optional<int64_t> pixel_stride(const Node& image) {
  const int64_t channels = image.shape[1];
  if (is_channels_last(image.shape, image.strides)) return channels;
  Axes pixel_axes = channels_last_order(image.shape.size());
  pixel_axes.pop_back();
  const LoopNest pixels = coalesce(image.shape, pixel_axes, {image.strides});
  if (image.strides[1] != 1 || pixels.sizes.size() > 1 || pixels.strides[0][0] < channels) return std::nullopt;
  return pixels.strides[0][0];
}

bool is_gemm_operand(const Node& operand, const Shape& result_shape) {
  return matrix_layout(operand, result_shape).has_value();
}

std::optional<Gemm> as_gemm(const Node& a, const Node& b, const Node& c) {
  const auto a_layout = matrix_layout(a, c.shape);
  const auto b_layout = matrix_layout(b, c.shape);
  const auto c_layout = matrix_layout(c, c.shape);
  if (!a_layout || !b_layout || !c_layout) return std::nullopt;
  const int64_t m = c.shape[c.shape.size() - 2];
  const int64_t n = c.shape.back();
  Gemm gemm{c.size() / (m * n), m, n, a.shape.back(), *a_layout, *b_layout, *c_layout};

  const auto stacks = [&](const MatrixLayout& layout, int64_t columns) {
    return layout.row_major() &&
           (m == 1 ? layout.batch_stride >= columns : layout.batch_stride == m * layout.row_stride);
  };
  if (gemm.batch > 1 && gemm.b.batch_stride == 0 && stacks(gemm.a, gemm.k) && stacks(gemm.c, n)) {
    for (MatrixLayout* layout : {&gemm.a, &gemm.c}) *layout = {layout->batch_stride / m, 1, 0};
    gemm.m *= gemm.batch;
    gemm.batch = 1;
  }
  return gemm;
}

std::optional<Gemm> as_gemm(const Group& group) {
  const Node* anchor = group.anchor();
  if (anchor == nullptr || anchor->role() != Role::contraction) return std::nullopt;
  const Node& a = group.graph.operand(*anchor, 0);
  const Node& b = group.graph.operand(*anchor, 1);
  return anchor->is<Conv>() ? conv_as_gemm(anchor->as<Conv>(), a, b, group.output(0)) : as_gemm(a, b, group.output(0));
}

}  // namespace rabbet::detail
