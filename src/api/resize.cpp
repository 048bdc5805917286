// Resizing is separable: along each axis it is a few gathers and their weights.
#include <algorithm>

#include "api/composites.h"
#include "api/cubic.h"
#include "rabbet/creation.h"
#include "rabbet/nn.h"

namespace rabbet {

using namespace detail;

namespace {

Tensor resize_axis(const Tensor& x, int64_t axis, int64_t size, const Resize& options) {
  const int64_t old_size = x.shape()[axis];
  Shape along(x.rank(), 1);
  along[axis] = size;
  const Tensor position = arange(0, size);
  const auto read = [&](const Tensor& index) { return gather(x, reshape(clip(index, 0, old_size - 1), along), axis); };

  const double scale = options.align_corners
                           ? static_cast<double>(old_size - 1) / static_cast<double>(std::max<int64_t>(size - 1, 1))
                           : static_cast<double>(old_size) / static_cast<double>(size);
  if (options.mode == Interpolation::nearest) {
    return read(options.align_corners ? cast(position * scale + 0.5, DType::i64)
                                      : floor_divide(position * old_size, size));
  }
  const Tensor source = options.align_corners ? position * scale : (position + 0.5) * scale - 0.5;
  const Tensor below = cast(floor(source), DType::i64);
  const Tensor fraction = source - floor(source);
  const auto term = [&](int64_t step, const Tensor& weight) {
    return read(below + step) * reshape(cast(weight, compute_type(x.dtype())), along);
  };
  if (options.mode == Interpolation::linear) return term(0, 1 - fraction) + term(1, fraction);
  return term(-1, cubic_far(1 + fraction)) + term(0, cubic_near(fraction)) + term(1, cubic_near(1 - fraction)) +
         term(2, cubic_far(2 - fraction));
}

}  // namespace

Tensor resize(const Tensor& x, const PerAxis& size, const ResizeOptions& options) {
  if (x.rank() < 3) fail("resize: input ", x.shape(), " must be [batch, channels] and some spatial axes");
  const Shape sizes = size.values.size() == 1 ? Shape(x.rank() - 2, size.values[0]) : size.values;
  if (std::ssize(sizes) != x.rank() - 2 || std::ranges::min(sizes) < 1)
    fail("resize: size ", size.values, " needs a positive value for each spatial axis of ", x.shape());
  if (const Sizes shape = followed_shape(x); product_of(std::span(shape).subspan(2)) == 0)
    fail("resize: input ", x.shape(), " has no pixels");
  if (options.mode != Interpolation::nearest && !is_floating(x.dtype()))
    fail("resize: only floats can be interpolated, not ", x.spec());
  return dispatch(Resize{sizes, options.mode, options.align_corners}, {x});
}

Tensor detail::decomposition(const Resize& op, Operands in) {
  Tensor result = dispatch(Elementwise{Fn::copy, in[0].dtype()}, in);
  for (int64_t axis = result.rank(); axis-- > 2;) {
    if (op.sizes[axis - 2] != result.dim(axis)) result = resize_axis(result, axis, op.sizes[axis - 2], op);
  }
  return cast(result, in[0].dtype());
}

}  // namespace rabbet
