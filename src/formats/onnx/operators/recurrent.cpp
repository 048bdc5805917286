// RNN, GRU and LSTM. The inputs of all steps go through one GEMM, and a Recurrence node does the rest.
#include <cctype>
#include <functional>
#include <string>

#include "api/recurrence.h"
#include "formats/onnx/operators/common.h"
#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {
namespace {

using Activation = std::function<Tensor(const Tensor&)>;
using Names = std::vector<std::string_view>;

/// The activations that have an alpha or a beta take them from one list each, in turn.
class Parameters {
 public:
  Parameters(Call& call, std::string_view name)
      : values_(call.find<std::vector<float>>(name).value_or(std::vector<float>{})) {}
  double next(double otherwise) { return used_ < values_.size() ? values_[used_++] : otherwise; }
  bool are_default() const { return values_.empty(); }

 private:
  std::vector<float> values_;
  std::size_t used_ = 0;
};

Activation activation_named(std::string_view spelling, Parameters& alphas, Parameters& betas) {
  std::string name(spelling);
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (name == "sigmoid") return [](const Tensor& x) { return sigmoid(x); };
  if (name == "tanh") return [](const Tensor& x) { return tanh(x); };
  if (name == "relu") return [](const Tensor& x) { return relu(x); };
  if (name == "softplus") return [](const Tensor& x) { return softplus(x); };
  if (name == "softsign") return [](const Tensor& x) { return x / (abs(x) + 1); };
  if (name == "elu") return [a = alphas.next(1)](const Tensor& x) { return elu(x, a); };
  if (name == "leakyrelu") return [a = alphas.next(0.01)](const Tensor& x) { return leaky_relu(x, a); };
  if (name == "thresholdedrelu") return [a = alphas.next(1)](const Tensor& x) { return where(x > a, x, 0); };
  if (name == "affine") return [a = alphas.next(1), b = betas.next(0)](const Tensor& x) { return x * a + b; };
  if (name == "scaledtanh") return [a = alphas.next(1), b = betas.next(1)](const Tensor& x) { return tanh(x * b) * a; };
  if (name == "hardsigmoid")
    return [a = alphas.next(0.2), b = betas.next(0.5)](const Tensor& x) { return clip(x * a + b, 0, 1); };
  fail("the activation '{}' is not supported", spelling);
}

using Numbers = std::span<const Tensor>;
using States = std::vector<Tensor>;

/// Those of one direction.
struct Activations {
  std::span<const Activation> functions;
  std::optional<float> limit;

  Tensor operator()(std::size_t which, const Tensor& x) const {
    return functions[which](limit ? clip(x, -*limit, *limit) : x);
  }
};

struct Kind {
  std::int64_t gates;
  std::size_t states;  ///< The hidden state, and then an LSTM's cell state.
  Names activations;
  std::function<States(const Activations&, Numbers inputs, Numbers sums, Numbers states)> cell;
  /// Further states, each [directions, size], which the cell may keep its own constants in.
  std::vector<Tensor> others;
  /// Whether the cell adds the last gate's recurrent bias itself, which it then finds after its states.
  bool has_inner_bias = false;
  /// The cell takes so many turns for each step. The first state is the output after the last of them.
  std::int64_t turns = 1;
};

Names activation_names(Call& call, const Kind& kind, std::int64_t directions) {
  Names names = call.find<Names>("activations").value_or(Names{});
  const std::size_t count = kind.activations.size() * directions;
  if (names.empty()) {
    for (std::size_t i = 0; i < count; ++i) names.push_back(kind.activations[i % kind.activations.size()]);
  }
  if (names.size() < count) fail("it needs {} activations, but has {}", count, names.size());
  names.resize(count);
  return names;
}

/// The operands of a Recurrence node.
struct Problem {
  Tensor inputs;
  Tensor weights;
  Tensor states;
  Tensor lengths;

