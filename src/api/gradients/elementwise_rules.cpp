// The derivative of each row of elementwise.def. At ties and corners they follow PyTorch.
#include <numbers>

#include "api/gradients/rules.h"

namespace rabbet::detail {
namespace {

/// The share of an extreme that goes to `own`.
Tensor share_of(const Tensor& dy, const Tensor& loses, const Tensor& own, const Tensor& other) {
  return where(loses, 0, where(own == other, dy * 0.5, dy));
}

/// An operand for arithmetic of its own, in which integers would wrap around.
Tensor real_operand(const Pullback& at, size_t i) { return cast(at.in[i], promote(at.in[i].dtype(), at.y().dtype())); }

/// At a bound, a value gets nothing if the bounds are fixed numbers, and otherwise shares with that bound.
Tensors clip_gradients(const Tensor& x, const Tensor& low, const Tensor& high, const Pullback& at) {
  const Tensor& dy = at.dy();
  if (low.rank() == 0 && high.rank() == 0 && !at.wanted[1] && !at.wanted[2])
    return {where((x > low) & (x < high), dy, 0)};
  const Tensor at_low = (x == low) & (low < high);
  const Tensor at_high = (x == high) & (low < high);
  const auto share = [&](const Tensor& ties, const Tensor& wins) { return where(ties, dy * 0.5, where(wins, dy, 0)); };
  return {share(at_low | at_high, (x >= low) & (x <= high)), share(at_low, (x < low) & (low <= high)),
          share(at_high, (x > high) | (high < low))};
}

Tensors pow_gradients(const Pullback& at) {
  const Tensor base = real_operand(at, 0);
  const Tensor exponent = real_operand(at, 1);
  // The cases that are left out get harmless operands too, or their own gradients would be NaN.
  const Tensor is_flat = (base == 0) & (exponent >= 0);
  return {at.dy() * exponent * pow(base, where(exponent == 0, 1, exponent - 1)),
          at.wanted[1] ? at.dy() * at.y() * log(where(is_flat, 1, base)) : Tensor()};
}

Tensor gelu_tanh_slope(const Tensor& a) {
  constexpr double linear = 1.5957691216057307;
  constexpr double cubic = 0.071354816272600249;
  const Tensor squared = square(a);
  const Tensor gate = sigmoid(a * (linear + cubic * squared));
  return gate + a * (gate - square(gate)) * (linear + 3 * cubic * squared);
}

Tensor gelu_slope(const Tensor& a) {
  using std::numbers::sqrt2;
  return 0.5 + 0.5 * erf(a * (1 / sqrt2)) + a * exp(-0.5 * square(a)) * (std::numbers::inv_sqrtpi / sqrt2);
}

}  // namespace

Tensors vjp_rule(const Elementwise& op, const Pullback& at) {
  const Tensor& a = at.in[0];
  const Tensor& b = at.in[std::min<size_t>(1, at.in.size() - 1)];
  const Tensor& c = at.in.back();
  const Tensor& y = at.y();
  const Tensor& dy = at.dy();
  switch (op.fn) {
    case Fn::copy: return {dy};
    case Fn::cast: return {cast(dy, a.dtype())};
    case Fn::add: return {dy, dy};
    case Fn::subtract: return {dy, -dy};
    case Fn::multiply: return {dy * b, dy * a};
    case Fn::divide: return {dy / b, -(dy / b) * y};
    case Fn::remainder: return {dy, -dy * floor_divide(a, b)};
    case Fn::fmod: return {dy, -dy * trunc_divide(a, b)};
    case Fn::pow: return pow_gradients(at);
    case Fn::fma: return {dy * b, dy * a, dy};
    case Fn::minimum: return {share_of(dy, a > b, a, b), share_of(dy, b > a, b, a)};
    case Fn::maximum: return {share_of(dy, a < b, a, b), share_of(dy, b < a, b, a)};
    case Fn::clip: return clip_gradients(a, b, c, at);
    case Fn::where: return {{}, where(a, dy, 0), where(a, 0, dy)};
    case Fn::atan2: {
      const Tensor norm = square(real_operand(at, 0)) + square(real_operand(at, 1));
      const Tensor share = dy / where(norm == 0, 1, norm);
      return {share * b, -share * a};
    }

    case Fn::negative: return {-dy};
    case Fn::abs: return {dy * sign(a)};
    case Fn::square: return {dy * (2 * a)};
    case Fn::reciprocal: return {-dy * square(y)};
    case Fn::sqrt: return {dy / (2 * y)};
    case Fn::rsqrt: return {dy * (-0.5 * y * square(y))};
    case Fn::exp: return {dy * y};
    case Fn::expm1: return {dy * exp(a)};
    case Fn::log: return {dy / a};
    case Fn::log1p: return {dy / (a + 1)};
    case Fn::log2: return {dy / (a * std::numbers::ln2)};
    case Fn::log10: return {dy / (a * std::numbers::ln10)};
    case Fn::sin: return {dy * cos(a)};
    case Fn::cos: return {-dy * sin(a)};
    case Fn::tan: return {dy * (1 + square(y))};
    case Fn::asin: return {dy * rsqrt((1 - a) * (1 + a))};
    case Fn::acos: return {-dy * rsqrt((1 - a) * (1 + a))};
    case Fn::atan: return {dy / (1 + square(a))};
    case Fn::sinh: return {dy * cosh(a)};
    case Fn::cosh: return {dy * sinh(a)};
    case Fn::tanh: return {dy * (1 - square(y))};
    case Fn::asinh: return {dy * rsqrt(square(a) + 1)};
    case Fn::acosh: return {dy * rsqrt((a - 1) * (a + 1))};
    case Fn::atanh: return {dy / ((1 - a) * (1 + a))};
    case Fn::erf: return {dy * (exp(-square(a)) * (2 * std::numbers::inv_sqrtpi))};

    // By its result, which the next layer keeps anyway.
    case Fn::relu: return {where(y <= 0, 0, dy)};
    case Fn::leaky_relu: return {where(a > 0, dy, dy * b), where(a > 0, 0, dy * a)};
    case Fn::elu: {
      const Tensor below = where(a > 0, 0, a);
      return {where(a > 0, dy, dy * b * exp(below)), dy * expm1(below)};
    }
    case Fn::sigmoid: return {dy * (y * (1 - y))};
    case Fn::silu: {
      const Tensor gate = sigmoid(a);
      return {dy * (gate * (1 + a * (1 - gate)))};
    }
    case Fn::gelu: return {dy * gelu_slope(a)};
    case Fn::gelu_tanh: return {dy * gelu_tanh_slope(a)};
    case Fn::softplus: return {dy * sigmoid(a)};
    case Fn::hard_sigmoid: return {where(abs(a) < 3, dy * (1.0 / 6), 0)};
    case Fn::hard_swish: return {where(a <= -3, 0, where(a < 3, dy * (a * (1.0 / 3) + 0.5), dy))};
    case Fn::dequantize: return {dy * b, dy * (real_operand(at, 0) - c), -dy * b};
    default:
      if (info_of(op.fn).result == ResultKind::smooth) fail("grad: ", info_of(op.fn).name, " has no gradient");
      return {};  // it is flat between its steps
  }
}

}  // namespace rabbet::detail
