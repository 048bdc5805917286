#pragma once

#include "backends/cuda/cudnn/descriptor.h"
#include "plan/provider.h"

namespace rabbet::detail::cuda {

Fit attention_fit(const Group& group);

/// Its last tensor is the scale, a float in host memory.
Descriptor attention_graph(const Group& group, cudnnHandle_t handle);

}  // namespace rabbet::detail::cuda
