#include "rabbet/fft.h"

#include "api/composites.h"
#include "rabbet/creation.h"
#include "rabbet/elementwise.h"
#include "rabbet/views.h"

namespace rabbet {

using namespace detail;

namespace {

void check_complex(std::string_view name, const Tensor& x) {
  if (x.rank() < 2 || x.dim(-1) != 2 || x.dim(-2) == 0)
    fail(name, ": expects [..., n, 2] with the real and imaginary parts of at least one number, but got ", x.shape());
}

Tensor widened(const Tensor& x) { return cast(x, statistics_type(x.dtype())); }
Tensor narrowed(const Tensor& y, const Tensor& like) { return is_floating(like.dtype()) ? cast(y, like.dtype()) : y; }

/// With zeros after the end of an axis, or without its end.
Tensor resized(const Tensor& x, int64_t axis, int64_t size) {
  if (x.dim(axis) >= size) return slice(x, axis, 0, size);
  Shape after(x.rank());
  after.end()[axis] = size - x.dim(axis);
  return pad(x, Shape(x.rank()), after);
}

Tensor transformed(const Tensor& x, bool inverse) {
  if (x.dim(-2) == 1) return clone(resized(x, -1, 2));
  const Tensor y = dispatch(Fft{inverse}, {x});
  return inverse ? y / x.dim(-2) : y;
}

Tensor complex_transform(std::string_view name, const Tensor& x, bool inverse) {
  check_complex(name, x);
  return dispatch(Fused{name}, {x}, [&](Operands in) { return narrowed(transformed(widened(in[0]), inverse), x); });
}

}  // namespace

Tensor fft(const Tensor& x) { return complex_transform("fft", x, false); }
Tensor ifft(const Tensor& x) { return complex_transform("ifft", x, true); }

Tensor rfft(const Tensor& x) {
  if (x.rank() == 0 || x.dim(-1) == 0) fail("rfft: expects [..., n] with at least one sample, but got ", x.shape());
  return dispatch(Fused{"rfft"}, {x},
                  [&](Operands in) { return narrowed(transformed(unsqueeze(widened(in[0]), -1), false), x); });
}

Tensor irfft(const Tensor& x, std::optional<int64_t> n) {
  check_complex("irfft", x);
  const int64_t length = n.value_or(2 * (x.dim(-2) - 1));
  if (length < 1 || length > int64_t{1} << 56) fail("irfft: n must be positive and at most 2^56, but is ", length);
  return dispatch(Fused{"irfft", Key().add(length)}, {x}, [&](Operands in) {
    // The real part of the inverse, with each bin also standing for its mirror image.
    const Tensor bins = resized(resized(widened(in[0]), -2, length / 2 + 1), -2, length);
    const Tensor is_own_image = unsqueeze(arange(0, length) * 2 % length == 0, 1);
    const Tensor spectrum = where(is_own_image, where(arange(0, 2) == 0, bins, 0), bins * 2);
    return narrowed(clone(select(transformed(spectrum, true), -1, 0)), x);
  });
}

}  // namespace rabbet
