// Losses over [batch, classes, ...].
#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

Tensor negative_log_likelihood(Call& call, const Tensor& log_probabilities) {
  const Shape shape = joined({log_probabilities.dim(0)}, sizes_of(log_probabilities, 2));
  const Tensor target = cast(with_shape(call.input(1), shape, "target"), DType::i64);
  const auto ignored = call.find<std::int64_t>("ignore_index");
  const Tensor counts = ignored ? target != *ignored : ones(shape, DType::boolean);
  const Tensor label = where(counts, target, 0);
  const Tensor picked = to_compute(squeeze(gather(log_probabilities, unsqueeze(label, 1), 1), 1));
  const Tensor weight = call.has_input(2) ? take(with_shape(call.input(2), {log_probabilities.dim(1)}, "weight"), label)
                                          : ones({}, picked.dtype());
  Tensor loss = where(counts, -picked * weight, 0);
  const std::string_view reduction = call.choice("reduction", {"mean", "sum", "none"});
  if (reduction != "none") loss = sum(loss);
  if (reduction == "mean") loss = loss / sum(where(counts, to_compute(weight), 0));
  return cast(loss, call.input(0).dtype());
}

Outputs trace_likelihood(Call& call) { return negative_log_likelihood(call, call.input(0)); }

Outputs trace_cross_entropy(Call& call) {
  const Tensor log_probabilities = log_softmax(to_compute(call.input(0)), 1);
  return std::vector{negative_log_likelihood(call, log_probabilities), cast(log_probabilities, call.input(0).dtype())};
}

constexpr Operator loss_table[] = {
    {"NegativeLogLikelihoodLoss", 12, trace_likelihood},
    {"SoftmaxCrossEntropyLoss", 12, trace_cross_entropy},
};

}  // namespace

Operators loss_operators() { return loss_table; }

}  // namespace rabbet::detail::onnx
