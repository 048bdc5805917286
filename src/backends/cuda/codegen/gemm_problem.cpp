#include "backends/cuda/codegen/gemm_problem.h"

#include <algorithm>

#include "graph/contraction.h"

namespace rabbet::detail::cuda {
namespace {

/// Split weights take half as much memory again, beside the whole ones that plans for a few rows read.
constexpr int64_t most_split_once = 1 << 22;
constexpr int64_t widest_gemm1 = 256;
constexpr int64_t widest_head = 128;

int64_t vector_of(DType dtype) { return vector_bytes / static_cast<int64_t>(size_of(dtype)); }

TensorMapSpec map_of(const Node& tensor, Shape sizes, Strides strides) {
  const int64_t vector_elements = vector_of(tensor.dtype);
  if (tensor.alignment < vector_bytes) fail("its operands need 16-byte alignment");
  for (size_t i = 0; i < strides.size(); ++i) {
    if (strides[i] == 0 && i == 1 && sizes.size() == 3) sizes[2] = 1;  // one matrix for the whole batch
    if (sizes[i + 1] == 1) strides[i] = round_up(sizes[0], vector_elements);
    if (strides[i] <= 0 || strides[i] % vector_elements != 0)
      fail("its operands' rows must be multiples of 16 bytes apart");
  }
  return {.sizes = std::move(sizes), .strides = std::move(strides), .element = element_of(tensor.dtype)};
}

/// The most channels that a block of filters reads, from a multiple of 8 on.
int64_t widest_span(int64_t filters, int64_t group_filters, int64_t group_channels) {
  constexpr int64_t vector_elements = 8;
  int64_t span = 0;
  for (int64_t first = 0; first < filters; first += block_filters) {
    const int64_t end = ceil_div(std::min(first + block_filters, filters), group_filters) * group_channels;
    span = std::max(span, end - first / group_filters * group_channels / vector_elements * vector_elements);
  }
  return round_up(span, vector_elements);
}

GemmInputs inputs_of(const Gemm& gemm, const Group& group, const Node& node) {
  const Graph& graph = group.graph;
  if (!gemm.a.row_major() && gemm.k > 1) fail("A must be row-major");
  GemmInputs inputs{node.operands[0], node.operands[1]};
  inputs.channels = gemm.k;
  inputs.b_mn_major = gemm.b.row_stride != 1;
  inputs.a_map = map_of(graph[inputs.a], {gemm.k, gemm.m, gemm.batch}, {gemm.a.row_stride, gemm.a.batch_stride});
  const DType dtype = graph[inputs.a].dtype;
  if (dtype == DType::f32 && !group.allow_tf32) {  // splitting reads B in any layout
    inputs.b_mn_major = false;
    inputs.b_strides = {gemm.b.batch_stride, gemm.b.column_stride, 0, gemm.b.row_stride};
    inputs.b_map.sizes = {gemm.k, gemm.n, gemm.b.batch_stride != 0 ? gemm.batch : 1};
    return inputs;
  }
  if (!is_16bit_float(dtype) && inputs.b_mn_major) fail("in TF32 and in 8 bits, B must be column-major");
  inputs.b_strides = {gemm.b.batch_stride, gemm.b.column_stride, 0, 1};
  inputs.b_map =
      inputs.b_mn_major
          ? map_of(graph[inputs.b], {gemm.n, gemm.k, gemm.batch}, {gemm.b.row_stride, gemm.b.batch_stride})
          : map_of(graph[inputs.b], {gemm.k, gemm.n, gemm.batch}, {gemm.b.column_stride, gemm.b.batch_stride});
  return inputs;
}

GemmInputs inputs_of_conv(const Graph& graph, const Node& conv) {
  GemmInputs inputs = implicit_gemm_of(graph, conv);
  const Node& w = graph[inputs.b];
  if (!is_channels_last(w.shape, w.strides)) fail("its operands must be channels last");
  if (inputs.groups == Groups::mixed && !(w.is<Input>() && w.as<Input>().constant && graph.use_counts()[inputs.b] == 1))
    fail("groups of this width need constant weights");
  const int64_t taps = element_count(inputs.filter);
  if (w.shape[0] * taps * inputs.channels >= 1 << 30) fail("a tensor has too many elements");
  inputs.b_strides = {0, taps * inputs.channels, inputs.channels, 1};
  inputs.b_map = map_of(w, {inputs.channels, w.shape[0], taps}, {taps * inputs.channels, inputs.channels});
  return inputs;
}

GemmProblem gemm_of(const Group& group, NodeId result) {
  const Graph& graph = group.graph;
  std::optional<Epilogue> epilogue = Epilogue::of(group, result, true);
  if (epilogue && epilogue->columns() % vector_of(epilogue->residual_type()) != 0)
    epilogue = Epilogue::of(group, result, false);
  if (!epilogue || epilogue->gemms.size() > 2) fail("its epilogue must be elementwise, with one result");
  if (!epilogue->row_stride(result)) fail("the result's rows must be dense and evenly spaced");
  if (epilogue->has_loads() && epilogue->columns() % 4 != 0)
    fail("this epilogue needs a width that is a multiple of 4");

  GemmProblem problem{*epilogue};
  problem.m = epilogue->rows();
  problem.stored = contains(graph.outputs, result);
  for (const NodeId id : epilogue->gemms) {
    Node node = graph[id];
    if (const std::optional<Epilogue> prologue = Epilogue::before(group, id)) {
      problem.prologue = prologue;
      node.operands[0] = prologue->source();
    }
    if (node.is<Conv>()) {
      problem.inputs.push_back(inputs_of_conv(graph, node));
      problem.image = as_3d(std::span(node.shape).subspan(2), 1);
      continue;
    }
    const std::optional<Gemm> gemm = as_gemm(graph.operand(node, 0), graph.operand(node, 1), graph[result]);
    if (!gemm) fail("the layouts are not those of matrices");
    if (!problem.inputs.empty() && gemm->m != problem.m) fail("the GEMMs are batched differently");
    problem.inputs.push_back(inputs_of(*gemm, group, node));
    problem.batch = gemm->batch;
    problem.m = gemm->m;
  }
  return problem;
}

bool has_constant_weights(const Graph& graph, const GemmInputs& inputs) {
  return graph[inputs.b].is<Input>() && graph[inputs.b].as<Input>().constant;
}

/// The GEMM whose result is another's A, in registers.
GemmProblem gemm_behind(const Group& group, const GemmProblem& reader) {
  const GemmInputs& inputs = reader.inputs[0];
  const GemmProblem gemm = gemm_of(group, inputs.a);
  if (reader.inputs.size() > 1 || inputs.groups != Groups::none || inputs.a_map.im2col || inputs.b_mn_major ||
      !has_constant_weights(group.graph, inputs) || reader.batch > 1 || gemm.batch > 1 ||
      reader.epilogue.column_axis() != gemm.epilogue.column_axis() ||
      inputs.channels % std::max<int64_t>(box_columns, inputs.k_tile()) != 0)
    fail("a later GEMM must be pointwise, with constant weights");
  return gemm;
}

/// Three at once would spill.
void check_chain_of_codes(const GemmChain& chain, const Graph& graph) {
  if (!chain.gemm1 || chain.head || !is_8bit_integer(chain.dtype)) fail("in 8 bits, only two integer GEMMs are merged");
  const auto types = [&](const GemmProblem& gemm) {
    return std::pair(graph[gemm.inputs[0].a].dtype, graph[gemm.inputs[0].b].dtype);
  };
  if (types(chain.gemm) != types(*chain.gemm1)) fail("its GEMMs must have one type");
}

/// Chooses between TF32 and split f32. Either may pack B.
void settle_f32(GemmChain& chain, const Group& group) {
  if (chain.first().prologue || (chain.gemm1 && !group.allow_tf32)) fail("in f32 a GEMM has only an epilogue");
  chain.splits_f32 = !group.allow_tf32;
  const auto settle = [&](GemmProblem& gemm) {
    for (GemmInputs& inputs : gemm.inputs) {
      const int64_t weights = group.graph[inputs.b].size();
      if (group.graph.use_counts()[inputs.b] > 1) fail("in f32, nothing else in the step may read B");
      if (weights / inputs.channels * round_up(inputs.channels, split_k_tile) >= 1 << 29)
        fail("a tensor has too many elements");
      if (group.allow_tf32) inputs.a_map.element = inputs.b_map.element = TensorMapSpec::tf32;
      if (chain.splits_f32 && weights > most_split_once) chain.has_constant_weights = false;
    }
  };
  settle(chain.gemm);
  if (chain.head) settle(*chain.head);
  if (chain.gemm1) settle(*chain.gemm1);
}

int64_t instructions_for(const Node& node) {
  if (!node.is<Elementwise>()) return 0;
  const FnInfo& info = info_of(node.as<Elementwise>().fn);
  if (node.is(Fn::round_within)) return 4;
  if (node.is(Fn::round_to_byte)) return 3;
  return info.domain == Domain::real && !node.is(Fn::leaky_relu) && !node.is(Fn::round) ? 12 : 1;
}

}  // namespace

Shape as_3d(std::span<const int64_t> values, int64_t missing) {
  Shape all(3, missing);
  std::ranges::copy_backward(values, all.end());
  return all;
}

FilterAxis GemmInputs::axis(size_t i) const {
  FilterAxis made{};
  std::tie(made.taps, made.stride, made.dilation, made.padding) =
      std::tie(filter[i], stride[i], dilation[i], padding[i]);
  return made;
}

GemmInputs implicit_gemm_of(const Graph& graph, const Node& node) {
  const auto& conv = node.as<Conv>();
  const Node& x = graph.operand(node, 0);
  const Node& w = graph.operand(node, 1);
  if (conv.transposed || x.shape.size() > 5) fail("it has no transposed convolution, and none past three dimensions");
  if (conv.groups > 1 && w.shape[1] == 1) fail("it has no depthwise convolution");
  const int64_t pitch = pixel_stride(x).value_or(0);
  if (pitch == 0) fail("its operands must be channels last");
  const int64_t channels = x.shape[1];
  const int64_t vector_elements = vector_of(x.dtype);
  if (channels % vector_elements != 0) fail("the input's channels must be a multiple of ", vector_elements);

  const Window& window = conv.window;
  const Shape image = as_3d(std::span(x.shape).subspan(2), 1);
  const Shape after = as_3d(window.after, 0);
  GemmInputs inputs{node.operands[0], node.operands[1]};
  inputs.channels = w.shape[1];
  inputs.filter = as_3d(std::span(w.shape).subspan(2), 1);
  inputs.stride = as_3d(window.stride, 1);
  inputs.dilation = as_3d(window.dilation, 1);
  inputs.padding = as_3d(window.before, 0);
  inputs.group_filters = w.shape[0] / conv.groups;
  if (conv.groups > 1) {
    if (conv.widens) fail("it has no groups in 8 bits");
    const bool are_apart = inputs.group_filters % block_filters == 0 && inputs.channels % box_columns == 0;
    inputs.groups = are_apart ? Groups::apart : Groups::mixed;
    if (!are_apart && x.dtype == DType::f32) fail("in f32, its groups must be multiples of 64 wide");
    inputs.channels = widest_span(w.shape[0], inputs.group_filters, w.shape[1]);
  }
  if (element_count(inputs.filter) * element_count(inputs.stride) == 1 && inputs.padding == Shape(3) &&
      after == Shape(3)) {
    inputs.a_map = map_of(x, {channels, x.size() / channels, 1}, {pitch, 0});
    return inputs;
  }

  if (x.alignment < vector_bytes || pitch % vector_elements != 0) fail("its operands need 16-byte alignment");
  const bool has_depth = x.shape.size() == 5;
  inputs.a_map = {.sizes = {channels}, .strides = {pitch}, .element = element_of(x.dtype)};
  TensorMapSpec::Im2col& im2col = inputs.a_map.im2col.emplace();
  for (int axis = 2; axis >= (has_depth ? 0 : 1); --axis) {
    const int64_t reach = (inputs.filter[axis] - 1) * inputs.dilation[axis];
    if (std::max({reach, inputs.padding[axis], after[axis]}) > (has_depth ? 15 : 127) || inputs.stride[axis] > 8)
      fail("the filter, its padding or its stride is too large for TMA");
    inputs.a_map.sizes.push_back(image[axis]);
    inputs.a_map.strides.push_back(inputs.a_map.strides.back() * image[axis]);
    im2col.first.push_back(-inputs.padding[axis]);
    im2col.last.push_back(after[axis] - reach);
    im2col.stride.push_back(inputs.stride[axis]);
  }
  inputs.a_map.sizes.push_back(x.shape[0]);
  return inputs;
}

int64_t GemmProblem::k_tiles() const {
  int64_t sum = 0;
  for (const GemmInputs& one : inputs) sum += one.k_tiles();
  return sum;
}

std::string GemmChain::element(const Graph& graph) const {
  return has_codes() ? instance("Codes", dtype, graph[gemm.inputs[0].b].dtype) : cat(dtype);
}

bool suits_tensor_cores(const Graph& graph, const Node& product) {
  if (widens(product.op)) return size_of(graph.operand(product, 0).dtype) == 1;
  return product.dtype == DType::f32 || is_16bit_float(product.dtype);
}

bool is_implicit_gemm(const Graph& graph, const Node& node) {
  if (!node.is<Conv>() || !suits_tensor_cores(graph, node) || graph.operand(node, 0).dtype == DType::f32) return false;
  try {
    const GemmInputs inputs = implicit_gemm_of(graph, node);
    const Node& image = graph[inputs.a];
    return inputs.groups != Groups::mixed &&
           std::max(extent_of(image.shape, image.strides).size(), node.size()) < 1 << 30;
  } catch (const Error&) {
    return false;
  }
}

bool leaves_f32_to_libraries(const GemmChain& chain, const Target& target) {
  if (chain.dtype != DType::f32 || chain.gemm1) return false;
  const GemmProblem& gemm = chain.gemm;
  const GemmInputs& inputs = gemm.inputs[0];
  const int64_t depth = element_count(inputs.filter) * inputs.channels;
  if (gemm.m < 48 || gemm.n() < 16 || gemm.batch * gemm.m * gemm.n() < (1 << 22) / depth) return true;
  if (!chain.splits_f32) return false;
  // A B that is split at each launch takes many rows to pay for that, and its workspace must stay modest.
  const int64_t split_each_time = chain.has_constant_weights ? 0 : element_count(inputs.b_map.sizes);
  return !target.has_fast_tensor_cores || (split_each_time > 0 && (gemm.m < 512 || split_each_time > 1 << 26));
}

GemmChain gemm_chain_of(const Group& group, NodeId result) {
  const Graph& graph = group.graph;
  if (!fits_32_bits(group)) fail("a tensor has too many elements");
  const GemmProblem last = gemm_of(group, result);
  const Node& product = graph[last.epilogue.gemms[0]];
  GemmChain problem{graph.operand(product, 0).dtype, last};
  if (!graph[last.inputs[0].a].is<Input>()) {
    problem.gemm = gemm_behind(group, last);
    problem.gemm1 = last;
    if (last.n() > widest_gemm1) fail("the last GEMM must have a small N");
  }
  if (!graph[problem.gemm.inputs[0].a].is<Input>()) {
    const GemmProblem& head = problem.head.emplace(gemm_behind(group, problem.gemm));
    if (head.n() > widest_head || head.stored || head.prologue || head.epilogue.residual != no_node)
      fail("the first of three GEMMs must have a small N, and no residual or other reader");
  }

  if (group.merged && std::ranges::any_of(graph.nodes, widens, &Node::op)) check_chain_of_codes(problem, graph);

  const std::vector<GemmInputs>& all = problem.first().inputs;
  for (const GemmInputs& inputs : all) {
    if (!graph[inputs.a].is<Input>() || !graph[inputs.b].is<Input>()) fail("its operands must be in memory");
    if (inputs.b_mn_major != all[0].b_mn_major) fail("the GEMMs' layouts differ");
    if (inputs.groups != Groups::none && (all.size() > 1 || problem.gemm1)) fail("a grouped convolution runs alone");
  }
  if (problem.gemm.prologue && (all.size() > 1 || problem.gemm1 || problem.gemm.batch > 1 || all[0].a_map.im2col ||
                                all[0].groups != Groups::none))
    fail("only a plain GEMM has a prologue");
  const auto second_gemms = static_cast<size_t>(problem.gemm1.has_value());
  if (std::ranges::count(graph.nodes, Role::contraction, &Node::role) !=
          all.size() + second_gemms + problem.head.has_value() ||
      graph.outputs.size() != static_cast<size_t>(problem.gemm.stored || !problem.gemm1) + second_gemms) {
    fail("its epilogue must be elementwise, with one result");
  }
  for (const Node& node : graph.nodes) {
    if (node.role() == Role::contraction && (!suits_tensor_cores(graph, node) || node.dtype != product.dtype))
      fail("its GEMMs must have one type");
    problem.epilogue_instructions += instructions_for(node);
  }
  problem.has_constant_weights =
      std::ranges::all_of(all, [&](const GemmInputs& one) { return has_constant_weights(graph, one); });
  if (problem.dtype == DType::f32) settle_f32(problem, group);
  return problem;
}

}  // namespace rabbet::detail::cuda
