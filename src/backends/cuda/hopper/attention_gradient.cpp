// Sets up the kernels of device/attention_gradient.cuh.
#include <algorithm>

#include "backends/cuda/hopper/heads.h"
#include "backends/cuda/hopper/kernels.h"

namespace rabbet::detail::cuda::hopper {
namespace {

enum GradientOperand : std::uint8_t { of_q, of_k, of_v, of_result, of_result_gradient, of_bias };

struct Occupancy {
  int64_t warpgroups;
  int64_t ctas_per_sm;

  std::string name() const { return cat(warpgroups * wgmma_m, "-ctas", ctas_per_sm); }
};

/// For the kernel of the queries, and that of the keys, which has twice the sums in its registers.
struct Occupancies {
  Occupancy queries;
  Occupancy keys;

  std::string name() const { return cat(queries.name(), '+', keys.name()); }
};

std::vector<Occupancies> occupancies_for(const Group& group) {
  if (group.graph.operand(*group.anchor(), of_q).shape.back() > box_columns)
    return {{{2, 1}, {2, 1}}, {{1, 2}, {1, 2}}};
  return {{{1, 3}, {1, 3}}, {{2, 2}, {1, 3}}, {{1, 4}, {1, 3}}, {{2, 2}, {3, 1}}, {{2, 2}, {1, 2}}};
}

class GradientWriter {
 public:
  GradientWriter(const Group& group, bool of_keys)
      : group_(group), node_(*group.anchor()), of_keys_(of_keys), writer_(group) {
    const Shape& shape = group.graph.operand(node_, of_q).shape;
    heads_.assign(shape.begin(), shape.end() - 2);
    heads_.insert(heads_.begin(), head_axes - heads_.size(), 1);
    size_ = shape.back();
  }

  KernelSpec write(Occupancy occupancy, int64_t padded_queries, const Target& target) {
    const auto& op = node_.as<AttentionGradient>();
    const NodeId bias = node_.operands.size() > of_bias ? node_.operands[of_bias] : no_node;
    auto& params = writer_.param<AttentionGradientParams<>>(
        instance("AttentionGradient", node_.dtype, of_keys_, occupancy.warpgroups, size_, op.is_causal,
                 type_of(group_.graph, bias)),
        "kernel");
    bind_rows(of_keys_ ? params.streamed : params.kept, of_q, of_result_gradient);
    bind_rows(of_keys_ ? params.kept : params.streamed, of_k, of_v);
    for (const NodeId id : group_.graph.outputs) {
      const size_t index = group_.graph[id].as<Pick>().index;
      if ((index != of_q) == of_keys_) writer_.bind(params.out[index == of_v], id, strides_of(id));
    }
    writer_.bind(params.result, node_.operands[of_result], strides_of(node_.operands[of_result]));
    writer_.bind(params.result_gradient, node_.operands[of_result_gradient],
                 strides_of(node_.operands[of_result_gradient]));
    if (bias != no_node) writer_.bind(params.bias, bias, strides_of(bias));

    Shape tiles = heads_;
    tiles.push_back(ceil_div(length_of(of_keys_ ? of_k : of_q), occupancy.warpgroups * wgmma_m));
    const int64_t pair_bytes = 2 * ceil_div(size_, box_columns) * wgmma_m * box_row_bytes;
    const int64_t stage_bytes = pair_bytes + (of_keys_ ? box_alignment : 0);
    const int64_t other_bytes = barrier_bytes + occupancy.warpgroups * pair_bytes;
    const int64_t stages =
        std::min<int64_t>((shared_bytes_for(occupancy.ctas_per_sm, target) - other_bytes) / stage_bytes, 6);
    params.tiles = index_space<4>(tiles);
    std::tie(params.queries, params.keys, params.padded_queries, params.stages, params.scale) =
        std::tuple(length_of(of_q), length_of(of_k), padded_queries, stages, op.scale);
    const size_t statistics = bias != no_node ? sizeof(QueryStatistics<true>) : sizeof(QueryStatistics<false>);
    writer_.line("p.kernel(", writer_.workspace(element_count(heads_) * padded_queries * statistics), ");");

    const int64_t threads = occupancy.warpgroups * warpgroup_threads;
    KernelSpec spec =
        writer_.finish({"hopper/device/attention_gradient.cuh"}, {threads, occupancy.ctas_per_sm, true},
                       {{element_count(tiles), 1, threads, static_cast<size_t>(other_bytes + stages * stage_bytes)}},
                       of_keys_ ? "key_gradients" : "query_gradients");
    spec.takes_most_shared_memory = true;
    return spec;
  }

 private:
  int64_t length_of(GradientOperand i) const { return group_.graph.operand(node_, i).shape.end()[-2]; }
  Strides strides_of(NodeId id) const {
    return broadcast_strides(group_.graph[id].shape, group_.graph[id].strides, head_axes + 2);
  }

  void bind_rows(std::span<AttentionOperand, 2> to, GradientOperand first, GradientOperand second) {
    for (const auto& [operand, i] : {std::pair(to.data(), first), {&to[1], second}})
      bind_heads(writer_, *operand, node_.operands[i], heads_, strides_of(node_.operands[i]), {length_of(i), size_},
                 wgmma_m);
  }

  const Group& group_;
  const Node& node_;
  bool of_keys_;
  Writer writer_;
  Shape heads_;
  int64_t size_;
};

}  // namespace

bool suits_attention_gradient(const AttentionGradient& op, std::span<const TensorSpec> operands) {
  const TensorSpec& q = operands[of_q];
  const auto is_like_q = [&](const TensorSpec& one) {
    return one.dtype == q.dtype && one.shape.back() == q.shape.back() && element_count(one.shape) > 0 &&
           element_count(one.shape) < 1 << 28;
  };
  const bool takes_bias = operands.size() <= of_bias || (compute_type(operands[of_bias].dtype) == DType::f32 &&
                                                         element_count(operands[of_bias].shape) < 1 << 30);
  return is_16bit_float(q.dtype) && q.shape.size() <= head_axes + 2 && q.shape.back() % 8 == 0 &&
         q.shape.back() <= widest_held_head && op.scale > 0 && takes_bias &&
         std::ranges::all_of(operands.first(of_bias), is_like_q);
}

std::vector<std::string> attention_gradient_candidates(const Group& group) {
  std::vector<std::string> names;
  for (const Occupancies& both : occupancies_for(group)) names.push_back(both.name());
  return names;
}

std::vector<KernelSpec> attention_gradient_kernels(const Group& group, const Target& target,
                                                   const std::string& candidate) {
  const std::vector<Occupancies> list = occupancies_for(group);
  const auto both = std::ranges::find(list, candidate, &Occupancies::name);
  if (both == list.end()) fail("that tile does not suit these sizes");
  const int64_t queries =
      round_up(group.graph.operand(*group.anchor(), of_q).shape.end()[-2], both->queries.warpgroups * wgmma_m);
  return {GradientWriter(group, false).write(both->queries, queries, target),
          GradientWriter(group, true).write(both->keys, queries, target)};
}

}  // namespace rabbet::detail::cuda::hopper
