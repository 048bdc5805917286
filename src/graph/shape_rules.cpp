#include "graph/shape_rules.h"

#include <algorithm>

#include "core/text.h"

namespace rabbet::detail {
namespace {

using Operands = std::span<const TensorSpec>;

TensorSpec rule(const Iota& iota, Operands /*none*/) { return {{iota.count}, DType::i64}; }

TensorSpec rule(const Elementwise& op, Operands operands) {
  const FnInfo& info = info_of(op.fn);
  Shape shape;
  for (const TensorSpec& operand : operands) {
    const std::optional<Shape> joint = broadcast_shapes(shape, operand.shape);
    if (!joint) fail(info.name, ": shapes ", shape, " and ", operand.shape, " do not broadcast");
    shape = *joint;
  }
  return {shape, info.result == ResultKind::boolean ? DType::boolean : op.operand_type};
}

TensorSpec rule(const Reduce& op, Operands operands) {
  const bool position = op.kind == Reduction::argmin || op.kind == Reduction::argmax;
  const bool needs_a_value = position || op.kind == Reduction::min || op.kind == Reduction::max;
  Shape shape = operands[0].shape;
  for (const int64_t axis : op.axes) {
    if (shape[axis] == 0 && needs_a_value)
      fail(name_of(op.kind), ": axis ", axis, " of ", operands[0].shape, " is empty");
    shape[axis] = 1;
  }
  return {shape, position ? DType::i64 : op.operand_type};
}

TensorSpec rule(const Scan& op, Operands operands) { return {operands[0].shape, op.operand_type}; }

TensorSpec rule(const ArgSort& /*op*/, Operands operands) { return {operands[0].shape, DType::i64}; }

TensorSpec rule(const Reshape& op, Operands operands) {
  check_shape("reshape", op.shape);
  if (element_count(op.shape) != element_count(operands[0].shape)) {
    fail("reshape: ", operands[0].shape, " has ", element_count(operands[0].shape), " elements, but ", op.shape,
         " has ", element_count(op.shape));
  }
  return {op.shape, operands[0].dtype};
}

TensorSpec rule(const Permute& op, Operands operands) {
  const Shape& shape = operands[0].shape;
  if (!std::ranges::is_permutation(op.order, row_major_order(shape.size())))
    fail("permute: ", op.order, " must name each axis of ", shape, " once");
  return {permuted(shape, op.order), operands[0].dtype};
}

TensorSpec rule(const Slice& op, Operands operands) {
  TensorSpec result = operands[0];
  result.shape[op.axis] = op.count;
  return result;
}

TensorSpec rule(const Broadcast& op, Operands operands) {
  if (broadcast_shapes(operands[0].shape, op.shape) != op.shape)
    fail("broadcast_to: ", operands[0].shape, " does not broadcast to ", op.shape);
  return {op.shape, operands[0].dtype};
}

/// The shape that data and indices broadcast to, with the indices' length along the axis.
Shape indexed_shape(std::string_view name, const Shape& data, const TensorSpec& indices, int64_t axis) {
  if (!is_integer(indices.dtype)) fail(name, ": indices must be integers, but are ", indices.dtype);
  if (indices.shape.size() != data.size()) fail(name, ": indices ", indices.shape, " need the rank of the data ", data);
  Shape lines = data;
  lines[axis] = 1;
  const std::optional<Shape> shape = broadcast_shapes(lines, indices.shape);
  if (!shape) fail(name, ": data ", data, " and indices ", indices.shape, " must broadcast, except along axis ", axis);
  if (data[axis] == 0 && element_count(*shape) > 0) fail(name, ": axis ", axis, " of ", data, " is empty");
  return *shape;
}

TensorSpec rule(const Gather& op, Operands operands) {
  return {indexed_shape("gather", operands[0].shape, operands[1], op.axis), operands[0].dtype};
}

TensorSpec rule(const Scatter& op, Operands operands) {
  const Shape places = indexed_shape("scatter", operands[0].shape, operands[1], op.axis);
  Shape lines = places;
  lines[op.axis] = operands[0].shape[op.axis];
  if (lines != operands[0].shape) fail("scatter: indices ", operands[1].shape, " exceed the data ", operands[0].shape);
  if (broadcast_shapes(operands[2].shape, places) != places)
    fail("scatter: updates ", operands[2].shape, " do not broadcast to the indexed shape ", places);
  return operands[0];
}

TensorSpec rule(const Concat& op, Operands operands) {
  TensorSpec result = operands[0];
  for (const TensorSpec& part : operands.subspan(1)) {
    Shape expected = result.shape;
    if (part.shape.size() == expected.size()) expected[op.axis] = part.shape[op.axis];
    if (part.shape != expected)
      fail("concat: ", operands[0].shape, " and ", part.shape, " may differ only along axis ", op.axis);
    result.shape[op.axis] += part.shape[op.axis];
  }
  return result;
}

TensorSpec rule(const Append& /*op*/, Operands operands) { return operands[0]; }

TensorSpec rule(const Pad& op, Operands operands) {
  TensorSpec result = operands[0];
  for (size_t axis = 0; axis < result.shape.size(); ++axis) {
    const int64_t added = op.before[axis] + op.after[axis];
    if (added != 0 && result.shape[axis] == 0 && op.mode != PadMode::constant)
      fail("pad: axis ", axis, " of ", operands[0].shape, " is empty, so only a constant can pad it");
    result.shape[axis] += added;
  }
  return result;
}

void check_window(std::string_view name, const Window& window, const Shape& size) {
  const auto check = [&](std::string_view what, const Shape& values, int64_t least) {
    constexpr int64_t most = int64_t{1} << 30;
    if (std::ranges::all_of(values, [&](int64_t value) { return value >= least && value <= most; })) return;
    fail(name, ": ", what, ' ', values, " must lie between ", least, " and ", most);
  };
  check("the window", size, 1);
  check("stride", window.stride, 1);
  check("dilation", window.dilation, 1);
  check("padding", window.before, 0);
  check("padding", window.after, 0);
}

int64_t window_span(const Window& window, const Shape& size, size_t i) {
  return (size[i] - 1) * window.dilation[i] + 1;
}

/// The image's shape with each spatial size replaced by the number of places where the window fits.
Shape slide(std::string_view name, const Shape& image, const Shape& size, const Window& window, bool ceil_mode) {
  Shape shape = image;
  for (size_t i = 0; i < size.size(); ++i) {
    const int64_t stride = window.stride[i];
    const int64_t padded = image[i + 2] + window.before[i] + window.after[i];
    const int64_t room = padded - window_span(window, size, i) + (ceil_mode ? stride - 1 : 0);
    if (room < 0) {
      fail(name, ": the window spans ", window_span(window, size, i), " along axis ", i + 2, ", but input ", image,
           " has only ", padded, " there, padding included");
    }
    int64_t last = room / stride;
    if (ceil_mode && last > 0 && last * stride >= image[i + 2] + window.before[i]) --last;
    shape[i + 2] = last + 1;
  }
  return shape;
}

TensorSpec rule(const Pool& op, Operands operands) {
  const std::string_view name = name_of(op);
  const TensorSpec& image = operands[0];
  if (op.kind != Pooling::max && !is_floating(image.dtype)) fail(name, ": expects floats, but got ", image);
  if (element_count(std::span(image.shape).subspan(2)) == 0) fail(name, ": input ", image.shape, " has no pixels");
  check_window(name, op.window, op.size);
  return {slide(name, image.shape, op.size, op.window, op.ceil_mode), image.dtype};
}

DType sum_type(DType operand, bool widens) {
  return !widens ? operand : is_floating(operand) ? DType::f32 : DType::i32;
}

TensorSpec rule(const MatMul& op, Operands operands) {
  const Shape& a = operands[0].shape;
  const Shape& b = operands[1].shape;
  if (operands[0].dtype == DType::boolean) fail("matmul: expects numbers, but got bool: cast first");
  if (a.back() != b[b.size() - 2])
    fail("matmul: ", a, " has ", a.back(), " columns, but ", b, " has ", b[b.size() - 2], " rows");
  std::optional<Shape> shape = broadcast_shapes({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2});
  if (!shape) fail("matmul: the leading axes of ", a, " and ", b, " do not broadcast");
  shape->insert(shape->end(), {a[a.size() - 2], b.back()});
  return {*shape, sum_type(operands[0].dtype, op.widens)};
}

TensorSpec rule(const PackedMatMul& /*op*/, Operands operands) {
  TensorSpec result = operands[0];
  result.shape.back() = operands[1].shape[0];
  return result;
}

TensorSpec rule(const Unpack& op, Operands operands) { return {{operands[0].shape[0], op.k}, op.dtype}; }

TensorSpec rule(const Recurrence& /*op*/, Operands operands) {
  TensorSpec result{operands[2].shape, operands[0].dtype};
  result.shape[0] += operands[0].shape[0];
  return result;
}

TensorSpec rule(const Fft& /*op*/, Operands operands) {
  TensorSpec result = operands[0];
  if (result.shape.back() == 1) result.shape.end()[-2] = result.shape.end()[-2] / 2 + 1;
  result.shape.back() = 2;
  return result;
}

TensorSpec rule(const Softmax& op, Operands operands) { return {operands[0].shape, op.dtype}; }
TensorSpec rule(const Norm& /*op*/, Operands operands) { return operands[0]; }

TensorSpec rule(const Resize& op, Operands operands) {
  TensorSpec result = operands[0];
  std::ranges::copy(op.sizes, result.shape.begin() + 2);
  return result;
}

TensorSpec rule(const Attention& op, Operands operands) {
  TensorSpec keys = operands[1];
  std::iter_swap(keys.shape.end() - 2, keys.shape.end() - 1);
  TensorSpec scores = rule(MatMul{}, std::array{operands[0], keys});
  if (op.has_bias(operands.size())) scores.shape = rule(Elementwise{Fn::add}, std::array{scores, operands[3]}).shape;
  return rule(MatMul{}, std::array{scores, TensorSpec{operands[2].shape, scores.dtype}});
}

Shape transposed_conv_shape(const Conv& op, const Shape& image, const Shape& size) {
  Shape shape = image;
  for (size_t i = 0; i < size.size(); ++i) {
    const Window& window = op.window;
    if (op.output_padding[i] < 0 || op.output_padding[i] >= std::max(window.stride[i], window.dilation[i]))
      fail("conv: output_padding ", op.output_padding, " must be at least 0, and below the stride or the dilation");
    shape[i + 2] = (image[i + 2] - 1) * window.stride[i] + window_span(window, size, i) + op.output_padding[i] -
                   window.before[i] - window.after[i];
    if (shape[i + 2] <= 0) fail("conv: the padding leaves nothing of axis ", i + 2, " for input ", image);
  }
  return shape;
}

TensorSpec rule(const Conv& op, Operands operands) {
  const Shape& image = operands[0].shape;
  const Shape& weight = operands[1].shape;
  if (operands[0].dtype == DType::boolean) fail("conv: expects numbers, but got bool: cast first");
  if (weight.size() != image.size()) fail("conv: input ", image, " and weight ", weight, " need the same rank");
  if (op.groups < 1 || op.groups > (1 << 30) || weight[0] % op.groups != 0)
    fail("conv: groups=", op.groups, " must be positive and divide the first axis of weight ", weight);
  const int64_t channels = op.transposed ? weight[0] : weight[1] * op.groups;
  if (image[1] != channels) {
    fail("conv: input ", image, " has ", image[1], " channels, but weight ", weight, " with groups=", op.groups,
         " expects ", channels);
  }
  const Shape size(weight.begin() + 2, weight.end());
  check_window("conv", op.window, size);
  if (!op.transposed && op.output_padding != Shape(size.size(), 0))
    fail("conv: output_padding is only for a transposed convolution");
  Shape shape = op.transposed ? transposed_conv_shape(op, image, size) : slide("conv", image, size, op.window, false);
  shape[1] = op.transposed ? weight[1] * op.groups : weight[0];
  return {shape, sum_type(operands[0].dtype, op.widens)};
}

TensorSpec rule(const ConvWeightGradient& op, Operands operands) {
  Shape shape{operands[1].shape[1], operands[0].shape[1] / op.groups};
  shape.insert(shape.end(), op.filter.begin(), op.filter.end());
  return {shape, operands[0].dtype};
}

TensorSpec rule(const PoolPosition& op, Operands operands) { return {rule(op.pool, operands).shape, op.dtype()}; }

TensorSpec rule(const Unpool& op, Operands operands) {
  TensorSpec result = operands[0];
  std::ranges::copy(op.image, result.shape.begin() + 2);
  return result;
}

}  // namespace

TensorSpec result_spec(const Op& op, Operands operands) {
  const TensorSpec spec = std::visit(
      [&](const auto& primitive) -> TensorSpec {
        if constexpr (requires { rule(primitive, operands); }) {
          return rule(primitive, operands);
        } else {
          return {{0}, result_specs(op, operands).at(0).dtype};
        }
      },
      op);
  check_shape(name_of(op), spec.shape);
  return spec;
}

std::vector<TensorSpec> result_specs(const Op& op, Operands operands) {
  if (const auto* custom = std::get_if<Custom>(&op)) return custom->routine->results;
  if (std::holds_alternative<AttentionGradient>(op)) return {operands.begin(), operands.begin() + 3};
  const TensorSpec& x = operands[0];
  if (x.shape.size() < 2 || (x.dtype != DType::f32 && x.dtype != DType::f64))
    fail("svd: expects matrices of f32 or f64, but got ", x);
  const size_t rank = x.shape.size();
  const int64_t k = std::min(x.shape[rank - 2], x.shape[rank - 1]);
  std::vector<TensorSpec> results(3, x);
  results[0].shape[rank - 1] = k;
  results[1].shape.pop_back();
  results[1].shape.back() = k;
  results[2].shape[rank - 2] = k;
  return results;
}

void refuse_index(std::string_view operation, int64_t index, DType dtype, int64_t size) {
  fail(operation, ": index ", dtype == DType::u64 ? std::to_string(static_cast<std::uint64_t>(index)) : cat(index),
       " is out of range for an axis of size ", size);
}

}  // namespace rabbet::detail
