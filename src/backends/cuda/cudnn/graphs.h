#pragma once

#include "backends/cuda/cudnn/descriptor.h"
#include "plan/provider.h"

namespace rabbet::detail::cuda {

Fit conv_fit(const Group& group);

/// A convolution and its epilogue as a cuDNN operation graph, whose inner values are virtual.
Descriptor conv_graph(const Group& group, cudnnHandle_t handle);

Fit attention_fit(const Group& group);

/// Its last tensor is the scale, a float in host memory.
Descriptor attention_graph(const Group& group, cudnnHandle_t handle);

}  // namespace rabbet::detail::cuda
