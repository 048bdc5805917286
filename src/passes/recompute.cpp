#include <algorithm>
#include <map>
#include <set>

#include "passes/partition.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr size_t most_repeated = 12;
constexpr int most_rounds = 3;

/// Finds what to repeat by the groups that the graph has now.
class Recomputer {
 public:
  Recomputer(const Graph& graph, const Target& target)
      : graph_(graph),
        piece_of_(graph.nodes.size(), none),
        is_stored_(graph.nodes.size()),
        readers_(graph.nodes.size()),
        constant_(graph.constant_nodes()) {
    const ConcatSlices slices;
    pieces_ =
        Partition(graph, constant_, slices, target, false).fused([](const Piece& piece) { return piece.nodes.size(); });
    for (size_t i = 0; i < pieces_.size(); ++i) {
      for (const NodeId id : pieces_[i].nodes) piece_of_[id] = i;
      for (const NodeId id : pieces_[i].outputs) is_stored_[id] = true;
    }
    for (NodeId id = 0; id < graph.size(); ++id) {
      for (const NodeId operand : graph[id].operands) readers_[operand].push_back(id);
    }
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (is_stored_[id]) consider(id);
    }
  }

  bool found_any() const { return !repeats_.empty(); }

  Graph rewritten() const {
    std::vector<NodeId> place(graph_.nodes.size());
    std::map<std::pair<NodeId, size_t>, NodeId> repeated;  // by the original and the piece
    return rewrite(graph_, [&](Graph& out, Node& node, NodeId old) {
      const size_t piece = piece_of_[old];
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const auto work = repeats_.find({graph_[old].operands[i], piece});
        if (work == repeats_.end() || !can_read_a_repeat(graph_[old])) continue;
        for (const NodeId id : work->second) {
          if (repeated.contains({id, piece})) continue;
          Node again = graph_[id];
          for (NodeId& operand : again.operands)
            operand = work->second.contains(operand) ? repeated.at({operand, piece}) : place[operand];
          repeated[{id, piece}] = out.append(std::move(again));
        }
        node.operands[i] = repeated.at(work->first);
        if (const Node value = out.operand(node, i); is_narrow_float(value.dtype) && may_cancel(node)) {
          node.operands[i] = out.append(
              {Elementwise{Fn::cast, value.dtype}, {node.operands[i]}, value.dtype, value.shape, value.strides});
        }
      }
      return place[old] = out.append(std::move(node));
    });
  }

 private:
  static constexpr size_t none = SIZE_MAX;

  /// Such a reader gets its repeat rounded: x - max(x) must not be positive, nor x / max(x) above 1.
  static bool may_cancel(const Node& reader) {
    return reader.is(Fn::subtract) || reader.is(Fn::add) || reader.is(Fn::divide);
  }

  /// Any other repeat is not rounded as the original was, which would show if the two were compared.
  bool can_read_a_repeat(const Node& reader) const {
    if (!reader.is<Elementwise>()) return reader.is<Reduce>() && reader.as<Reduce>().kind == Reduction::sum;
    if (info_of(reader.as<Elementwise>().fn).result == ResultKind::smooth) return !reader.is(Fn::copy);
    return std::ranges::count_if(reader.operands, [&](NodeId id) { return !graph_.literal_value(id); }) == 1;
  }

  /// The work behind a value within its piece, and the large values in memory that it starts from.
  bool find_work(NodeId value, std::set<NodeId>& work, std::set<NodeId>& sources) const {
    for (std::vector<NodeId> pending{value}; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (!graph_[id].is<Elementwise>() || graph_[id].is(Fn::copy) || work.size() > most_repeated) return false;
      if (!work.insert(id).second) continue;
      for (const NodeId operand : graph_[id].operands) {
        const Node& root = graph_[graph_.root_of(operand)];
        if (8 * std::min(root.size(), graph_[operand].size()) <= graph_[value].size() || root.is_immediate()) continue;
        // A later reader of the old value would keep the new one from taking its place.
        if (root.is<Input>() && root.as<Input>().updated_by >= 0) return false;
        if (piece_of_[operand] == piece_of_[value] && !is_stored_[operand]) {
          pending.push_back(operand);
        } else {
          sources.insert(operand);
        }
      }
    }
    return true;
  }

  void consider(NodeId value) {
    std::set<NodeId> work;
    std::set<NodeId> sources;
    if (graph_[value].size() < 1024 || !find_work(value, work, sources)) return;
    const size_t bytes = byte_count(graph_[value].spec());
    std::map<size_t, size_t> more_bytes;  // that each reading piece would load
    bool can_vanish = !contains(graph_.outputs, value);
    for (const NodeId reader : readers_[value]) {
      const size_t piece = piece_of_[reader];
      if (piece == piece_of_[value]) continue;
      const bool is_own_size = graph_[reader].is<Reduce>() || graph_[reader].shape == graph_[value].shape;
      if (!can_read_a_repeat(graph_[reader]) || !is_own_size || piece == none) {
        can_vanish = false;
        continue;
      }
      size_t& more = more_bytes[piece] = 0;
      for (const NodeId id : sources) more += contains(pieces_[piece].inputs, id) ? 0 : byte_count(graph_[id].spec());
      can_vanish = can_vanish && more <= bytes;
    }
    for (const auto& [piece, more] : more_bytes) {
      if (can_vanish || more < bytes) repeats_[{value, piece}] = work;
    }
  }

  const Graph& graph_;
  std::vector<Piece> pieces_;
  std::vector<size_t> piece_of_;
  std::vector<bool> is_stored_;
  std::vector<std::vector<NodeId>> readers_;
  std::vector<bool> constant_;
  std::map<std::pair<NodeId, size_t>, std::set<NodeId>> repeats_;  ///< By a value and a piece that reads it.
};

}  // namespace

Graph recompute(Graph graph, const Target& target) {
  for (int round = 0; round < most_rounds; ++round) {
    const Recomputer recomputer(graph, target);
    if (!recomputer.found_any()) break;
    graph = recomputer.rewritten();
  }
  return graph;
}

}  // namespace rabbet::detail
