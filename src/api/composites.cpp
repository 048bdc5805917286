#include "api/composites.h"

#include <limits>

#include "api/attention.h"
#include "api/backends.h"
#include "api/trace.h"
#include "graph/scalar_math.h"
#include "rabbet/compile.h"
#include "rabbet/creation.h"
#include "rabbet/linalg.h"

namespace rabbet::detail {
namespace {

Tensor decomposition(const Attention& op, Operands in) {
  Tensor scores = matmul(in[0], transpose(in[1])) * op.scale;
  if (op.has_bias(in.size()))
    scores = op.bias_fills ? where(in[3] <= math::hiding_bias, in[3], scores + in[3]) : scores + in[3];
  Tensor values = in[2];
  if (op.has_count) {
    const Tensor is_real = arange(0, values.dim(-2)) < in.back();
    scores = where(is_real, scores, -std::numeric_limits<double>::infinity());
    values = where(unsqueeze(is_real, 1), values, 0);
  }
  const Tensor weights = cast(softmax(scores), in[0].dtype());
  return cast(matmul(op.zero_for_nan ? where(isnan(weights), 0, weights) : weights, values), in[0].dtype());
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias, double scale) {
  if (!bias.defined()) return dispatch(Attention{scale}, {q, k, v});
  return bias.rank() < q.rank() ? attention(q, k, v, unsqueeze(bias, 0), scale)
                                : dispatch(Attention{scale}, {q, k, v, bias});
}

Graph decompose(const Op& composite, std::span<const TensorSpec> operands) {
  const LabelScope unlabelled("");
  Trace trace(cpu_device());
  std::vector<Tensor> in;
  for (const auto& [shape, dtype] : operands)
    in.push_back(trace.input({dtype, shape, row_major_strides(shape), &cpu_device()}));
  const auto body = [&](const auto& op) {
    if constexpr (requires { decomposition(op, in); }) return decomposition(op, in);
    return Tensor();
  };
  return trace.finish({std::visit(body, composite)}).graph;
}

}  // namespace rabbet::detail
