#include <algorithm>
#include <map>
#include <set>

#include "graph/contraction.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

bool is_only_channels_last(const Node& node) {
  return is_channels_last(node.shape, node.strides) && !is_row_major(node.shape, node.strides);
}

/// Dense strides for `shape`, with its axes in the order of `model`'s.
Strides strides_like(const Node& model, const Shape& shape) {
  if (model.shape.size() != shape.size()) return row_major_strides(shape);
  if (is_only_channels_last(model)) return channels_last_strides(shape);
  return dense_strides(shape, memory_order(model.shape, model.strides));
}

/// Dense strides in the order of a value's own, with its last axis innermost even if others are broadcast.
Strides rows_like(const Node& model) {
  const Axes order = memory_order(model.shape, model.strides);
  const bool keeps_rows = order.back() + 1 == std::ssize(order) && !may_overlap_itself(model.shape, model.strides);
  return keeps_rows ? dense_strides(model.shape, order) : row_major_strides(model.shape);
}

/// Whether its rows are dense, but not evenly spaced: as when the batch and the tokens have changed places.
bool has_shuffled_rows(const Node& node) {
  return node.strides.back() == 1 &&
         coalesce(node.shape, row_major_order(node.shape.size() - 1), {node.strides}).sizes.size() > 1;
}

/// The values that only gathers and elementwise work stand between and the outputs, as in a final resize.
std::vector<bool> leading_only_out(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size(), true);
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (found[id] && (node.is<Gather>() || node.is<Elementwise>())) continue;
    for (const NodeId operand : node.operands) found[operand] = false;
  }
  return found;
}

class Layouts {
 public:
  Layouts(const Graph& graph, const Target& target, Precision precision, const PassHooks& hooks)
      : target_(target),
        rounds_f32_(precision == Precision::tf32),
        hooks_(hooks),
        graph_(graph),
        constant_(graph.constant_nodes()),
        uses_(graph.use_counts()),
        leads_only_out_(leading_only_out(graph)) {
    // One convolution in f32 gains less from channels last than transposing its input and its result costs.
    const auto convolutions = std::ranges::count_if(graph.nodes, &Node::is<Conv>);
    prefers_channels_last_ = convolutions > 1 || (target.is_gpu() && precision != Precision::f32);
    for (const NodeId id : graph.inputs) {
      if (is_only_channels_last(graph[id])) channels_last_ranks_.insert(graph[id].shape.size());
    }
  }

  NodeId place(Graph& out, Node& node, NodeId old) {
    if (node.role() == Role::view) return place_view(out, node.op, node.operands[0]);
    if (node.is(Fn::copy) && !node.strides.empty()) {
      const NodeId value = out.add_cast(node.operands[0], node.dtype, node.label);
      if (out[value].strides.empty()) out[value].strides = node.strides;
      return *forced_.insert(with_strides(out, value, node.strides, node.label)).first;
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const bool takes_immediates = node.role() == Role::elementwise || (node.is<Pad>() && i == 1);
      if (!takes_immediates && out[out.root_of(node.operands[i])].is_immediate())
        node.operands[i] = copy(out, node.operands[i], row_major_strides(out.operand(node, i).shape), node.label);
    }
    const bool is_k_major_best = is_16bit_float(node.dtype) || (node.dtype == DType::f32 && rounds_f32_);
    if (node.is<MatMul>() && target_.is_gpu() && is_k_major_best && constant_[graph_[old].operands[1]])
      node.operands[1] = k_major(out, node.operands[1], node.label);
    if (node.is<MatMul>() && widens(node.op) && target_.has_mma_sync) read_along_k(out, node);
    if (node.is<MatMul>() && out.operand(node, 1).shape.size() == 2)
      node.operands[0] = as_one_matrix(out, node.operands[0], node.label);
    const bool joins_product = node.is<Elementwise>() && std::ranges::any_of(node.operands, [&](NodeId id) {
                                 return products_.contains(id) && out[id].shape == node.shape;
                               });
    // An image that grows on its way out takes the caller's layout while it is small.
    if (node.is<Gather>() && leads_only_out_[old] && node.size() > out.operand(node, 0).size() &&
        !channels_last_ranks_.contains(node.shape.size()) && is_only_channels_last(out.operand(node, 0)))
      node.operands[0] = row_major(out, node.operands[0], node.label);
    if (node.strides.empty()) node.strides = choose(out, node);
    if (joins_product) read_existing_copies(node);
    if (node.is<Elementwise>() && target_.is_gpu() && !constant_[old]) turn_tables(out, node, old);
    if ((node.is<MatMul>() || node.is<PackedMatMul>() || joins_product) && uses_[old] == 1)
      products_.insert(out.size());
    return out.append(std::move(node));
  }

