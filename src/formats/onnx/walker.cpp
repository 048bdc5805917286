#include "formats/onnx/walker.h"

#include <algorithm>

#include "formats/limits.h"
#include "formats/onnx/packing.h"
#include "formats/onnx/registry.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {
namespace {

/// The comparison holds any other length to the limit too.
void check_size(const Tensor& tensor, const ReadLimits& limits) {
  formats::checked_bytes(example_spec(tensor), limits);
  const auto most =
      static_cast<std::int64_t>(std::min<std::size_t>(limits.max_tensor_bytes / size_of(tensor.dtype()), INT64_MAX));
  if (const Sizes shape = followed_shape(tensor); any_varies(shape)) static_cast<void>(product_of(shape) <= most);
}

}  // namespace

std::vector<Value> Walker::run(const Graph& graph, std::vector<Value> inputs) {
  if (inputs.size() != graph.parameters.size())
    fail("its subgraph takes {} inputs, but should take {}", graph.parameters.size(), inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) set(graph.parameters[i], std::move(inputs[i]));
  run_nodes(graph);
  std::vector<Value> results;
  results.reserve(graph.results.size());
  for (const ValueId id : graph.results) results.push_back(get(id));
  return results;
}

void Walker::run_nodes(const Graph& graph) {
  for (const Node& node : graph.nodes) step(node);
}

void Walker::step(const Node& node) {
  try {
    compute(node);
  } catch (...) {
    within(node.description(), [] { throw; });
  }
  release_after(node);
}

void Walker::release_after(const Node& node) {
  for (const ValueId id : node.releases) values_.erase(id);
}

const Value& Walker::get(ValueId id) {
  static const Value left_out{{}, true};
  if (id == no_value) return left_out;
  const Source& source = model_.sources[id];
  if (!has(id) && source.weight.defined()) set(id, {values_of(source.weight, source.packing), true});
  if (!has(id) && source.recipe) step(*source.recipe);
  if (!has(id)) throw NeedsValues(fmt::format("the sequence '{}' comes from an earlier segment", source.name));
  return values_.at(id);
}

std::uint64_t Walker::next_seed(const Node& /*node*/, std::optional<std::uint64_t> /*stated*/) {
  fail("a trace cannot draw random numbers");
}

void Walker::expect_trips(std::size_t count) const {
  const std::size_t limit = model_.limits.max_loop_trips;
  if (count > limit - trips_) formats::fail_past_limit("max_loop_trips", "loops take more than {} turns", limit);
}

void Walker::add_trips(std::size_t count) {
  expect_trips(count);
  trips_ += count;
}

void Walker::expect_unrolled(std::size_t parts, std::size_t size) const {
  const std::size_t limit = model_.limits.max_nodes;
  if (parts > limit / size) formats::fail_past_limit("max_nodes", "unrolled it has more than {} nodes", limit);
}

void Walker::compute(const Node& node) {
  ++steps_;
  const Operator& row = *find_operator(node, node.opset);
  std::vector<Value> inputs;
  inputs.reserve(node.inputs.size());
  for (std::size_t i = 0; i < node.inputs.size(); ++i) inputs.push_back(get(node.reads[i]));
  const bool constant = !row.reads_values || std::ranges::all_of(inputs, &Value::constant);
  if (row.on_host && !constant && is_tracing()) throw NeedsValues("it runs on the host");
  if (row.is_random && is_tracing()) throw NeedsValues("it draws other numbers in each call");

  const LabelScope label{std::string(node.label())};
  Call call(node, std::move(inputs), *this);
  Outputs outputs = row.trace(call);
  call.finish();

  for (Tensor& tensor : outputs.tensors) outputs.values.push_back({std::move(tensor), constant && is_tracing()});
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    if (!call.wants_output(i)) continue;
    if (i >= outputs.values.size()) fail("output {} ('{}') is not supported", i, node.outputs[i]);
    Value& result = outputs.values[i];
    if (result.tensor.defined()) check_size(result.tensor, model_.limits);
    set(node.writes[i], std::move(result));
  }
}

}  // namespace rabbet::detail::onnx
