#include "backends/cuda/hopper/kernels.h"

#include <algorithm>

#include "backends/cuda/hopper/attention_epilogue.h"
#include "backends/cuda/hopper/codes.h"
#include "backends/cuda/hopper/column_sums.h"
#include "backends/cuda/hopper/deferred_norm.h"
#include "backends/cuda/hopper/operands.h"

namespace rabbet::detail::cuda::hopper {
namespace {

/// A filter's taps are its batch.
TensorMapSpec split_map(const GemmInputs& inputs) {
  const KLayout layout(inputs, true);
  const int64_t columns = inputs.b_map.sizes[1];
  const int64_t stride = f32_parts * layout.column_k;
  return {{f32_parts * layout.tap_k, columns, inputs.b_map.sizes[2]},
          {stride, inputs.b_strides[0] != 0 ? columns * stride : f32_parts * layout.tap_k}};
}

class GemmWriter {
 public:
  GemmWriter(const Group& group, const Problem& problem, const Schedule& schedule)
      : group_(group), problem_(problem), schedule_(schedule), tiling_(schedule.tiling), writer_(group) {}

  KernelSpec write() {
    const GemmProblem& gemm = problem_.gemm;
    const std::vector<GemmInputs>& inputs = problem_.first().inputs;
    inputs.size() == 1 ? declare_mainloop<1>() : declare_mainloop<2>();
    writer_.line("using Config = ",
                 instance("GemmConfig", problem_.element(group_.graph), tiling_.warpgroups, tiling_.m_tiles,
                          schedule_.mainloop_n, tiling_.ping_pong, tiling_.multicast, inputs[0].b_mn_major,
                          std::ranges::any_of(inputs, &GemmInputs::has_depth), name_of(inputs[0].groups),
                          problem_.attention.has_value(), problem_.splits_f32, k_steps(problem_, tiling_.splits == 0),
                          schedule_.store.run, tiling_.keeps_b),
                 ';');
    writer_.define_immediates();
    arguments_ = {"p.mainloop", problem_.attention ? declare_attention(writer_, group_.graph, gemm, *problem_.attention)
                                                   : declare_epilogue(gemm, schedule_.store, tiling_.n)};
    const bool moves_registers = gives_up_registers(problem_, tiling_);
    Shape settings{schedule_.store.depth(), moves_registers ? tiling_.consumer_registers() : 0};
    if (tiling_.splits > 0) settings = {tiling_.splits};
    if (problem_.splits_f32)
      arguments_.push_back(
          cat("SplitMainloop{{}, ", declare_sources(writer_, problem_, true), ", p.params", gemm.epilogue.result, '}'));
    if (is_8bit_float(problem_.dtype)) arguments_.emplace_back("PromotingMainloop{}");
    if (problem_.gemm1) {
      declare_back_to_back(*problem_.gemm1);
      settings = {tiling_.consumer_registers(), tiling_.n,           schedule_.n1, schedule_.store.depth(),
                  schedule_.store1.depth(),     schedule_.store1.run};
    }
    if (gemm.prologue) {
      arguments_.push_back(cat("prologue_of(", gemm.prologue->write(writer_, 2), ", ", writer_.integer(gemm.m), ", ",
                               writer_.integer(gemm.inputs[0].channels), ')'));
    }
    if (problem_.norm)
      arguments_.push_back("NoPrologue{}, " + declare_norm(writer_, group_.graph, gemm, *problem_.norm));
    if (problem_.sums)
      arguments_.push_back("NoPrologue{}, " + declare_column_sums(writer_, group_.graph, problem_, schedule_));
    const std::string kernel = problem_.gemm1 ? "back_to_back" : tiling_.splits > 0 ? "split_k" : "persistent";
    writer_.line(kernel, "_gemm<Config, ", join(settings, ", "), ">(", join(arguments_, ", "), ");");

    const bool has_spare_warps = moves_registers || (problem_.norm && problem_.norm->is_stored);
    const int64_t threads = warp_size * (tiling_.warps() + (has_spare_warps ? warpgroup_warps : 1));
    const std::string header = cat("hopper/device/", problem_.norm ? "deferred_norm" : kernel, ".cuh");
    std::vector<std::string_view> headers{header};
    if (problem_.attention) headers.emplace_back("hopper/device/attention_epilogue.cuh");
    if (problem_.sums) headers.emplace_back("hopper/device/column_sums.cuh");
    if (problem_.splits_f32) headers.emplace_back("hopper/device/split_mainloop.cuh");
    if (problem_.has_codes()) headers.emplace_back("hopper/device/codes.cuh");
    KernelSpec spec = writer_.finish(headers, {threads, tiling_.splits > 0 ? 1 : tiling_.ctas_per_sm, true},
                                     {{schedule_.ctas, 1, threads, schedule_.shared_bytes}});
    spec.cluster = tiling_.multicast ? 2 : std::max<int64_t>(tiling_.splits, 1);
    spec.takes_most_shared_memory = true;
    spec.overwritable = overwritable_of(group_, !gemm.stored && problem_.gemm1 ? *problem_.gemm1 : gemm);
    return spec;
  }

