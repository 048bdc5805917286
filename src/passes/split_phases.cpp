// A transposed convolution as plain ones. With stride s, the results whose positions are equal modulo s are a phase,
// and use every s-th tap. All phases are computed side by side as channels, and a gather puts their pixels in order.
#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

class PhaseSplitter {
 public:
  PhaseSplitter(Graph& graph, const Node& node)
      : graph_(graph),
        node_(node),
        window_(node.as<Conv>().window),
        image_(graph.operand(node, 0).shape),
        filter_(graph.operand(node, 1).shape),
        rank_(window_.stride.size()),
        phases_(element_count(window_.stride)) {
    for (size_t i = 0; i < rank_; ++i) {
      first_.push_back(window_.before[i] / window_.stride[i]);
      counts_.push_back((window_.before[i] + node.shape[i + 2] - 1) / window_.stride[i] + 1 - first_[i]);
      are_alike_ = are_alike_ && filter_[i + 2] % window_.stride[i] == 0;
    }
  }

  /// Zeros for the taps that a phase lacks would spread a NaN, so unlike phases are convolutions of their own.
  bool applies() const {
    for (size_t i = 0; i < rank_; ++i) {
      const int64_t fewest_taps = filter_[i + 2] / window_.stride[i];
      if (window_.dilation[i] != 1 || first_[i] >= fewest_taps || first_[i] + counts_[i] < image_[i + 2]) return false;
    }
    return node_.as<Conv>().groups == 1 && rank_ <= 3 && image_[1] % 8 == 0 && (are_alike_ || phases_ <= 8);
  }

  NodeId run() {
    if (phases_ == 1) return convolved(phase_weights(Shape(rank_)));
    std::vector<NodeId> parts;
    Shape phase(rank_);
    do {
      parts.push_back(are_alike_ ? phase_weights(phase) : convolved(phase_weights(phase)));
    } while (next_index(phase, window_.stride));
    return interleaved(are_alike_ ? convolved(joined(std::move(parts), 0)) : joined(std::move(parts), 1));
  }

 private:
  /// As a tree, since a kernel's parameters are limited.
  NodeId joined(std::vector<NodeId> parts, int64_t axis) {
    constexpr int64_t most_parts = 8;
    while (std::ssize(parts) > most_parts) {
      const NodeId tail = graph_.add(Concat{axis}, {parts.end() - most_parts, parts.end()}, node_.label);
      parts.resize(parts.size() - most_parts);
      parts.push_back(tail);
    }
    return graph_.add(Concat{axis}, std::move(parts), node_.label);
  }

  NodeId phase_weights(const Shape& phase) {
    Axes order = row_major_order(filter_.size());
    std::swap(order[0], order[1]);
    NodeId weights = graph_.add(Permute{order}, {node_.operands[1]});
    for (size_t i = 0; i < rank_; ++i) {
      const int64_t stride = window_.stride[i];
      const int64_t taps = ceil_div(filter_[i + 2] - phase[i], stride);
      weights =
          graph_.add(Slice{static_cast<int64_t>(i) + 2, phase[i] + (taps - 1) * stride, taps, -stride}, {weights});
    }
    return weights;
  }

  NodeId convolved(NodeId weights) {
    Conv conv{.window = {Shape(rank_, 1), Shape(rank_, 1)}, .output_padding = Shape(rank_)};
    for (size_t i = 0; i < rank_; ++i) {
      conv.window.before.push_back(graph_[weights].shape[i + 2] - 1 - first_[i]);
      conv.window.after.push_back(first_[i] + counts_[i] - image_[i + 2]);
    }
    return graph_.add(conv, {node_.operands[0], weights}, node_.label);
  }

  NodeId interleaved(NodeId side_by_side) {
    const auto number = [&](int64_t value) { return graph_.add_literal({.whole = value}, DType::i64); };
    NodeId pixel = number(0);
    NodeId phase = number(0);
    Shape last{image_[0]};
    for (size_t i = 0; i < rank_; ++i) {
      Shape along(rank_, 1);
      last.push_back(along[i] = node_.shape[i + 2]);
      const NodeId stride = number(window_.stride[i]);
      const NodeId counted = graph_.add_reshape(graph_.add(Iota{along[i]}, {}), along);
      const NodeId position = graph_.add(Fn::add, {counted, number(window_.before[i] % window_.stride[i])});
      pixel = graph_.add(Fn::fma, {pixel, number(counts_[i]), graph_.add(Fn::floor_divide, {position, stride})});
      phase = graph_.add(Fn::fma, {phase, stride, graph_.add(Fn::remainder, {position, stride})});
    }
    last.push_back(node_.shape[1]);
    const NodeId places = graph_.add_cast(graph_.add(Fn::fma, {pixel, number(phases_), phase}),
                                          element_count(counts_) * phases_ <= INT32_MAX ? DType::i32 : DType::i64);
    const Axes order = channels_last_order(image_.size());
    const NodeId rows = graph_.add_reshape(graph_.add(Permute{order}, {side_by_side}),
                                           {image_[0], element_count(counts_) * phases_, node_.shape[1]});
    const NodeId sorted =
        graph_.add(Gather{1}, {rows, graph_.add_reshape(places, {1, graph_[places].size(), 1})}, node_.label);
    return graph_.add(Permute{inverse_order(order)}, {graph_.add_reshape(sorted, last)});
  }

  Graph& graph_;
  const Node& node_;
  const Window& window_;
  Shape image_;
  Shape filter_;
  size_t rank_;
  int64_t phases_;
  Shape first_;  ///< The first of each phase's results that the padding leaves, and their count.
  Shape counts_;
  bool are_alike_ = true;
};

}  // namespace

Graph split_phases(Graph graph) {
  const std::vector<bool> constant = graph.constant_nodes();
  const auto is_transposed = [](const Node& node) { return node.is<Conv>() && node.as<Conv>().transposed; };
  if (std::ranges::none_of(graph.nodes, is_transposed)) return graph;
  return rewrite(std::move(graph), [&](Graph& out, Node& node, NodeId old) {
    if (is_transposed(node) && is_16bit_float(node.dtype) && !constant[old]) {
      if (PhaseSplitter splitter(out, node); splitter.applies()) return splitter.run();
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