  /// Makes an output the whole of a computed value, in the layout that the caller gets.
  NodeId place_output(Graph& out, NodeId value, const Destination* destination, bool is_constant) {
    const Shape shape = out[value].shape;
    const bool stays_channels_last = is_channels_last(shape, out[value].strides) &&
                                     (forced_.contains(value) || channels_last_ranks_.contains(shape.size()));
    const Strides strides = destination != nullptr ? destination->strides
                            : stays_channels_last  ? channels_last_strides(shape)
                                                   : row_major_strides(shape);
    if (destination == nullptr || is_dense(shape, strides)) value = with_strides(out, value, strides, {});

    NodeId root = value;
    while (out[root].is<Reshape>() || out[root].is<Permute>()) root = out[root].operands[0];
    const Role role = out[root].role();
    const int alignment = destination != nullptr ? destination->alignment : vector_bytes;
    if (is_constant || role == Role::source || role == Role::view || outputs_.contains(root) ||
        !same_layout(shape, out[value].strides, strides) || alignment != vector_bytes) {
      root = value = out.add_copy(value, strides);
      out[value].alignment = alignment;
    }
    outputs_.insert(root);
    return value;
  }

 private:
  Strides choose(Graph& out, Node& node) {
    if (node.is<Conv>() || node.is<ConvWeightGradient>()) return choose_for_conv(out, node);
    if (node.is<PoolPosition>() || node.is<Unpool>()) return choose_for_pool(out, node);
    if (node.is<AttentionGradient>()) return choose_for_attention_gradient(out, node);
    if (node.is<Pick>() && out.operand(node, 0).is<AttentionGradient>())
      return rows_like(out.operand(out.operand(node, 0), node.as<Pick>().index));
    if (node.is<Attention>()) return choose_for_attention(out, node);
    if (node.is<PackedMatMul>() || node.is<Unpack>()) return choose_for_packed(out, node);
    if (node.is<Fft>() && out.operand(node, 0).alignment < vector_bytes)
      node.operands[0] = out.add_copy(node.operands[0], row_major_strides(out.operand(node, 0).shape), node.label);
    if (node.is<MatMul>() || node.is<Recurrence>() || node.is<Fft>() || has_several_results(node.op)) {
      for (NodeId& operand : node.operands) {
        if (node.is<MatMul>() && is_gemm_operand(out[operand], node.shape)) continue;
        operand = row_major(out, node.is<MatMul>() ? spread_over_batch(out, operand, node.shape) : operand, node.label);
      }
    }
    if (node.operands.empty() || node.role() >= Role::standalone || node.is<MatMul>())
      return row_major_strides(node.shape);
    if (node.role() != Role::elementwise) return strides_like(out.operand(node, 0), node.shape);

    // Follows a full-size operand, and best the one that it may fuse with.
    const auto weight = [&](NodeId id) {
      const Node& operand = out[id];
      if (operand.shape != node.shape || may_overlap_itself(operand.shape, operand.strides)) return 0;
      if (products_.contains(id)) return 3;
      return operand.role() == Role::source || operand.role() == Role::view ? 1 : 2;
    };
    const NodeId model = *std::ranges::max_element(node.operands, {}, weight);
    return weight(model) > 0 ? strides_like(out[model], node.shape) : row_major_strides(node.shape);
  }

  Strides choose_for_conv(Graph& out, Node& node) {
    const bool channels_last = prefers_channels_last_ || is_only_channels_last(out.operand(node, 0)) ||
                               widens(node.op) || (target_.is_gpu() && is_16bit_float(node.dtype));
    const auto strides_for = channels_last ? channels_last_strides : row_major_strides;
    const bool keeps_input = hooks_.takes_strided(out, node);
    for (NodeId& operand : std::span(node.operands).subspan(keeps_input ? 1 : 0)) {
      const Strides strides = strides_for(out[operand].shape);
      const bool misaligned = target_.is_gpu() && out[operand].alignment < vector_bytes;
      operand = misaligned ? copy(out, operand, strides, node.label) : with_strides(out, operand, strides, node.label);
    }
    return strides_for(node.shape);
  }

