// What these kernels and their launches agree on.
#pragma once

#include "backends/cuda/runtime/device/sizes.h"

namespace rabbet::detail::cuda {

constexpr int most_stages = 16;
constexpr int barrier_bytes = box_alignment;  ///< Ahead of the stages.
/// What a warp's epilogue moves at a time.
constexpr int chunk_bytes = warp_rows * box_row_bytes;
/// Blocks that share a tile's depth exchange their sums in units of four floats a lane.
constexpr int unit_sums = 4 * warp_size;
constexpr int unit_bytes = 4 * unit_sums;

/// How a layer's results leave the registers.
enum class Exit : unsigned char {
  boxes,    ///< Through shared memory and the copy engine: narrow results with aligned rows.
  runs,     ///< The same for a tile as wide as a dense result: 16 rows at once, since boxes would split cache lines.
  vectors,  ///< Straight from registers.
  scalars,  ///< The same, where rows are not aligned or have an odd length.
  nowhere,  ///< The result only feeds the next product.
};

}  // namespace rabbet::detail::cuda
