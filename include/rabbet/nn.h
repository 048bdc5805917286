// Layers of neural networks. Images are [batch, channels, spatial...] with 1 to 3 spatial axes, in any layout.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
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
/// With the statistics of this batch. The stored ones, unless they are undefined, move toward those by `momentum`, in
/// place. The stored variance is the unbiased one.
Tensor batch_norm_training(const Tensor& x, const Tensor& mean, const Tensor& variance, const NormOptions& options = {},
                           double momentum = 0.1);

struct AttentionOptions {
  /// Optional. It broadcasts against the scores: true where a query may see a key, or floats to add.
  /// A query to which booleans show no key gives zeros.
  Tensor mask;
  bool causal = false;          ///< Query i sees the keys up to i.
  std::optional<double> scale;  ///< By default, 1 / sqrt of the keys' size.
};

/// softmax(q @ k^T * scale + mask) @ v, of [..., length, size]. The leading axes broadcast.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

struct CrossEntropyOptions {
  double smoothing = 0;    ///< The share of each label that is spread over all classes.
  bool keep_rows = false;  ///< Gives a loss for each label, in place of their mean.
};

/// The mean of -log_softmax(logits) at the labels, in f32 at least. The classes are the last axis, and the labels have
/// the shape of the others. A negative label leaves its row out.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options = {});

/// Zeroes each element with this probability, and scales the others to keep the mean. The seed is one integer, and the
/// same one drops the same elements on every device.
Tensor dropout(const Tensor& x, double probability, const Tensor& seed);
/// A u64 seed of its own for each `index`, such as a layer's.
Tensor derive_seed(const Tensor& seed, std::uint64_t index);

}  // namespace rabbet
