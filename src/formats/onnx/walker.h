#pragma once

#include <unordered_map>
#include <vector>

#include "formats/onnx/call.h"

namespace rabbet::detail::onnx {

/// Goes through nodes and calls the public operations, as a user's own code would. In a trace that records them.
class Walker {
 public:
  explicit Walker(const ModelImpl& model) : model_(model) {}
  virtual ~Walker() = default;
  Walker(const Walker&) = delete;
  Walker& operator=(const Walker&) = delete;

  const ModelImpl& model() const { return model_; }
  virtual bool is_tracing() const { return true; }
  /// For this run of a random node. A trace is cut before it gets here.
  virtual std::uint64_t next_seed(const Node& node, std::optional<std::uint64_t> stated);

  /// The model's graph, or a subgraph of the node that is running.
  std::vector<Value> run(const Graph& graph, std::vector<Value> inputs);
  /// Runs a node, and lets go of what it was the last to need.
  void step(const Node& node);
  void release_after(const Node& node);

  bool has(ValueId id) const { return values_.contains(id); }
  void set(ValueId id, Value value) { values_[id] = std::move(value); }
  /// Throws NeedsValues for one that was kept from this walker.
  const Value& get(ValueId id);

  /// How many nodes it has run, and how many turns its loops have taken.
  std::size_t steps() const { return steps_; }
  std::size_t trips() const { return trips_; }
  /// Throws if that many more would be past the limit.
  void expect_trips(std::size_t count) const;
  void add_trips(std::size_t count);
  /// Throws if one node would become more than the limit: `parts` of `size` nodes each.
  void expect_unrolled(std::size_t parts, std::size_t size) const;

 protected:
  virtual void run_nodes(const Graph& graph);

 private:
  void compute(const Node& node);

  const ModelImpl& model_;
  std::unordered_map<ValueId, Value> values_;  ///< A segment meets few of a model's values.
  std::size_t steps_ = 0;
  std::size_t trips_ = 0;
};

}  // namespace rabbet::detail::onnx
