// What the kernel and its launch agree on.
#pragma once

#include "backends/cuda/runtime/device/sizes.h"

namespace rabbet::detail::cuda {

constexpr int decoding_warps = 8;
constexpr int decoding_threads = decoding_warps * warp_size;
constexpr int decoding_most_nodes = 96;  ///< In the formula of a query, or of the new key or value.

/// The floats of a partial result for one query: its output, its largest score and its sum of weights.
constexpr int partial_floats(int head_size) { return head_size + 8; }

/// An mbarrier, the queries, the new key and value, and the partial results of each warp and each CTA.
constexpr int decoding_shared_bytes(int head_size, int rows, int splits) {
  return 16 + 4 * ((rows + 2) * head_size + rows * (decoding_warps + splits) * partial_floats(head_size));
}

}  // namespace rabbet::detail::cuda
