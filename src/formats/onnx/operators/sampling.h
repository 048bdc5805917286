// Reading an image between its pixels.
#pragma once

#include "api/cubic.h"
#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {

/// For every sample at once: one of the cells that it reads, and that cell's share.
struct Tap {
  Tensor cell;
  Tensor weight;
};
using Taps = std::vector<Tap>;

/// Along one axis, on which whole positions are the cells' centres.
Taps linear_taps(const Tensor& position);
/// Makes the cells beyond an axis count as zeros.
Taps zero_outside(Taps taps, std::int64_t size);
/// Every pair, with the cells numbered row-major.
Taps crossed(const Taps& rows, const Taps& columns, std::int64_t row_length);
/// The weighted sum of what `gather` reads along an axis.
Tensor interpolate(const Tensor& cells, const Taps& taps, std::int64_t axis);

}  // namespace rabbet::detail::onnx
