// The sliding windows of nn.h.
#include <array>

#include "api/dispatch.h"
#include "graph/shape_rules.h"
#include "rabbet/nn.h"

namespace rabbet {

using namespace detail;

namespace {

/// Spells out the options of one call, with one number for each spatial axis.
class SpatialAxes {
 public:
  SpatialAxes(std::string_view name, const Shape& image) : name_(name), count_(image.size() - 2) {
    if (image.size() < 3 || image.size() > 5)
      fail(name, ": input ", image, " must be [batch, channels] and 1 to 3 spatial axes");
  }

  Shape each(std::string_view option, const PerAxis& given) const {
    if (given.values.size() == 1) return Shape(count_, given.values[0]);  // NOLINT(modernize-return-braced-init-list)
    if (given.values.size() != count_) fail(name_, ": ", option, ' ', given.values, " needs 1 or ", count_, " values");
    return given.values;
  }

  Window window(const PerAxis& stride, const PerAxis& dilation, const PerAxis& padding) const {
    const Shape& pads = padding.values;
    const auto middle = pads.begin() + std::ssize(pads) / 2;
    const bool uneven = pads.size() == 2 * count_;
    return {each("stride", stride), each("dilation", dilation),
            uneven ? Shape(pads.begin(), middle) : each("padding", padding),
            uneven ? Shape(middle, pads.end()) : each("padding", padding)};
  }

 private:
  std::string_view name_;
  size_t count_;
};

Conv conv_op(const Shape& image, const ConvOptions& options) {
  const SpatialAxes axes("conv", image);
  return {axes.window(options.stride, options.dilation, options.padding), options.groups, options.transposed,
          axes.each("output_padding", options.output_padding)};
}

Tensor pool(Pooling kind, const Tensor& x, const PerAxis& window, const PoolOptions& options) {
  const SpatialAxes axes(kind == Pooling::max ? "max_pool" : "average_pool", header_of(x).shape);
  const PerAxis& stride = options.stride.values.empty() ? window : options.stride;
  return dispatch(Pool{kind, axes.each("the window", window), axes.window(stride, options.dilation, options.padding),
                       options.ceil_mode},
                  {x});
}

}  // namespace

Tensor conv(const Tensor& x, const Tensor& weight, const ConvOptions& options) {
  const DType dtype = promote(x.dtype(), weight.dtype());
  if (is_8bit_float(dtype)) return cast(conv(cast(x, DType::f32), cast(weight, DType::f32), options), dtype);
  Tensor filter = cast(weight, dtype);
  for (int64_t axis = 2; options.flip && axis < weight.rank(); ++axis) filter = flip(filter, axis);
  return dispatch(conv_op(header_of(x).shape, options), {cast(x, dtype), filter});
}

void conv_accumulate(const Tensor& y, const Tensor& x, const Tensor& weight, double alpha, double beta,
                     const ConvOptions& options) {
  const Shape shape = conv_shape(x.shape(), weight.shape(), options);
  if (y.shape() != shape) fail("conv_accumulate: the convolution has shape ", shape, ", but y has ", y.shape());
  if (!is_floating(y.dtype())) fail("conv_accumulate: y must hold floats, but is ", y.spec());
  const DType real = compute_type(y.dtype());
  const Key parameters = Key().add(conv_op(x.shape(), options), options.flip, alpha == 1, beta == 0, beta == 1);
  y.copy_from(dispatch({"conv_accumulate", parameters},
                       {y, x, weight, number_tensor(alpha, real), number_tensor(beta, real)}, [&](Operands in) {
                         const Tensor product = conv(in[1], in[2], options);
                         const Tensor scaled = alpha == 1 ? product : product * in[3];
                         return cast(beta == 0 ? scaled : scaled + (beta == 1 ? in[0] : in[0] * in[4]), y.dtype());
                       }));
}

Shape conv_shape(const Shape& x, const Shape& weight, const ConvOptions& options) {
  check_shape("conv", x);
  check_shape("conv", weight);
  return result_spec(conv_op(x, options), std::array{TensorSpec{x}, TensorSpec{weight}}).shape;
}

Tensor max_pool(const Tensor& x, const PerAxis& window, const PoolOptions& options) {
  return pool(Pooling::max, x, window, options);
}

Tensor average_pool(const Tensor& x, const PerAxis& window, const PoolOptions& options) {
  return pool(options.count_padding ? Pooling::padded_average : Pooling::average, x, window, options);
}

}  // namespace rabbet