  /// Positions have the layout of the image that they came from, which a gradient that was broadcast has not.
  static Strides choose_for_pool(Graph& out, const Node& node) {
    return strides_like(out[node.operands.back()], node.shape);
  }

  Strides choose_for_attention_gradient(Graph& out, Node& node) {
    for (NodeId& id : std::span(node.operands).first(5)) {
      const Node& operand = out[id];
      const bool repeats_rows = operand.strides.end()[-2] == 0 && operand.shape.end()[-2] > 1;
      if (!has_aligned_rows(operand) || repeats_rows || std::ranges::min(operand.strides) < 0)
        id = out.add_copy(id, row_major_strides(operand.shape), node.label);
    }
    return row_major_strides(node.shape);
  }

  static bool has_aligned_rows(const Node& node) {
    const Strides strides = broadcast_strides(node.shape, node.strides, node.shape.size());
    return strides.back() == 1 && node.alignment == vector_bytes &&
           std::all_of(strides.begin(), strides.end() - 1, [](int64_t stride) { return stride % 8 == 0; });
  }

  Strides choose_for_packed(Graph& out, Node& node) {
    for (NodeId& id : node.operands) {
      const bool misaligned = target_.is_gpu() && out[id].alignment < vector_bytes;
      id = misaligned ? out.add_copy(id, row_major_strides(out[id].shape), node.label) : row_major(out, id, node.label);
    }
    return row_major_strides(node.shape);
  }

  /// Q, K and V are read where they lie, as long as each row is made of aligned vectors.
  Strides choose_for_attention(Graph& out, Node& node) {
    for (NodeId& id : std::span(node.operands).first(3)) {
      if (!has_aligned_rows(out[id])) id = copy(out, id, row_major_strides(out[id].shape), node.label);
    }
    // In the order of the queries, the heads can be joined again with no copy.
    return dense_strides(node.shape, memory_order(out.operand(node, 0).shape, out.operand(node, 0).strides));
  }

  /// Shuffled rows would make a batch of small products. The step that computes them can write them in order instead.
  NodeId as_one_matrix(Graph& out, NodeId rows, const std::string& label) {
    const NodeId source = out[rows].is<Permute>() ? out[rows].operands[0] : rows;
    const bool is_free = out[source].is<Elementwise>() && !products_.contains(source);
    return is_free && has_shuffled_rows(out[rows]) ? row_major(out, rows, label) : rows;
  }

  /// A table that runs across the node's order, as an exported rotary embedding's does, is turned once for all readers.
  void turn_tables(Graph& out, Node& node, NodeId old) {
    const auto minor_axis = [](const Node& of) {
      int64_t axis = std::ssize(of.shape) - 1;
      while (axis >= 0 && (of.shape[axis] == 1 || of.strides[axis] != 1)) --axis;
      return axis;
    };
    const int64_t axis = minor_axis(node);
    for (size_t i = 0; axis >= 0 && i < node.operands.size(); ++i) {
      const Node& table = out.operand(node, i);
      if (table.shape.size() != node.shape.size() || table.shape[axis] == 1 || table.strides[axis] <= 1) continue;
      const bool is_cheap = constant_[graph_[old].operands[i]] || 4 * table.size() <= node.size();
      if (is_cheap && table.size() >= 4096 && !may_overlap_itself(table.shape, table.strides))
        node.operands[i] =
            copy(out, node.operands[i], dense_strides(table.shape, memory_order(node.shape, node.strides)), node.label);
    }
  }

  /// The originals may then never need to be stored.
  void read_existing_copies(Node& node) const {
    for (NodeId& id : node.operands) {
      if (const auto found = copies_.find({id, node.strides}); found != copies_.end()) id = found->second;
    }
  }

  /// Tensor cores read weights best K-major, and then any width leaves their rows aligned.
  NodeId k_major(Graph& out, NodeId weights, const std::string& label) {
    const Shape& shape = out[weights].shape;
    if (shape.size() != 2 || shape[0] % 8 != 0) return weights;
    return with_strides(out, weights, {1, shape[0]}, label);
  }

