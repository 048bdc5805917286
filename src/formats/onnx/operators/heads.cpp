#include "formats/onnx/operators/heads.h"

namespace rabbet::detail::onnx {

Tensor split_heads(const Tensor& x, std::int64_t heads) {
  with_rank(x, 3, "input");
  if (heads < 1 || x.dim(2) % heads != 0)
    fail("{} heads do not divide the last axis of {}", heads, to_string(x.shape()));
  return transpose(reshape_to(x, {followed_dim(x, 0), followed_dim(x, 1), heads, x.dim(2) / heads}), 1, 2);
}

Tensor merge_heads(const Tensor& x) {
  return reshape_to(transpose(x, 1, 2), {followed_dim(x, 0), followed_dim(x, 2), x.dim(1) * x.dim(3)});
}

Tensor share_heads(const Tensor& x, std::int64_t heads) {
  if (x.dim(1) == 0 || heads % x.dim(1) != 0) fail("{} heads cannot share {} evenly", heads, x.dim(1));
  return repeat_each(x, 1, heads / x.dim(1));
}

/// The tables are widened, and not the pairs cut apart, so that a layer has one step for it and all share the tables.
Tensor rotated(const Tensor& x, const Tensor& cosine, const Tensor& sine, bool interleaved) {
  const std::int64_t pairs = cosine.dim(2);
  const std::int64_t width = 2 * pairs;
  if (width > x.dim(3)) fail("it cannot rotate {} of {} values", width, x.dim(3));
  const auto paired = [&](const Tensor& first, const Tensor& second) {
    if (!interleaved) return concat({first, second}, 3);
    Sizes shape = followed_shape(first);
    shape[3] = width;
    return reshape_to(stack({first, second}, 4), shape);
  };
  const Tensor real = interleaved ? slice(x, 3, 0, width, 2) : slice(x, 3, 0, pairs);
  const Tensor imaginary = interleaved ? slice(x, 3, 1, width, 2) : slice(x, 3, pairs, width);
  const Tensor along = unsqueeze(to_compute(cosine), 1);
  const Tensor across = unsqueeze(to_compute(sine), 1);
  const Tensor turned =
      slice(x, 3, 0, width) * paired(along, along) + paired(imaginary, real) * paired(-across, across);
  if (part_of_shape(turned, 0, 3) != part_of_shape(x, 0, 3))
    fail("its angles {} do not fit the heads {}", to_string(cosine.shape()), to_string(x.shape()));
  const Tensor y = cast(turned, x.dtype());
  return width < x.dim(3) ? concat({y, slice(x, 3, width, {})}, 3) : y;
}

}  // namespace rabbet::detail::onnx
