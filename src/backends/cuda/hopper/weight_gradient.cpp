// Sets up the kernels of device/weight_gradient.cuh.
#include <algorithm>

#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/hopper/operands.h"
#include "graph/contraction.h"

namespace rabbet::detail::cuda::hopper {
namespace {

/// A matmul of a transposed A counts as a pointwise convolution's: A is then the gradient, and B the image.
struct WeightProblem {
  explicit WeightProblem(const Group& group) : node(*group.anchor()) {
    const Graph& graph = group.graph;
    if (!is_16bit_float(node.dtype)) fail("it multiplies only f16 and bf16");
    if (&group.output(0) != &node || graph.outputs.size() > 1) fail("it has no epilogue");
    if (!fits_32_bits(group)) fail("a tensor has too many elements");
    node.is<MatMul>() ? take_matmul(group) : take_conv(graph);
    const auto is_aligned = [](const TensorMapSpec& map) { return map.strides[0] % 8 == 0; };
    const auto is_misplaced = [](const Node& one) { return one.alignment < vector_bytes; };
    if (!is_aligned(gradient_map) || !is_aligned(image.a_map) || image.channels % 4 != 0 ||
        std::ranges::any_of(graph.nodes, is_misplaced))
      fail("its operands' rows must be aligned, and multiples of 16 bytes apart");
  }

  int64_t filters() const { return gradient_map.sizes[0]; }
  int64_t k_tiles() const { return ceil_div(gradient_map.sizes[1], box_columns); }

  const Node& node;
  NodeId gradient = no_node;
  TensorMapSpec gradient_map;
  GemmInputs image{};     ///< As its A.
  Shape result{1, 1, 1};  ///< Of the convolution.

 private:
  void take_matmul(const Group& group) {
    const std::optional<Gemm> gemm = as_gemm(group);
    if (!gemm || gemm->batch > 1 || gemm->a.row_stride != 1 || !gemm->b.row_major() || !gemm->c.row_major() ||
        gemm->c.row_stride != gemm->n)
      fail("A must be row-major, or else column-major beside a row-major B and a dense result");
    gradient = node.operands[0];
    gradient_map = {{gemm->m, gemm->k, 1}, {gemm->a.column_stride, gemm->a.column_stride}};
    image = {node.operands[1], no_node, {{gemm->n, gemm->k, 1}, {gemm->b.row_stride, gemm->b.row_stride}}};
    image.channels = gemm->n;
  }

  void take_conv(const Graph& graph) {
    const auto& op = node.as<ConvWeightGradient>();
    const Node& dy = graph.operand(node, 1);
    if (op.groups > 1) fail("it has no groups");
    if (!is_channels_last(dy.shape, dy.strides) || !is_channels_last(node.shape, node.strides))
      fail("its operands must be channels last");
    Graph forward;
    const std::vector operands{forward.append(graph.operand(node, 0)),
                               forward.append({Input{}, {}, node.dtype, node.shape})};
    image = implicit_gemm_of(forward, {Conv{op.window}, operands, dy.dtype, dy.shape});
    image.a = node.operands[0];
    gradient = node.operands[1];
    gradient_map = {{dy.shape[1], dy.size() / dy.shape[1], 1}, {dy.shape[1], dy.shape[1]}};
    result = as_3d(std::span(dy.shape).subspan(2), 1);
  }
};

struct WeightSchedule {
  int64_t warpgroups;
  int64_t boxes;
  int64_t share;  ///< Of the SMs that it takes at most: 1 for all, 2 for half.
  Shape tiles = {};
  double predicted_cycles = 0;

