// Matrix products.
#include "rabbet/linalg.h"
#include "formats/onnx/registry.h"
#include "rabbet/elementwise.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_matmul(Call& call) { return matmul(call.input(0), call.input(1)); }

Tensor scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

Outputs trace_gemm(Call& call) {
  const Tensor& a = call.input(0);
  const Tensor& b = call.input(1);
  if (b.rank() != 2 || (call.opset() < 29 && a.rank() != 2)) {
    fail("it multiplies matrices, but got ", to_string(a.shape()), " and ", to_string(b.shape()));
  }
  const Tensor left = call.flag("transA") && a.rank() > 1 ? transpose(a) : a;
  const Tensor right = call.flag("transB") ? transpose(b) : b;
  const Tensor product = scaled(matmul(left, right), call.real("alpha", 1));
  const double beta = call.real("beta", 1);
  if (!call.has_input(2) || beta == 0) return cast(product, a.dtype());

  const Tensor sum = product + scaled(call.input(2), beta);
  if (sum.shape() != product.shape()) {
    fail("C ", to_string(call.input(2).shape()), " is larger than the product ", to_string(product.shape()));
  }
  return cast(sum, a.dtype());
}

constexpr Operator table[] = {
    {"Gemm", 7, trace_gemm},
    {"MatMul", 7, trace_matmul},
};

}  // namespace

Operators linalg_operators() { return table; }

}  // namespace rabbet::detail::onnx
