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
struct Cluster {
  std::vector<NodeId> nodes;
  Role role;
  Shape shape;
  const Node* reduce = nullptr;
  bool open = true;
  bool fetches_only_rows = true;  ///< See `Clustering::looks_up_rows`.

  bool is_map() const { return role == Role::elementwise || role == Role::fetch; }
};

/// Work that needs a row's finished sum keeps the row in one block of threads, which wastes a GPU on a few long rows.
bool rows_fill_a_device(const Cluster& cluster) {
  const int64_t rows = cluster.reduce->size();
  return rows >= 128 || element_count(cluster.shape) / rows <= 65536;
}

bool reduces_last_axis(const Cluster& cluster) {
  return cluster.shape.back() > 1 && cluster.reduce->shape.back() == 1 &&
         cluster.reduce->size() * cluster.shape.back() == element_count(cluster.shape);
}

bool forms_match(const Cluster& a, const Cluster& b) {
  if (a.role > b.role) return forms_match(b, a);
  if (b.is_map()) return a.shape == b.shape;
  if (b.role == Role::contraction) return a.role == Role::elementwise && a.shape == b.shape;
  if (b.role != Role::reduction) return false;
  if (a.role == Role::reduction) return a.shape == b.shape && a.reduce->shape == b.reduce->shape;
  if (a.role == Role::fetch) return a.fetches_only_rows && a.shape == b.shape && reduces_last_axis(b);
  return a.shape == b.shape || a.shape == b.reduce->shape;
}

class Clustering {
 public:
  Clustering(const Graph& graph, const Target& target)
      : graph_(graph), target_(target), cluster_of_(graph.nodes.size(), none) {}

  void add(NodeId id, bool fuse, bool joins_contractions) {
    const Node& node = graph_[id];
    if (node.is<Pick>()) {
      cluster_of_[id] = cluster_of_[node.operands[0]];
      clusters_[cluster_of_[id]].nodes.push_back(id);
      return;
    }
    const bool reduces = node.is<Reduce>();
    const size_t own = cluster_of_[id] = clusters_.size();
    clusters_.push_back(
        {{id}, node.role(), reduces ? graph_.operand(node, 0).shape : node.shape, reduces ? &node : nullptr});
    clusters_.back().fetches_only_rows = node.role() != Role::fetch || looks_up_rows(node);

    std::vector<size_t> sources;
    for (const NodeId operand : node.operands) {
      const size_t source = cluster_of_[graph_.root_of(operand)];
      if (source == none) continue;
      sources.push_back(source);
      Cluster& cluster = clusters_[source];
      const bool from_registers = (node.role() == Role::elementwise || reduces) && graph_[operand].role() != Role::view;
      const bool spreads_a_sum =
          cluster.reduce != nullptr && graph_[operand].shape != node.shape && node.shape == cluster.shape;
      if (!fuse || !from_registers || (spreads_a_sum && !rows_fill_a_device(cluster)) ||
          (cluster.role == Role::contraction && !joins_contractions)) {
        cluster.open = false;
      }
    }
    std::ranges::stable_sort(sources, std::greater{},
                             [&](size_t i) { return std::pair(clusters_[i].role, clusters_[i].nodes.size()); });
    for (const size_t source : sources) {
      if (can_merge(clusters_[own], clusters_[source])) merge(own, source);
      clusters_[source].open = false;
    }
  }

  void close(NodeId id) { clusters_[cluster_of_[id]].open = false; }

  /// A group closes before its first reader is added, so the order of last nodes is an order to run in.
  std::vector<std::vector<NodeId>> finish() {
    std::vector<std::vector<NodeId>> groups;
    for (Cluster& cluster : clusters_) {
      std::ranges::sort(cluster.nodes);
      if (!cluster.nodes.empty()) groups.push_back(std::move(cluster.nodes));
    }
    return groups;
  }

 private:
  static constexpr size_t none = SIZE_MAX;

  /// A reduction can read such a gather like any other operand, once it has found its row.
  bool looks_up_rows(const Node& node) const {
    return target_.is_gpu() && node.is<Gather>() && node.as<Gather>().axis + 1 < std::ssize(node.shape) &&
           graph_.operand(node, 1).shape.back() == 1;
  }

