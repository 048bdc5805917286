// RNN, GRU and LSTM, unrolled over time. The inputs of all steps go through one matrix product first.
#include <cctype>
#include <functional>
#include <string>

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

/// What the steps of one direction share.
struct Cell {
  std::int64_t direction;
  std::int64_t size;  ///< Of the hidden state.
  Tensor weights;     ///< [size, gates * size]
  Tensor bias;        ///< [gates * size]
  std::vector<Activation> activations;
  std::optional<float> limit;

  Tensor gate(const Tensor& x, std::int64_t first, std::int64_t count = 1) const {
    return slice(x, -1, first * size, (first + count) * size);
  }
  Tensor recur(const Tensor& hidden) const { return matmul(hidden, weights) + bias; }
  Tensor activate(std::size_t which, const Tensor& x) const {
    return activations[which](limit ? clip(x, -*limit, *limit) : x);
  }
};

/// The hidden state, and then an LSTM's cell state.
using State = std::vector<Tensor>;

struct Kind {
  std::int64_t gates;
  std::size_t states;
  Names activations;
  std::function<State(const Cell&, const Tensor& input, const State&)> step;
};

std::vector<Activation> read_activations(Call& call, const Kind& kind, std::int64_t directions) {
  Names names = call.find<Names>("activations").value_or(Names{});
  const std::size_t count = kind.activations.size() * directions;
  if (names.empty()) {
    for (std::size_t i = 0; i < count; ++i) names.push_back(kind.activations[i % kind.activations.size()]);
  }
  if (names.size() < count) fail("it needs {} activations, but has {}", count, names.size());
  Parameters alphas(call, "activation_alpha");
  Parameters betas(call, "activation_beta");
  std::vector<Activation> activations;
  for (const std::string_view name : names) activations.push_back(activation_named(name, alphas, betas));
  return activations;
}

/// Advances `state`, and gives every step's output. A sequence that has ended keeps its state and gives zeros.
Tensor unroll(const Kind& kind, const Cell& cell, const Tensor& inputs, const Tensor& lengths, bool backward,
              State& state) {
  const std::int64_t steps = inputs.dim(0);
  if (steps == 0) return cell.gate(inputs, 0);
  std::vector<Tensor> outputs(steps);
  for (std::int64_t step = 0; step < steps; ++step) {
    const std::int64_t time = backward ? steps - 1 - step : step;
    State next = kind.step(cell, select(inputs, 0, time), state);
    outputs[time] = next[0];
    if (lengths.defined()) {
      const Tensor running = along(lengths, 0, 2) > time;
      outputs[time] = where(running, next[0], 0);
      for (std::size_t i = 0; i < next.size(); ++i) next[i] = where(running, next[i], state[i]);
    }
    state = std::move(next);
  }
  return stack(outputs);
}

Outputs trace_recurrence(Call& call, const Kind& kind) {
  const bool batch_first = call.flag("layout");
  const auto relaid = [&](const Tensor& x) { return batch_first ? transpose(x, 0, 1) : x; };
  const std::string_view way = call.choice("direction", {"forward", "reverse", "bidirectional"});
  const std::int64_t directions = way == "bidirectional" ? 2 : 1;
  const Tensor x = relaid(with_rank(call.input(0), 3, "input"));
  const std::int64_t size = call.input(2).dim(-1);
  if (call.integer("hidden_size", size) != size)
    fail("its hidden_size differs from R {}", to_string(call.input(2).shape()));
  const std::int64_t width = kind.gates * size;
  const Tensor w = with_shape(call.input(1), {directions, width, x.dim(2)}, "W");
  const Tensor r = with_shape(call.input(2), {directions, width, size}, "R");
  const auto input_or_zeros = [&](std::size_t index, const Shape& shape, std::string_view role) {
    return to_compute(call.has_input(index) ? with_shape(call.input(index), shape, role) : zeros(shape, x.dtype()));
  };
  const Tensor biases = input_or_zeros(3, {directions, 2 * width}, "B");
  const Tensor lengths = call.has_input(4) ? with_shape(call.input(4), {x.dim(1)}, "sequence_lens") : Tensor();
  const Shape state_shape = batch_first ? Shape{x.dim(1), directions, size} : Shape{directions, x.dim(1), size};
  const std::vector<Activation> activations = read_activations(call, kind, directions);

  call.walker().expect_unrolled(x.dim(0), 1);
  std::vector<std::vector<Tensor>> results(1 + kind.states);
  for (std::int64_t direction = 0; direction < directions; ++direction) {
    const auto own = [&](const Tensor& both) { return select(both, 0, direction); };
    const auto first = activations.begin() + direction * std::ssize(kind.activations);
    const Cell cell{direction,
                    size,
                    transpose(to_compute(own(r))),
                    slice(own(biases), 0, width, {}),
                    {first, activations.end()},
                    call.find<float>("clip")};
    const Tensor inputs = matmul(x, transpose(own(w))) + slice(own(biases), 0, 0, width);
    State state;
    for (std::size_t i = 0; i < kind.states; ++i)
      state.push_back(own(relaid(input_or_zeros(5 + i, state_shape, "initial state"))));
    results[0].push_back(unroll(kind, cell, inputs, lengths, way == "reverse" || direction == 1, state));
    for (std::size_t i = 0; i < kind.states; ++i) results[1 + i].push_back(state[i]);
  }
  const Tensor y = cast(stack(results[0], 1), x.dtype());
  std::vector outputs{batch_first ? permute(y, {2, 0, 1, 3}) : y};
  for (std::size_t i = 1; i < results.size(); ++i) outputs.push_back(relaid(cast(stack(results[i]), x.dtype())));
  return outputs;
}

