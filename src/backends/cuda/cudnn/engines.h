// cuDNN's engines, under names such as "eng23_k2=1_k13=4": the engine's number, and the value of each of its knobs.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/cudnn/descriptor.h"

namespace rabbet::detail::cuda {

/// The heuristic's suggestions, best first, without those that would change the numbers.
/// Tensor cores round f32 operands, so `exact_f32` leaves them out.
std::vector<std::string> suggested_engines(const Descriptor& graph, cudnnBackendHeurMode_t mode, bool exact_f32,
                                           size_t most);

/// Throws if the engine cannot run the graph.
Descriptor execution_plan(const Descriptor& graph, const std::string& engine, cudnnHandle_t handle);

}  // namespace rabbet::detail::cuda