  std::string name() const {
    return cat(warpgroups * wgmma_m, 'x', boxes * box_columns, "-weights", share > 1 ? "-half" : "");
  }
  int64_t splits() const { return tiles[0]; }
};

/// The likeliest to be fastest first. See `predicted_cycles` in tiling.cpp for the rates.
std::vector<WeightSchedule> weight_schedules(const WeightProblem& problem, int64_t processors) {
  constexpr int64_t shortest_split = 4;
  std::vector<WeightSchedule> list;
  for (const int64_t warpgroups : {2, 1}) {
    for (const int64_t boxes : {4, 3, 2, 1}) {
      if ((warpgroups - 1) * wgmma_m >= problem.filters() || boxes > problem.image.k_tiles()) continue;
      const int64_t tiles_m = ceil_div(problem.filters(), warpgroups * wgmma_m);
      const int64_t tiles_n = ceil_div(problem.image.k_tiles(), boxes);
      for (const int64_t share : {1, 2}) {
        const int64_t splits = std::clamp<int64_t>(processors / share / (tiles_m * tiles_n), 1,
                                                   ceil_div(problem.k_tiles(), shortest_split));
        if (share > 1 && splits == list.back().splits()) continue;
        const int64_t k_tile = std::max(warpgroups * boxes * 128, (warpgroups + boxes) * pixel_box_bytes / 50);
        const int64_t ctas = splits * tiles_m * tiles_n;
        const int64_t stores = warpgroups * boxes * (splits > 1 ? 800 : 200);
        const int64_t cycles = ceil_div(ctas, processors) * (ceil_div(problem.k_tiles(), splits) * k_tile + 1500) +
                               stores * ctas / processors + (splits > 1 ? 3000 : 0);
        list.push_back({warpgroups, boxes, share, {splits, tiles_m, tiles_n}, static_cast<double>(cycles)});
      }
    }
  }
  std::ranges::stable_sort(list, {}, &WeightSchedule::predicted_cycles);
  return list;
}

KernelSpec partial_sums(const Group& group, const WeightProblem& problem, const WeightSchedule& schedule,
                        const Target& target) {
  const GemmInputs& image = problem.image;
  const int64_t stage_bytes = (schedule.warpgroups + schedule.boxes) * pixel_box_bytes;
  const int64_t stages = std::min({(shared_bytes_for(1, target) - barrier_bytes) / stage_bytes,
                                   ceil_div(problem.k_tiles(), schedule.splits()) + 1, int64_t{most_stages}});
  Writer writer(group);
  auto& params =
      writer.param<WeightGradientParams<>>(instance("WeightGradient", problem.node.dtype, schedule.warpgroups,
                                                    schedule.boxes * box_columns, image.has_depth()),
                                           "kernel");
  writer.bind(params.gradient, problem.gradient, with_box(problem.gradient_map, box_columns));
  writer.bind(params.image, image.a, with_box(image.a_map, box_columns));
  writer.bind(params.out, group.graph.outputs[0], {problem.node.size() / problem.filters()});
  std::tie(params.depth, params.height, params.width) =
      std::tuple(fast_divmod(problem.result[0]), fast_divmod(problem.result[1]), fast_divmod(problem.result[2]));
  std::tie(params.z, params.y, params.x) = std::tuple(image.axis(0), image.axis(1), image.axis(2));
  params.tap_boxes = fast_divmod(image.tap_k_tiles());
  params.filter_height = fast_divmod(image.filter[1]);
  params.filter_width = fast_divmod(image.filter[2]);
  params.tiles = index_space<3>(schedule.tiles);
  params.is_im2col = image.a_map.im2col.has_value();
  params.filters = problem.filters();
  params.channels = image.channels;
  params.boxes = image.k_tiles();
  params.k_tiles = problem.k_tiles();
  params.splits = schedule.splits();
  params.stages = stages;
  const int64_t partials = schedule.splits() > 1 ? schedule.splits() * problem.node.size() : 0;
  writer.line("p.kernel(", writer.workspace(partials * sizeof(float)), ");");
  const int64_t threads = schedule.warpgroups * warpgroup_threads + warp_size;
  KernelSpec spec = writer.finish(
      {"hopper/device/weight_gradient.cuh"}, {threads, 1, true},
      {{element_count(schedule.tiles), 1, threads, static_cast<size_t>(barrier_bytes + stages * stage_bytes)}},
      "weight_gradient");
  spec.takes_most_shared_memory = true;
  return spec;
}

KernelSpec split_sums(const Group& group, int64_t splits) {
  constexpr int64_t threads = 256;
  const int64_t count = group.output(0).size();
  const int64_t lanes = splits > 16 ? 8 : 1;
  Writer writer(group);
  const std::array arguments{writer.workspace(0), writer.operand(group.graph.outputs[0], {1}) + ".data",
                             writer.integer(count), writer.integer(splits)};
  writer.line("add_splits<", lanes, ">(", join(arguments, ", "), ");");
  KernelSpec spec = writer.finish({"hopper/device/weight_gradient.cuh"}, {threads},
                                  {{ceil_div(count / 4 * lanes, threads), 1, threads}}, "add_splits");
  spec.takes_most_shared_memory = true;
  return spec;
}

}  // namespace

bool is_weight_gradient(const Group& group) {
  if (!group.anchored_by<MatMul>() || group.merged) return group.anchored_by<ConvWeightGradient>();
  const std::optional<Gemm> gemm = as_gemm(group);
  return gemm && !gemm->a.row_major() && gemm->k > 1 && !widens(group.anchor()->op);
}

Fit weight_gradient_fit(const Group& group) {
  try {
    const WeightProblem problem(group);
    return {};
  } catch (const Error& error) {
    return Fit::declined(error.what());
  }
}

std::vector<std::string> weight_gradient_candidates(const Group& group, const Target& target, Tune effort) {
  std::vector<std::string> names;
  for (const WeightSchedule& schedule : weight_schedules(WeightProblem(group), target.processors)) {
    if (effort == Tune::full || names.size() < 5) names.push_back(schedule.name());
  }
  return names;
}

std::vector<KernelSpec> weight_gradient_kernels(const Group& group, const Target& target,
                                                const std::string& candidate) {
  const WeightProblem problem(group);
  const std::vector<WeightSchedule> list = weight_schedules(problem, target.processors);
  const auto schedule = std::ranges::find(list, candidate, &WeightSchedule::name);
  if (schedule == list.end()) fail("that tile does not suit these sizes");
  std::vector specs{partial_sums(group, problem, *schedule, target)};
  if (schedule->splits() > 1) specs.push_back(split_sums(group, schedule->splits()));
  return specs;
}

}  // namespace rabbet::detail::cuda::hopper
