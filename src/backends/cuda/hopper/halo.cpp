// Plans and writes the kernel of device/halo.cuh.
#include <algorithm>

#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/hopper/operands.h"
#include "graph/contraction.h"

namespace rabbet::detail::cuda::hopper {
namespace {

constexpr int64_t fewest_weight_stages = 4;
constexpr int64_t longest_box = 256;

/// [channels, width, height, depth, batch].
TensorMapSpec image_map(const Shape& shape, int64_t pitch) {
  const Shape image = as_3d(std::span(shape).subspan(2), 1);
  return {{shape[1], image[2], image[1], image[0], shape[0]},
          {pitch, pitch * image[2], pitch * image[2] * image[1], pitch * element_count(image)}};
}

/// A wgmma takes a cycle for two pixels, unless its operands take longer to come from shared memory.
double halo_cycles(const Problem& problem, const HaloSchedule& schedule, int processors) {
  const GemmInputs& inputs = problem.gemm.inputs[0];
  const int64_t pixels = halo_tile_width * schedule.rows;
  const int64_t tap = 2 * ceil_div(inputs.channels, 16) * (4 + std::max(pixels / 2, 20 + pixels / 4));
  const int64_t loads = inputs.channels * std::min<int64_t>(problem.gemm.n(), block_filters) * 2 / 25;
  const int64_t mainloop = element_count(inputs.filter) * std::max(tap, loads);
  const int64_t epilogue = pixels * (3 + problem.epilogue_instructions);
  const int64_t item = mainloop + 200 + epilogue / 2;
  return static_cast<double>(1000 + epilogue + ceil_div(schedule.items, processors) * item);
}

}  // namespace

std::vector<HaloSchedule> halo_schedules(const Group& group, const Problem& problem, const Target& target) {
  const GemmProblem& gemm = problem.gemm;
  const GemmInputs& inputs = gemm.inputs[0];
  if (!is_16bit_float(problem.dtype) || problem.gemm1 || gemm.inputs.size() > 1 ||
      inputs.filter[1] * inputs.filter[2] == 1 || inputs.stride[1] * inputs.stride[2] > 1) {
    return {};
  }
  std::vector<HaloSchedule> schedules;
  for (const int64_t rows : {32, 28, 24, 16, 14, 8}) {
    const bool in_line = gemm.image[1] * inputs.filter[1] == 1;
    const Shape tile = in_line ? Shape{1, rows * halo_tile_width} : Shape{rows, halo_tile_width};
    const auto reach = [&](size_t axis) { return (inputs.filter[axis] - 1) * inputs.dilation[axis]; };
    HaloSchedule schedule{rows,
                          tile,
                          {tile[0] + reach(1), tile[1] + reach(2)},
                          {group.graph[inputs.a].shape[0], gemm.image[0], ceil_div(gemm.image[1], tile[0]),
                           ceil_div(gemm.image[2], tile[1])}};
    if (schedule.halo[1] > longest_box) continue;
    schedule.items = ceil_div(element_count(schedule.tiles), 2) * ceil_div(gemm.n(), block_filters);
    schedule.stage_bytes = round_up(element_count(schedule.halo) * box_row_bytes, box_alignment);
    const int64_t room = shared_bytes_for(1, target) - barrier_bytes - 4 * schedule.stage_bytes;
    schedule.weight_stages = std::min<int64_t>(room / tap_bytes, 9);
    schedule.predicted_cycles = halo_cycles(problem, schedule, target.processors);
    if (schedule.weight_stages >= fewest_weight_stages) schedules.push_back(schedule);
  }
  std::ranges::stable_sort(schedules, {}, &HaloSchedule::predicted_cycles);
  return schedules;
}

KernelSpec halo_kernel(const Group& group, const Problem& problem, const HaloSchedule& schedule, const Target& target) {
  const GemmProblem& gemm = problem.gemm;
  const GemmInputs& inputs = gemm.inputs[0];
  const Node& image = group.graph[inputs.a];
  const Node& result = group.graph[gemm.epilogue.result];
  Writer writer(group);
  auto& params = writer.param<HaloParams>("HaloParams", "halo");
  writer.bind(params.image, inputs.a,
              with_box(image_map(image.shape, pixel_stride(image).value_or(0)), schedule.halo[1], schedule.halo[0]));
  writer.bind(params.weights, inputs.b, with_box(inputs.b_map, block_filters));
  std::tie(params.z, params.y, params.x) = std::tuple(inputs.axis(0), inputs.axis(1), inputs.axis(2));
  params.tiles = index_space<4>(schedule.tiles);
  params.blocks = fast_divmod(ceil_div(gemm.n(), block_filters));
  bind_groups(writer, params.groups, group.graph, inputs);
  params.items = schedule.items;
  std::tie(params.height, params.width, params.channels) = std::tie(gemm.image[1], gemm.image[2], inputs.channels);
  params.halo_width = schedule.halo[1];
  params.halo_bytes = element_count(schedule.halo) * box_row_bytes;
  params.stage_bytes = schedule.stage_bytes;
  params.weight_stages = schedule.weight_stages;
  params.weights_are_constant = problem.has_constant_weights;
  writer.bind_backward(params.backward);
  writer.define_immediates();

  const bool has_boxes = size_of(result.dtype) == 2 && result.alignment == vector_bytes && gemm.n() % 8 == 0 &&
                         gemm.epilogue.row_stride(gemm.epilogue.result).value_or(1) % 8 == 0;
  const auto map_of = [&](int64_t pitch) {
    return with_box(image_map(result.shape, pitch), schedule.tile[1], schedule.tile[0]);
  };
  const std::string epilogue =
      declare_epilogue(writer, group.graph, gemm, {has_boxes ? StoreMode::tma : StoreMode::scalar, 1, true, map_of});
  writer.line(instance("halo_conv", problem.dtype, schedule.rows, schedule.tile[0] == 1,
                       (inputs.channels - 1) % box_columns / 16 + 1, name_of(inputs.groups)),
              "(p.halo, ", epilogue, ");");

  constexpr int64_t threads = int64_t{halo_warps} * warp_size;
  const size_t shared_bytes = barrier_bytes + 4 * schedule.stage_bytes + schedule.weight_stages * tap_bytes;
  KernelSpec spec = writer.finish({"hopper/device/halo.cuh"}, {threads, 1, true},
                                  {{std::min<int64_t>(schedule.items, target.processors), 1, threads, shared_bytes}});
  spec.takes_most_shared_memory = true;
  spec.overwritable = overwritable_of(group, gemm);
  return spec;
}

}  // namespace rabbet::detail::cuda::hopper
