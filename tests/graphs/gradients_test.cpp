// The gradients of random graphs. RABBET_GRAPHS, RABBET_GRAPH_SEED and RABBET_TEST_TUNE are as in graphs_test.cpp.
#include <iostream>
#include <ranges>

#include "graphs/compare.h"
#include "passes/passes.h"
#include "support/environment.h"
#include "support/support.h"
#include "support/tune.h"

namespace rabbet::test::graphs {
namespace {

auto gradient_seeds(std::uint64_t usual_count) {
  const std::uint64_t first = number_from_environment("RABBET_GRAPH_SEED", 0);
  return std::views::iota(first, first + number_from_environment("RABBET_GRAPHS", usual_count));
}

/// A random sample whose weights are arguments, as they are in training.
Sample trainable_sample(std::uint64_t seed) {
  Sample sample = random_sample(seed);
  const Tensors given = std::exchange(sample.arguments, {});
  auto next = given.begin();
  sample.graph.inputs.clear();
  for (NodeId id = 0; id < sample.graph.size(); ++id) {
    Node& node = sample.graph[id];
    if (!node.is<Input>() && !(node.is<Constant>() && is_floating(node.dtype))) continue;
    sample.arguments.push_back(node.is<Input>() ? *next++ : constant_of(node));
    sample.graph.inputs.push_back(id);
    node.op = Input{};
  }
  sample.writes.clear();
  if (sample.precision == Precision::f16) sample.precision = Precision::bf16;
  return sample;
}

Positions float_positions(const Sample& sample) {
  Positions positions;
  for (size_t i = 0; i < sample.arguments.size(); ++i) {
    if (is_floating(sample.arguments[i].dtype())) positions.push_back(i);
  }
  return positions;
}

Tensors random_cotangents(const Sample& sample) {
  Tensors cotangents;
  for (const NodeId id : sample.graph.outputs) {
    const Node& node = sample.graph[id];
    cotangents.push_back(is_floating(node.dtype) ? normal(node.shape, id, node.dtype) : Tensor());
  }
  return cotangents;
}

/// A sample that gives the other's outputs and then its gradients, unless it quantises or has no float argument.
std::optional<Sample> with_backward_pass(const Sample& forward) {
  const Positions positions = float_positions(forward);
  if (positions.empty()) return std::nullopt;
  const Tensors cotangents = random_cotangents(forward);
  const auto body = [&](const Tensors& in) { return vjp(body_of(forward), in, cotangents, positions); };
  try {
    return Sample{forward.seed, traced(body, forward.arguments, cpu_device()), forward.arguments, forward.precision};
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), testing::ContainsRegex("grad: (quantize|the f8.*) has no gradient")) << describe(forward);
    return std::nullopt;
  }
}

/// The third exception of docs/numerics.md. In a weight's gradient, the cotangent is the filter.
bool has_a_filter_that_is_not_finite(const Sample& sample) {
  const std::vector<Ranges> values = expected_values(sample);
  return std::ranges::any_of(sample.graph.nodes, [&](const Node& node) {
    return node.is<Conv>() && !std::ranges::all_of(values[node.operands[1]], &Range::is_finite);
  });
}

/// The rules as they were recorded are the oracle's, so this tests the passes, plans and kernels of training.
void expect_gradients_in_range(const Runner& runner, std::uint64_t usual_count) {
  Tally tally;
  int count = 0;
  for (const std::uint64_t seed : gradient_seeds(usual_count)) {
    const std::optional<Sample> recorded = with_backward_pass(trainable_sample(seed));
    if (!recorded) continue;
    ++count;
    // The oracle knows only primitives, but a provider may keep a composite.
    Sample sample = *recorded;
    sample.graph = inline_composites(sample.graph, {.decompose = decompose}, {});
    const auto fault = difference(sample, [&](const Sample& /*inlined*/) { return runner(*recorded); }, &tally);
    if (!fault || has_a_filter_that_is_not_finite(sample)) continue;
    const Sample small = shrunk(sample, runner);
    ADD_FAILURE() << difference(small, runner).value_or(*fault) << '\n' << describe(small);
  }
  std::cout << count << " graphs. Of " << tally.elements << " elements, " << tally.exact << " had to be exact and "
            << tally.close << " close.\n";
  if (count >= 100) {
    EXPECT_GT(tally.exact + tally.close, tally.elements * 3 / 4);
  }
}

class RandomGradients : public DeviceTest {};
RABBET_ON_EVERY_DEVICE(RandomGradients);

TEST_P(RandomGradients, MatchTheReference) {
  expect_gradients_in_range(on_device(device, tune_from_environment()), device == Device::cpu() ? 200 : 6);
}

TEST(RandomGradientsPlannedForHopper, MatchTheReference) { expect_gradients_in_range(planned_for_hopper(), 200); }

/// Of each tensor and the weights at its place, where there are any.
double weighted_total(const Tensors& values, const Tensors& weights) {
  double total = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].defined()) total += sum(values[i].to(Device::cpu()) * weights[i]).item<double>();
  }
  return total;
}

/// Whether it computes in f64 alone, and has no number so large that adding it would round a step away.
bool resolves_small_steps(const Graph& graph) {
  return std::ranges::none_of(std::views::iota(NodeId{0}, graph.size()), [&](NodeId id) {
    const double number = std::abs(graph.literal_value(id).value_or(0));
    return is_floating(graph[id].dtype) && (graph[id].dtype != DType::f64 || (number > 1e9 && number < infinity));
  });
}

TEST_P(RandomGradients, MatchFiniteDifferences) {
  constexpr double step = 1e-6;
  int count = 0;
  const auto seeds = gradient_seeds(device == Device::cpu() ? 1500 : 60);
  for (const std::uint64_t seed : seeds) {
    Sample sample = trainable_sample(seed);
    if (!resolves_small_steps(sample.graph)) continue;
    const Positions positions = float_positions(sample);
    Tensors directions;
    for (const size_t i : positions) {
      Tensor& x = sample.arguments[i];
      x = x + 0.01 * normal(x.shape(), 2 * i + 1000, DType::f64);  // off ties and corners
      directions.push_back(normal(x.shape(), 2 * i + 1001, DType::f64));
    }
    const Function forward(body_of(sample), {.tune = Tune::off});
    const auto loss_at = [&](double distance) {
      Tensors moved = sample.arguments;
      for (size_t i = 0; i < positions.size(); ++i)
        moved[positions[i]] = moved[positions[i]] + distance * directions[i];
      return weighted_total(forward.run(moved), random_cotangents(sample));
    };
    const std::optional<Sample> both = with_backward_pass(sample);
    if (!both) continue;
    // Where two steps disagree, a corner or rounding is in the way.
    const double slope = (loss_at(step) - loss_at(-step)) / (2 * step);
    const double tolerance = 1e-5 * (1 + std::abs(slope));
    if (!(std::abs((loss_at(3 * step) - loss_at(-3 * step)) / (6 * step) - slope) < tolerance / 4)) continue;
    const Tensors results = on_device(device, tune_from_environment())(*both);
    const double found = weighted_total({results.end() - std::ssize(positions), results.end()}, directions);
    if (std::isnan(found)) continue;  // zero times an infinite slope, as in a branch that `where` leaves out
    EXPECT_NEAR(found, slope, tolerance) << describe(sample);
    count += static_cast<int>(slope != 0);
  }
  std::cout << count << " graphs had a slope to compare.\n";
  EXPECT_GE(count, std::ssize(seeds) / 30);
}

}  // namespace
}  // namespace rabbet::test::graphs
