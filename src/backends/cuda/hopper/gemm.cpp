#include "backends/cuda/hopper/kernels.h"

#include <algorithm>

namespace rabbet::detail::cuda::hopper {
namespace {

TensorMapSpec with_box(TensorMapSpec spec, int64_t rows) {
  spec.box_rows = rows;
  return spec;
}

class GemmWriter {
 public:
  GemmWriter(const Group& group, const Problem& problem, const Schedule& schedule)
      : group_(group), problem_(problem), schedule_(schedule), tiling_(schedule.tiling), writer_(group) {}

  KernelSpec write() {
    const GemmProblem& gemm = problem_.gemm;
    gemm.inputs.size() == 1 ? declare_mainloop<1>() : declare_mainloop<2>();
    writer_.line("using Config = ",
                 instance("GemmConfig", problem_.dtype, tiling_.warpgroups, tiling_.m_tiles, tiling_.n,
                          tiling_.ping_pong, tiling_.multicast, gemm.inputs[0].b_mn_major),
                 ';');
    writer_.define_immediates();
    std::string arguments = "p.mainloop, " + declare_epilogue(gemm, schedule_.store.mode);
    Shape settings{tiling_.splits > 0 ? tiling_.splits : schedule_.store.buffers};
    if (problem_.gemm1) {
      const GemmInputs& inputs = problem_.gemm1->inputs[0];
      writer_.bind(writer_.param<TensorMap>("TensorMap", "b1"), inputs.b, with_box(inputs.b_map, schedule_.n1));
      arguments += ", p.b1, " + declare_epilogue(*problem_.gemm1, schedule_.store1.mode);
      settings = {tiling_.consumer_registers(), schedule_.n1, schedule_.store.buffers, schedule_.store1.buffers};
    }
    const std::string kernel = problem_.gemm1 ? "back_to_back" : tiling_.splits > 0 ? "split_k" : "persistent";
    writer_.line(kernel, "_gemm<Config, ", join(settings, ", "), ">(", arguments, ");");

    const int64_t threads = warp_size * (tiling_.warps() + (problem_.gemm1 ? warpgroup_warps : 1));
    KernelSpec spec = writer_.finish({cat("hopper/device/", kernel, ".cuh")},
                                     {threads, tiling_.splits > 0 ? 1 : tiling_.ctas_per_sm, true},
                                     {{schedule_.ctas, 1, threads, schedule_.shared_bytes}});
    spec.cluster = tiling_.multicast ? 2 : std::max<int64_t>(tiling_.splits, 1);
    spec.takes_most_shared_memory = true;
    // Each element of a residual is read once, by the warp that then writes it.
    const NodeId residual = (gemm.stored ? gemm : *problem_.gemm1).epilogue.residual;
    if (residual != no_node && group_.graph.use_counts()[residual] == 1)
      spec.overwritable = {group_.input_index(residual)};
    return spec;
  }

 private:
  template <int Count>
  void declare_mainloop() {
    const GemmProblem& gemm = problem_.gemm;
    auto& params = writer_.param<MainloopParams<Count>>(instance("MainloopParams", Count), "mainloop");
    for (int i = 0; i < Count; ++i) set(params.gemms[i], gemm.inputs[i]);
    params.tiles_m = fast_divmod(schedule_.tiles_m);
    params.tiles_n = fast_divmod(schedule_.tiles_n);
    params.height = fast_divmod(gemm.image[0]);
    params.width = fast_divmod(gemm.image[1]);
    params.tiles = schedule_.tiles;
    params.k_tiles = gemm.k_tiles();
    params.stages = schedule_.stages;
    params.b_is_constant = problem_.has_constant_weights;
    writer_.bind_backward(params.backward);
  }

  void set(GemmOperands& to, const GemmInputs& from) {
    const int64_t b_rows = from.b_mn_major ? box_columns : tiling_.n / (tiling_.multicast ? 2 : 1);
    writer_.bind(to.a, from.a, with_box(from.a_map, tiling_.m()));
    writer_.bind(to.b, from.b, with_box(from.b_map, b_rows));
    to.k_tiles = from.k_tiles();
    to.tap_k_tiles = fast_divmod(from.tap_k_tiles());
    to.filter_width = fast_divmod(from.filter[1]);
    to.is_im2col = from.a_map.im2col.has_value();
    std::tie(to.stride_h, to.dilation_h, to.pad_h) = std::tie(from.stride[0], from.dilation[0], from.padding[0]);
    std::tie(to.stride_w, to.dilation_w, to.pad_w) = std::tie(from.stride[1], from.dilation[1], from.padding[1]);
    to.a_is_batched = problem_.gemm.batch > 1 && from.a_map.sizes[2] > 1;
    to.b_is_batched = problem_.gemm.batch > 1 && from.b_map.sizes[2] > 1;
  }

  /// Returns the parameters and the operation, as arguments.
  std::string declare_epilogue(const GemmProblem& gemm, StoreMode mode) {
    const Epilogue& epilogue = gemm.epilogue;
    const std::string name = cat("params", epilogue.result);
    auto& params =
        writer_.param<EpilogueParams<>>(cat("GemmEpilogue<", problem_.dtype, ", ", group_.graph[epilogue.result].dtype,
                                            ", ", epilogue.bias_type(), ", ", epilogue.residual != no_node, ", ",
                                            epilogue.has_loads(), ", StoreMode(", static_cast<int>(mode), ")>"),
                                        name);
    const auto bind = [&](auto& rows, TensorMap& map, NodeId id, bool uses_tma) {
      const int64_t stride = epilogue.row_stride(id).value_or(0);
      writer_.bind(rows, id, {stride});
      if (uses_tma) writer_.bind(map, id, {{gemm.n(), gemm.m, gemm.batch}, {stride, gemm.m * stride}, warp_rows});
    };
    if (gemm.stored) bind(params.result, params.result_map, epilogue.result, mode == StoreMode::tma);
    if (epilogue.residual != no_node)
      bind(params.residual, params.residual_map, epilogue.residual, tiling_.splits == 0);
    writer_.bind(params.bias, epilogue.bias);
    params.m = gemm.m;
    params.n = gemm.n();
    return cat("p.", name, ", ", epilogue.write(writer_, tiling_.splits > 0 ? 4 : 2));
  }

  const Group& group_;
  const Problem& problem_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  Writer writer_;
};

}  // namespace

KernelSpec gemm_kernel(const Group& group, const Problem& problem, const Schedule& schedule) {
  return GemmWriter(group, problem, schedule).write();
}

}  // namespace rabbet::detail::cuda::hopper
