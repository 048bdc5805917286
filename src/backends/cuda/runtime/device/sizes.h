// Sizes that the hardware sets. A sizes.h is read by NVRTC and by the host code that lays out a launch.
#pragma once

namespace rabbet::detail::cuda {

constexpr int warp_size = 32;

/// A row of a box that Hopper's copy engine moves, swizzled so that the tensor cores read it with no bank conflict.
constexpr int box_columns = 64;
constexpr int box_row_bytes = 2 * box_columns;
/// The swizzle repeats every eight rows, so boxes start at multiples of this.
constexpr int box_alignment = 8 * box_row_bytes;

/// A group of warps multiplies a slab of rows with one wgmma.
constexpr int group_warps = 4;
constexpr int group_threads = group_warps * warp_size;
constexpr int warp_rows = 16;
constexpr int slab_rows = group_warps * warp_rows;

}  // namespace rabbet::detail::cuda
