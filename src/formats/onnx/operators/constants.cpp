// Values that weights and shapes decide. A trace follows an exporter's arithmetic on shapes, and folds it.
#include <algorithm>
#include <cmath>

#include "formats/onnx/operators/common.h"
#include "formats/onnx/packing.h"

namespace rabbet::detail::onnx {
namespace {

std::optional<Tensor> tensor_value(Call& call) {
  const PackedTensor* packed = packed_value(call.node());
  if (packed == nullptr) return call.find<Tensor>("value");
  call.ignore("value");
  return values_of(packed->bytes, packed->packing);
}

Outputs trace_constant(Call& call) {
  if (const auto tensor = tensor_value(call)) return *tensor;
  if (const auto real = call.find<float>("value_float")) return from_host({*real}, {});
  if (const auto integer = call.find<std::int64_t>("value_int")) return from_host({*integer}, {});
  if (const auto reals = call.find<std::vector<float>>("value_floats")) return list_tensor(*reals);
  if (const auto integers = call.find<Integers>("value_ints")) return list_tensor(*integers);
  call.finish();
  fail("it has no value");
}

Outputs trace_constant_of_shape(Call& call) {
  const Sizes shape = call.input_sizes(0);
  const auto value = tensor_value(call);
  return expand_to(value ? reshape(*value, {}) : zeros({}), shape);
}

Outputs trace_shape(Call& call) {
  const Sizes shape = followed_shape(call.input(0));
  const std::int64_t rank = std::ssize(shape);
  const auto position = [&](std::int64_t axis) {
    return shape.begin() + std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const auto start = position(call.integer("start", 0));
  const Sizes listed(start, std::max(start, position(call.integer("end", rank))));
  return tensor_of(listed, {std::ssize(listed)});
}

Outputs trace_size(Call& call) { return tensor_of({product_of(followed_shape(call.input(0)))}); }

Outputs trace_range(Call& call) {
  call.only("stash_type", 1);
  if (holds_lengths(call.input(0)) || holds_lengths(call.input(1))) {
    const auto whole = [&](std::size_t index) -> std::optional<Size> {
      if (holds_lengths(call.input(index)) && call.input(index).size() == 1) return sizes_in(call.input(index))[0];
      const auto number = call.input_scalar(index).as<double>();
      if (!(std::abs(number) < 0x1p24) || number != std::trunc(number)) return std::nullopt;
      return static_cast<std::int64_t>(number);
    };
    const auto [start, stop, step] = std::tuple(whole(0), whole(1), whole(2));
    if (start && stop && step && *step != 0) {
      const std::int64_t stride = step->pinned();
      const Size span = std::max<Size>(stride > 0 ? *stop - *start : *start - *stop, 0);
      const Tensor steps = count_to((span + std::abs(stride) - 1) / std::abs(stride));
      return cast(steps * stride + tensor_of({*start}), call.input(0).dtype());
    }
  }
  return arange(call.input_scalar(0), call.input_scalar(1), call.input_scalar(2), call.input(0).dtype());
}

constexpr Operator constant_table[] = {
    {"Constant", 7, trace_constant},
    {"ConstantOfShape", 9, trace_constant_of_shape},
    {"Range", 11, trace_range},
    {.type = "Shape", .since = 7, .trace = trace_shape, .reads_values = false},
    {.type = "Size", .since = 7, .trace = trace_size, .reads_values = false},
};

}  // namespace

Operators constant_operators() { return constant_table; }

}  // namespace rabbet::detail::onnx
