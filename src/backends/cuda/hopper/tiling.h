// The ways to cut a problem into tiles, and a guess at which are fastest.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/hopper/device/params.h"
#include "backends/cuda/hopper/problem.h"

namespace rabbet::detail::cuda::hopper {

inline int64_t shared_bytes_for(int64_t ctas_per_sm, const Target& target) {
  return target.shared_bytes_per_sm / ctas_per_sm - reserved_shared_bytes;
}

/// See GemmConfig in device/mainloop.cuh.
struct Tiling {
  int64_t warpgroups;
  int64_t m_tiles;
  int64_t n;
  bool ping_pong = false;
  int64_t ctas_per_sm = 1;  ///< Its own, or to leave room for the next kernel's.
  int64_t splits = 0;       ///< For split-K. 0 for a persistent kernel.
  bool multicast = false;
  bool usual = false;    ///< Among the few that quick tuning compiles.
  bool keeps_b = false;  ///< A stage for each K tile, so that the weights are loaded once.

  int64_t m() const { return wgmma_m * warpgroups * m_tiles; }
  int64_t warps() const { return warpgroup_warps * warpgroups * (ping_pong ? 2 : 1); }
  /// For each thread, once the producer warpgroup has given up its own.
  int64_t consumer_registers() const;
  /// "128x256", and then whatever sets it apart.
  std::string name() const;
};

/// A tiling, applied to a problem.
struct Schedule {
  struct Store {
    StoreMode mode = StoreMode::none;
    int64_t buffers = 0;    ///< For each warp.
    int64_t residuals = 0;  ///< The units that a direct store holds in registers.
    int64_t run = 2;        ///< A lane's adjacent columns. For more than two, B is reordered: see device/codes.cuh.

    int64_t depth() const { return buffers + residuals; }
  };

  Tiling tiling;
  Store store;
  Store store1;
  int64_t mainloop_n = 0;  ///< The tile's, or the head GEMM's.
  int64_t n1 = 0;
  int64_t tiles_m = 0;  ///< Those of a multicast cluster count as one.
  int64_t tiles_n = 0;
  int64_t tiles = 0;
  int64_t ctas = 0;
  int64_t stages = 0;
  size_t shared_bytes = 0;
  double predicted_cycles = 0;
};

inline bool packs_codes(const GemmProblem& gemm, const Schedule::Store& store) {
  return store.run > 2 || gemm.epilogue.rows_in_one > 1;
}

/// Whether the producer is a whole warpgroup, so that its registers can go to consumers with many accumulators.
bool gives_up_registers(const Problem& problem, const Tiling& tiling);

/// Whether a merged group is likely to beat its parts.
bool pays(const Problem& problem, int64_t processors);

/// All that can run the problem, the likeliest to be fastest first.
std::vector<Schedule> schedules_for(const Problem& problem, const Group& group, const Target& target);

}  // namespace rabbet::detail::cuda::hopper
