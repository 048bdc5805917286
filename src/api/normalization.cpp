// Softmax and the norms. Their statistics are f32 at least, and each fuses into one kernel.
#include "api/composites.h"
#include "rabbet/nn.h"
#include "rabbet/reductions.h"

namespace rabbet {

using namespace detail;

namespace {

void check_floats(std::string_view name, const Tensor& x) {
  if (!is_floating(x.dtype())) fail(name, ": expects floats, but got ", x.spec());
}

Tensor any_softmax(std::string_view name, const Tensor& x, int64_t axis, bool logarithm) {
  check_floats(name, x);
  return dispatch(Softmax{normalize_axis(name, axis, x.rank()), logarithm, x.dtype()}, {x});
}

Tensor scaled_and_shifted(Tensor x, const Tensor& scale, const Tensor& bias) {
  if (scale.defined()) x = x * scale;
  return bias.defined() ? x + bias : x;
}

Axes axes_from(int64_t first, int64_t rank) {
  Axes axes = row_major_order(rank);
  return {axes.begin() + first, axes.end()};
}

Tensor wide_variance(const Tensor& centred, const Axes& over) {
  return wide_mean(square(cast(centred, compute_type(centred.dtype()))), over);
}

Axes all_but_channels(int64_t rank) {
  Axes axes = row_major_order(rank);
  axes.erase(axes.begin() + 1);
  return axes;
}

Tensor norm_of(std::vector<Tensor> operands, Norm::Kind kind, int64_t first_axis_or_groups,
               const NormOptions& options) {
  if (options.scale.defined()) operands.push_back(options.scale);
  if (options.bias.defined()) operands.push_back(options.bias);
  const Norm op{kind, first_axis_or_groups, options.epsilon, options.scale.defined(), options.bias.defined()};
  // A statistic's count of terms must come from the length, and a composite knows only its shape.
  const Sizes shape = followed_shape(operands[0]);
  const bool counts_a_length =
      kind != Norm::batch && any_varies(std::span(shape).subspan(kind == Norm::group ? 2 : first_axis_or_groups));
  return counts_a_length ? decomposition(op, operands) : dispatch(op, operands);
}

Tensor trailing_norm(std::string_view name, const Tensor& x, const NormOptions& options, int64_t first_axis,
                     Norm::Kind kind) {
  check_floats(name, x);
  for (const Tensor& factor : {options.scale, options.bias}) {
    if (factor.defined() && !broadcasts_to(factor, x))
      fail(name, ": scale and bias must broadcast to the input ", x.shape(), ", but one is ", factor.shape());
  }
  return norm_of({x}, kind, normalize_axis(name, first_axis, x.rank()), options);
}

void check_channels(std::string_view name, const Tensor& x, std::initializer_list<Tensor> per_channel) {
  check_floats(name, x);
  if (x.rank() < 2) fail(name, ": input ", x.shape(), " must be [batch, channels, ...]");
  for (const Tensor& values : per_channel) {
    if (values.defined() && values.shape() != Shape{x.dim(1)})
      fail(name, ": input ", x.shape(), " has ", x.dim(1), " channels, but a parameter has shape ", values.shape());
  }
}

/// Values for the channel axes of a tensor with `spatial` axes after them.
Tensor along_channels(const Tensor& values, Shape channels, int64_t spatial) {
  channels.insert(channels.end(), spatial, 1);
  return values.defined() ? reshape(values, channels) : values;
}

}  // namespace

Tensor detail::decomposition(const Softmax& op, Operands in) {
  if (in[0].size() == 0) return cast(in[0], op.dtype);
  // Less its maximum, so that no exponential overflows.
  const Tensor shifted = in[0] - dispatch(Reduce{Reduction::max, {op.axis}, compute_type(in[0].dtype())}, in);
  const Tensor powers = exp(shifted);
  const Tensor total = sum(powers, {op.axis}, {.keep_dims = true});
  return cast(op.logarithm ? shifted - log(total) : powers * reciprocal(total), op.dtype);
}

Tensor detail::decomposition(const Norm& op, Operands in) {
  const Tensor& x = in[0];
  if (op.kind == Norm::batch) {
    const Tensor scale = op.has_scale ? in[3] : Tensor();
    const Tensor bias = op.has_bias ? in.back() : Tensor();
    const DType real = compute_type(x.dtype());
    const auto spread = [&](const Tensor& values) { return along_channels(values, {x.dim(1)}, x.rank() - 2); };
    const Tensor gain = scaled_and_shifted(rsqrt(cast(in[2], real) + op.epsilon), scale, {});
    return cast(scaled_and_shifted(x - spread(cast(in[1], real)), spread(gain), spread(bias)), x.dtype());
  }
  const NormParts parts(op, in);
  if (op.kind == Norm::batch_training) {
    const Tensor gain = scaled_and_shifted(parts.inverse_deviation, parts.scale, {});
    return cast(scaled_and_shifted(parts.centred, gain, parts.bias), x.dtype());
  }
  const Tensor normal = parts.centred * parts.inverse_deviation;
  const Tensor result = cast(scaled_and_shifted(normal, parts.scale, parts.bias), x.dtype());
  return op.kind == Norm::group ? reshape_to(result, followed_shape(x)) : result;
}

detail::NormParts::NormParts(const Norm& op, Operands in)
    : scale(op.has_scale ? in[1] : Tensor()), bias(op.has_bias ? in.back() : Tensor()) {
  Tensor x = in[0];
  const int64_t rank = x.rank();
  if (op.kind == Norm::layer || op.kind == Norm::rms) {
    over = axes_from(op.first_axis_or_groups, rank);
  } else {
    Shape channels{x.dim(1)};
    over = all_but_channels(rank);
    if (op.kind == Norm::group) {
      channels = {op.first_axis_or_groups, x.dim(1) / op.first_axis_or_groups};
      Sizes grouped = followed_shape(x);
      grouped.insert(grouped.erase(grouped.begin() + 1), channels.begin(), channels.end());
      x = reshape_to(x, grouped);
      over = axes_from(2, rank + 1);
    }
    for (Tensor* values : {&scale, &bias}) *values = along_channels(*values, channels, rank - 2);
  }
  centred = op.kind == Norm::rms ? x : x - wide_mean(x, over);
  inverse_deviation = rsqrt(wide_variance(centred, over) + op.epsilon);
}

Tensor softmax(const Tensor& x, int64_t axis) { return any_softmax("softmax", x, axis, false); }
Tensor log_softmax(const Tensor& x, int64_t axis) { return any_softmax("log_softmax", x, axis, true); }

Tensor layer_norm(const Tensor& x, const NormOptions& options, int64_t first_axis) {
  return trailing_norm("layer_norm", x, options, first_axis, Norm::layer);
}

Tensor rms_norm(const Tensor& x, const NormOptions& options, int64_t first_axis) {
  return trailing_norm("rms_norm", x, options, first_axis, Norm::rms);
}

Tensor group_norm(const Tensor& x, int64_t groups, const NormOptions& options) {
  check_channels("group_norm", x, {options.scale, options.bias});
  if (groups < 1 || x.dim(1) % groups != 0)
    fail("group_norm: ", groups, " groups do not divide the channels of ", x.shape());
  return norm_of({x}, Norm::group, groups, options);
}

Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& variance, const NormOptions& options) {
  check_channels("batch_norm", x, {mean, variance, options.scale, options.bias});
  return norm_of({x, mean, variance}, Norm::batch, 0, options);
}

