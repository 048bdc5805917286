#include "backends/cuda/hopper/codes.h"

namespace rabbet::detail::cuda::hopper {

bool can_pack_codes(const GemmProblem& gemm, const Graph& graph) {
  const GemmInputs& inputs = gemm.inputs[0];
  const Node& weights = graph[inputs.b];
  return size_of(weights.dtype) == 1 && weights.as<Input>().constant && graph.use_counts()[inputs.b] == 1 &&
         inputs.b_strides[0] == 0;
}

void pair_pixels(Problem& problem, const Graph& graph) {
  GemmProblem& gemm = problem.gemm;
  GemmInputs& inputs = gemm.inputs[0];
  TensorMapSpec& image = inputs.a_map;
  const auto is_dense = [&](NodeId id) { return id == no_node || gemm.epilogue.row_stride(id) == gemm.n(); };
  // In FP8 a zero would not keep a NaN from its neighbour.
  if (!is_8bit_integer(problem.dtype) || problem.gemm1 || !can_pack_codes(gemm, graph) ||
      !graph[gemm.epilogue.gemms[0]].is<Conv>() || 2 * inputs.channels > inputs.k_tile() ||
      image.strides[0] != inputs.channels || image.sizes[1] % 2 != 0 || inputs.stride[2] * inputs.dilation[2] > 1 ||
      (image.im2col && gemm.image[2] % 2 != 0) || gemm.n() % vector_bytes != 0 || !is_dense(gemm.epilogue.result) ||
      !is_dense(gemm.epilogue.residual))
    return;
  gemm.epilogue.rows_in_one = 2;
  gemm.m /= 2;
  image.sizes[0] = image.strides[0] = inputs.channels *= 2;
  image.sizes[1] /= 2;
  if (image.im2col) {
    const int64_t padding = ceil_div(inputs.padding[2], 2);
    problem.half_taps = {inputs.padding[2] % 2 == 1, (inputs.filter[2] + inputs.padding[2]) % 2 == 0};
    inputs.filter[2] = (inputs.filter[2] + inputs.padding[2] % 2) / 2 + 1;
    inputs.padding[2] = padding;
    gemm.image[2] /= 2;
    image.im2col->first[0] = -padding;
    image.im2col->last[0] = gemm.image[2] - image.sizes[1] - padding;
  }
  inputs.b_map.sizes = {inputs.channels, gemm.n(), element_count(inputs.filter)};
  inputs.b_map.strides[1] = inputs.channels;
}

int64_t k_steps(const Problem& problem, bool starts_at_first) {
  if (!problem.has_codes()) return 0xf;
  constexpr int64_t step = 32;
  const GemmInputs& inputs = problem.gemm.inputs[0];
  const auto below = [](int64_t steps) { return (1 << std::min<int64_t>(steps, 4)) - 1; };
  const int64_t whole = below(ceil_div(inputs.channels, step));
  const int64_t taps = inputs.filter[2];
  if (!starts_at_first || problem.half_taps == std::array<bool, 2>{} || taps > 4) return whole;
  int64_t pattern = 0;
  for (int64_t tap = 0; tap < taps; ++tap) {
    int64_t steps = whole;
    if (tap == 0 && problem.half_taps[0]) steps &= ~below(inputs.channels / 2 / step);
    if (tap == taps - 1 && problem.half_taps[1]) steps &= below(ceil_div(inputs.channels / 2, step));
    pattern |= steps << 4 * tap;
  }
  return pattern;
}

TensorMapSpec codes_map(const GemmInputs& inputs, int64_t run) {
  TensorMapSpec map = inputs.b_map;
  map.sizes[1] = round_up(map.sizes[1], 4 * run);
  map.strides[0] = round_up(element_count(inputs.filter) * inputs.channels, vector_bytes);
  return map;
}

Packing packed_codes(const Group& group, const GemmProblem& gemm, int64_t run, DeviceImpl& device) {
  constexpr int64_t threads = 256;
  const GemmInputs& inputs = gemm.inputs[0];
  const int64_t pixels = gemm.epilogue.rows_in_one;
  const Shape vectors{codes_map(inputs, run).sizes[1], inputs.filter[0] * inputs.filter[1], inputs.filter[2], pixels,
                      ceil_div(inputs.channels / pixels, vector_bytes)};
  const int64_t count = element_count(vectors);
  Group alone;
  const NodeId from = alone.graph.append(group.graph[inputs.b]);
  Writer writer(alone);
  auto& params = writer.param<CodeWeightsParams>("CodeWeightsParams", "weights");
  writer.bind(params.from, from, {inputs.b_strides[1]});
  params.vectors = index_space<5>(vectors);
  params.run = run;
  params.columns = gemm.n() / pixels;
  params.taps = pixels > 1 ? group.graph[inputs.b].shape.back() : inputs.filter[2];
  params.skipped_taps = pixels > 1 ? group.anchor()->as<Conv>().window.before.back() % 2 : 0;
  const std::string format = cat("runs/", run, '/', pixels, '/', params.skipped_taps);
  writer.line("pack_codes(p.weights, ", writer.patched("uint4*", ParamPatch::output), ");");
  KernelSpec spec =
      writer.finish({"hopper/device/codes.cuh"}, {threads}, {{ceil_div(count, threads), 1, threads}}, "pack_codes");
  return packing_by(std::move(spec), device,
                    {group.input_index(inputs.b), format, static_cast<size_t>(count) * vector_bytes});
}

}  // namespace rabbet::detail::cuda::hopper
