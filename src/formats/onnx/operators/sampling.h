// Reading an image between its pixels.
#pragma once

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {

/// Keys' cubic kernel for distances up to 1, of numbers or of tensors.
template <class T>
T cubic_near(const T& distance, double a) {
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
}

/// The same from 1 to 2.
template <class T>
T cubic_far(const T& distance, double a) {
  return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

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
