// Layers of neural networks. Images are [batch, channels, spatial...] with 1 to 3 spatial axes, in any layout.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "rabbet/tensor.h"

namespace rabbet {

/// One number for all spatial axes, or one for each. Padding may also list every start and then every end.
struct PerAxis {
  PerAxis() = default;
  PerAxis(std::int64_t all) : values{all} {}
  PerAxis(std::initializer_list<std::int64_t> each) : values(each) {}
  PerAxis(std::vector<std::int64_t> each) : values(std::move(each)) {}
  std::vector<std::int64_t> values;
};

struct ConvOptions {
  PerAxis stride = 1;
  PerAxis padding = 0;
  PerAxis dilation = 1;
  std::int64_t groups = 1;
  bool flip = false;           ///< Reverses the filter: true convolution in place of cross-correlation.
  bool transposed = false;     ///< The weight is then [in channels, out channels / groups, filter...].
  PerAxis output_padding = 0;  ///< Added to the end of a transposed convolution's result.
};

/// The weight is [out channels, in channels / groups, filter...].
Tensor conv(const Tensor& x, const Tensor& weight, const ConvOptions& options = {});
/// y = alpha * conv(x, weight) + beta * y. With a beta of 0 the old values are not read.
void conv_accumulate(const Tensor& y, const Tensor& x, const Tensor& weight, double alpha, double beta,
                     const ConvOptions& options = {});
/// The shape that `conv` would give, or the error that it would throw.
Shape conv_shape(const Shape& x, const Shape& weight, const ConvOptions& options = {});

struct PoolOptions {
  PerAxis stride;  ///< The window, if not given.
  PerAxis padding = 0;
  PerAxis dilation = 1;
  bool ceil_mode = false;      ///< Keeps a last partial window, unless it starts in the padding.
  bool count_padding = false;  ///< An average divides by the padded cells too.
};

Tensor max_pool(const Tensor& x, const PerAxis& window, const PoolOptions& options = {});
Tensor average_pool(const Tensor& x, const PerAxis& window, const PoolOptions& options = {});

enum class Interpolation : std::uint8_t { nearest, linear, cubic };

struct ResizeOptions {
  Interpolation mode = Interpolation::linear;
  bool align_corners = false;  ///< Maps the corner pixels' centres onto each other, not the image's edges.
};

/// Resamples the spatial axes to `size`, as PyTorch's `interpolate` without antialiasing.
Tensor resize(const Tensor& x, const PerAxis& size, const ResizeOptions& options = {});

Tensor softmax(const Tensor& x, std::int64_t axis = -1);
Tensor log_softmax(const Tensor& x, std::int64_t axis = -1);

struct NormOptions {
  Tensor scale;  ///< Optional.
  Tensor bias;   ///< Optional.
  double epsilon = 1e-5;
};

/// Over the axes from `first_axis` to the last. Scale and bias broadcast against x.
Tensor layer_norm(const Tensor& x, const NormOptions& options = {}, std::int64_t first_axis = -1);
Tensor rms_norm(const Tensor& x, const NormOptions& options = {}, std::int64_t first_axis = -1);
/// Over each group of channels and the spatial axes. Scale and bias hold one value a channel.
Tensor group_norm(const Tensor& x, std::int64_t groups, const NormOptions& options = {});
/// With stored statistics. They, scale and bias hold one value a channel.
Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& variance, const NormOptions& options = {});

}  // namespace rabbet
