#include "graphs/compare.h"

#include <algorithm>

#include "api/backends.h"
#include "api/call.h"
#include "api/tensor_impl.h"
#include "backends/cpu/cpu.h"
#include "passes/rewrite.h"
#include "plan/builder.h"

namespace rabbet::test::graphs {
namespace {

/// Takes every group, and the merged ones that a GPU's providers would.
class StandIn final : public LikeAGpu {
 public:
  std::string_view name() const override { return "stand_in"; }
  std::string version() const override { return "1"; }
  bool knows_quantized(const Op& /*op*/) const override { return true; }
  Fit accepts(const Group& /*group*/, const Target& /*target*/) const override { return {}; }
  Fit accepts_merged(const Group& group, const Target& target) const override {
    const auto accepts = [&](const Provider* real) { return real->accepts_merged(group, target).kind == Fit::yes; };
    return std::ranges::any_of(providers_for(DeviceKind::cuda), accepts) ? Fit{} : Fit::declined();
  }
  std::unique_ptr<Kernel> build(const Group& group, DeviceImpl& device, const std::string& name) const override {
    return cpu::reference_provider().build(group, device, name);
  }
};

void count(const Ranges& ranges, Tally& tally) {
  double largest = 0;
  for (const Range& range : ranges) largest = std::max(largest, range.is_finite() ? range.magnitude() : 0);
  for (const Range& range : ranges) {
    ++tally.elements;
    if (range.is_exact()) ++tally.exact;
    if (!range.is_exact() && range.is_finite() && range.high - range.low <= largest / 10) ++tally.close;
  }
}

Sample without_dead_nodes(Sample sample) {
  sample.graph = pruned(std::move(sample.graph));
  const std::vector<int> uses = sample.graph.use_counts();
  for (size_t i = sample.arguments.size(); i-- > 0 && sample.writes.empty();) {
    if (uses[sample.graph.inputs[i]] > 0) continue;
    sample.graph.inputs.erase(sample.graph.inputs.begin() + static_cast<int64_t>(i));
    sample.arguments.erase(sample.arguments.begin() + static_cast<int64_t>(i));
  }
  sample.graph = pruned(std::move(sample.graph));
  return sample;
}

Sample with_argument_for(Sample sample, NodeId id, const Ranges& values) {
  Node& node = sample.graph[id];
  std::vector<std::byte> bytes(byte_count(node.spec()));
  for (size_t i = 0; i < values.size(); ++i) store_value(node.dtype, values[i].value, &bytes[i * size_of(node.dtype)]);
  node = {Input{}, {}, node.dtype, node.shape, row_major_strides(node.shape)};
  const auto place = std::ranges::lower_bound(sample.graph.inputs, id) - sample.graph.inputs.begin();
  sample.graph.inputs.insert(sample.graph.inputs.begin() + place, id);
  sample.arguments.insert(sample.arguments.begin() + place, from_bytes(bytes, node.shape, node.dtype, Device::cpu()));
  return sample;
}

Sample bypassing(Sample sample, NodeId id, NodeId operand) {
  for (Node& node : sample.graph.nodes) std::ranges::replace(node.operands, id, operand);
  std::ranges::replace(sample.graph.outputs, id, operand);
  return sample;
}

/// The boldest first.
std::vector<Sample> simpler_than(const Sample& sample) {
  const Graph& graph = sample.graph;
  std::vector<Sample> list;
  if (sample.precision != Precision::f32) list.emplace_back(sample).precision = Precision::f32;
  if (!sample.writes.empty()) {
    list.emplace_back(sample).writes.clear();
    return list;
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].role() != Role::source && graph.outputs != std::vector{id})
      list.emplace_back(sample).graph.outputs = {id};
  }
  for (int64_t i = 0; graph.outputs.size() > 2 && i < std::ssize(graph.outputs); ++i) {
    std::vector<NodeId>& outputs = list.emplace_back(sample).graph.outputs;
    outputs.erase(outputs.begin() + i);
  }
  const std::vector<Ranges> values = expected_values(sample);
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!graph[id].operands.empty()) list.push_back(with_argument_for(sample, id, values[id]));
    for (const NodeId operand : graph[id].operands) {
      if (graph[operand].spec() == graph[id].spec()) list.push_back(bypassing(sample, id, operand));
    }
  }
  return list;
}

}  // namespace

Runner on_device(Device device, Tune tune) {
  return [=](const Sample& sample) {
    CompileOptions options{.precision = sample.precision, .tune = tune, .device = device};
    const Providers& providers = providers_for(device.kind());
    const std::string favourite(providers[sample.seed / 3 % providers.size()]->name());
    options.libraries = sample.seed % 3 != 0;
    if (sample.seed % 3 == 1 && favourite != "reference") options.providers = {favourite};
    const Function function(body_of(sample), options);
    Tensors arguments;
    Tensors outputs;
    // A second call finds the first one's leavings in its memory, and on a GPU it replays a CUDA graph.
    for (std::uint64_t call = 0; call <= sample.seed % 2; ++call) {
      arguments.clear();
      for (const Tensor& argument : sample.arguments) arguments.push_back(copy_in_place(argument, device));
      outputs = function.run(arguments);
    }
    std::map<size_t, Tensor> written;
    for (const auto& [target, output] : sample.writes) written[output] = arguments[target];
    for (const auto& [output, value] : written) outputs.insert(outputs.begin() + static_cast<int64_t>(output), value);
    return outputs;
  };
}

Runner planned_for_hopper() {
  return [](const Sample& sample) {
    static const StandIn stand_in;
    PlanSettings settings{&cpu_device(), h100, {&stand_in}, decompose, {sample.precision, Tune::off}};
    settings.persistent = true;
    return call(*build_plan(sample.graph, settings), sample.arguments);
  };
}

std::optional<std::string> difference(const Sample& sample, const Runner& runner, Tally* tally) {
  const std::vector<Ranges> expected = expected_values(sample);
  try {
    const Tensors outputs = runner(sample);
    for (size_t output = 0; output < sample.graph.outputs.size(); ++output) {
      const NodeId id = sample.graph.outputs[output];
      const auto [shape, dtype] = sample.graph[id].spec();
      if (outputs.at(output).spec() != sample.graph[id].spec()) return cat('%', id, " is ", outputs[output].spec());
      const std::vector<Value> values = elements_of(outputs[output]);
      for (size_t i = 0; i < values.size(); ++i) {
        const Range& range = expected[id][i];
        if (range.allows(values[i], dtype)) continue;
        return cat("element ", i, " of %", id, " is ", to_double(values[i], dtype), ", but the reference gives ",
                   to_double(range.value, dtype), " and allows ", range.low, " to ", range.high,
                   range.may_be_nan ? " or NaN" : "");
      }
      if (tally != nullptr) count(expected[id], *tally);
    }
  } catch (const std::exception& error) {
    return cat("it threw: ", error.what());
  }
  return std::nullopt;
}

Sample shrunk(Sample sample, const Runner& runner) {
  const auto differs = [&](Sample& candidate) {
    try {
      candidate = without_dead_nodes(std::move(candidate));
      return difference(candidate, runner).has_value();
    } catch (const Error&) {
      return false;  // the change put an index out of range
    }
  };
  for (;;) {
    std::vector<Sample> candidates = simpler_than(sample);
    const auto found = std::find_if(candidates.begin(), candidates.end(), differs);
    if (found == candidates.end()) return sample;
    sample = std::move(*found);
  }
}

}  // namespace rabbet::test::graphs
