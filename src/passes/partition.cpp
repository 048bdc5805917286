#include "passes/partition.h"

#include <algorithm>
#include <map>

namespace rabbet::detail {
namespace {

// These keep a kernel's parameters and registers within bounds.
constexpr size_t most_group_nodes = 64;
constexpr size_t most_outside_operands = 24;

/// A group that is being formed. It is open until another group reads from it. Nothing depends on an open group, so
/// merging open groups can never make a cycle.
struct OpenGroup {
  std::vector<NodeId> nodes;
  Role role;
  Shape shape;
  const Node* reduce = nullptr;
  bool open = true;
  bool fetches_only_rows = true;  ///< See `Grouping::looks_up_rows`.

  bool is_map() const { return role == Role::elementwise || role == Role::fetch; }
};

/// Work that needs a row's finished sum keeps the row in one block of threads, which wastes a GPU on a few long rows.
bool rows_fill_a_device(const OpenGroup& group) {
  const int64_t rows = group.reduce->size();
  return rows >= 128 || element_count(group.shape) / rows <= 65536;
}

/// The same for the statistics of a batch whose channels are last, where a cluster takes a few channels of every pixel.
/// Nothing for other reductions.
std::optional<bool> channels_fill_a_device(const Graph& graph, const OpenGroup& group, const Target& target) {
  const Node& image = graph.operand(*group.reduce, 0);
  if (!target.is_gpu() || group.reduce->shape[0] == image.shape[0] ||
      group.reduce->shape[memory_order(image.shape, image.strides).back()] == 1)
    return std::nullopt;
  const int64_t channels = group.reduce->size();
  const int64_t pixels = image.size() / channels;
  if (!target.has_clusters || channels % 8 != 0) return pixels <= 1024;
  return pixels <= 32768 && image.size() <= 1 << 21;
}

bool reduces_last_axis(const OpenGroup& group) {
  return group.shape.back() > 1 && group.reduce->shape.back() == 1 &&
         group.reduce->size() * group.shape.back() == element_count(group.shape);
}

bool forms_match(const OpenGroup& a, const OpenGroup& b) {
  if (a.role > b.role) return forms_match(b, a);
  if (b.is_map()) return a.shape == b.shape;
  if (b.role == Role::contraction) return a.role == Role::elementwise && a.shape == b.shape;
  if (b.role != Role::reduction) return false;
  if (a.role == Role::reduction) return a.shape == b.shape && a.reduce->shape == b.reduce->shape;
  if (a.role == Role::fetch) return a.fetches_only_rows && a.shape == b.shape && reduces_last_axis(b);
  return a.shape == b.shape || a.shape == b.reduce->shape;
}

class Grouping {
 public:
  Grouping(const Graph& graph, const Target& target)
      : graph_(graph), target_(target), trains_(graph.trains()), group_of_(graph.nodes.size(), none) {}

  void add(NodeId id, bool fuse, bool joins_contractions) {
    const Node& node = graph_[id];
    if (node.is<Pick>()) {
      group_of_[id] = group_of_[node.operands[0]];
      groups_[group_of_[id]].nodes.push_back(id);
      return;
    }
    const bool reduces = node.is<Reduce>();
    const size_t own = group_of_[id] = groups_.size();
    groups_.push_back(
        {{id}, node.role(), reduces ? graph_.operand(node, 0).shape : node.shape, reduces ? &node : nullptr});
    groups_.back().fetches_only_rows = node.role() != Role::fetch || looks_up_rows(node);

    std::vector<size_t> sources;
    for (const NodeId operand : node.operands) {
      const size_t source = group_of_[graph_.root_of(operand)];
      if (source == none) continue;
      sources.push_back(source);
      OpenGroup& group = groups_[source];
      const bool from_registers = (node.role() == Role::elementwise || reduces) && graph_[operand].role() != Role::view;
      const bool spreads_a_sum =
          group.reduce != nullptr && graph_[operand].shape != node.shape && node.shape == group.shape;
      // Codes are the cheapest thing for a product to store.
      const bool ends_epilogue =
          is_8bit_number(graph_[operand].dtype) && graph_[operand].is(Fn::cast) && !node.is(Fn::copy);
      if (!fuse || !from_registers || (spreads_a_sum && !fills_a_device(group)) ||
          (group.role == Role::contraction && (!joins_contractions || ends_epilogue))) {
        group.open = false;
      }
    }
    std::ranges::stable_sort(sources, std::greater{},
                             [&](size_t i) { return std::pair(groups_[i].role, groups_[i].nodes.size()); });
    for (const size_t source : sources) {
      if (can_merge(groups_[own], groups_[source])) merge(own, source);
      groups_[source].open = false;
    }
  }

