// What several families of operators need.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/onnx/registry.h"
#include "rabbet/creation.h"
#include "rabbet/elementwise.h"
#include "rabbet/linalg.h"
#include "rabbet/nn.h"
#include "rabbet/reductions.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {

constexpr double infinity = std::numeric_limits<double>::infinity();

template <class T>
Tensor list_tensor(const std::vector<T>& values) {
  return from_host(values, {std::ssize(values)});
}

/// f16 and bf16 as f32, for statistics, coordinates and running state. Other types stay.
Tensor to_compute(const Tensor& x);
/// A list laid along one of `rank` axes, to broadcast over the others.
Tensor along(const Tensor& list, std::int64_t axis, std::int64_t rank);
/// 0, 1, ... count - 1, laid out likewise.
Tensor positions(const Size& count, std::int64_t axis, std::int64_t rank);
/// `pad` with a constant, on one axis.
Tensor pad_axis(const Tensor& x, std::int64_t axis, std::int64_t before, std::int64_t after, Scalar value = 0);
/// Each position of an axis, several times in a row.
Tensor repeat_each(const Tensor& x, std::int64_t axis, std::int64_t times);
/// From [batch, ..., channels] to [batch, channels, ...], and back.
Tensor channels_to_front(const Tensor& x);
Tensor channels_to_back(const Tensor& x);

/// The sizes of the axes from `first` up to but without `end`, or through the last.
Shape sizes_of(const Tensor& x, std::int64_t first, std::optional<std::int64_t> end = {});
/// The same, without pinning them.
Sizes part_of_shape(const Tensor& x, std::int64_t first, std::optional<std::int64_t> end = {});
Shape joined(Shape front, const Shape& back);
std::int64_t product(const Shape& sizes);

// These return what they check. `role` names it in the error.
Tensor with_rank(const Tensor& x, std::int64_t rank, std::string_view role);
Tensor with_shape(const Tensor& x, const Shape& shape, std::string_view role);
Tensor with_sizes(const Tensor& x, const Sizes& shape, std::string_view role);
std::int64_t positive(std::int64_t value, std::string_view role);

/// Holds a value inside an operator, with the product of these sizes, to the limit that its results are held to.
/// It is for those that small inputs and results would not keep small.
void expect_within_limit(Call& call, const Shape& sizes, DType dtype, std::string_view role);

/// Reads an input that must be one integer.
std::int64_t input_integer(Call& call, std::size_t index);
/// The type that an attribute names.
DType type_attribute(Call& call, std::string_view name, DType otherwise);

}  // namespace rabbet::detail::onnx
