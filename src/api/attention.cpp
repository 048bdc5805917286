#include "api/attention.h"

#include <cmath>
#include <limits>

#include "api/call.h"
#include "api/composites.h"
#include "graph/scalar_math.h"
#include "rabbet/creation.h"
#include "rabbet/linalg.h"
#include "rabbet/reductions.h"

namespace rabbet {

using namespace detail;

namespace {

constexpr double hidden = -std::numeric_limits<double>::infinity();

Tensor with_axes(const Tensor& x, int64_t rank) { return x.rank() < rank ? with_axes(unsqueeze(x, 0), rank) : x; }

/// Whether each query may see each key.
Tensor causal_mask(const Tensor& q, const Tensor& k) {
  return count_to(followed_dim(k, -2)) <= unsqueeze(count_to(followed_dim(q, -2)), 1);
}

/// The leading axes must broadcast, and a mask's last two must fit the queries and the keys.
void check_attention_axes(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
  const auto size_at = [](const Tensor& x, int64_t axis) {
    return x.defined() && -axis <= x.rank() ? followed_dim(x, axis) : Size(1);
  };
  const auto fits = [](const Size& size, const Size& whole) { return size == whole || size == 1; };
  for (int64_t axis = -1; axis >= -std::max({q.rank(), k.rank(), v.rank()}); --axis) {
    Size whole = axis == -1 ? size_at(k, -2) : size_at(q, axis);
    for (const Tensor& x : {k, v}) {
      if (axis >= -2 || fits(size_at(x, axis), whole)) continue;
      if (whole != 1)
        fail("attention: the leading axes of q ", q.shape(), ", k ", k.shape(), " and v ", v.shape(),
             " do not broadcast");
      whole = size_at(x, axis);
    }
    if (!fits(size_at(mask, axis), whole) && (axis >= -2 || whole != 1))
      fail("attention: the mask ", mask.shape(), " does not fit the scores of q ", q.shape(), " and k ", k.shape());
  }
}

Tensor masked_attention(Operands in, bool causal, double scale) {
  const Tensor mask = in.size() > 3 ? in[3] : Tensor();
  int64_t rank = 0;
  for (const Tensor& operand : in) rank = std::max(rank, operand.rank());
  const DType dtype = promote(promote(in[0].dtype(), in[1].dtype()), in[2].dtype());
  std::vector<Tensor> operands;
  for (const Tensor& operand : in.first(3)) operands.push_back(with_axes(cast(operand, dtype), rank));

  const bool is_boolean = mask.defined() && mask.dtype() == DType::boolean;
  Tensor shown = is_boolean ? mask : Tensor();
  if (causal) shown = is_boolean ? mask & causal_mask(in[0], in[1]) : causal_mask(in[0], in[1]);
  Tensor bias = is_boolean || !mask.defined()
                    ? Tensor()
                    : cast(mask, promote(mask.dtype(), dtype) == dtype ? mask.dtype() : compute_type(dtype));
  // A FiniteCheck is to find the caller's infinities, and not the mask's.
  const double lowest = !checks_finite() ? hidden : dtype == DType::f16 || is_8bit_float(dtype) ? -3e4 : -1e30;
  if (shown.defined()) bias = where(shown, bias.defined() ? bias : zeros({}, dtype), lowest);
  if (bias.defined()) operands.push_back(with_axes(bias, rank));
  const bool is_causal = causal && !mask.defined() && !checks_finite();
  const Tensor result = dispatch(Attention{.scale = scale, .is_causal = is_causal}, operands);
  return is_boolean ? where(any(with_axes(shown, 1), {-1}, {.keep_dims = true}), result, 0) : result;
}

}  // namespace

Tensor detail::decomposition(const Attention& op, Operands in) {
  Tensor scores = matmul(in[0], transpose(in[1])) * op.scale;
  if (op.has_bias(in.size()))
    scores = op.bias_fills ? where(in[3] <= math::hiding_bias, in[3], scores + in[3]) : scores + in[3];
  Tensor values = in[2];
  if (op.has_count) {
    const Tensor is_real = arange(0, values.dim(-2)) < in.back();
    scores = where(is_real, scores, hidden);
    values = where(unsqueeze(is_real, 1), values, 0);
  }
  const Tensor weights = cast(softmax(scores), in[0].dtype());
  return cast(matmul(op.zero_for_nan ? where(isnan(weights), 0, weights) : weights, values), in[0].dtype());
}

Tensor detail::attention_weights(const Tensor& q, const Tensor& k, const Tensor& bias, const AttentionGradient& op) {
  Tensor scores = matmul(q, transpose(k)) * op.scale;
  if (op.is_causal) return softmax(where(causal_mask(q, k), scores, hidden));
  if (!bias.defined() || k.dim(-2) == 0) return softmax(scores);
  scores = scores + bias;
  return softmax(where(max(scores, {-1}, {.keep_dims = true}) == hidden, 0, scores)) *
         cast(max(scores, {-1}, {.keep_dims = true}) != hidden, scores.dtype());
}

Tensor detail::attention_score_gradient(const Tensor& weights, const Tensor& v, const Tensor& gradient) {
  const Tensor of_weights = matmul(gradient, transpose(v));
  return weights * (of_weights - wide_sum(weights * of_weights, {weights.rank() - 1}));
}

std::vector<Tensor> detail::decomposition(const AttentionGradient& op, Operands in) {
  const DType dtype = in[0].dtype();
  const Tensor weights = attention_weights(in[0], in[1], in.size() > 5 ? in[5] : Tensor(), op);
  const Tensor of_product = cast(attention_score_gradient(weights, in[2], in[4]) * op.scale, dtype);
  return {matmul(of_product, in[1]), matmul(transpose(of_product), in[0]),
          matmul(transpose(cast(weights, dtype)), in[4])};
}

Tensor detail::biased_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias, double scale) {
  if (!bias.defined()) return dispatch(Attention{scale}, {q, k, v});
  return dispatch(Attention{scale}, {q, k, v, with_axes(bias, q.rank())});
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  for (const Tensor& x : {q, k, v}) {
    if (!is_floating(x.dtype()) || x.rank() < 2)
      fail("attention: q, k and v must be floats [..., length, size], but one is ", x.spec());
  }
  if (followed_dim(q, -1) != followed_dim(k, -1) || followed_dim(k, -2) != followed_dim(v, -2)) {
    fail("attention: q ", q.shape(), " and k ", k.shape(), " need one size, and k and v ", v.shape(), " one length");
  }
  const Tensor& mask = options.mask;
  if (mask.defined() && is_integer(mask.dtype()))
    fail("attention: the mask must hold booleans or floats, but is ", mask.spec());
  check_attention_axes(q, k, v, mask);
  const double scale = options.scale.value_or(1 / std::sqrt(std::max<double>(static_cast<double>(q.dim(-1)), 1)));
  const Fused fused{"attention", Key().add(options.causal, scale, checks_finite())};
  const auto body = [&](Operands in) { return masked_attention(in, options.causal, scale); };
  return mask.defined() ? dispatch(fused, {q, k, v, mask}, body) : dispatch(fused, {q, k, v}, body);
}

}  // namespace rabbet
