// Sizes that the hardware sets. A sizes.h is read by NVRTC and by the host code that lays out a launch.
#pragma once

namespace rabbet::detail::cuda {

constexpr int warp_size = 32;

/// A TMA descriptor: see runtime/tensor_map.h. A kernel must leave it among its parameters.
struct alignas(64) TensorMap {
  long long opaque[16];
};

/// A row of a box that TMA moves, swizzled so that the tensor cores read it with no bank conflict.
constexpr int box_columns = 64;
constexpr int box_row_bytes = 2 * box_columns;
/// The swizzle repeats every eight rows, so boxes start at multiples of this.
constexpr int box_alignment = 8 * box_row_bytes;

constexpr int warpgroup_warps = 4;
constexpr int warpgroup_threads = warpgroup_warps * warp_size;
constexpr int warp_rows = 16;
constexpr int wgmma_m = warpgroup_warps * warp_rows;  ///< The rows of an M tile, which one wgmma covers.

}  // namespace rabbet::detail::cuda
