// Which of a graph's nodes Rabbet takes.
#pragma once

#include <vector>

#include "apis.h"

namespace rabbet::plugin {

/// Groups of nodes that can each become one. The log hears why any other node is left to onnxruntime.
std::vector<std::vector<const OrtNode*>> claimed_groups(Ort::ConstGraph graph, const RabbetOptions* options,
                                                        const OrtLogger* logger);

}  // namespace rabbet::plugin
