// The sliding window of convolutions and pools.
#pragma once

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {

/// The attributes that they all share.
struct Window {
  Window(Call& call, const Shape& example, Integers sizes);

  static Integers per_axis(Call& call, std::string_view name, std::size_t count, std::int64_t otherwise);

  bool keeps_size() const { return auto_pad.starts_with("SAME"); }
  std::int64_t reach(std::size_t axis) const { return (size[axis] - 1) * dilations[axis] + 1; }

  /// An odd cell goes to the end under SAME_UPPER, and otherwise to the start.
  void share_padding(std::size_t axis, std::int64_t total);
  /// Under SAME, pads so that the result's size is the input's over the stride, rounded up.
  void resolve_padding(const Tensor& x);
  /// How many places it takes along each axis of an image.
  Shape places(const Shape& image) const;
  /// For each axis, where each cell of the window lies at each place: [cells, places]. Padding is outside the image.
  std::vector<Tensor> coordinates(const Shape& places) const;

  std::size_t axes;
  Integers size;
  Integers strides;
  Integers dilations;
  Integers pads;  ///< Every start, then every end.
  std::string_view auto_pad;
};

/// Row-major positions in an image, and its number of cells for those outside it.
Tensor cell_numbers(const std::vector<Tensor>& coordinates, const Shape& image);

/// The window of a filter over the node's first input.
Window filter_window(Call& call, const Tensor& weight);
/// The bias may be undefined.
Tensor with_bias(const Tensor& y, const Tensor& bias);
Tensor convolve(Call& call, const Window& window, const Tensor& x, const Tensor& weight, const Tensor& bias,
                ConvOptions options = {});

}  // namespace rabbet::detail::onnx
