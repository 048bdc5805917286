#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

class ConcatEliminator {
 public:
  ConcatEliminator(Graph& graph, const PassHooks& hooks)
      : graph_(graph),
        constant_(graph.constant_nodes()),
        uses_(graph.use_counts()),
        in_library_(graph.nodes.size()),
        needs_dense_(graph.nodes.size()) {
    for (const NodeId id : graph.outputs) needs_dense_[id] = true;
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const auto is_in_library = [&](NodeId from) { return in_library_[from] && uses_[from] == 1; };
      in_library_[id] = node.is<Conv>() ? !hooks.takes_strided(graph, node)
                                        : node.is<Elementwise>() && std::ranges::any_of(node.operands, is_in_library);
      const bool takes_any = node.is<Elementwise>() || node.is<Concat>() || node.is<Pool>() || node.is<Reduce>();
      for (size_t i = 0; i < node.operands.size(); ++i) {
        if (in_library_[id] || !(takes_any || (node.is<Conv>() && i == 0))) needs_dense_[node.operands[i]] = true;
      }
    }
  }

  /// The parts that alone keep a concat of convolutions' results from being eliminated. A copy could take their place.
  const std::set<NodeId>& obstacles() const { return obstacles_; }

  /// The later concats go first, so that in a dense block each of the others is a part of the last.
  ConcatSlices run() {
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (!graph_[id].is<Concat>() || constant_[id]) continue;
      std::vector<NodeId> parts;
      gather_parts(id, graph_[id].as<Concat>().axis, parts);
      if (!lies_in_another(id, parts) && !holds_its_parts(id, parts)) continue;
      graph_[id].operands = std::move(parts);
      result_.eliminated.insert(id);
    }
    return std::move(result_);
  }

 private:
  void gather_parts(NodeId concat, int64_t axis, std::vector<NodeId>& parts) const {
    for (const NodeId id : graph_[concat].operands) {
      // A concat of one value with itself could double the list at each level.
      const bool joins =
          graph_[id].is<Concat>() && graph_[id].as<Concat>().axis == axis && parts.size() < graph_.nodes.size();
      joins ? gather_parts(id, axis, parts) : parts.push_back(id);
    }
  }

  int64_t bytes_along(NodeId part, const Node& whole) const {
    const int64_t axis = whole.as<Concat>().axis;
    return graph_[part].shape[axis] * whole.strides[axis] * static_cast<int64_t>(size_of(whole.dtype));
  }

  bool has_order_of(const Node& node, const Node& whole) const {
    return same_layout(node.shape, node.strides, dense_strides(node.shape, memory_order(whole.shape, whole.strides)));
  }

  void place(NodeId id, ConcatSlice slice) {
    graph_[id].strides = graph_[slice.whole].strides;
    graph_[id].alignment = alignment_of(slice.byte_offset);
    result_.places[id] = slice;
  }

  /// Whether its readers could not do with a slice of `whole` from this offset on.
  bool must_stay(NodeId id, const Node& whole, int64_t offset) const {
    const auto is_aligned = [&](int64_t stride) {
      return stride == 1 || stride * size_of(whole.dtype) % vector_bytes == 0;
    };
    const auto convolves_it = [&](const Node& node) { return node.is<Conv>() && node.operands[0] == id; };
    return needs_dense_[id] || !has_order_of(graph_[id], whole) ||
           ((offset % vector_bytes != 0 || !std::ranges::all_of(whole.strides, is_aligned) ||
             whole.as<Concat>().axis != 1 || whole.size() >= 1 << 30) &&
            std::ranges::any_of(graph_.nodes, convolves_it));
  }

  bool lies_in_another(NodeId id, const std::vector<NodeId>& parts) {
    if (!result_.places.contains(parts[0])) return false;
    const ConcatSlice first = result_.places[parts[0]];
    const Node& whole = graph_[first.whole];
    if (whole.as<Concat>().axis != graph_[id].as<Concat>().axis || must_stay(id, whole, first.byte_offset))
      return false;
    int64_t offset = first.byte_offset;
    for (const NodeId part : parts) {
      const auto slice = result_.places.find(part);
      if (slice == result_.places.end() || slice->second.whole != first.whole || slice->second.byte_offset != offset)
        return false;
      offset += bytes_along(part, whole);
    }
    place(id, first);
    return true;
  }

  bool holds_its_parts(NodeId id, const std::vector<NodeId>& parts) {
    constexpr int64_t sector_bytes = 32;  // shorter runs would each cost a read as well
    const Node& whole = graph_[id];
    std::map<NodeId, int64_t> offsets;
    std::vector<NodeId> stuck;
    int64_t offset = 0;
    for (const NodeId part : parts) {
      const Node& node = graph_[part];
      if (result_.places.contains(part) || bytes_along(part, whole) < sector_bytes ||
          !offsets.emplace(part, offset).second)
        return false;
      const bool writes_anywhere = node.is<Elementwise>() || node.role() == Role::contraction ||
                                   (node.role() == Role::fetch && !node.is<Concat>());
      // A packed product writes one matrix, whose rows must stay evenly spaced.
      const bool parts_rows = node.is<PackedMatMul>() && whole.as<Concat>().axis + 1 < std::ssize(whole.shape);
      if (!writes_anywhere || parts_rows || constant_[part] || in_library_[part] || must_stay(part, whole, offset))
        stuck.push_back(part);
      offset += bytes_along(part, whole);
    }
    // The copy of a value with no other reader would join the epilogue that cannot write it.
    if (stuck.size() == 1 && (uses_[stuck[0]] > 1 || graph_[stuck[0]].role() <= Role::view) &&
        std::ranges::any_of(parts, [&](NodeId part) { return part != stuck[0] && follows_a_conv(part); }))
      obstacles_.insert(stuck[0]);
    if (!stuck.empty()) return false;
    for (const auto& [part, start] : offsets) place(part, {id, start});
    return true;
  }

  bool follows_a_conv(NodeId id) const {
    while (graph_[id].is<Elementwise>()) id = graph_[id].operands[0];
    return graph_[id].is<Conv>();
  }

  Graph& graph_;
  std::vector<bool> constant_;
  std::vector<int> uses_;
  /// It may end up in a library's convolution. Those read and write only dense memory.
  std::vector<bool> in_library_;
  std::vector<bool> needs_dense_;  ///< For the sake of a reader.
  ConcatSlices result_;
  std::set<NodeId> obstacles_;
};

}  // namespace

ConcatSlices eliminate_concats(Graph& graph, const PassHooks& hooks) {
  if (std::ranges::none_of(graph.nodes, &Node::is<Concat>)) return {};
  Graph trial = graph;
  ConcatEliminator first(trial, hooks);
  ConcatSlices slices = first.run();
  if (first.obstacles().empty()) return graph = std::move(trial), slices;
  std::map<NodeId, NodeId> copies;
  graph = rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    for (size_t i = 0; node.is<Concat>() && i < node.operands.size(); ++i) {
      if (!first.obstacles().contains(graph[old].operands[i])) continue;
      const auto [copy, is_new] = copies.try_emplace(node.operands[i]);
      const Strides strides = dense_strides(out.operand(node, i).shape, memory_order(node.shape, node.strides));
      if (is_new) copy->second = out.add_copy(node.operands[i], strides, node.label);
      node.operands[i] = copy->second;
    }
    return out.append(std::move(node));
  });
  return ConcatEliminator(graph, hooks).run();
}

}  // namespace rabbet::detail
