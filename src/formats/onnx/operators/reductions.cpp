// Operators along axes.
#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

using Reduction = Tensor (*)(const Tensor&, const Axes&, const ReduceOptions&);

/// `moved` is the opset in which the axes became an input.
template <Reduction reduction, std::int64_t moved = 18>
Outputs reduce(Call& call) {
  const Tensor& x = call.input(0);
  const Axes axes = call.list("axes", moved, 1).value_or(Axes{});
  const ReduceOptions options{.keep_dims = call.flag("keepdims", true)};
  // Reducing no axis still takes the square, the logarithm or whatever else surrounds the sum.
  const bool over_nothing = call.flag("noop_with_empty_axes") && axes.empty();
  return cast(over_nothing ? reduction(unsqueeze(x, 0), {0}, {}) : reduction(x, axes, options), x.dtype());
}

/// The least or the greatest value of a type.
Scalar bound_of(DType dtype, bool greatest) {
  if (is_floating(dtype)) return greatest ? infinity : -infinity;
  if (dtype == DType::boolean) return greatest;
  const std::uint64_t all_bits = ~std::uint64_t{0} >> (64 - 8 * size_of(dtype));
  const bool is_signed = dtype == DType::i8 || dtype == DType::i16 || dtype == DType::i32 || dtype == DType::i64;
  if (!is_signed) return greatest ? all_bits : 0;
  const auto most = static_cast<std::int64_t>(all_bits >> 1);
  return greatest ? most : -most - 1;
}

/// ONNX gives the extreme of nothing a value: the one that any other would beat.
template <bool largest>
Tensor extreme(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  if (product_of(followed_shape(x)) == 0)
    return full(sum(x, axes, options).shape(), bound_of(x.dtype(), !largest), x.dtype());
  return largest ? max(x, axes, options) : min(x, axes, options);
}

Tensor l1(const Tensor& x, const Axes& axes, const ReduceOptions& options) { return sum(abs(x), axes, options); }

Tensor sum_square(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return sum(square(to_compute(x)), axes, options);
}

Tensor l2(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return sqrt(sum_square(is_floating(x.dtype()) ? x : cast(x, DType::f64), axes, options));
}

Tensor log_sum(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return log(sum(to_compute(x), axes, options));
}

Tensor log_sum_exp(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const Tensor real = cast(x, promote(x.dtype(), DType::f32));
  const Tensor peak = extreme<true>(real, axes, {.keep_dims = true});
  const Tensor shift = where(isfinite(peak), peak, 0);
  const Tensor shifted = log_sum(exp(real - shift), axes, options);
  return shifted + reshape_to(shift, followed_shape(shifted));
}

template <Reduction reduction>
Outputs position_of(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t axis = call.integer("axis", 0);
  const ReduceOptions options{.keep_dims = call.flag("keepdims", true)};
  if (!call.flag("select_last_index")) return reduction(x, {axis}, options);
  return tensor_of({followed_dim(x, axis) - 1}) - reduction(flip(x, axis), {axis}, options);
}

Axes spatial_axes(const Tensor& x) {
  if (x.rank() < 3) fail("its input {} has no spatial axis", to_string(x.shape()));
  return axis_range(2, x.rank());
}

template <Reduction reduction>
Outputs global_pool(Call& call) {
  return reduction(call.input(0), spatial_axes(call.input(0)), {.keep_dims = true});
}

Outputs trace_top_k(Call& call) {
  call.ignore("sorted");
  const auto k = call.opset() < 10 ? call.require<std::int64_t>("k") : input_integer(call, 1);
  const TopK top = top_k(call.input(0), k, {.axis = call.integer("axis", -1), .largest = call.flag("largest", true)});
  return std::vector{top.values, top.indices};
}

Outputs trace_global_lp_pool(Call& call) {
  const Tensor& x = call.input(0);
  const auto p = static_cast<double>(positive(call.integer("p", 2), "p"));
  return cast(pow(sum(pow(abs(to_compute(x)), p), spatial_axes(x), {.keep_dims = true}), 1 / p), x.dtype());
}

constexpr Operator reduction_table[] = {
    {"ArgMax", 7, position_of<argmax>},
    {"ArgMin", 7, position_of<argmin>},
    {"GlobalAveragePool", 7, global_pool<mean>},
    {"GlobalLpPool", 7, trace_global_lp_pool},
    {"GlobalMaxPool", 7, global_pool<max>},
    {"ReduceL1", 7, reduce<l1>},
    {"ReduceL2", 7, reduce<l2>},
    {"ReduceLogSum", 7, reduce<log_sum>},
    {"ReduceLogSumExp", 7, reduce<log_sum_exp>},
    {"ReduceMax", 7, reduce<extreme<true>>},
    {"ReduceMean", 7, reduce<mean>},
    {"ReduceMin", 7, reduce<extreme<false>>},
    {"ReduceProd", 7, reduce<prod>},
    {"ReduceSum", 7, reduce<sum, 13>},
    {"ReduceSumSquare", 7, reduce<sum_square>},
    {"TopK", 7, trace_top_k},
};

}  // namespace

Operators reduction_operators() { return reduction_table; }

}  // namespace rabbet::detail::onnx
