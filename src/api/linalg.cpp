#include "rabbet/linalg.h"

#include "api/dispatch.h"

namespace rabbet {

using namespace detail;

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a.rank() == 0 || b.rank() == 0)
    fail("matmul: ", a.shape(), " and ", b.shape(), " each need an axis: use * for a scalar");
  if (a.rank() == 1 || b.rank() == 1) {
    const Size rows = followed_dim(b, b.rank() == 1 ? -1 : -2);
    if (followed_dim(a, -1) != rows)
      fail("matmul: ", a.shape(), " has ", a.dim(-1), " columns, but ", b.shape(), " has ", rows.example(), " rows");
    if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, -1)), -1);
    return squeeze(matmul(unsqueeze(a, 0), b), -2);
  }
  const DType dtype = promote(a.dtype(), b.dtype());
  if (is_8bit_float(dtype)) return cast(matmul(cast(a, DType::f32), cast(b, DType::f32)), dtype);
  return dispatch(MatMul{}, {cast(a, dtype), cast(b, dtype)});
}

Tensor matvec(const Tensor& matrix, const Tensor& vector) {
  if (matrix.rank() < 2 || vector.rank() < 1 || followed_dim(matrix, -1) != followed_dim(vector, -1))
    fail("matvec: expects [..., M, K] and [..., K], but got ", matrix.shape(), " and ", vector.shape());
  return squeeze(matmul(matrix, unsqueeze(vector, -1)), -1);
}

Tensor dot(const Tensor& a, const Tensor& b) {
  if (a.rank() != 1 || followed_shape(a) != followed_shape(b))
    fail("dot: expects two vectors of one length, but got ", a.shape(), " and ", b.shape());
  return matmul(a, b);
}

Tensor outer(const Tensor& a, const Tensor& b) {
  if (a.rank() != 1 || b.rank() != 1) fail("outer: expects two vectors, but got ", a.shape(), " and ", b.shape());
  return unsqueeze(a, 1) * b;
}

Svd svd(const Tensor& x) {
  const std::vector<Tensor> results = dispatch_several(SvdOp{}, {&x, 1});
  return {results[0], results[1], results[2]};
}

}  // namespace rabbet