  void close(NodeId id) { groups_[group_of_[id]].open = false; }

  /// A group closes before its first reader is added, so the order of last nodes is an order to run in.
  std::vector<std::vector<NodeId>> finish() {
    std::vector<std::vector<NodeId>> groups;
    for (OpenGroup& group : groups_) {
      std::ranges::sort(group.nodes);
      if (!group.nodes.empty()) groups.push_back(std::move(group.nodes));
    }
    return groups;
  }

 private:
  static constexpr size_t none = SIZE_MAX;

  bool fills_a_device(const OpenGroup& group) const {
    return (trains_ ? channels_fill_a_device(graph_, group, target_) : std::nullopt)
        .value_or(rows_fill_a_device(group));
  }

  /// A reduction can read such a gather like any other operand, once it has found its row.
  bool looks_up_rows(const Node& node) const {
    return target_.is_gpu() && node.is<Gather>() && node.as<Gather>().axis + 1 < std::ssize(node.shape) &&
           graph_.operand(node, 1).shape.back() == 1;
  }

  bool can_merge(const OpenGroup& own, const OpenGroup& source) const {
    // An epilogue holds only what follows from its product.
    if (!source.open || own.role == Role::contraction || !forms_match(own, source)) return false;
    if (own.nodes.size() + source.nodes.size() > most_group_nodes) return false;
    std::vector<NodeId> outside;
    for (const OpenGroup* group : {&own, &source}) {
      for (const NodeId id : group->nodes) {
        for (const NodeId operand : graph_[id].operands) {
          const OpenGroup* from = group_of_[operand] == none ? nullptr : &groups_[group_of_[operand]];
          if (from != &own && from != &source && !contains(outside, operand)) outside.push_back(operand);
        }
      }
    }
    return outside.size() <= most_outside_operands;
  }

  void merge(size_t own, size_t source) {
    OpenGroup& into = groups_[own];
    OpenGroup& from = groups_[source];
    if (from.role > into.role)
      std::tie(into.role, into.shape, into.reduce) = std::tie(from.role, from.shape, from.reduce);
    into.fetches_only_rows = into.fetches_only_rows && from.fetches_only_rows;
    for (const NodeId id : from.nodes) group_of_[id] = own;
    into.nodes.insert(into.nodes.end(), from.nodes.begin(), from.nodes.end());
    from.nodes = {};
  }

