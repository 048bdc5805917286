#include "backends/cuda/ampere/tiling.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/ampere/device/params.h"
#include "backends/cuda/codegen/gemm_operands.h"
#include "backends/cuda/codegen/tile_ranking.h"

namespace rabbet::detail::cuda::ampere {
namespace {

// Warps down and across, their tile, slices, stages. Shared memory may allow fewer stages.
constexpr std::array<Tiling, 22> tilings{
    {{2, 4, 64, 64},       {4, 1, 64, 64, 1, 2}, {2, 2, 64, 64, 1, 2}, {2, 2, 64, 64},       {4, 2, 32, 64},
     {4, 1, 32, 64, 1, 2}, {2, 2, 64, 32},       {2, 2, 32, 64},       {2, 2, 32, 32},       {4, 1, 32, 32},
     {4, 1, 32, 16},       {4, 2, 16, 32, 1, 4}, {4, 1, 16, 32, 1, 5}, {2, 2, 32, 32, 2, 4}, {2, 2, 16, 32, 2, 5},
     {2, 2, 16, 16, 2, 5}, {2, 1, 32, 32, 4},    {2, 1, 16, 32, 4, 4}, {2, 1, 16, 16, 4, 5}, {1, 1, 16, 32, 8},
     {1, 1, 16, 16, 8, 5}, {1, 1, 16, 16, 16, 2}}};

int64_t k_tiles_of(const GemmInputs& inputs) { return KLayout(inputs, false).column_k / inputs.k_tile(); }

int64_t stage_bytes(const Tiling& tiling, const GemmChain& chain) {
  return tiling.m() * box_row_bytes + tiling.n() * (chain.splits_f32 ? split_row_bytes : box_row_bytes);
}

/// It only orders the candidates. An SM multiplies about 1,024 pairs of halves a cycle, loads 45 bytes from the L2
/// cache and 128 from shared memory, and waits some 900 cycles for a load.
double predicted_cycles(const GemmChain& chain, const Schedule& schedule, int64_t resident, int processors) {
  const Tiling& tiling = schedule.tiling;
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const double area = real(tiling.m() * tiling.n());
  const double multiplying = area / 16 * (chain.splits_f32 ? 3 : 1);
  const double splitting = chain.dtype == DType::f32 ? real(tiling.m() * tiling.warps_n) * 1.6 : 0;
  const double reading =
      real(tiling.warps_m * tiling.warps_n * (tiling.warp_m + tiling.warp_n) + tiling.m() + tiling.n());
  const double k_tile =
      std::max({multiplying + splitting + reading / 4, reading, real(stage_bytes(tiling, chain)) / 45});
  double k_tiles = 0;
  double waiting = tiling.slices > 1 ? 300 : 0;
  for (const GemmInputs& inputs : chain.gemm.inputs) {
    const int64_t turns = ceil_div(k_tiles_of(inputs), tiling.slices);
    k_tiles += real(k_tiles_of(inputs));
    waiting += 900 * real(ceil_div(turns, tiling.stages - 1)) + real(turns * (100 + tiling.warp_m * tiling.warp_n / 4));
  }
  const double finishing = area * real(6 + chain.epilogue_instructions) / 100;
  const int64_t share = ceil_div(chain.gemm.batch * schedule.tiles_m * schedule.tiles_n, processors);
  return std::hypot(real(share) * (k_tiles * k_tile + finishing + real(tiling.threads())),
                    real(ceil_div(share, resident)) * (waiting + finishing));
}

std::optional<Schedule> schedule_of(Tiling tiling, const GemmChain& chain, const Target& target) {
  const GemmProblem& gemm = chain.gemm;
  const int64_t k_tiles = k_tiles_of(*std::ranges::max_element(gemm.inputs, {}, k_tiles_of));
  const GemmInputs& first = gemm.inputs[0];
  const int64_t accumulators = tiling.warp_m * tiling.warp_n / warp_size;
  if (tiling.slices > k_tiles || (tiling.n() >= 2 * gemm.n() && tiling.n() > 16) ||
      ((chain.splits_f32 || is_8bit_float(chain.dtype)) && tiling.warp_m > 32) ||
      (first.groups != Groups::none && first.group_filters % tiling.n() != 0))
    return std::nullopt;
  const int64_t room = target.shared_bytes_per_sm - reserved_shared_bytes;
  const int64_t all_slices = tiling.slices * stage_bytes(tiling, chain);
  tiling.stages = std::min(tiling.stages, room / all_slices);
  if (tiling.stages < 2) return std::nullopt;

  Schedule schedule{tiling, ceil_div(gemm.m, tiling.m()), ceil_div(gemm.n(), tiling.n())};
  const int64_t partials = tiling.slices > 1 ? 4 * accumulators * tiling.threads() : 0;
  schedule.shared_bytes = std::max(std::min(tiling.stages, ceil_div(k_tiles, tiling.slices)) * all_slices, partials);
  const int64_t held = chain.splits_f32 ? 2 * tiling.warp_m : is_8bit_float(chain.dtype) ? tiling.warp_m : 0;
  const int64_t registers = std::min<int64_t>(accumulators + held + 96, 255);
  schedule.ctas_per_sm = std::max<int64_t>(register_file / (round_up(registers, 8) * tiling.threads()), 1);
  const int64_t resident =
      std::min(schedule.ctas_per_sm, target.shared_bytes_per_sm / (schedule.shared_bytes + reserved_shared_bytes));
  schedule.predicted_cycles = predicted_cycles(chain, schedule, resident, target.processors);
  return schedule;
}

}  // namespace

std::string Tiling::name() const {
  return cat(m(), 'x', n(), "-warps", threads() / warp_size, slices > 1 ? cat("-slices", slices) : "", "-stages",
             stages);
}

std::vector<Schedule> schedules_for(const GemmChain& chain, const Target& target) {
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : tilings) {
    const std::optional<Schedule> schedule = schedule_of(tiling, chain, target);
    const auto name = [](const Schedule& one) { return one.tiling.name(); };
    if (schedule && !contains(schedules, name(*schedule), name)) schedules.push_back(*schedule);
  }
  std::ranges::stable_sort(schedules, {}, &Schedule::predicted_cycles);
  return schedules;
}

}  // namespace rabbet::detail::cuda::ampere
