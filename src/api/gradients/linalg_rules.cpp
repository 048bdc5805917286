// The gradients of products, transforms and factorisations.
#include "api/gradients/rules.h"
#include "rabbet/creation.h"
#include "rabbet/linalg.h"

namespace rabbet::detail {
namespace {

Tensor as_rows(const Tensor& x) {
  return reshape(x, {element_count(std::span(x.shape()).first(x.rank() - 1)), x.dim(-1)});
}

/// a^T @ b, laid out as its transposition if that is how the operand is stored.
Tensor transposed_product(const Tensor& a, const Tensor& b, bool is_transposed) {
  return is_transposed ? transpose(matmul(transpose(b), a)) : matmul(transpose(a), b);
}

}  // namespace

Tensors vjp_rule(const MatMul& /*op*/, const Pullback& at) {
  const Tensor& a = at.in[0];
  const Tensor& b = at.in[1];
  const Tensor da = matmul(at.dy(), transpose(b));
  // For weights that a batch shares, its rows are the inner axis of one product.
  const bool is_shared = element_count(std::span(b.shape()).first(b.rank() - 2)) == 1;
  return {da, is_shared ? transposed_product(as_rows(a), as_rows(at.dy()), at.is_transposed[1])
                        : transposed_product(a, at.dy(), at.is_transposed[1])};
}

Tensors vjp_rule(const Fft& op, const Pullback& at) {
  const Tensor& x = at.in[0];
  Shape missing(x.rank());
  missing.end()[-2] = x.dim(-2) - at.y().dim(-2);
  const Tensor gradient = dispatch(Fft{!op.inverse}, {pad(at.dy(), Shape(x.rank()), missing)});
  return {slice(gradient, -1, 0, x.dim(-1))};
}

/// After Townsend, "Differentiating the Singular Value Decomposition". The vectors' gradients need distinct values.
Tensors vjp_rule(const SvdOp& /*op*/, const Pullback& at) {
  const Tensor& u = at.results[0];
  const Tensor& vt = at.results[2];
  const Tensor across = unsqueeze(at.results[1], -2);
  const Tensor down = unsqueeze(at.results[1], -1);
  const Tensor places = arange(0, across.dim(-1));
  const Tensor is_diagonal = places == unsqueeze(places, 1);
  const auto rotation = [&](const Tensor& overlap) {
    return (overlap - transpose(overlap)) / where(is_diagonal, 1, square(across) - square(down));
  };
  Tensor gradient = broadcast_zeros(at.in[0].shape(), u.dtype());
  if (const Tensor& ds = at.cotangents[1]; ds.defined()) gradient = matmul(u * unsqueeze(ds, -2), vt);
  if (const Tensor& du = at.cotangents[0]; du.defined()) {
    const Tensor overlap = matmul(transpose(u), du);
    Tensor left = matmul(u, rotation(overlap) * across);
    if (u.dim(-2) > u.dim(-1)) left = left + (du - matmul(u, overlap)) / across;
    gradient = gradient + matmul(left, vt);
  }
  if (const Tensor& dvt = at.cotangents[2]; dvt.defined()) {
    const Tensor overlap = matmul(vt, transpose(dvt));
    Tensor right = matmul(down * rotation(overlap), vt);
    if (vt.dim(-1) > vt.dim(-2)) right = right + (dvt - matmul(transpose(overlap), vt)) / down;
    gradient = gradient + matmul(u, right);
  }
  return {gradient};
}

}  // namespace rabbet::detail
