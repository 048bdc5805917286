#include "backends/cuda/codegen/gemm_operands.h"

#include <algorithm>
#include <utility>

#include "core/arena.h"

namespace rabbet::detail::cuda {
namespace {

int64_t matrices_in_b(const GemmInputs& inputs) { return inputs.b_strides[0] != 0 ? inputs.b_map.sizes[2] : 1; }

Packing split_weights(const Group& group, const GemmInputs& inputs, int64_t columns, const KLayout& layout,
                      DeviceImpl& device) {
  constexpr int64_t threads = 256;
  Group alone;
  const NodeId from = alone.graph.append(group.graph[inputs.b]);
  Writer writer(alone);
  auto& params = writer.param<SplitParams>("SplitParams", "weights");
  writer.bind(params.from, from, inputs.b_strides);
  params.is_turned = inputs.b_strides[3] != 1;
  Shape vectors{matrices_in_b(inputs), columns, layout.column_k / 8};
  if (params.is_turned != 0) std::swap(vectors[1], vectors[2]);
  params.vectors = index_space<3>(vectors);
  params.tap_k = fast_divmod(layout.tap_k);
  params.columns = columns;
  params.taps = element_count(inputs.filter);
  params.channels = inputs.channels;
  params.k = layout.column_k;
  writer.line("split_weights(p.weights, ", writer.patched("u16*", ParamPatch::output), ");");
  const int64_t count = element_count(vectors);
  KernelSpec spec = writer.finish({"codegen/device/split_f32.cuh"}, {threads}, {{ceil_div(count, threads), 1, threads}},
                                  "split_weights");
  return packing_by(std::move(spec), device,
                    {group.input_index(inputs.b), cat("split/", layout.tap_k),
                     static_cast<size_t>(count) * f32_parts * vector_bytes});
}

/// Packs into the workspace at each launch. The GEMM needs none of its own.
class PackingFirst final : public Kernel {
 public:
  PackingFirst(std::unique_ptr<Kernel> gemm, std::vector<Packing> steps)
      : gemm_(std::move(gemm)), steps_(std::move(steps)) {
    for (const Packing& step : steps_) workspace_bytes += round_up(step.bytes, Arena::alignment);
    std::tie(overwritable, only_launches, reversible) =
        std::tie(gemm_->overwritable, gemm_->only_launches, gemm_->reversible);
  }

  void launch(const Launch& launch) const override {
    std::vector inputs(launch.inputs.begin(), launch.inputs.end());
    auto* packed = static_cast<std::byte*>(launch.workspace);
    for (const Packing& step : steps_) {
      step.pack(launch.inputs.subspan(step.input, 1), packed, launch.stream);
      inputs[step.input] = std::exchange(packed, packed + round_up(step.bytes, Arena::alignment));
    }
    gemm_->launch({inputs, launch.outputs, nullptr, launch.stream, launch.backward});
  }

