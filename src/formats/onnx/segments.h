// A model that one trace cannot hold. From a place in a graph, a segment runs up to the first node that asks for values
// which the trace lacks. If those are shape arithmetic on the segment's own short arguments, the arguments join its key
// and it goes further. A node that cannot even start a segment runs on real tensors, one operation at a time.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "formats/onnx/walker.h"

namespace rabbet::detail::onnx {

/// A place where segments start, and what they have learnt there. Any number of threads may use it.
class Site {
 public:
  explicit Site(std::vector<ValueId> live) : live_(std::move(live)) {}

  /// The values from before that something after needs, apart from fixed ones.
  const std::vector<ValueId>& live() const { return live_; }
  bool is_keyed(ValueId id) const;
  /// Has these values join the key from now on. False if one has changed too often for that to pay.
  bool key_on(const std::vector<ValueId>& ids);
  /// Notes that a plan is being built for these contents of a keyed value.
  void count(ValueId id, const std::string& contents);
  /// Notes a list of sizes from an earlier segment. Those that have ever differed enter a trace as lengths.
  std::vector<std::size_t> changing_elements(ValueId id, const Integers& sizes);

 private:
  std::vector<ValueId> live_;
  mutable std::mutex mutex_;
  std::map<ValueId, std::set<std::string>> seen_;
  /// By the value and its count of elements. One that has changed is empty.
  std::map<std::pair<ValueId, std::size_t>, std::vector<std::optional<std::int64_t>>> first_sizes_;
};

/// A compiled model's sites, by their graph and their first node.
class Sites {
 public:
  Site& at(const ModelImpl& model, const Graph& graph, std::size_t start);
  /// From the stated one and the count of the node's runs. Without one, it is random.
  std::uint64_t next_seed(const Node& node, std::optional<std::uint64_t> stated);

 private:
  struct InGraph {
    InGraph(const ModelImpl& model, const Graph& graph);

    std::unordered_map<ValueId, std::size_t> last_readers;  ///< For a result, the place after the last node.
    std::map<std::size_t, Site> sites;
  };

  std::mutex mutex_;
  std::map<const Graph*, InGraph> graphs_;
  std::map<const Node*, std::uint64_t> runs_;  ///< Of the random nodes that have a seed.
};

/// One call. Its values are real tensors.
class SegmentWalker : public Walker {
 public:
  SegmentWalker(const ModelImpl& model, Sites& sites, SegmentedCall& segmented)
      : Walker(model), sites_(sites), segmented_(segmented) {}

  bool is_tracing() const override { return false; }
  std::uint64_t next_seed(const Node& node, std::optional<std::uint64_t> stated) override {
    return sites_.next_seed(node, stated);
  }

 private:
  struct Inputs;

  void run_nodes(const Graph& graph) override;
  /// Where it ended, which may be where it started.
  std::size_t run_segment(const Graph& graph, std::size_t start);
  void run_alone(const Node& node);
  Inputs gather_inputs(Site& site);
  SegmentedCall::Segment trace_segment(const Graph& graph, std::size_t start, Site& site, const Inputs& inputs,
                                       const std::vector<Tensor>& arguments) const;

  Sites& sites_;
  SegmentedCall& segmented_;
};

}  // namespace rabbet::detail::onnx
