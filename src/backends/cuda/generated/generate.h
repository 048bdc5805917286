// The kernels for groups that need no tiling of their own: one for each kind of anchor.
#pragma once

#include "backends/cuda/codegen/writer.h"
#include "backends/cuda/generated/device/sizes.h"

namespace rabbet::detail::cuda {

/// For any group but Decompose and Custom. It needs no device.
Program generate(const Group& group, int processors);

Program generate_map(const Group& group);
Program generate_reduction(const Group& group, int processors);
/// For norms and softmaxes of short rows. Its source depends on their length.
bool can_sweep(const Group& group);
Program generate_sweep(const Group& group, int64_t most_blocks);
Program generate_scan(const Group& group, int processors);
Program generate_sort(const Group& group);
Program generate_attention(const Group& group);

}  // namespace rabbet::detail::cuda
