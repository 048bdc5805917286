// What the attention operators share. Heads that are apart have the axes [batch, heads, length, size].
#pragma once

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {

/// From [batch, length, heads * size], and back.
Tensor split_heads(const Tensor& x, std::int64_t heads);
Tensor merge_heads(const Tensor& x);
/// Neighbours share a head, so that there are `heads` of them.
Tensor share_heads(const Tensor& x, std::int64_t heads);

/// The rotary embedding of each head's first values. The angles' cosines and sines are [batch, length, pairs], where
/// the batch may be 1. A pair is two neighbours if `interleaved`, and else half the turned width apart.
Tensor rotated(const Tensor& x, const Tensor& cosine, const Tensor& sine, bool interleaved);

}  // namespace rabbet::detail::onnx