  const Graph& graph_;
  const Target& target_;
  bool trains_;
  std::vector<size_t> group_of_;
  std::vector<OpenGroup> groups_;  ///< In the order of their last nodes: a merge keeps the newer place.
};

/// Moves the masks and the rotary tables ahead of the first GEMM, so that they part no layer's steps.
/// The update of an argument stays behind its readers.
void hoist_prelude(const Graph& graph, const std::vector<bool>& writes_input, std::vector<Piece>& pieces) {
  std::vector<bool> is_late(graph.nodes.size());
  const auto comes_late = [&](NodeId input) {
    const NodeId root = graph.root_of(input);
    return is_late[root] ||
           (graph[root].is<Concat>() &&
            std::ranges::any_of(graph[root].operands, [&](NodeId part) -> bool { return is_late[part]; }));
  };
  for (const Piece& piece : pieces) {
    // Weights are unpacked just before their product, so that all can take turns in the same memory.
    const bool late = writes_input[piece.nodes.back()] || piece.is_contraction() || piece.group.anchored_by<Unpack>() ||
                      std::ranges::any_of(piece.inputs, comes_late);
    for (const NodeId id : piece.nodes) is_late[id] = late;
  }
  std::ranges::stable_partition(pieces, [&](const Piece& piece) { return !is_late[piece.nodes[0]]; });
}

/// Moves a product up to the reduction that is the first to read it, so that the two can merge.
void sink_products(const Graph& graph, std::vector<Piece>& pieces) {
  for (auto piece = pieces.end(); piece != pieces.begin();) {
    if (!(--piece)->is_contraction()) continue;
    const auto is_result = [&](NodeId input) {
      const NodeId root = graph.root_of(input);
      return contains(piece->outputs, root) || graph[root].is<Concat>();
    };
    const auto reader = std::find_if(piece + 1, pieces.end(),
                                     [&](const Piece& later) { return std::ranges::any_of(later.inputs, is_result); });
    if (reader != pieces.end() && reader->group.anchored_by<Reduce>()) std::rotate(piece, piece + 1, reader);
  }
}

}  // namespace

Partition::Partition(const Graph& graph, std::vector<bool> given, const ConcatSlices& slices, const Target& target,
                     bool allow_tf32)
    : graph_(graph),
      given_(std::move(given)),
      slices_(slices),
      uses_(graph.use_counts()),
      target_(target),
      allow_tf32_(allow_tf32),
      trains_(graph.trains()),
      updates_(graph.update_nodes()),
      feeds_product_(graph.nodes.size()) {
  for (const Node& node : graph.nodes) {
    if (!trains_ || node.role() < Role::contraction) continue;
    for (const NodeId operand : node.operands) feeds_product_[graph.root_of(operand)] = true;
  }
}

/// How many nodes of a product's piece belong together. The kernels stream one operand beside the result, and a mask is
/// better applied by the reduction that comes next. The optimiser stays apart, where it can write in place.
size_t Partition::training_epilogue(const Piece& piece) const {
  const int64_t size = graph_[piece.nodes[0]].size();
  size_t longest = 1;
  std::vector<NodeId> streamed;
  bool only_adds = true;
  for (size_t count = 2; count <= piece.nodes.size() && !updates_[piece.nodes[count - 1]]; ++count) {
    const NodeId id = piece.nodes[count - 1];
    for (const NodeId operand : graph_[id].operands) {
      if (graph_[graph_.root_of(operand)].size() < size || contains(piece.nodes, operand)) continue;
      if (!contains(streamed, operand)) streamed.push_back(operand);
      only_adds = only_adds && graph_[id].is(Fn::add);
    }
    if (streamed.size() > 1) break;
    if ((only_adds || feeds_product_[id]) && piece_of(std::span(piece.nodes).first(count)).outputs.size() == 1)
      longest = count;
  }
  return longest;
}

std::vector<Piece> Partition::fused(const EpilogueLimit& limit) const {
  std::vector<bool> cut_off(graph_.nodes.size());
  std::vector<Piece> greedy = pieces(cut_off, true);
  for (const Piece& piece : greedy) {
    if (piece.nodes.size() == 1 || graph_[piece.nodes[0]].role() != Role::contraction) continue;
    const std::span nodes(piece.nodes);
    const size_t kept = limit(trains_ ? piece_of(nodes.first(training_epilogue(piece))) : piece);
    for (const NodeId id : nodes.subspan(kept)) cut_off[id] = true;
  }
  return !contains(cut_off, true) ? greedy : pieces(cut_off, true);
}

std::vector<Piece> Partition::unfused() const { return pieces(std::vector<bool>(graph_.nodes.size()), false); }

std::vector<Piece> Partition::pieces(const std::vector<bool>& cut_off, bool fuse) const {
  Grouping grouping(graph_, target_);
  std::vector<bool> writes_input(graph_.nodes.size());
  for (const Update& update : graph_.updates()) writes_input[graph_.outputs[update.output]] = true;
  for (NodeId id = 0; id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    if (slices_.eliminated.contains(id)) {
      for (const NodeId part : node.operands) grouping.close(part);
      continue;
    }
    const bool has_work = node.size() > 0 || has_several_results(node.op);
    if (!given_[id] && node.role() != Role::source && node.role() != Role::view && has_work)
      grouping.add(id, fuse && !writes_input[id], !cut_off[id]);
  }
  std::vector<Piece> result;
  for (const std::vector<NodeId>& nodes : grouping.finish()) result.push_back(piece_of(nodes));
  const auto attends = [](const Node& node) { return node.is<Append>() || node.is<Attention>(); };
  if (!trains_ && std::ranges::any_of(graph_.nodes, attends)) hoist_prelude(graph_, writes_input, result);
  if (trains_ && fuse) sink_products(graph_, result);
  return result;
}

std::optional<Piece> Partition::merged(std::span<const Piece* const> run) const {
  std::vector<NodeId> nodes;
  std::vector<const Piece*> unread;
  const bool has_conv = std::ranges::any_of(run, [](const Piece* part) { return part->group.anchored_by<Conv>(); });
  for (const Piece* part : run) {
    for (const NodeId input : part->inputs) {
      const NodeId root = graph_.root_of(input);
      if (!contains(nodes, root)) {
        // A part of a concat has no node that could stand between it and its reader.
        const auto is_inner = [&](NodeId id) { return contains(nodes, id); };
        if (graph_[root].is<Concat>() && std::ranges::any_of(graph_[root].operands, is_inner)) return std::nullopt;
        continue;
      }
      std::erase_if(unread, [&](const Piece* source) { return contains(source->outputs, root); });
      for (NodeId view = input; view != root; view = graph_[view].operands[0]) {
        if (has_conv && !graph_[view].is<Reshape>() && !graph_[view].is<Permute>()) return std::nullopt;
        if (!contains(nodes, view)) nodes.push_back(view);
      }
    }
    nodes.insert(nodes.end(), part->nodes.begin(), part->nodes.end());
    unread.push_back(part);
  }
  if (unread.size() > 1) return std::nullopt;
  std::ranges::sort(nodes);
  Piece piece = piece_of(nodes);
  if (std::ranges::any_of(piece.outputs, [&](NodeId id) { return graph_[id].role() == Role::view; }))
    return std::nullopt;
  piece.group.merged = true;
  auto original = nodes.begin();
  for (Node& node : piece.group.graph.nodes) {
    if (node.role() != Role::source) node.strides = graph_[*original++].strides;
  }
  return piece;
}

Piece Partition::piece_of(std::span<const NodeId> nodes) const {
  Piece piece{.group = {.allow_tf32 = allow_tf32_}, .nodes = {nodes.begin(), nodes.end()}};
  Graph& inner = piece.group.graph;
  std::map<NodeId, NodeId> place;
  std::map<NodeId, int> inner_uses;

  const auto bring_in = [&](NodeId id) {
    const Node& value = graph_[id];
    const Node& root = graph_[graph_.root_of(id)];
    if (root.is<Literal>()) return inner.append({.op = root.op, .dtype = root.dtype});
    piece.inputs.push_back(id);
    if (root.is_immediate()) return inner.append({.op = Input{.on_host = true}, .dtype = root.dtype});
    const bool is_settled = root.is<Input>() && root.as<Input>().settled;
    return inner.append({is_settled ? root.op : Input{.constant = given_[id]},
                         {},
                         value.dtype,
                         value.shape,
                         value.strides,
                         value.alignment});
  };
  for (const NodeId id : nodes) {
    Node node{graph_[id].op, graph_[id].operands, graph_[id].dtype, graph_[id].shape};
    for (NodeId& operand : node.operands) {
      ++inner_uses[operand];
      if (!place.contains(operand)) place[operand] = bring_in(operand);
      operand = place[operand];
    }
    place[id] = inner.append(std::move(node));
  }
  for (const NodeId id : nodes) {
    if (uses_[id] == inner_uses[id]) continue;
    piece.outputs.push_back(id);
    inner.outputs.push_back(place[id]);
    inner[place[id]].strides = graph_[id].strides;
    inner[place[id]].alignment = graph_[id].alignment;
  }
  return piece;
}

}  // namespace rabbet::detail