  /// 8-bit tensor cores read both operands K-major, in aligned vectors.
  void read_along_k(Graph& out, Node& node) {
    for (size_t i = 0; i < 2; ++i) {
      const NodeId id = spread_over_batch(out, node.operands[i], node.shape);
      const Node operand = out[id];
      const size_t rank = operand.shape.size();
      const bool fits =
          is_gemm_operand(operand, node.shape) && operand.alignment == vector_bytes &&
          std::ranges::all_of(row_major_order(rank), [&](size_t axis) {
            const int64_t stride = operand.strides[axis];
            return axis == rank - 1 - i ? stride == 1 : operand.shape[axis] == 1 || stride % vector_bytes == 0;
          });
      const Axes order = i == 0 ? row_major_order(rank) : last_two_swapped(rank).order;
      node.operands[i] = fits ? id : copy(out, id, dense_strides(operand.shape, order), node.label);
    }
  }

  /// A matmul's operand must have either one matrix or the whole batch.
  NodeId spread_over_batch(Graph& out, NodeId operand, Shape shape) {
    const Shape& own = out[operand].shape;
    if (element_count(std::span(own).first(own.size() - 2)) == 1) return operand;
    std::copy(own.end() - 2, own.end(), shape.end() - 2);
    return shape == own ? operand : place_view(out, Broadcast{shape}, operand);
  }

  NodeId place_view(Graph& out, const Op& view, NodeId operand) {
    std::optional<ViewLayout> layout = view_layout(view, out[operand].shape, out[operand].strides);
    if (!layout) {
      operand = row_major(out, operand, {});
      layout = ViewLayout{row_major_strides(std::get<Reshape>(view).shape)};
    }
    const NodeId id = out.add(view, {operand});
    out[id].strides = std::move(layout->strides);
    out[id].alignment = std::min(out[operand].alignment, alignment_of(layout->offset * size_of(out[id].dtype)));
    return id;
  }

  NodeId row_major(Graph& out, NodeId value, const std::string& label) {
    return with_strides(out, value, row_major_strides(out[value].shape), label);
  }

  NodeId with_strides(Graph& out, NodeId value, const Strides& strides, const std::string& label) {
    return same_layout(out[value].shape, out[value].strides, strides) ? value : copy(out, value, strides, label);
  }

  NodeId copy(Graph& out, NodeId value, const Strides& strides, const std::string& label) {
    if (out[value].is<Permute>()) {
      // Above the permutation, the copy can fuse with whatever computes the value.
      const Permute permute = out[value].as<Permute>();
      return place_view(out, permute,
                        copy(out, out[value].operands[0], permuted(strides, inverse_order(permute.order)), label));
    }
    const auto [entry, is_new] = copies_.try_emplace({value, strides});
    if (is_new) entry->second = out.add_copy(value, strides, label);
    return entry->second;
  }

  Target target_;
  bool rounds_f32_;
  const PassHooks& hooks_;
  const Graph& graph_;
  std::vector<bool> constant_;
  std::vector<int> uses_;
  std::vector<bool> leads_only_out_;
  bool prefers_channels_last_;
  std::set<size_t> channels_last_ranks_;  ///< Of the arguments that are.
  std::set<NodeId> products_;             ///< Matmuls, and their epilogues so far, with one reader.
  std::map<std::pair<NodeId, Strides>, NodeId> copies_;
  std::set<NodeId> forced_;  ///< Values whose layout the user asked for.
  std::set<NodeId> outputs_;
};

}  // namespace

Graph assign_layouts(const Graph& graph, const Target& target, Precision precision, const PassHooks& hooks,
                     const std::vector<Destination>& destinations) {
  Layouts layouts(graph, target, precision, hooks);
  Graph out =
      rewrite_unpruned(graph, [&](Graph& into, Node& node, NodeId old) { return layouts.place(into, node, old); });
  const std::vector<bool> constant = graph.constant_nodes();
  std::map<size_t, NodeId> updated;  // the inputs, by their outputs
  for (const auto& [input, output] : out.updates()) updated[output] = out.inputs[input];
  for (size_t i = 0; i < out.outputs.size(); ++i) {
    std::optional<Destination> destination;
    if (i < destinations.size()) destination = destinations[i];
    if (updated.contains(i)) destination = {strides_like(out[updated[i]], out[updated[i]].shape)};
    out.outputs[i] =
        layouts.place_output(out, out.outputs[i], destination ? &*destination : nullptr, constant[graph.outputs[i]]);
  }
  // These come last, and so after every reader of the old values.
  for (const auto& [output, input] : updated) {
    out.outputs[output] = out.add_copy(out.outputs[output], out[input].strides);
    out.nodes.back().alignment = out[input].alignment;
  }
  return pruned(std::move(out));
}

}  // namespace rabbet::detail
