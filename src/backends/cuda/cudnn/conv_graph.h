#pragma once

#include "backends/cuda/cudnn/descriptor.h"
#include "graph/contraction.h"

namespace rabbet::detail::cuda {

/// A tensor's id is its place among the group's inputs, plus one. The output's follows theirs.
inline int64_t tensor_id(size_t operand) { return static_cast<int64_t>(operand) + 1; }

/// The group's epilogue, if cuDNN can fuse it.
std::optional<LinearEpilogue> cudnn_epilogue(const Group& group);

/// A convolution and its epilogue as a cuDNN operation graph, whose inner values are virtual.
Descriptor conv_graph(const Group& group, cudnnHandle_t handle);

}  // namespace rabbet::detail::cuda
