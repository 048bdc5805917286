// Sets up the kernel of device/strips.cuh.
#include <algorithm>

#include "backends/cuda/stem/problem.h"

namespace rabbet::detail::cuda {
namespace {

struct StripConfig {
  int64_t columns;  ///< Of the convolution, in a strip.
  int64_t resident_blocks;
};

bool suits_strips(const StemProblem::Axis& axis) {
  return axis.filter <= 8 && axis.stride == 2 && axis.dilation == 1 && axis.pool == 3 && axis.pool_stride == 2 &&
         axis.pool_padding <= 1;
}

/// A strip's first pooled pixel lacks its left column, and so is of use only where that is padding.
int64_t strip_count(const StemProblem& problem, int64_t columns) {
  return std::max<int64_t>(ceil_div(problem.x.result - problem.x.pool_padding, columns / 2 - 1), 1);
}

/// How the pooled rows of all strips are dealt to the blocks.
struct Shares {
  Shares(const StemProblem& problem, const StripConfig& config, const DeviceProperties& device)
      : rows{problem.images, strip_count(problem, config.columns), problem.y.result},
        channel_blocks(ceil_div(problem.channels(), wgmma_m)),
        rows_a_block(ceil_div(element_count(rows) * channel_blocks, device.processors * config.resident_blocks)),
        blocks(ceil_div(element_count(rows), rows_a_block)) {}

  Shape rows;
  int64_t channel_blocks;
  int64_t rows_a_block;
  int64_t blocks;
};

/// A guess at the work of the busiest SM, in convolved pixels.
int64_t cost(const StemProblem& problem, const StripConfig& config, const DeviceProperties& device) {
  constexpr int64_t row_overhead = 16;
  const Shares shares(problem, config, device);
  const int64_t together = ceil_div(shares.blocks * shares.channel_blocks, device.processors);
  // Some of a block's time is not hidden by the others.
  return (2 * together + 1) * (2 * shares.rows_a_block + 1) * (config.columns + row_overhead);
}

KernelSpec write(const Group& group, const StemProblem& problem, const StripConfig& config,
                 const DeviceProperties& device) {
  constexpr int64_t vector_width = 2;
  const Shares shares(problem, config, device);
  Writer writer(group);
  auto& params =
      writer.param<StripsParams<>>(problem.kernel_type(group, "Strips", {config.columns}, vector_width), "kernel");
  params.rows = index_space<3>(shares.rows);
  params.rows_a_block = shares.rows_a_block;
  problem.call(writer, params.stem, group, vector_width, vector_width);
  const size_t shared_bytes =
      (ceil_div(problem.y.filter, 2) + 1) * config.columns * box_row_bytes * (problem.is_tf32 ? 2 : 1) + box_alignment;
  KernelSpec spec = writer.finish({"stem/device/strips.cuh"},
                                  {warpgroup_threads, config.resident_blocks, problem.has_constant_filters},
                                  {{shares.blocks, shares.channel_blocks, warpgroup_threads, shared_bytes}});
  spec.takes_most_shared_memory = problem.is_small_for(device);
  return spec;
}

}  // namespace

bool has_strips(const StemProblem& problem, const Target& target) {
  return target.has_wgmma && suits_strips(problem.y) && suits_strips(problem.x);
}

std::vector<StemCandidate> strip_candidates(const StemProblem& problem, const DeviceProperties& device) {
  if (!has_strips(problem, Target::gpu(device))) return {};
  std::vector<StripConfig> configs{{112, 3}, {112, 2}, {64, 3}, {64, 2}, {32, 4}};
  if (problem.is_tf32) configs = {{64, 2}, {32, 2}};  // the filters take twice the registers
  std::ranges::stable_sort(configs, {}, [&](const StripConfig& config) { return cost(problem, config, device); });
  std::vector<StemCandidate> candidates;
  candidates.reserve(configs.size());
  for (const StripConfig& config : configs) {
    candidates.push_back({cat("strips-n", config.columns, "-b", config.resident_blocks),
                          [=](const Group& group) { return write(group, problem, config, device); }});
  }
  return candidates;
}

}  // namespace rabbet::detail::cuda
