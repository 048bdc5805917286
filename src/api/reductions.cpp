#include "rabbet/reductions.h"

#include <algorithm>

#include "api/composites.h"

namespace rabbet {

using namespace detail;

Tensor detail::wide_mean(const Tensor& x, const Axes& axes, double correction) {
  const Size count = product_of(permuted(followed_shape(x), axes));
  const Tensor total = wide_sum(x, axes);
  if (!count.varies()) return total / std::max(static_cast<double>(count.example()) - correction, 0.0);
  const Tensor terms = cast(tensor_of({count}), total.dtype());
  return total / (correction == 0 ? terms : maximum(terms - correction, 0));
}

namespace {

Tensor without_axes(const Tensor& x, const Axes& axes, bool keep_dims) {
  if (keep_dims) return x;
  Sizes shape = followed_shape(x);
  for (size_t i = axes.size(); i-- > 0;) shape.erase(shape.begin() + axes[i]);
  return reshape_to(x, shape);
}

DType sum_type(DType dtype) {
  return is_floating(dtype) ? dtype : is_integer(dtype) && !is_signed_integer(dtype) ? DType::u64 : DType::i64;
}

DType mean_type(DType dtype) { return is_floating(dtype) ? dtype : DType::f64; }

Tensor reduce(Reduction kind, DType type, const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const Op op = Reduce{kind, normalize_axes(name_of(kind), axes, x.rank()), type};
  return without_axes(dispatch(op, {x}), std::get<Reduce>(op).axes, options.keep_dims);
}

}  // namespace

Tensor sum(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::sum, sum_type(x.dtype()), x, axes, options);
}

Tensor prod(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::prod, sum_type(x.dtype()), x, axes, options);
}

Tensor min(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::min, x.dtype(), x, axes, options);
}

Tensor max(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::max, x.dtype(), x, axes, options);
}

Tensor argmin(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::argmin, x.dtype(), x, axes, options);
}

Tensor argmax(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::argmax, x.dtype(), x, axes, options);
}

Tensor any(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::any, DType::boolean, x, axes, options);
}

Tensor all(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  return reduce(Reduction::all, DType::boolean, x, axes, options);
}

Tensor mean(const Tensor& x, const Axes& axes, const ReduceOptions& options) {
  const Axes over = normalize_axes("mean", axes, x.rank());
  return dispatch({"mean", Key().add(over, options.keep_dims)}, {x}, [&](Operands in) {
    return without_axes(cast(wide_mean(in[0], over), mean_type(x.dtype())), over, options.keep_dims);
  });
}

Tensor variance(const Tensor& x, const Axes& axes, const VarianceOptions& options) {
  const Axes over = normalize_axes("variance", axes, x.rank());
  return dispatch({"variance", Key().add(over, options.keep_dims, options.correction)}, {x}, [&](Operands in) {
    const Tensor spread = wide_mean(square(in[0] - wide_mean(in[0], over)), over, options.correction);
    return without_axes(cast(spread, mean_type(x.dtype())), over, options.keep_dims);
  });
}

Tensor has_nan(const Tensor& x) {
  return dispatch({"has_nan"}, {x}, [](Operands in) { return any(isnan(in[0])); });
}

Tensor has_inf(const Tensor& x) {
  return dispatch({"has_inf"}, {x}, [](Operands in) { return any(isinf(in[0])); });
}

Tensor cumsum(const Tensor& x, int64_t axis) {
  return dispatch(Scan{normalize_axis("cumsum", axis, x.rank()), sum_type(x.dtype())}, {x});
}

Tensor sort(const Tensor& x, const SortOptions& options) {
  const int64_t axis = normalize_axis("sort", options.axis, x.rank());
  return gather(x, argsort(x, options), axis);
}

Tensor argsort(const Tensor& x, const SortOptions& options) {
  return dispatch(ArgSort{normalize_axis("argsort", options.axis, x.rank()), options.descending}, {x});
}

TopK top_k(const Tensor& x, int64_t k, const TopKOptions& options) {
  const int64_t axis = normalize_axis("top_k", options.axis, x.rank());
  if (k < 0 || k > followed_dim(x, axis)) fail("top_k: k=", k, " is out of range for axis ", axis, " of ", x.shape());
  const Tensor indices = contiguous(slice(argsort(x, {axis, options.largest}), axis, 0, k));
  return {gather(x, indices, axis), indices};
}

}  // namespace rabbet
