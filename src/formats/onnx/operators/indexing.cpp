// Operators that read or write where indices say.
#include "formats/onnx/operators/common.h"
#include "formats/onnx/operators/quantization.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_gather(Call& call) {
  const std::int64_t axis = call.integer("axis", 0);
  // This is how exporters write x[:, 0], which needs no copy.
  if (call.input(1).rank() == 0 && call.is_constant(1))
    return select_at(call.input(0), axis, call.input_sizes(1).front());
  return take_from_table(call, call.input(1), axis);
}

/// On the other axes ONNX's indices cover the front of the data, where Rabbet's would broadcast.
Axes partly_covered(const Tensor& x, const Tensor& indices, std::int64_t axis) {
  with_rank(indices, x.rank(), "indices");
  Axes axes;
  for (std::int64_t other = 0; other < x.rank(); ++other) {
    if (other == normal_axis(axis, x.rank()) || followed_dim(indices, other) == followed_dim(x, other)) continue;
    if (followed_dim(indices, other) > followed_dim(x, other))
      fail("the indices {} reach past the data {}", to_string(indices.shape()), to_string(x.shape()));
    axes.push_back(other);
  }
  return axes;
}

Outputs trace_gather_elements(Call& call) {
  Tensor x = call.input(0);
  const Tensor& indices = call.input(1);
  const std::int64_t axis = call.integer("axis", 0);
  for (const std::int64_t other : partly_covered(x, indices, axis))
    x = slice_between(x, other, 0, followed_dim(indices, other));
  return gather(x, indices, axis);
}

/// Each tuple along the last axis as a row-major position. One that is out of range on any axis stays out of range.
Tensor flat_positions(const Tensor& tuples, const Sizes& sizes) {
  if (sizes.size() == 1) return select(tuples, -1, 0);
  Tensor flat = expand_to(zeros({}, DType::i64), part_of_shape(tuples, 0, tuples.rank() - 1));
  Tensor valid = ones({}, DType::boolean);
  for (std::int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    const Tensor size = tensor_of({sizes[axis]});
    const Tensor given = cast(select(tuples, -1, axis), DType::i64);
    const Tensor index = where(given < 0, given + size, given);
    valid = valid & (index >= 0) & (index < size);
    flat = flat * size + index;
  }
  return where(valid, flat, tensor_of({product_of(sizes)}));
}

Sizes followed_by(Sizes front, const Sizes& back) { return front.insert(front.end(), back.begin(), back.end()), front; }

Outputs trace_gather_nd(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor& tuples = call.input(1);
  const std::int64_t first = call.integer("batch_dims", 0);
  const Sizes batch = part_of_shape(x, 0, first);
  if (batch != part_of_shape(tuples, 0, first))
    fail("the data {} and the indices {} differ in their batch", to_string(x.shape()), to_string(tuples.shape()));
  const Sizes indexed = part_of_shape(x, first, first + tuples.dim(-1));
  const Sizes item = part_of_shape(x, first + tuples.dim(-1));
  const Sizes picks = part_of_shape(tuples, first, tuples.rank() - 1);
  const Tensor places = reshape_to(flat_positions(tuples, indexed),
                                   followed_by({product_of(batch), product_of(picks)}, Sizes(item.size(), 1)));
  const Tensor y = gather(reshape_to(x, followed_by({product_of(batch), product_of(indexed)}, item)), places, 1);
  return reshape_to(y, followed_by(batch, followed_by(picks, item)));
}

Tensor scatter_reducing(Call& call, const Tensor& x, const Tensor& indices, const Tensor& updates, std::int64_t axis) {
  const std::string_view reduction = call.choice("reduction", {"none", "add", "mul", "min", "max", "mean"});
  if (reduction == "mean") {
    const Tensor wide = is_floating(x.dtype()) ? to_compute(x) : cast(x, DType::i64);
    const Tensor total = scatter(wide, indices, updates, axis, ScatterMode::add);
    const Tensor count = scatter(ones(x.shape(), wide.dtype()), indices, ones(updates.shape()), axis, ScatterMode::add);
    return cast(is_floating(x.dtype()) ? total / count : floor_divide(total, count), x.dtype());
  }
  ScatterMode mode = ScatterMode::replace;
  if (reduction == "add") mode = ScatterMode::add;
  if (reduction == "mul") mode = ScatterMode::multiply;
  if (reduction == "min") mode = ScatterMode::minimum;
  if (reduction == "max") mode = ScatterMode::maximum;
  return scatter(x, indices, updates, axis, mode);
}

