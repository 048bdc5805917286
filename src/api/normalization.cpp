// Softmax and the norms. Their statistics are f32 at least, and each fuses into one kernel.
#include "api/statistics.h"
#include "rabbet/nn.h"
#include "rabbet/reductions.h"

namespace rabbet {

using namespace detail;

namespace {

void check_floats(std::string_view name, const Tensor& x) {
  if (!is_floating(x.dtype())) fail(name, ": expects floats, but got ", x.spec());
}

/// `finish` gets x less its maximum, so that no exponential overflows.
Tensor exponential(std::string_view name, const Tensor& x, int64_t axis, Tensor (*finish)(const Tensor&, const Axes&)) {
  check_floats(name, x);
  const Axes over{normalize_axis(name, axis, x.rank())};
  if (x.size() == 0) return clone(x);
  return dispatch({name, Key().add(over)}, {x}, [&](Operands in) {
    return cast(finish(in[0] - dispatch(Reduce{Reduction::max, over, compute_type(x.dtype())}, in), over), x.dtype());
  });
}

Tensor scaled_and_shifted(Tensor x, const Tensor& scale, const Tensor& bias) {
  if (scale.defined()) x = x * scale;
  return bias.defined() ? x + bias : x;
}

Axes axes_from(int64_t first, int64_t rank) {
  Axes axes = row_major_order(rank);
  return {axes.begin() + first, axes.end()};
}

Tensor standardized(const Tensor& x, const Axes& over, double epsilon, bool centre) {
  const Tensor centred = centre ? x - wide_mean(x, over) : x;
  return centred * rsqrt(wide_mean(square(cast(centred, compute_type(centred.dtype()))), over) + epsilon);
}

Tensor trailing_norm(std::string_view name, const Tensor& x, const NormOptions& options, int64_t first_axis,
                     bool centre) {
  check_floats(name, x);
  const Axes over = axes_from(normalize_axis(name, first_axis, x.rank()), x.rank());
  for (const Tensor& factor : {options.scale, options.bias}) {
    if (factor.defined() && broadcast_shapes(x.shape(), factor.shape()) != x.shape()) {
      fail(name, ": scale and bias must broadcast to the input ", x.shape(), ", but one is ", factor.shape());
    }
  }
  return dispatch({name, Key().add(over, options.epsilon)}, {x, options.scale, options.bias}, [&](Operands in) {
    return cast(scaled_and_shifted(standardized(in[0], over, options.epsilon, centre), in[1], in[2]), x.dtype());
  });
}

void check_channels(std::string_view name, const Tensor& x, std::initializer_list<Tensor> per_channel) {
  check_floats(name, x);
  if (x.rank() < 2) fail(name, ": input ", x.shape(), " must be [batch, channels, ...]");
  for (const Tensor& values : per_channel) {
    if (values.defined() && values.shape() != Shape{x.dim(1)}) {
      fail(name, ": input ", x.shape(), " has ", x.dim(1), " channels, but a parameter has shape ", values.shape());
    }
  }
}

/// Values for the channel axes of a tensor with `spatial` axes after them.
Tensor along_channels(const Tensor& values, Shape channels, int64_t spatial) {
  channels.insert(channels.end(), spatial, 1);
  return values.defined() ? reshape(values, channels) : values;
}

}  // namespace

Tensor softmax(const Tensor& x, int64_t axis) {
  return exponential("softmax", x, axis, [](const Tensor& shifted, const Axes& over) {
    const Tensor powers = exp(shifted);
    return powers * reciprocal(sum(powers, over, {.keep_dims = true}));
  });
}

Tensor log_softmax(const Tensor& x, int64_t axis) {
  return exponential("log_softmax", x, axis, [](const Tensor& shifted, const Axes& over) {
    return shifted - log(sum(exp(shifted), over, {.keep_dims = true}));
  });
}

Tensor layer_norm(const Tensor& x, const NormOptions& options, int64_t first_axis) {
  return trailing_norm("layer_norm", x, options, first_axis, true);
}

Tensor rms_norm(const Tensor& x, const NormOptions& options, int64_t first_axis) {
  return trailing_norm("rms_norm", x, options, first_axis, false);
}

Tensor group_norm(const Tensor& x, int64_t groups, const NormOptions& options) {
  check_channels("group_norm", x, {options.scale, options.bias});
  if (groups < 1 || x.dim(1) % groups != 0)
    fail("group_norm: ", groups, " groups do not divide the channels of ", x.shape());
  return dispatch(
      {"group_norm", Key().add(groups, options.epsilon)}, {x, options.scale, options.bias}, [&](Operands in) {
        const Shape channels{groups, x.dim(1) / groups};
        Shape grouped = x.shape();
        grouped.insert(grouped.erase(grouped.begin() + 1), channels.begin(), channels.end());
        const Tensor normal = standardized(reshape(in[0], grouped), axes_from(2, x.rank() + 1), options.epsilon, true);
        const auto spread = [&](const Tensor& values) { return along_channels(values, channels, x.rank() - 2); };
        return reshape(cast(scaled_and_shifted(normal, spread(in[1]), spread(in[2])), x.dtype()), x.shape());
      });
}

Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& variance, const NormOptions& options) {
  check_channels("batch_norm", x, {mean, variance, options.scale, options.bias});
  return dispatch(
      {"batch_norm", Key().add(options.epsilon)}, {x, mean, variance, options.scale, options.bias}, [&](Operands in) {
        const DType real = compute_type(x.dtype());
        const auto spread = [&](const Tensor& values) { return along_channels(values, {x.dim(1)}, x.rank() - 2); };
        const Tensor gain = scaled_and_shifted(rsqrt(cast(in[2], real) + options.epsilon), in[3], {});
        return cast(scaled_and_shifted(in[0] - spread(cast(in[1], real)), spread(gain), spread(in[4])), x.dtype());
      });
}

}  // namespace rabbet
