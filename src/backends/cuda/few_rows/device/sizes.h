// What these kernels and their launches agree on.
#pragma once

namespace rabbet::detail::cuda {

constexpr int step_terms = 32;  ///< A quad of lanes loads these at once, 16 bytes each.

constexpr int few_rows_most_warps = 16;

constexpr int pooled_row_parts = 8;        ///< The blocks of a cluster, and the warps of a block.
constexpr int pooled_row_warp_pixels = 8;  ///< At most.

}  // namespace rabbet::detail::cuda
