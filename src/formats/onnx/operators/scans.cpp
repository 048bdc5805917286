// Running totals along an axis.
#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

Tensor shifted(const Tensor& x, std::int64_t axis, std::int64_t distance, Scalar fill) {
  return pad_axis(slice(x, axis, 0, -distance), axis, distance, 0, fill);
}

/// Each round doubles the stretch that a position has taken in.
template <class Combine>
Tensor scan_by_doubling(Tensor x, std::int64_t axis, Scalar identity, Combine combine) {
  for (std::int64_t reach = 1; reach < x.dim(axis); reach *= 2) x = combine(x, shifted(x, axis, reach, identity));
  return x;
}

Tensor cumprod(const Tensor& x, std::int64_t axis) {
  return scan_by_doubling(to_compute(x), axis, 1, [](const Tensor& a, const Tensor& b) { return a * b; });
}

template <Tensor (*scan)(const Tensor&, std::int64_t), int identity>
Outputs cumulative(Call& call) {
  Tensor x = call.input(0);
  const std::int64_t axis = normal_axis(input_integer(call, 1), x.rank());
  const bool reverse = call.flag("reverse");
  if (reverse) x = flip(x, axis);
  if (call.flag("exclusive") && product_of(followed_shape(x)) > 0) x = shifted(x, axis, 1, identity);
  const Tensor totals = cast(scan(x, axis), x.dtype());
  return reverse ? flip(totals, axis) : totals;
}

Outputs trace_log_cum_sum_exp(Call& call) {
  const auto log_add_exp = [](const Tensor& a, const Tensor& b) {
    const Tensor peak = maximum(a, b);
    return where(isinf(peak), peak, peak + log1p(exp(-abs(a - b))));
  };
  const Tensor& x = call.input(0);
  return cast(scan_by_doubling(to_compute(x), call.integer("axis", 0), -infinity, log_add_exp), x.dtype());
}

constexpr Operator scan_table[] = {
    {"CumProd", 26, cumulative<cumprod, 1>},
    {"CumSum", 11, cumulative<cumsum, 0>},
    {"LogCumSumExp", 29, trace_log_cum_sum_exp},
};

}  // namespace

Operators scan_operators() { return scan_table; }

}  // namespace rabbet::detail::onnx
