#include "formats/onnx/walker.h"

#include <algorithm>

#include "formats/limits.h"
#include "formats/onnx/registry.h"
#include "formats/stored_tensor.h"

namespace rabbet::detail::onnx {

std::vector<Value> Walker::run(const Graph& graph, std::vector<Value> inputs) {
  if (inputs.size() != graph.parameters.size())
    fail("its subgraph takes ", graph.parameters.size(), " inputs, but should take ", inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) set(graph.parameters[i], std::move(inputs[i]));
  run_nodes(graph);
  std::vector<Value> results;
  results.reserve(graph.results.size());
  for (const Slot slot : graph.results) results.push_back(get(slot));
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
  for (const Slot slot : node.releases) values_.erase(slot);
}

const Value& Walker::get(Slot slot) {
  static const Value left_out{{}, true};
  if (slot == no_slot) return left_out;
  const Source& source = model_.sources[slot];
  if (!has(slot) && source.weight.defined()) set(slot, {source.weight, true});
  if (!has(slot) && source.recipe) step(*source.recipe);
  if (!has(slot)) throw NeedsValues(text("the sequence '", source.name, "' comes from an earlier segment"));
  return values_.at(slot);
}

void Walker::expect_trips(std::size_t count) const {
  const std::size_t limit = model_.limits.max_loop_trips;
  if (count > limit - trips_) formats::fail_past_limit("max_loop_trips", "loops take more than ", limit, " turns");
}

void Walker::add_trips(std::size_t count) {
  expect_trips(count);
  trips_ += count;
}

void Walker::expect_unrolled(std::size_t parts, std::size_t size) const {
  const std::size_t limit = model_.limits.max_nodes;
  if (parts > limit / size) formats::fail_past_limit("max_nodes", "unrolled it has more than ", limit, " nodes");
}

void Walker::compute(const Node& node) {
  ++steps_;
  const Operator& row = *find_operator(node, node.opset);
  std::vector<Value> inputs;
  inputs.reserve(node.inputs.size());
  for (std::size_t i = 0; i < node.inputs.size(); ++i) inputs.push_back(get(node.reads[i]));
  const bool constant = !row.reads_values || std::ranges::all_of(inputs, &Value::constant);
  if (row.on_host && !constant && is_tracing()) throw NeedsValues("it runs on the host");

  const LabelScope label{std::string(node.label())};
  Call call(node, std::move(inputs), *this);
  Outputs outputs = row.trace(call);
  call.finish();

  for (Tensor& tensor : outputs.tensors) outputs.values.push_back({std::move(tensor), constant && is_tracing()});
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    if (!call.wants_output(i)) continue;
    if (i >= outputs.values.size()) fail("output ", i, " ('", node.outputs[i], "') is not supported");
    Value& result = outputs.values[i];
    if (result.tensor.defined()) formats::checked_bytes(result.tensor.spec(), model_.limits);
    set(node.writes[i], std::move(result));
  }
}

}  // namespace rabbet::detail::onnx
