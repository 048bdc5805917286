// What the kernel and its launch agree on.
#pragma once

#include "backends/cuda/codegen/device/gemm_params.h"

namespace rabbet::detail::cuda {

/// Of a column's split weights in a stage. 16 more bytes avoid bank conflicts.
constexpr int split_row_bytes = 2 * f32_parts * split_k_tile + 16;

struct TileParams {
  FastDivmod tiles_m, tiles_n;
  bool backward;
};

}  // namespace rabbet::detail::cuda
