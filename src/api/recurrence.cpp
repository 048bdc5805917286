#include "api/recurrence.h"

#include "api/backends.h"
#include "api/dispatch.h"
#include "api/trace.h"
#include "graph/group.h"
#include "rabbet/compile.h"

namespace rabbet::detail {
namespace {

Group traced(const Cell& cell, DType dtype, size_t gates, size_t states) {
  const LabelScope unlabelled("");
  Trace trace(cpu_device());
  std::vector<Tensor> numbers(2 * gates + states);
  for (Tensor& number : numbers) number = trace.input({dtype, {}, {}, &cpu_device()});
  const Operands all = numbers;
  return {trace.finish(cell(all.first(gates), all.subspan(gates, gates), all.last(states))).graph};
}

}  // namespace

Tensor recur(const Cell& cell, const Tensor& inputs, const Tensor& weights, const Tensor& states, const Tensor& lengths,
             bool backward) {
  const DType dtype = compute_type(inputs.dtype());
  const auto group = std::make_shared<const Group>(traced(cell, dtype, weights.dim(1), states.dim(0)));
  return dispatch(Recurrence{group, digest(group->key()), backward},
                  {inputs, cast(weights, inputs.dtype()), cast(states, dtype), cast(lengths, DType::i64)});
}

}  // namespace rabbet::detail
