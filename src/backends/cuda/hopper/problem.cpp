#include "backends/cuda/hopper/problem.h"

#include <algorithm>

#include "graph/contraction.h"
#include "passes/passes.h"

namespace rabbet::detail::cuda::hopper {
namespace {

constexpr int64_t vector_elements = vector_bytes / 2;
constexpr int64_t widest_sequel = 256;

TensorMapSpec map_of(const Node& tensor, Shape sizes, Strides strides) {
  if (tensor.alignment < vector_bytes) fail("its operands need 16-byte alignment");
  for (size_t i = 0; i < strides.size(); ++i) {
    if (strides[i] == 0 && i == 1 && sizes.size() == 3) sizes[2] = 1;  // one matrix for every plane
    if (sizes[i + 1] == 1) strides[i] = round_up(sizes[0], vector_elements);
    if (strides[i] <= 0 || strides[i] % vector_elements != 0) fail("its operands' rows must be multiples of 8 apart");
  }
  return {std::move(sizes), std::move(strides)};
}

/// A one-dimensional convolution is one of height 1.
Shape as_plane(std::span<const int64_t> values, int64_t for_height) {
  return {values.size() == 2 ? values[0] : for_height, values.back()};
}

Term term_of(const Gemm& gemm, const Graph& graph, const Node& product) {
  if (!gemm.a.row_major() && gemm.k > 1) fail("the left operand must be row-major");
  Term term{product.operands[0], product.operands[1]};
  term.channels = gemm.k;
  term.right_across = gemm.b.row_stride != 1;
  term.left_map = map_of(graph[term.left], {gemm.k, gemm.m, gemm.batch}, {gemm.a.row_stride, gemm.a.batch_stride});
  term.right_map =
      term.right_across
          ? map_of(graph[term.right], {gemm.n, gemm.k, gemm.batch}, {gemm.b.row_stride, gemm.b.batch_stride})
          : map_of(graph[term.right], {gemm.k, gemm.n, gemm.batch}, {gemm.b.column_stride, gemm.b.batch_stride});
  return term;
}

Term term_of(const Conv& conv, const Graph& graph, const Node& product) {
  const Node& x = graph.operand(product, 0);
  const Node& w = graph.operand(product, 1);
  if (conv.transposed || conv.groups > 1 || x.shape.size() > 4)
    fail("it has no transposed, grouped or three-dimensional convolution");
  const int64_t pitch = pixel_stride(x).value_or(0);
  if (pitch == 0 || !is_channels_last(w.shape, w.strides)) fail("its operands must be channels last");
  const int64_t channels = x.shape[1];
  if (channels % vector_elements != 0) fail("the input's channels must be a multiple of 8");

  const Window& window = conv.window;
  const Shape image = as_plane(std::span(x.shape).subspan(2), 1);
  const Shape after = as_plane(window.after, 0);
  Term term{product.operands[0], product.operands[1]};
  term.channels = channels;
  term.filter = as_plane(std::span(w.shape).subspan(2), 1);
  term.stride = as_plane(window.stride, 1);
  term.dilation = as_plane(window.dilation, 1);
  term.padding = as_plane(window.before, 0);
  const int64_t taps = element_count(term.filter);
  term.right_map = map_of(w, {channels, w.shape[0], taps}, {taps * channels, channels});
  if (taps * element_count(term.stride) == 1 && term.padding == Shape{0, 0} && after == Shape{0, 0}) {
    term.left_map = map_of(x, {channels, x.size() / channels, 1}, {pitch, 0});
    return term;
  }

  term.left_map = {{channels, image[1], image[0], x.shape[0]}, {pitch, image[1] * pitch, element_count(image) * pitch}};
  if (x.alignment < vector_bytes || pitch % vector_elements != 0) fail("its operands need 16-byte alignment");
  TensorMapSpec::Walk& walk = term.left_map.walk.emplace();
  for (const size_t axis : {1, 0}) {
    const int64_t reach = (term.filter[axis] - 1) * term.dilation[axis];
    if (std::max({reach, term.padding[axis], after[axis]}) > 127 || term.stride[axis] > 8)
      fail("the filter, its padding or its stride is too large for the copy engine");
    walk.first.push_back(-term.padding[axis]);
    walk.last.push_back(after[axis] - reach);
    walk.stride.push_back(term.stride[axis]);
  }
  return term;
}

Layer layer_of(const Group& group, NodeId result) {
  const Graph& graph = group.graph;
  std::optional<Epilogue> epilogue = Epilogue::of(group, result, true);
  if (epilogue && epilogue->columns() % vector_elements != 0) epilogue = Epilogue::of(group, result, false);
  if (!epilogue || epilogue->products.size() > 2) fail("its epilogue must be elementwise, with one result");
  if (!epilogue->row_stride(result)) fail("the result's rows must be dense and evenly spaced");
  if (epilogue->has_loads() && epilogue->columns() % 4 != 0)
    fail("this epilogue needs a width that is a multiple of 4");

  Layer layer{*epilogue};
  layer.rows = epilogue->rows();
  layer.stored = std::ranges::count(graph.outputs, result) > 0;
  for (const NodeId id : epilogue->products) {
    const Node& product = graph[id];
    if (product.is<Conv>()) {
      layer.terms.push_back(term_of(product.as<Conv>(), graph, product));
      layer.image = as_plane(std::span(product.shape).subspan(2), 1);
      continue;
    }
    const std::optional<Gemm> gemm = as_gemm(graph.operand(product, 0), graph.operand(product, 1), graph[result]);
    if (!gemm) fail("the layouts are not those of matrices");
    if (!layer.terms.empty() && gemm->m != layer.rows) fail("the products are batched differently");
    layer.terms.push_back(term_of(*gemm, graph, product));
    layer.planes = gemm->batch;
    layer.rows = gemm->m;
  }
  return layer;
}

int64_t instructions_for(const Node& node) {
  if (!node.is<Elementwise>()) return 0;
  const FnInfo& info = info_of(node.as<Elementwise>().fn);
  return info.domain == Domain::real && !node.is(Fn::leaky_relu) ? 12 : 1;
}

}  // namespace

int64_t Layer::steps() const {
  int64_t sum = 0;
  for (const Term& term : terms) sum += term.steps();
  return sum;
}

Problem problem_of(const Group& group) {
  const Graph& graph = group.graph;
  if (!fits_32_bits(group)) fail("a tensor has too many elements");
  const auto is_constant = [&](const Term& term) {
    return graph[term.right].is<Input>() && graph[term.right].as<Input>().constant;
  };
  const Layer last = layer_of(group, graph.outputs.back());
  Problem problem{graph[last.epilogue.products[0]].dtype, last};
  if (const Term& term = last.terms[0]; !graph[term.left].is<Input>()) {
    problem.layer = layer_of(group, term.left);
    problem.sequel = last;
    const bool is_plain = last.terms.size() == 1 && !term.left_map.walk && !term.right_across && is_constant(term) &&
                          last.planes == 1 && problem.layer.planes == 1 &&
                          last.epilogue.column_axis() == problem.layer.epilogue.column_axis();
    if (!is_plain || last.columns() > widest_sequel || term.channels % box_columns != 0)
      fail("the second product must be pointwise and narrow, with constant weights");
  }

  const std::vector<Term>& terms = problem.layer.terms;
  for (const Term& term : terms) {
    if (!graph[term.left].is<Input>() || !graph[term.right].is<Input>()) fail("its operands must be in memory");
    if (term.right_across != terms[0].right_across) fail("the products' layouts differ");
  }
  const auto sequels = static_cast<size_t>(problem.sequel.has_value());
  if (std::ranges::count(graph.nodes, Role::contraction, &Node::role) != terms.size() + sequels ||
      graph.outputs.size() != static_cast<size_t>(problem.layer.stored) + sequels) {
    fail("its epilogue must be elementwise, with one result");
  }
  for (const Node& node : graph.nodes) {
    if (node.role() == Role::contraction && (!is_narrow(node.dtype) || node.dtype != problem.dtype))
      fail("it multiplies only f16 and bf16");
    problem.epilogue_instructions += instructions_for(node);
  }
  problem.has_constant_weights = std::ranges::all_of(terms, is_constant);
  return problem;
}

}  // namespace rabbet::detail::cuda::hopper