Outputs trace_rnn(Call& call) {
  const auto step = [](const Cell& cell, const Tensor& input, const State& state) {
    return State{cell.activate(0, input + cell.recur(state[0]))};
  };
  return trace_recurrence(call, {1, 1, {"Tanh"}, step});
}

/// The gates are update, reset and candidate.
Outputs trace_gru(Call& call) {
  const bool reset_last = call.flag("linear_before_reset");
  const auto step = [&](const Cell& cell, const Tensor& input, const State& state) {
    const Tensor& hidden = state[0];
    const auto recur = [&](const Tensor& x, std::int64_t first, std::int64_t count) {
      return matmul(x, cell.gate(cell.weights, first, count)) + cell.gate(cell.bias, first, count);
    };
    const Tensor past = recur(hidden, 0, reset_last ? 3 : 2);
    const Tensor update = cell.activate(0, cell.gate(input, 0) + cell.gate(past, 0));
    const Tensor reset = cell.activate(0, cell.gate(input, 1) + cell.gate(past, 1));
    const Tensor kept = reset_last ? reset * cell.gate(past, 2) : recur(reset * hidden, 2, 1);
    return State{(1 - update) * cell.activate(1, cell.gate(input, 2) + kept) + update * hidden};
  };
  return trace_recurrence(call, {3, 1, {"Sigmoid", "Tanh"}, step});
}

/// The gates are input, output, forget and candidate. The first three may peep at the cell state.
Outputs trace_lstm(Call& call) {
  const bool coupled = call.flag("input_forget");
  const Tensor peepholes = call.optional_input(7);
  if (peepholes.defined()) with_shape(peepholes, {call.input(2).dim(0), 3 * call.input(2).dim(-1)}, "P");
  const auto step = [&](const Cell& cell, const Tensor& input, const State& state) {
    const Tensor sums = input + cell.recur(state[0]);
    const auto open = [&](std::int64_t gate, const Tensor& memory) {
      if (!peepholes.defined()) return cell.activate(0, cell.gate(sums, gate));
      return cell.activate(0, cell.gate(sums, gate) + cell.gate(select(peepholes, 0, cell.direction), gate) * memory);
    };
    const Tensor admit = open(0, state[1]);
    const Tensor keep = coupled ? 1 - admit : open(2, state[1]);
    const Tensor memory = keep * state[1] + admit * cell.activate(1, cell.gate(sums, 3));
    return State{open(1, memory) * cell.activations[2](memory), memory};
  };
  return trace_recurrence(call, {4, 2, {"Sigmoid", "Tanh", "Tanh"}, step});
}

constexpr Operator recurrent_table[] = {
    {"GRU", 7, trace_gru},
    {"LSTM", 7, trace_lstm},
    {"RNN", 7, trace_rnn},
};

}  // namespace

Operators recurrent_operators() { return recurrent_table; }

}  // namespace rabbet::detail::onnx
