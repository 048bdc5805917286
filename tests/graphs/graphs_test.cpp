// Random graphs against the oracle. RABBET_GRAPHS is how many, and RABBET_GRAPH_SEED the first one's seed.
// RABBET_TEST_TUNE=quick or full has the autotuner choose the kernels.
#include <iostream>
#include <map>

#include "core/key.h"
#include "graphs/compare.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include "plan/settings.h"
#include "support/environment.h"
#include "support/support.h"
#include "support/tune.h"

namespace rabbet::test::graphs {
namespace {

void expect_no_difference(const Runner& runner, std::uint64_t usual_count) {
  constexpr int most_reports = 5;
  const std::uint64_t first = number_from_environment("RABBET_GRAPH_SEED", 0);
  const std::uint64_t end = first + number_from_environment("RABBET_GRAPHS", usual_count);
  Tally tally;
  int reports = 0;
  std::uint64_t seed = first;
  for (; seed < end && reports < most_reports; ++seed) {
    const Sample sample = random_sample(seed);
    if (!difference(sample, runner, &tally)) continue;
    const Sample small = shrunk(sample, runner);
    ADD_FAILURE() << difference(small, runner).value_or("the difference comes and goes") << '\n' << describe(small);
    ++reports;
  }
  std::cout << seed - first << " graphs from seed " << first << ", " << reports << " differ. Of " << tally.elements
            << " elements, " << tally.exact << " had to be exact and " << tally.close << " close.\n";
  // Bounds that allowed anything would pass every graph.
  if (seed - first >= 100) {
    EXPECT_GT(tally.exact + tally.close, tally.elements * 3 / 4);
  }
}

class RandomGraphs : public DeviceTest {};
RABBET_ON_EVERY_DEVICE(RandomGraphs);

TEST_P(RandomGraphs, MatchTheReference) {
  expect_no_difference(on_device(device, tune_from_environment()), device == Device::cpu() ? 600 : 12);
}

TEST(RandomGraphsPlannedForHopper, MatchTheReference) { expect_no_difference(planned_for_hopper(), 400); }

std::string key_of(const Graph& graph) {
  Key key;
  for (const Node& node : graph.nodes) add_to_key(key.add(node.operands), node);
  return key.bytes();
}

TEST(RandomSamples, SetOffEveryPass) {
  std::map<std::string, int> changed;
  const PlanSettings gpu{.target = h100, .providers = providers_for(DeviceKind::cuda), .decompose = decompose};
  const PassHooks hooks = gpu.hooks();
  if (gpu.providers.empty()) GTEST_SKIP() << "there is no CUDA back end to keep attention";
  for (std::uint64_t seed = 0; seed < 1500; ++seed) {
    const Sample sample = random_sample(seed);
    const Precision precision = sample.precision;
    Graph graph = sample.graph;
    const auto note = [&](const char* pass, Graph result) {
      changed[pass] += static_cast<int>(key_of(result) != key_of(graph));
      graph = std::move(result);
    };
    note("simplify", simplify(graph));
    note("recognize_activations", recognize_activations(graph));
    note("shrink_masks", shrink_masks(graph));
    note("recognize_attention", recognize_attention(graph, {precision}, hooks));
    note("recognize_group_norms", recognize_group_norms(graph));
    note("hoist_slices", hoist_slices(graph));
    note("sink_views", sink_views(graph));
    note("fold_scales", fold_scales(graph, precision));
    note("merge_matmuls", merge_matmuls(graph, {}));
    note("fold_upsampling", fold_upsampling(graph, {precision}));
    note("pad_channels", pad_channels(graph, precision, h100));
    note("sort_scatters", sort_scatters(graph));
    if (precision == Precision::f16) note("lower_precision", lower_precision(graph, DType::f16, {}, hooks));
    note("im2col_patches", im2col_patches(graph, h100));
    note("split_phases", split_phases(graph));
    note("fold_taps", fold_taps(graph));
    graph = sink_views(simplify(graph));
    note("turned products", sink_views(graph, true));
    graph = optimize(sample.graph, h100, {precision}, hooks, {});
    changed["eliminate_concats"] += static_cast<int>(!eliminate_concats(graph, hooks).eliminated.empty());
  }
  for (const auto& [pass, count] : changed) EXPECT_GT(count, 0) << pass;
}

/// A runner that first gives each node to a rule, as a pass would.
Runner after(const std::function<void(const Graph&, Node&)>& change) {
  return [=](Sample sample) {
    sample.graph = rewrite(sample.graph, [&](Graph& out, Node& node, NodeId /*old*/) {
      change(out, node);
      return out.append(node);
    });
    return on_device(Device::cpu())(sample);
  };
}

/// The reproducer for the first sample that differs.
Sample first_caught(const Runner& runner) {
  for (std::uint64_t seed = 0; seed < 600; ++seed) {
    const Sample sample = random_sample(seed);
    if (difference(sample, runner)) return shrunk(sample, runner);
  }
  return {};
}

TEST(WrongRewrites, TheTanhFormOfGeluInPlaceOfTheExactOneIsCaughtAndShrunk) {
  const Sample small = first_caught(after([](const Graph& /*graph*/, Node& node) {
    if (node.is(Fn::gelu)) std::get<Elementwise>(node.op).fn = Fn::gelu_tanh;
  }));
  ASSERT_EQ(small.graph.size(), 2) << describe(small);
  EXPECT_TRUE(small.graph[1].is(Fn::gelu));
  EXPECT_THAT(describe(small), testing::HasSubstr(cat("seed ", small.seed)));
}

TEST(WrongRewrites, AProductThatSkipsTheReluBeforeItIsCaughtAndShrunk) {
  const Sample small = first_caught(after([](const Graph& graph, Node& node) {
    if (node.is<MatMul>() && graph.operand(node, 0).is(Fn::relu)) node.operands[0] = graph.operand(node, 0).operands[0];
  }));
  ASSERT_GT(small.graph.size(), 0);
  EXPECT_LE(small.graph.size(), 4) << describe(small);
  EXPECT_TRUE(small.graph.nodes.back().is<MatMul>());
}

}  // namespace
}  // namespace rabbet::test::graphs