  Problem of_direction(std::int64_t i) const {
    return {slice(inputs, 2, i, i + 1), slice(weights, 0, i, i + 1), slice(states, 2, i, i + 1), lengths};
  }
};

/// The last states, and the output of each step.
std::pair<Tensor, Tensor> solve(const Kind& kind, const Activations& activations, const Problem& problem,
                                bool backward) {
  const auto& [inputs, weights, states, lengths] = problem;
  if (followed_dim(inputs, 0) == 0) return {states, slice(states, 0, 0, 0)};
  const Tensor all = recur(std::bind_front(kind.cell, activations), repeat_each(inputs, 0, kind.turns), weights, states,
                           lengths * kind.turns, backward);
  const std::int64_t count = states.dim(0);
  return {slice(all, 0, 0, count), slice_between(all, 0, count + (backward ? 0 : kind.turns - 1), {}, kind.turns)};
}

Tensor lengths_of(Call& call, const Size& steps, const Size& batch) {
  if (!call.has_input(4)) return expand_to(tensor_of({steps}), {batch});
  if (!is_integer(call.input(4).dtype()))
    fail("its sequence_lens must be integers, but are {}", to_string(call.input(4).dtype()));
  // Looking them up refuses any that are out of range.
  const Tensor given = cast(with_sizes(call.input(4), {batch}, "sequence_lens"), DType::i64);
  return take(count_to(steps + 1), where(given < 0, given - tensor_of({steps + 1}), given), 0);
}

Outputs trace_recurrence(Call& call, const Kind& kind) {
  const bool batch_first = call.flag("layout");
  const std::string_view way = call.choice("direction", {"forward", "reverse", "bidirectional"});
  const std::int64_t directions = way == "bidirectional" ? 2 : 1;
  const Tensor x = transpose(with_rank(call.input(0), 3, "input"), 0, batch_first ? 1 : 0);
  if (!is_floating(x.dtype()) || size_of(x.dtype()) == 1)
    fail("its input must hold floats of at least 16 bits, but is {}", to_string(x.spec()));
  const Size steps = followed_dim(x, 0);
  // Each step may be a launch of its own.
  if (const std::size_t most = call.walker().model().limits.max_nodes;
      steps > static_cast<std::int64_t>(std::min<std::size_t>(most, INT32_MAX)))
    call.walker().expect_unrolled(steps.pinned(), 1);
  const Size batch = followed_dim(x, 1);
  const std::int64_t size = call.input(2).dim(-1);
  if (call.integer("hidden_size", size) != size)
    fail("its hidden_size differs from R {}", to_string(call.input(2).shape()));
  const std::int64_t width = kind.gates * size;
  const Tensor w = with_shape(call.input(1), {directions, width, x.dim(2)}, "W");
  const Tensor r = with_shape(call.input(2), {directions, width, size}, "R");

  const Shape bias_shape{directions, 2 * width};
  const Tensor biases =
      to_compute(call.has_input(3) ? with_shape(call.input(3), bias_shape, "B") : zeros(bias_shape, x.dtype()));
  const std::int64_t inner = kind.has_inner_bias ? size : 0;
  const Tensor bias = slice(biases, 1, 0, width) + pad_axis(slice(biases, 1, width, 2 * width - inner), 1, 0, inner);
  const Tensor inputs =
      matmul(x, transpose(reshape(w, {directions * width, x.dim(2)}))) + reshape(bias, {directions * width});

  const auto swapped = [&](const Tensor& state) { return transpose(state, 0, batch_first ? 0 : 1); };
  const Sizes stated = batch_first ? Sizes{batch, directions, size} : Sizes{directions, batch, size};
  States states;
  for (std::size_t i = 5; i < 5 + kind.states; ++i)
    states.push_back(call.has_input(i) ? swapped(with_sizes(call.input(i), stated, "initial state"))
                                       : zeros({}, x.dtype()));
  if (kind.has_inner_bias) states.push_back(slice(biases, 1, 2 * width - inner, {}));
  states.insert(states.end(), kind.others.begin(), kind.others.end());
  for (Tensor& state : states) state = expand_to(cast(state, biases.dtype()), {batch, directions, size});

  const Problem problem{reshape_to(cast(inputs, x.dtype()), {steps, batch, directions, kind.gates, size}),
                        reshape(r, {directions, kind.gates, size, size}), stack(states),
                        lengths_of(call, steps, batch)};
  const Names names = activation_names(call, kind, directions);
  Parameters alphas(call, "activation_alpha");
  Parameters betas(call, "activation_beta");
  std::vector<Activation> functions;
  for (const std::string_view name : names) functions.push_back(activation_named(name, alphas, betas));
  const std::size_t own = kind.activations.size();
  const Activations first{std::span(functions).first(own), call.find<float>("clip")};
  const bool are_alike = std::equal(names.end() - std::ssize(kind.activations), names.end(), names.begin()) &&
                         alphas.are_default() && betas.are_default();

  Tensor last;
  Tensor y;
  if (directions == 1 || (are_alike && kind.turns == 1)) {
    std::tie(last, y) = solve(kind, first, problem, way == "reverse");
  } else {
    const auto there = solve(kind, first, problem.of_direction(0), false);
    const auto back = solve(kind, {std::span(functions).last(own), first.limit}, problem.of_direction(1), true);
    last = concat({there.first, back.first}, 2);
    y = concat({there.second, back.second}, 2);
  }
  std::vector outputs{cast(transpose(y, 1, batch_first ? 0 : 2), x.dtype())};
  for (std::int64_t i = 0; std::cmp_less(i, kind.states); ++i)
    outputs.push_back(cast(swapped(select(last, 0, i)), x.dtype()));
  return outputs;
}

Outputs trace_rnn(Call& call) {
  const auto cell = [](const Activations& activate, Numbers inputs, Numbers sums, Numbers /*states*/) {
    return States{activate(0, inputs[0] + sums[0])};
  };
  return trace_recurrence(call, {1, 1, {"Tanh"}, cell});
}

/// The gates are update, reset and candidate.
Outputs trace_gru(Call& call) {
  const auto blend = [](const Tensor& update, const Tensor& candidate, const Tensor& hidden) {
    return (1 - update) * candidate + update * hidden;
  };
  Kind kind{3, 1, {"Sigmoid", "Tanh"}};
  if (call.flag("linear_before_reset")) {
    kind.has_inner_bias = true;
    kind.cell = [=](const Activations& activate, Numbers inputs, Numbers sums, Numbers states) {
      const Tensor kept = activate(0, inputs[1] + sums[1]) * (sums[2] + states[1]);
      return States{blend(activate(0, inputs[0] + sums[0]), activate(1, inputs[2] + kept), states[0]), states[1]};
    };
    return trace_recurrence(call, kind);
  }
  // The candidate's product needs the reset gate's. So a first turn resets the state, and leaves the second one the
  // state as it was, the update gate, and a flag.
  kind.turns = 2;
  kind.others.assign(3, zeros({}, DType::f32));
  kind.cell = [=](const Activations& activate, Numbers inputs, Numbers sums, Numbers states) {
    const Tensor hidden = where(states[3] > 0, blend(states[2], activate(1, inputs[2] + sums[2]), states[1]),
                                activate(0, inputs[1] + sums[1]) * states[0]);
    // A new state may not be another state itself, since they are replaced in turn.
    return States{hidden, clone(states[0]), activate(0, inputs[0] + sums[0]), 1 - states[3]};
  };
  return trace_recurrence(call, kind);
}

/// The gates are input, output, forget and candidate. The first three may peep at the cell state.
Outputs trace_lstm(Call& call) {
  Kind kind{4, 2, {"Sigmoid", "Tanh", "Tanh"}};
  if (call.has_input(7)) {
    const std::int64_t size = call.input(2).dim(-1);
    kind.others = split(with_shape(call.input(7), {call.input(2).dim(0), 3 * size}, "P"), {size, size, size}, 1);
  }
  kind.cell = [coupled = call.flag("input_forget")](const Activations& activate, Numbers inputs, Numbers sums,
                                                    Numbers states) {
    const Numbers peepholes = states.subspan(2);
    const auto open = [&](std::size_t gate, const Tensor& memory) {
      const Tensor sum = inputs[gate] + sums[gate];
      return activate(0, peepholes.empty() ? sum : sum + peepholes[gate] * memory);
    };
    const Tensor admit = open(0, states[1]);
    const Tensor keep = coupled ? 1 - admit : open(2, states[1]);
    const Tensor memory = keep * states[1] + admit * activate(1, inputs[3] + sums[3]);
    States next{open(1, memory) * activate.functions[2](memory), memory};
    next.insert(next.end(), peepholes.begin(), peepholes.end());
    return next;
  };
  return trace_recurrence(call, kind);
}

constexpr Operator recurrent_table[] = {
    {"GRU", 7, trace_gru},
    {"LSTM", 7, trace_lstm},
    {"RNN", 7, trace_rnn},
};

}  // namespace

Operators recurrent_operators() { return recurrent_table; }

}  // namespace rabbet::detail::onnx