 private:
  std::unique_ptr<Kernel> gemm_;
  std::vector<Packing> steps_;
};

}  // namespace

std::string declare_epilogue(Writer& writer, const Graph& graph, const GemmProblem& gemm, const EpilogueForm& form) {
  const Epilogue& epilogue = gemm.epilogue;
  const std::string name = cat("params", epilogue.result);
  auto& params = writer.param<EpilogueParams<>>(
      instance("GemmEpilogue", epilogue.sum_type(), epilogue.residual_type(), graph[epilogue.result].dtype,
               epilogue.bias_type(), epilogue.residual != no_node, epilogue.has_loads(), form.has_whole_tiles,
               cat("StoreMode(", static_cast<int>(form.mode), ')')),
      name);
  const auto bind = [&](auto& rows, TensorMap& map, NodeId id, bool uses_tma) {
    const int64_t stride = epilogue.row_stride(id).value_or(0);
    writer.bind(rows, id, {stride});
    if (uses_tma) writer.bind(map, id, form.map_of(stride));
  };
  if (gemm.stored) bind(params.result, params.result_map, epilogue.result, form.mode == StoreMode::tma);
  if (epilogue.residual != no_node) bind(params.residual, params.residual_map, epilogue.residual, form.maps_residual);
  writer.bind(params.bias, epilogue.bias);
  params.m = gemm.m;
  params.n = gemm.n();
  return cat("p.", name, ", ", epilogue.write(writer, form.vector_width));
}

/// Each element of a residual is read once, before its result is written.
std::vector<size_t> overwritable_of(const Group& group, const GemmProblem& gemm) {
  const NodeId residual = gemm.epilogue.residual;
  if (residual == no_node || group.graph.use_counts()[residual] > 1) return {};
  return {group.input_index(residual)};
}

StoreMode direct_store_mode(const Graph& graph, const GemmProblem& gemm, int64_t width) {
  const Node& result = graph[gemm.epilogue.result];
  const bool is_aligned = gemm.n() % width == 0 &&
                          gemm.epilogue.row_stride(gemm.epilogue.result).value_or(1) % width == 0 &&
                          result.alignment >= std::min<size_t>(width * size_of(result.dtype), vector_bytes);
  return !is_aligned ? StoreMode::scalar : width == 2 ? StoreMode::pairs : StoreMode::vector;
}

KLayout::KLayout(const GemmInputs& inputs, bool whole_tiles)
    : tap_k(round_up(inputs.channels, whole_tiles ? inputs.k_tile() : 1)),
      column_k(round_up(element_count(inputs.filter) * tap_k, inputs.k_tile())) {}

std::string declare_sources(Writer& writer, const GemmChain& chain, bool whole_tiles) {
  const GemmProblem& gemm = chain.gemm;
  GemmSource* to = &writer.param<GemmSource>("GemmSource", "sources", gemm.inputs.size());
  for (const GemmInputs& inputs : gemm.inputs) {
    GemmSource& source = *to++;
    const TensorMapSpec& map = inputs.a_map;
    const Shape result = map.im2col ? gemm.image : Shape{1, 1, gemm.m};
    const Shape image = map.im2col ? Shape{inputs.has_depth() ? map.sizes[3] : 1, map.sizes[2], map.sizes[1]} : result;
    const KLayout layout(inputs, whole_tiles);
    writer.bind(source.a, inputs.a);
    writer.bind(source.b, inputs.b);
    std::tie(source.depth, source.height, source.width) =
        std::tuple(fast_divmod(result[0]), fast_divmod(result[1]), fast_divmod(result[2]));
    std::tie(source.image_depth, source.image_height, source.image_width) = std::tie(image[0], image[1], image[2]);
    std::tie(source.z, source.y, source.x) = std::tuple(inputs.axis(0), inputs.axis(1), inputs.axis(2));
    source.tap_k = fast_divmod(layout.tap_k);
    source.filter_height = fast_divmod(inputs.filter[1]);
    source.filter_width = fast_divmod(inputs.filter[2]);
    source.group_filters = fast_divmod(inputs.groups != Groups::none ? inputs.group_filters : gemm.n());
    source.pitch = map.strides[0];
    source.channels = inputs.channels;
    source.k = element_count(inputs.filter) * layout.tap_k;
    source.a_batch_stride = !map.im2col && map.sizes[2] > 1 ? map.strides[1] : 0;
    source.b_stride = chain.splits_f32 ? f32_parts * layout.column_k : inputs.b_strides[1];
    source.b_batch_stride = matrices_in_b(inputs) == 1 ? 0
                            : chain.splits_f32         ? gemm.n() * source.b_stride
                                                       : inputs.b_strides[0];
  }
  return "p.sources";
}

std::unique_ptr<Kernel> load_gemm(KernelSpec spec, const Group& group, const GemmChain& chain, bool whole_tiles,
                                  DeviceImpl& device) {
  std::unique_ptr<Kernel> kernel = load(std::move(spec), device);
  if (!chain.splits_f32) return kernel;
  for (const GemmInputs& inputs : chain.gemm.inputs)
    kernel->packings.push_back(split_weights(group, inputs, chain.gemm.n(), {inputs, whole_tiles}, device));
  if (chain.has_constant_weights) return kernel;
  std::vector<Packing> steps = std::move(kernel->packings);
  return std::make_unique<PackingFirst>(std::move(kernel), std::move(steps));
}

}  // namespace rabbet::detail::cuda
