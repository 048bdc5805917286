#pragma once

#include "graph/group.h"

namespace rabbet::detail::cuda {

/// Whether an FFT is as fast as plain sums, which need no library.
inline bool is_short_transform(const Group& group) { return group.input(0).shape.end()[-2] <= 32; }

}  // namespace rabbet::detail::cuda
