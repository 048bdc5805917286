// The ways to cut a problem into blocks, and a guess at which are fastest.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/hopper/device/sizes.h"
#include "backends/cuda/hopper/problem.h"

namespace rabbet::detail::cuda::hopper {

/// For each of so many blocks on an SM.
constexpr int64_t shared_bytes_for(int64_t blocks) { return (228 << 10) / blocks - reserved_shared_bytes; }

/// See device/pipeline.cuh.
struct Tiling {
  int64_t groups;
  int64_t slabs;
  int64_t columns;
  int64_t teams = 1;
  /// It takes this fraction of an SM: for so many of its own blocks, or to leave room for the next kernel's.
  int64_t share = 1;
  int64_t parts = 0;  ///< For device/split.cuh. 0 for a persistent kernel.
  bool paired = false;
  bool usual = false;  ///< Among the few that quick tuning compiles.

  int64_t rows() const { return slab_rows * groups * slabs; }
  int64_t warps() const { return group_warps * groups * teams; }
  /// For each multiplying thread of device/chained.cuh.
  int64_t chained_registers() const;
  /// "128x256", and then whatever sets it apart.
  std::string name() const;
};

/// A tiling, applied to a problem.
struct Schedule {
  struct Outlet {
    Exit exit = Exit::nowhere;
    int64_t buffers = 0;  ///< For each warp.
  };

  Tiling tiling;
  Outlet outlet;
  Outlet sequel_outlet;
  int64_t sequel_columns = 0;
  int64_t row_tiles = 0;  ///< Those of a pair count as one.
  int64_t column_tiles = 0;
  int64_t tiles = 0;
  int64_t blocks = 0;
  int64_t stages = 0;
  size_t shared_bytes = 0;
  double predicted_cycles = 0;
};

/// All that can run the problem, the likeliest to be fastest first.
std::vector<Schedule> schedules_for(const Problem& problem, const Group& group, int processors);

}  // namespace rabbet::detail::cuda::hopper