  bool can_merge(const Cluster& own, const Cluster& source) const {
    // An epilogue holds only what follows from its product.
    if (!source.open || own.role == Role::contraction || !forms_match(own, source)) return false;
    if (own.nodes.size() + source.nodes.size() > most_group_nodes) return false;
    std::vector<NodeId> outside;
    for (const Cluster* cluster : {&own, &source}) {
      for (const NodeId id : cluster->nodes) {
        for (const NodeId operand : graph_[id].operands) {
          const Cluster* from = cluster_of_[operand] == none ? nullptr : &clusters_[cluster_of_[operand]];
          if (from != &own && from != &source && std::ranges::count(outside, operand) == 0) outside.push_back(operand);
        }
      }
    }
    return outside.size() <= most_outside_operands;
  }

  void merge(size_t own, size_t source) {
    Cluster& into = clusters_[own];
    Cluster& from = clusters_[source];
    if (from.role > into.role)
      std::tie(into.role, into.shape, into.reduce) = std::tie(from.role, from.shape, from.reduce);
    into.fetches_only_rows = into.fetches_only_rows && from.fetches_only_rows;
    for (const NodeId id : from.nodes) cluster_of_[id] = own;
    into.nodes.insert(into.nodes.end(), from.nodes.begin(), from.nodes.end());
    from.nodes = {};
  }

  const Graph& graph_;
  const Target& target_;
  std::vector<size_t> cluster_of_;
  std::vector<Cluster> clusters_;  ///< In the order of their last nodes: a merge keeps the newer place.
};

}  // namespace

Partition::Partition(const Graph& graph, std::vector<bool> given, const Joins& joins, const Target& target,
                     bool allow_tf32)
    : graph_(graph),
      given_(std::move(given)),
      joins_(joins),
      uses_(graph.use_counts()),
      target_(target),
      allow_tf32_(allow_tf32) {}

std::vector<Piece> Partition::fused(const EpilogueLimit& limit) const {
  std::vector<bool> cut_off(graph_.nodes.size());
  std::vector<Piece> greedy = pieces(cut_off, true);
  for (const Piece& piece : greedy) {
    if (piece.nodes.size() == 1 || graph_[piece.nodes[0]].role() != Role::contraction) continue;
    for (const NodeId id : std::span(piece.nodes).subspan(limit(piece))) cut_off[id] = true;
  }
  return std::ranges::count(cut_off, true) == 0 ? greedy : pieces(cut_off, true);
}

std::vector<Piece> Partition::unfused() const { return pieces(std::vector<bool>(graph_.nodes.size()), false); }

std::vector<Piece> Partition::pieces(const std::vector<bool>& cut_off, bool fuse) const {
  Clustering clustering(graph_, target_);
  for (NodeId id = 0; id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    if (node.is<Concat>() && joins_.contains(node.operands[0])) {
      for (const NodeId part : node.operands) clustering.close(part);
      continue;
    }
    const bool has_work = node.size() > 0 || has_several_results(node.op);
    if (!given_[id] && node.role() != Role::source && node.role() != Role::view && has_work)
      clustering.add(id, fuse, !cut_off[id]);
  }
  std::vector<Piece> result;
  for (const std::vector<NodeId>& nodes : clustering.finish()) result.push_back(piece_of(nodes));
  return result;
}

std::optional<Piece> Partition::merged(std::span<const Piece* const> run) const {
  std::vector<NodeId> nodes;
  std::vector<const Piece*> unread;
  for (const Piece* part : run) {
    for (const NodeId input : part->inputs) {
      const NodeId root = graph_.root_of(input);
      if (std::ranges::count(nodes, root) == 0) {
        // A part of a concat has no node that could stand between it and its reader.
        const auto is_inner = [&](NodeId id) { return std::ranges::count(nodes, id) > 0; };
        if (graph_[root].is<Concat>() && std::ranges::any_of(graph_[root].operands, is_inner)) return std::nullopt;
        continue;
      }
      std::erase_if(unread, [&](const Piece* source) { return std::ranges::count(source->outputs, root) > 0; });
      for (NodeId view = input; view != root; view = graph_[view].operands[0]) {
        if (!graph_[view].is<Reshape>() && !graph_[view].is<Permute>()) return std::nullopt;
        if (std::ranges::count(nodes, view) == 0) nodes.push_back(view);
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
    return inner.append({Input{.constant = given_[id]}, {}, value.dtype, value.shape, value.strides, value.alignment});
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
