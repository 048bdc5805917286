// Matrix products.
#include "formats/onnx/operators/linalg.h"

#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {

Tensor gemm(Call& call) {
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(1);
  if (b.rank() != 2 || (call.opset() < 29 && a.rank() != 2))
    fail("it multiplies matrices, but got {} and {}", to_string(a.shape()), to_string(b.shape()));
  const Tensor left = call.flag("transA") && a.rank() > 1 ? transpose(a) : a;
  const Tensor right = call.flag("transB") ? transpose(b) : b;
  const Tensor product = scaled(matmul(left, right), call.real("alpha", 1));
  const double beta = call.real("beta", 1);
  if (!call.has_input(2) || beta == 0) return cast(product, a.dtype());

  const Tensor sum = product + scaled(call.input(2), beta);
  if (followed_shape(sum) != followed_shape(product))
    fail("C {} is larger than the product {}", to_string(call.input(2).shape()), to_string(product.shape()));
  return cast(sum, a.dtype());
}

namespace {

Outputs trace_matmul(Call& call) { return matmul(call.input(0), call.input(1)); }
Outputs trace_gemm(Call& call) { return gemm(call); }

/// Gaussian elimination with partial pivoting, unrolled: each round leaves a matrix that is one smaller.
Outputs trace_det(Call& call) {
  Tensor x = to_compute(call.input(0));
  if (x.dim(-2) != x.dim(-1)) fail("its matrices {} are not square", to_string(x.shape()));
  call.walker().expect_unrolled(x.dim(-1), 1);
  const Shape batch = sizes_of(x, 0, x.rank() - 2);
  Tensor determinant = ones(joined(batch, {1, 1}), x.dtype());
  while (x.dim(-1) > 0) {
    const Tensor best = argmax(abs(slice(x, -1, 0, 1)), {-2}, {.keep_dims = true});
    const Tensor lead = gather(x, best, -2);
    const Tensor pivot = slice(lead, -1, 0, 1);
    determinant = determinant * where(best == 0, pivot, -pivot);
    const Tensor rest = slice(where(positions(x.dim(-2), -2, x.rank()) == best, slice(x, -2, 0, 1), x), -2, 1, {});
    x = slice(rest - where(pivot == 0, 0, slice(rest, -1, 0, 1) / pivot) * lead, -1, 1, {});
  }
  return cast(reshape(determinant, batch), call.input(0).dtype());
}

constexpr Operator linalg_table[] = {
    {"Det", 11, trace_det},
    {"Gemm", 7, trace_gemm},
    {"MatMul", 7, trace_matmul},
};

}  // namespace

Operators linalg_operators() { return linalg_table; }

}  // namespace rabbet::detail::onnx