 private:
  void declare_back_to_back(const GemmProblem& gemm1) {
    const auto weights = [&](const GemmProblem& gemm, const std::string& name, const Schedule::Store& store,
                             int64_t rows) {
      TensorMapSpec map = packs_codes(gemm, store) ? codes_map(gemm.inputs[0], store.run) : gemm.inputs[0].b_map;
      if (problem_.dtype == DType::f32) map.strides[0] = map.sizes[0];  // once they are permuted
      writer_.bind(writer_.param<TensorMap>("TensorMap", name), gemm.inputs[0].b, with_box(map, rows));
      return "p." + name;
    };
    arguments_.push_back(weights(gemm1, "b1", schedule_.store1, schedule_.n1));
    arguments_.push_back(declare_epilogue(gemm1, schedule_.store1, schedule_.n1));
    if (!problem_.head) return;
    const std::string epilogue = declare_epilogue(*problem_.head, {}, schedule_.mainloop_n);
    arguments_.push_back(
        cat("HeadGemm{", epilogue, ", ", weights(problem_.gemm, "b0", schedule_.store, tiling_.n), '}'));
  }

  template <int Count>
  void declare_mainloop() {
    const GemmProblem& gemm = problem_.first();
    auto& params = writer_.param<MainloopParams<Count>>(instance("MainloopParams", Count), "mainloop");
    for (int i = 0; i < Count; ++i) set(params.gemms[i], gemm.inputs[i]);
    params.tiles_m = fast_divmod(schedule_.tiles_m);
    params.tiles_n = fast_divmod(schedule_.tiles_n);
    params.depth = fast_divmod(gemm.image[0]);
    params.height = fast_divmod(gemm.image[1]);
    params.width = fast_divmod(gemm.image[2]);
    bind_groups(writer_, params.groups, group_.graph, gemm.inputs[0]);
    params.tiles = schedule_.tiles;
    params.k_tiles = gemm.k_tiles();
    params.stages = schedule_.stages;
    params.b_is_constant = problem_.has_constant_weights;
    writer_.bind_backward(params.backward);
  }

  void set(GemmOperands& to, const GemmInputs& from) {
    const int64_t b_rows =
        from.b_mn_major || problem_.attention ? box_columns : schedule_.mainloop_n / (tiling_.multicast ? 2 : 1);
    writer_.bind(to.a, from.a, with_box(from.a_map, tiling_.m()));
    writer_.bind(to.b, from.b,
                 with_box(problem_.splits_f32                           ? split_map(from)
                          : packs_codes(problem_.gemm, schedule_.store) ? codes_map(from, schedule_.store.run)
                                                                        : from.b_map,
                          b_rows));
    to.k_tiles = from.k_tiles();
    to.tap_k_tiles = fast_divmod(from.tap_k_tiles());
    to.filter_height = fast_divmod(from.filter[1]);
    to.filter_width = fast_divmod(from.filter[2]);
    to.is_im2col = from.a_map.im2col.has_value();
    std::tie(to.z, to.y, to.x) = std::tuple(from.axis(0), from.axis(1), from.axis(2));
    to.a_is_batched = problem_.gemm.batch > 1 && from.a_map.sizes[2] > 1;
    to.b_is_batched = problem_.gemm.batch > 1 && from.b_map.sizes[2] > 1;
  }

  /// Returns the parameters and the operation, as arguments.
  std::string declare_epilogue(const GemmProblem& gemm, const Schedule::Store& store, int64_t n) {
    const StoreMode mode = store.mode;
    const auto map_of = [&](int64_t stride) {
      TensorMapSpec map{{gemm.n(), gemm.m, gemm.batch}, {stride, gemm.m * stride}, warp_rows};
      if (problem_.has_codes()) map.element = element_of(group_.graph[gemm.epilogue.result].dtype);
      return map;
    };
    const bool by_four =
        tiling_.splits > 0 || problem_.dtype == DType::f32 || mode == StoreMode::vector || store.run > 2;
    const bool maps_residual = problem_.has_codes() ? store.buffers > 0 : !by_four;
    return cuda::declare_epilogue(
        writer_, group_.graph, gemm,
        {mode, by_four ? 4 : 2, maps_residual, map_of, problem_.has_codes() && gemm.n() % n == 0});
  }

  const Group& group_;
  const Problem& problem_;
  const Schedule& schedule_;
  const Tiling& tiling_;
  Writer writer_;
  std::vector<std::string> arguments_;
};

}  // namespace

KernelSpec gemm_kernel(const Group& group, const Problem& problem, const Schedule& schedule) {
  return GemmWriter(group, problem, schedule).write();
}

}  // namespace rabbet::detail::cuda::hopper
