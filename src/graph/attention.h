// Masks that fill attention's scores, where others are added to them.
#pragma once

#include "graph/graph.h"

namespace rabbet::detail {

/// A bias from here down absorbs any finite score. softmax.cuh has the same number.
constexpr double hiding_bias = -1e20;

/// An Attention names its bias a second time if that holds fills. Where it hides a key it then takes the place of the
/// score, which may be NaN or infinite.
inline bool bias_fills(const Node& attention) { return attention.operands.size() > 4; }

}  // namespace rabbet::detail
