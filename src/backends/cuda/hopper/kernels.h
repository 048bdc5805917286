#pragma once

#include "backends/cuda/codegen/kernel_spec.h"
#include "backends/cuda/hopper/tiling.h"

namespace rabbet::detail::cuda::hopper {

/// The source names the kernel's template and holds its epilogue. Sizes and the depth of the pipeline are parameters,
/// so that one binary serves many layers.
KernelSpec gemm_kernel(const Group& group, const Problem& problem, const Schedule& schedule);

/// A way to run a convolution on the kernel of device/halo.cuh.
struct HaloSchedule {
  int64_t rows;  ///< Of a tile.
  Shape tile;    ///< [y, x]
  Shape halo;
  Shape tiles;  ///< Images, planes, tiles down and tiles across.
  int64_t items;
  int64_t stage_bytes;
  int64_t weight_stages;
  double predicted_cycles;

  std::string name() const { return cat("halo", halo_tile_width, 'x', rows); }
};

/// The likeliest to be fastest first.
std::vector<HaloSchedule> halo_schedules(const Group& group, const Problem& problem, const Target& target);
KernelSpec halo_kernel(const Group& group, const Problem& problem, const HaloSchedule& schedule, const Target& target);

Fit attention_fit(const Group& group);
/// The likeliest to be fastest first.
std::vector<std::string> attention_candidates(const Group& group, const Target& target);
KernelSpec attention_kernel(const Group& group, const Target& target, const std::string& candidate);

bool suits_attention_gradient(const AttentionGradient& op, std::span<const TensorSpec> operands);
std::vector<std::string> attention_gradient_candidates(const Group& group);
std::vector<KernelSpec> attention_gradient_kernels(const Group& group, const Target& target,
                                                   const std::string& candidate);

/// A convolution's, or a matmul whose A is transposed.
bool is_weight_gradient(const Group& group);
Fit weight_gradient_fit(const Group& group);
std::vector<std::string> weight_gradient_candidates(const Group& group, const Target& target, Tune effort);
std::vector<KernelSpec> weight_gradient_kernels(const Group& group, const Target& target, const std::string& candidate);

}  // namespace rabbet::detail::cuda::hopper
