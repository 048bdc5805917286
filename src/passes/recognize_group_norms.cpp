// Exporters write group norm as a reshape to [batch, groups, rest...], a norm over the rest, and a reshape back.
// Merging channels with pixels needs a copy when channels are last, and keeps the scale and the bias from fusing.
// Splitting the channels into [groups, channels of a group] does neither.
#include <map>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// The axes after the batch and the groups.
Axes rest_of(const Shape& shape) {
  const Axes all = row_major_order(shape.size());
  return {all.begin() + 2, all.end()};
}

class Regrouper {
 public:
  Regrouper(Graph& graph, const Shape& image, const Shape& merged)
      : graph_(graph), image_(image), merged_(merged), split_(image) {
    split_[1] /= merged[1];
    split_.insert(split_.begin() + 1, merged[1]);
  }

  bool has_reduction() const { return has_reduction_; }

  /// The same value with the rest spread out, or no_node if it comes from anything but such a norm.
  NodeId spread(NodeId id) {
    constexpr size_t most_nodes = 32;
    if (const auto known = done_.find(id); known != done_.end()) return known->second;
    if (++visits_ > most_nodes) return no_node;
    return done_[id] = rebuilt(id);
  }

 private:
  NodeId rebuilt(NodeId id) {
    Node node = graph_[id];
    if (node.shape.empty()) return id;
    if (node.is<Reshape>() && node.shape == merged_ && graph_.operand(node, 0).shape == image_)
      return graph_.add_reshape(node.operands[0], split_);
    const bool over_the_rest =
        node.is<Reduce>() && node.as<Reduce>().axes == rest_of(merged_) && graph_.operand(node, 0).shape == merged_;
    const bool is_step = node.is<Elementwise>() && node.strides.empty() && node.shape.size() == merged_.size();
    if (!over_the_rest && !is_step) {
      node.shape.insert(node.shape.begin(), merged_.size() - node.shape.size(), 1);
      if (node.size() != node.shape[0] * node.shape[1]) return no_node;
      node.shape.resize(split_.size(), 1);
      return graph_.add_reshape(id, node.shape);
    }
    for (NodeId& operand : node.operands) operand = spread(operand);
    if (contains(node.operands, no_node)) return no_node;
    if (auto* reduce = std::get_if<Reduce>(&node.op)) {
      reduce->axes = rest_of(split_);
      has_reduction_ = true;
    }
    return graph_.add(node.op, node.operands, node.label);
  }

  Graph& graph_;
  Shape image_;
  Shape merged_;
  Shape split_;
  std::map<NodeId, NodeId> done_;
  size_t visits_ = 0;
  bool has_reduction_ = false;
};

}  // namespace

Graph recognize_group_norms(Graph graph) {
  return rewrite(std::move(graph), [](Graph& out, Node& node, NodeId /*old*/) {
    if (node.is<Reshape>() && node.shape.size() >= 3 && node.shape.size() < max_rank &&
        out.operand(node, 0).is<Elementwise>()) {
      const Shape merged = out.operand(node, 0).shape;
      if (merged.size() >= 3 && merged[0] == node.shape[0] && node.shape[1] % merged[1] == 0 && merged.back() > 1) {
        Regrouper regrouper(out, node.shape, merged);
        const NodeId spread = regrouper.spread(node.operands[0]);
        if (spread != no_node && regrouper.has_reduction()) node.operands[0] = spread;
      }
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
