#include "formats/onnx/operators/common.h"

#include "formats/onnx/tensor_reader.h"
#include "formats/onnx/walker.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {

Tensor to_compute(const Tensor& x) { return is_floating(x.dtype()) ? cast(x, promote(x.dtype(), DType::f32)) : x; }

Tensor along(const Tensor& list, std::int64_t axis, std::int64_t rank) {
  Sizes shape(rank, 1);
  shape[normal_axis(axis, rank)] = product_of(followed_shape(list));
  return reshape_to(list, shape);
}

Tensor positions(const Size& count, std::int64_t axis, std::int64_t rank) { return along(count_to(count), axis, rank); }

Tensor pad_axis(const Tensor& x, std::int64_t axis, std::int64_t before, std::int64_t after, Scalar value) {
  if (before == 0 && after == 0) return x;
  Integers starts(x.rank());
  Integers ends(x.rank());
  starts[normal_axis(axis, x.rank())] = before;
  ends[normal_axis(axis, x.rank())] = after;
  return pad(x, starts, ends, {.value = value});
}

Tensor repeat_each(const Tensor& x, std::int64_t axis, std::int64_t times) {
  if (times == 1) return x;
  Sizes shape = followed_shape(x);
  Sizes copies = shape;
  copies.insert(copies.begin() + axis + 1, times);
  shape[axis] = shape[axis] * times;
  return reshape_to(expand_to(unsqueeze(x, axis + 1), copies), shape);
}

Sizes part_of_shape(const Tensor& x, std::int64_t first, std::optional<std::int64_t> end) {
  const std::int64_t stop = end.value_or(x.rank());
  if (first < 0 || first > stop || stop > x.rank()) fail("{} has too few axes", to_string(x.shape()));
  const Sizes shape = followed_shape(x);
  return {shape.begin() + first, shape.begin() + stop};
}

Tensor channels_to_front(const Tensor& x) { return permute(x, joined({0, -1}, axis_range(1, x.rank() - 1))); }
Tensor channels_to_back(const Tensor& x) { return permute(x, joined(joined({0}, axis_range(2, x.rank())), {1})); }

Shape sizes_of(const Tensor& x, std::int64_t first, std::optional<std::int64_t> end) {
  Shape sizes;
  for (const Size& size : part_of_shape(x, first, end)) sizes.push_back(size.pinned());
  return sizes;
}

Shape joined(Shape front, const Shape& back) {
  for (const std::int64_t size : back) front.push_back(size);
  return front;
}

std::int64_t product(const Shape& sizes) {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count)) fail("no tensor has the sizes {}", to_string(sizes));
  }
  return count;
}

Tensor with_rank(const Tensor& x, std::int64_t rank, std::string_view role) {
  if (x.rank() != rank) fail("its {} {} should have rank {}", role, to_string(x.shape()), rank);
  return x;
}

Tensor with_shape(const Tensor& x, const Shape& shape, std::string_view role) {
  return with_sizes(x, as_sizes(shape), role);
}

Tensor with_sizes(const Tensor& x, const Sizes& shape, std::string_view role) {
  if (followed_shape(x) != shape)
    fail("its {} {} should be {}", role, to_string(x.shape()), to_string(examples_of(shape)));
  return x;
}

std::int64_t positive(std::int64_t value, std::string_view role) {
  if (value < 1) fail("its {} is {}, but must be positive", role, value);
  return value;
}

void expect_within_limit(Call& call, const Shape& sizes, DType dtype, std::string_view role) {
  within(fmt::format("its {}", role),
         [&] { formats::checked_bytes({{product(sizes)}, dtype}, call.walker().model().limits); });
}

std::int64_t input_integer(Call& call, std::size_t index) {
  const Tensor& given = call.input(index);
  if (!is_integer(given.dtype())) fail("input {} should be an integer, but is {}", index, to_string(given.spec()));
  return call.input_scalar(index).as<std::int64_t>();
}

DType type_attribute(Call& call, std::string_view name, DType otherwise) {
  const std::int64_t code = call.integer(name, 0);
  return code == 0 ? otherwise : dtype_from_onnx(code);
}

}  // namespace rabbet::detail::onnx