Tensor batch_norm_training(const Tensor& x, const Tensor& mean, const Tensor& variance, const NormOptions& options,
                           double momentum) {
  check_channels("batch_norm_training", x, {mean, variance, options.scale, options.bias});
  for (const Tensor& stored : {mean, variance}) {
    if (stored.defined() && !is_floating(stored.dtype()))
      fail("batch_norm_training: the stored statistics must be floats, but one is ", stored.spec());
  }
  if (!(momentum >= 0 && momentum <= 1)) fail("batch_norm_training: the momentum ", momentum, " must lie in [0, 1]");
  const Axes over = all_but_channels(x.rank());
  const auto count = static_cast<double>(element_count(permuted(x.shape(), over)));
  if (count < 2) fail("batch_norm_training: input ", x.shape(), " has fewer than two values for each channel");
  // The stored statistics go first, so that they join the kernel that takes the sums.
  const auto move_toward = [&](const Tensor& stored, const Tensor& found, double factor) {
    const Tensor old = reshape(stored, found.shape());
    stored.copy_from(reshape(old * (1 - momentum) + found * (momentum * factor), stored.shape()));
  };
  if (mean.defined()) move_toward(mean, wide_mean(x, over), 1);
  if (variance.defined()) move_toward(variance, wide_variance(x - wide_mean(x, over), over), count / (count - 1));
  return norm_of({x}, Norm::batch_training, 0, options);
}

}  // namespace rabbet
