#include "api/composites.h"

#include "api/backends.h"
#include "api/trace.h"
#include "rabbet/compile.h"

namespace rabbet::detail {

std::vector<Tensor> decomposed(const Op& composite, Operands in) {
  const auto body = [&](const auto& op) {
    if constexpr (requires { decomposition(op, in); }) return as_results(decomposition(op, in));
    return std::vector<Tensor>();
  };
  return std::visit(body, composite);
}

Graph decompose(const Op& composite, std::span<const TensorSpec> operands) {
  const LabelScope unlabelled("");
  Trace trace(cpu_device());
  std::vector<Tensor> in;
  for (const auto& [shape, dtype] : operands)
    in.push_back(trace.input({dtype, shape, row_major_strides(shape), &cpu_device()}));
  return trace.finish(decomposed(composite, in)).graph;
}

}  // namespace rabbet::detail
