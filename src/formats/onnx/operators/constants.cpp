// Values that weights and shapes decide. Shapes are concrete in a trace, so an exporter's arithmetic on them folds.
#include <algorithm>

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_constant(Call& call) {
  if (const auto tensor = call.find<Tensor>("value")) return *tensor;
  if (const auto real = call.find<float>("value_float")) return from_host({*real}, {});
  if (const auto integer = call.find<std::int64_t>("value_int")) return from_host({*integer}, {});
  if (const auto reals = call.find<std::vector<float>>("value_floats")) return list_tensor(*reals);
  if (const auto integers = call.find<Integers>("value_ints")) return list_tensor(*integers);
  call.finish();
  fail("it has no value");
}

Outputs trace_constant_of_shape(Call& call) {
  const Shape shape = call.input_integers(0);
  const auto value = call.find<Tensor>("value");
  return value ? broadcast_to(reshape(*value, {}), shape) : zeros(shape);
}

Outputs trace_shape(Call& call) {
  const Shape& shape = call.input(0).shape();
  const std::int64_t rank = std::ssize(shape);
  const auto position = [&](std::int64_t axis) {
    return shape.begin() + std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const auto start = position(call.integer("start", 0));
  return list_tensor(Shape(start, std::max(start, position(call.integer("end", rank)))));
}

Outputs trace_size(Call& call) { return from_host({call.input(0).size()}, {}); }

Outputs trace_range(Call& call) {
  call.only("stash_type", 1);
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
