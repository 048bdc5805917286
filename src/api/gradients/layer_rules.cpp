// The gradients of softmax, the norms, attention and recurrences.
#include "api/attention.h"
#include "api/gradients/rules.h"
#include "graph/group.h"
#include "rabbet/linalg.h"

namespace rabbet::detail {
namespace {

/// Those of the scale and the bias, after that of the data. Each has the shape that `parts` gave it.
Tensors with_parameters(const Tensor& dx, const Tensor& of_scale, const Tensor& of_bias, const NormParts& parts,
                        const Pullback& at) {
  Tensors gradients{reshape(dx, at.in[0].shape())};
  for (const auto& [spread, gradient] : {std::pair(parts.scale, of_scale), {parts.bias, of_bias}}) {
    if (!spread.defined()) continue;
    const Shape& shape = at.in[gradients.size()].shape();
    if (spread.shape() == shape) {
      gradients.push_back(gradient);
      continue;
    }
    Axes others{0};  // than the channels
    for (int64_t axis = gradient.rank() - at.in[0].rank() + 2; axis < gradient.rank(); ++axis) others.push_back(axis);
    gradients.push_back(reshape(wide_sum(gradient, others), shape));
  }
  return gradients;
}

/// The two sums are also the parameters' gradients, and the rest needs three numbers a channel.
Tensors batch_norm_gradients(const NormParts& parts, const Pullback& at) {
  const double share = 1 / static_cast<double>(element_count(permuted(at.y().shape(), parts.over)));
  const Tensor& inverse = parts.inverse_deviation;
  const Tensor of_bias = wide_sum(at.dy(), parts.over);
  const Tensor of_scale = wide_sum(at.dy() * parts.centred, parts.over) * inverse;
  const Tensor gain = parts.scale.defined() ? inverse * parts.scale : inverse;
  const Tensor shift = gain * of_bias * share;
  const Tensor lean = parts.centred * (gain * of_scale * inverse * share);
  return with_parameters(at.dy() * gain - lean - shift, of_scale, of_bias, parts, at);
}

/// The new states, from the gates' inputs, their sums and the states.
Tensors cell_step(const Graph& cell, const Tensors& inputs) {
  Tensors values(cell.nodes.size());
  for (size_t i = 0; i < inputs.size(); ++i) values[cell.inputs[i]] = inputs[i];
  for (NodeId id = 0; id < cell.size(); ++id) {
    const Node& node = cell[id];
    if (node.is<Literal>()) values[id] = Access::tensor({.dtype = node.dtype, .number = node.as<Literal>().word});
    if (node.role() == Role::source) continue;
    Tensors operands;
    for (const NodeId operand : node.operands) operands.push_back(values[operand]);
    values[id] = dispatch(node.op, operands);
  }
  Tensors states;
  for (const NodeId id : cell.outputs) states.push_back(values[id]);
  return states;
}

/// One direction of a recurrence, step by step: [states + steps, batch, size].
Tensor unrolled(const Recurrence& op, Operands in, int64_t direction) {
  const Tensor inputs = select(in[0], 2, direction);
  const int64_t steps = inputs.dim(0);
  const Shape gates(inputs.shape().begin() + 1, inputs.shape().end());
  const Tensor weights = transpose(reshape(select(in[1], 0, direction), {-1, gates[2]}));
  const Tensor lengths = unsqueeze(in[3], 1);
  Tensors states;
  for (int64_t i = 0; i < in[2].dim(0); ++i) states.push_back(select(select(in[2], 2, direction), 0, i));
  Tensors results(steps);
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t time = op.backward != (direction == 1) ? steps - 1 - step : step;
    Tensors given;
    for (const Tensor& all :
         {select(inputs, 0, time), reshape(matmul(cast(states[0], weights.dtype()), weights), gates)}) {
      for (int64_t gate = 0; gate < gates[1]; ++gate) given.push_back(cast(select(all, 1, gate), in[2].dtype()));
    }
    given.insert(given.end(), states.begin(), states.end());
    const Tensors next = cell_step(op.cell->graph, given);
    const Tensor runs = lengths > time;
    for (size_t i = 0; i < states.size(); ++i) states[i] = where(runs, next[i], states[i]);
    results[time] = where(runs, states[0], 0);
  }
  states.insert(states.end(), results.begin(), results.end());
  return cast(stack(states), in[0].dtype());
}

}  // namespace

Tensors vjp_rule(const Softmax& op, const Pullback& at) {
  if (op.logarithm) return {at.dy() - exp(at.y()) * wide_sum(at.dy(), {op.axis})};
  return {at.y() * (at.dy() - wide_sum(at.dy() * at.y(), {op.axis}))};
}

Tensors vjp_rule(const Norm& op, const Pullback& at) {
  if (op.kind == Norm::batch) return vjp_through([&](Operands in) { return decomposed(op, in); }, at);
  const NormParts parts(op, at.in);
  if (op.kind == Norm::batch_training) return batch_norm_gradients(parts, at);
  const Tensor dy = reshape(at.dy(), parts.centred.shape());
  const Tensor normal = parts.centred * parts.inverse_deviation;
  const Tensor scaled = parts.scale.defined() ? dy * parts.scale : dy;
  const Tensor centred = op.kind == Norm::rms ? scaled : scaled - wide_mean(scaled, parts.over);
  const Tensor dx = (centred - normal * wide_mean(scaled * normal, parts.over)) * parts.inverse_deviation;
  return with_parameters(dx, dy * normal, dy, parts, at);
}

Tensors vjp_rule(const Attention& op, const Pullback& at) {
  if (op.zero_for_nan || op.bias_fills || op.has_count)
    return vjp_through([&](Operands in) { return decomposed(op, in); }, at);
  Tensors operands;
  for (const Tensor& x : std::span(at.in).first(3)) {
    Shape shape = at.y().shape();
    std::copy(x.shape().end() - 2, x.shape().end(), shape.end() - 2);
    operands.push_back(broadcast_to(x, shape));
  }
  operands.insert(operands.end(), {at.y(), at.dy()});
  const bool has_bias = at.in.size() > 3 && !op.is_causal;
  if (has_bias) operands.push_back(at.in[3]);
  const AttentionGradient gradient{op.scale, op.is_causal};
  Tensors gradients = dispatch_several(gradient, operands);
  if (has_bias && at.wanted[3]) {
    const Tensor weights = attention_weights(operands[0], operands[1], at.in[3], gradient);
    gradients.push_back(attention_score_gradient(weights, operands[2], at.dy()));
  }
  return gradients;
}

Tensors vjp_rule(const Recurrence& op, const Pullback& at) {
  const auto body = [&](Operands in) {
    Tensors directions;
    for (int64_t direction = 0; direction < in[0].dim(2); ++direction)
      directions.push_back(unrolled(op, in, direction));
    return Tensors{stack(directions, 2)};
  };
  return vjp_through(body, at);
}

}  // namespace rabbet::detail
