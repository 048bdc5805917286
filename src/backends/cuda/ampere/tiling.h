// The ways to cut a GEMM into tiles, and a guess at which are fastest.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/codegen/gemm_problem.h"

namespace rabbet::detail::cuda::ampere {

/// See GemmConfig in device/mainloop.cuh.
struct Tiling {
  int64_t warps_m;
  int64_t warps_n;
  int64_t warp_m;
  int64_t warp_n;
  int64_t slices = 1;
  int64_t stages = 3;

  int64_t m() const { return warps_m * warp_m; }
  int64_t n() const { return warps_n * warp_n; }
  int64_t threads() const { return warps_m * warps_n * slices * warp_size; }
  /// As in "128x64-warps4-stages3", or "16x32-warps8-slices8-stages3".
  std::string name() const;
};

/// A tiling, applied to a problem.
struct Schedule {
  Tiling tiling;
  int64_t tiles_m = 0;
  int64_t tiles_n = 0;
  int64_t shared_bytes = 0;
  int64_t ctas_per_sm = 1;  ///< That its registers must allow.
  double predicted_cycles = 0;
};

/// All that can run the problem, the likeliest to be fastest first.
std::vector<Schedule> schedules_for(const GemmChain& chain, const Target& target);

}  // namespace rabbet::detail::cuda::ampere