Tensor scatter_into_front(Call& call, const Tensor& x) {
  const Tensor& indices = call.input(1);
  const std::int64_t axis = call.integer("axis", 0);
  const Axes partial = partly_covered(x, indices, axis);
  if (partial.empty())
    return scatter_reducing(call, x, indices, with_sizes(call.input(2), followed_shape(indices), "updates"), axis);
  const std::int64_t other = partial.front();
  const std::int64_t covered = indices.dim(other);
  return concat({scatter_into_front(call, slice(x, other, 0, covered)), slice(x, other, covered, {})}, other);
}

Outputs trace_scatter_elements(Call& call) { return scatter_into_front(call, call.input(0)); }

Outputs trace_scatter_nd(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor& tuples = call.input(1);
  const Sizes indexed = part_of_shape(x, 0, tuples.dim(-1));
  const Sizes item = part_of_shape(x, tuples.dim(-1));
  const Sizes picks = part_of_shape(tuples, 0, tuples.rank() - 1);
  const Tensor updates =
      reshape_to(with_sizes(call.input(2), followed_by(picks, item), "updates"), {product_of(picks), product_of(item)});
  const Tensor rows = reshape_to(x, {product_of(indexed), product_of(item)});
  const Tensor places = reshape_to(flat_positions(tuples, indexed), {product_of(picks), 1});
  return reshape_to(scatter_reducing(call, rows, places, updates, 0), followed_shape(x));
}

Outputs trace_tensor_scatter(Call& call) {
  const Tensor& cache = call.input(0);
  const Tensor update = with_rank(call.input(1), cache.rank(), "update");
  const std::int64_t axis = positive(normal_axis(call.integer("axis", -2), cache.rank()), "axis");
  Tensor index = positions(update.dim(axis), axis, cache.rank());
  if (call.has_input(2))
    index = index + along(with_shape(call.input(2), {cache.dim(0)}, "write_indices"), 0, cache.rank());
  if (call.choice("mode", {"linear", "circular"}) == "circular") index = index % cache.dim(axis);
  return scatter(cache, index, update, axis);
}

Outputs trace_reverse_sequence(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t batch_axis = call.integer("batch_axis", 1);
  const std::int64_t time_axis = call.integer("time_axis", 0);
  axis_mask({batch_axis, time_axis}, x.rank());
  const Tensor length = along(with_shape(call.input(1), {x.dim(batch_axis)}, "sequence_lens"), batch_axis, x.rank());
  const Tensor time = positions(x.dim(time_axis), time_axis, x.rank());
  return gather(x, where(time < length, length - 1 - time, time), time_axis);
}

Outputs trace_one_hot(Call& call) {
  const std::int64_t axis = call.integer("axis", -1);
  const Tensor index = unsqueeze(cast(call.input(0), DType::i64), axis);
  const auto stated = call.input_scalar(1).as<double>();
  if (!(stated >= 1 && stated < 0x1p56)) fail("its depth is out of range");
  const auto depth = static_cast<std::int64_t>(stated);
  const Tensor values = with_shape(call.input(2), {2}, "values");
  const Tensor hot = call.opset() < 11 ? index : where(index < 0, index + depth, index);
  return where(hot == positions(depth, axis, index.rank()), select(values, 0, 1), select(values, 0, 0));
}

/// For each cell of x's last two axes, how far it lies above the main diagonal.
Tensor diagonal_of(const Tensor& x) {
  return positions(followed_dim(x, -1), 1, 2) - positions(followed_dim(x, -2), 0, 2);
}

Outputs trace_trilu(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor k = call.has_input(1) ? reshape(call.input(1), {}) : zeros({}, DType::i64);
  return where(call.flag("upper", true) ? diagonal_of(x) >= k : diagonal_of(x) <= k, x, zeros({}, x.dtype()));
}

Outputs trace_eye_like(Call& call) {
  const Tensor x = with_rank(call.input(0), 2, "input");
  return cast(diagonal_of(x) == call.integer("k", 0), type_attribute(call, "dtype", x.dtype()));
}

constexpr Operator indexing_table[] = {
    {.type = "EyeLike", .since = 9, .trace = trace_eye_like, .reads_values = false},
    {"Gather", 7, trace_gather},
    {"GatherElements", 11, trace_gather_elements},
    {"GatherND", 11, trace_gather_nd},
    {"OneHot", 9, trace_one_hot},
    {"ReverseSequence", 10, trace_reverse_sequence},
    {"Scatter", 9, trace_scatter_elements},
    {"ScatterElements", 11, trace_scatter_elements},
    {"ScatterND", 11, trace_scatter_nd},
    {"TensorScatter", 24, trace_tensor_scatter},
    {"Trilu", 14, trace_trilu},
};

}  // namespace

Operators indexing_operators() { return indexing_table; }

}  // namespace rabbet::detail::onnx
