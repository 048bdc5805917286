#pragma once

#include "rabbet/tensor.h"

namespace rabbet {

/// NumPy's `matmul`: leading axes broadcast, and a vector gains an axis that the result drops.
/// Transposed and column-major operands are read in place.
Tensor matmul(const Tensor& a, const Tensor& b);
/// [..., M, K] by [..., K] gives [..., M].
Tensor matvec(const Tensor& matrix, const Tensor& vector);
/// Of two vectors.
Tensor dot(const Tensor& a, const Tensor& b);
Tensor outer(const Tensor& a, const Tensor& b);

/// With K = min(M, N): u is [..., M, K], s is [..., K] and descends, vt is [..., K, N].
struct Svd {
  Tensor u;
  Tensor s;
  Tensor vt;
};

/// The thin singular value decomposition of [..., M, N], in f32 or f64: x = u * diag(s) * vt.
Svd svd(const Tensor& x);

}  // namespace rabbet
