#include "backends/cuda/hopper/kernels.h"

#include <algorithm>

#include "backends/cuda/codegen/attention_operands.h"
#include "backends/cuda/codegen/channel_chain.h"
#include "backends/cuda/hopper/heads.h"
#include "backends/cuda/hopper/tiling.h"

namespace rabbet::detail::cuda::hopper {
namespace {

constexpr int64_t usual_keys = 64;
static_assert(Attention::span_queries == wgmma_m);

struct TileShape {
  int64_t warpgroups;
  int64_t ctas_per_sm;
  int64_t keys = usual_keys;

  std::string name() const { return cat(warpgroups * wgmma_m, 'x', keys, "-ctas", ctas_per_sm); }
};

/// The operands with exactly three leading axes: q, k, v, the result, the bias, and any spans.
struct Layout {
  explicit Layout(const Group& group) : node(*group.anchor()), ids(attention_operands(group)) {
    ids[3] = group.anchor_id();  // whatever follows it in a merged group lies as it would
    if (node.spans() != no_node) ids.push_back(node.spans());
    const size_t rank = node.shape.size();
    std::vector<Strides> all;
    for (const NodeId id : ids) all.push_back(broadcast_strides(group.graph[id].shape, group.graph[id].strides, rank));
    LoopNest nest = coalesce(node.shape, row_major_order(rank - 2), all);
    heads = nest.sizes;
    strides = nest.strides;
    for (size_t i = 0; i < ids.size(); ++i) {
      strides[i].resize(std::max(head_axes, heads.size()));
      strides[i].insert(strides[i].end(), all[i].end() - 2, all[i].end());
    }
    heads.resize(std::max(head_axes, heads.size()), 1);
    queries = node.shape[rank - 2];
    keys = group.graph[ids[1]].shape[rank - 2];
    key_size = group.graph[ids[1]].shape.back();
  }

  int64_t tiles(const TileShape& tile) const {
    return element_count(heads) * ceil_div(queries, wgmma_m * tile.warpgroups);
  }

  int64_t widest_head() const { return std::max(key_size, node.shape.back()); }

  int64_t section_heads() const {
    constexpr int64_t cached_bytes = 24 << 20;
    int64_t count =
        std::clamp<int64_t>(cached_bytes / (2 * keys * (key_size + node.shape.back())), 1, element_count(heads));
    while (element_count(heads) % count != 0) --count;
    return count;
  }

  const Node& node;
  std::vector<NodeId> ids;
  Shape heads;
  std::vector<Strides> strides;
  int64_t queries, keys, key_size;
};

std::vector<TileShape> tile_shapes(const Layout& layout, int processors) {
  std::vector<TileShape> list{{2, 2}, {4, 1}, {1, 3}, {2, 1, 128}, {1, 2, 128}, {2, 1}, {1, 2}};
  if (layout.widest_head() > widest_held_head) list = {{2, 1}, {1, 1}};
  // The warpgroups on an SM share its registers, of which wide heads need the most.
  const bool is_wide = layout.widest_head() > box_columns;
  std::erase_if(list, [&](const TileShape& one) {
    return is_wide ? one.warpgroups * one.ctas_per_sm > 2 || one.keys > usual_keys
                   : one.keys > usual_keys && one.keys >= 2 * layout.keys;
  });
  std::ranges::stable_partition(list, [&](const TileShape& one) {
    return one.warpgroups == 1 || (layout.tiles(one) >= processors && layout.queries > wgmma_m * (one.warpgroups - 1));
  });
  return list;
}

/// The work after attention, which is none unless the group is merged. It must leave each element in its place.
std::optional<ChannelChain> finish_of(const Group& group) {
  const Graph& graph = group.graph;
  const Node& result = group.output(0);
  std::optional<ChannelChain> chain = ChannelChain::of(graph, graph.outputs[0], 0);
  if (!chain || !group.merged) return chain;
  for (NodeId id = chain->source; id != group.anchor_id(); id = graph[id].operands[0]) {
    if (!graph[id].is<Reshape>() && !graph[id].is<Permute>()) return std::nullopt;
  }
  const auto is_in_memory = [&](NodeId id) { return graph[id].is<Input>(); };
  if (!std::ranges::all_of(group.anchor()->operands, is_in_memory)) return std::nullopt;
  const auto is_work = [&](NodeId id) { return id == chain->source || graph[id].is<Elementwise>(); };
  const bool fits = graph.outputs.size() == 1 && std::ranges::all_of(chain->nodes, is_work) &&
                    result.alignment == vector_bytes &&
                    same_layout(result.shape, result.strides, graph[chain->source].strides);
  return fits ? chain : std::nullopt;
}

}  // namespace

Fit attention_fit(const Group& group) {
  if (!suits_tensor_cores(group) || !finish_of(group)) return Fit::declined();
  const Layout layout(group);
  if (layout.heads.size() > head_axes) return Fit::declined("the heads lie along more than three axes");
  if (!fits_32_bits(group)) return Fit::declined("a tensor has too many elements");
  for (size_t i = 0; i < 3; ++i) {
    const Strides& strides = layout.strides[i];
    if (std::ranges::min(strides) < 0 || (strides[head_axes] == 0 && (i == 0 ? layout.queries : layout.keys) > 1))
      return Fit::declined("TMA cannot read reversed or repeated rows");
  }
  return {};
}

std::vector<std::string> attention_candidates(const Group& group, const Target& target) {
  std::vector<std::string> names;
  for (const TileShape& tile : tile_shapes(Layout(group), target.processors)) names.push_back(tile.name());
  return names;
}

KernelSpec attention_kernel(const Group& group, const Target& target, const std::string& candidate) {
  const Layout layout(group);
  const std::vector<TileShape> list = tile_shapes(layout, target.processors);
  const auto tile = std::ranges::find(list, candidate, &TileShape::name);
  if (tile == list.end()) fail("that tile does not suit these sizes");
  const auto& op = layout.node.as<Attention>();
  const int64_t value_size = layout.node.shape.back();
  const bool persists = !op.has_spans && layout.widest_head() <= widest_held_head;
  const int64_t ctas = std::min(layout.tiles(*tile), persists ? target.processors * tile->ctas_per_sm : INT64_MAX);
  const int64_t stage_bytes =
      (ceil_div(layout.key_size, box_columns) + ceil_div(value_size, box_columns)) * tile->keys * box_row_bytes;
  const int64_t other_bytes =
      barrier_bytes + tile->warpgroups * ceil_div(layout.key_size, box_columns) * wgmma_m * box_row_bytes;
  const int64_t key_tiles = ceil_div(layout.keys, tile->keys) * ceil_div(layout.tiles(*tile), ctas);
  const int64_t stages =
      std::min({(shared_bytes_for(tile->ctas_per_sm, target) - other_bytes) / stage_bytes, key_tiles + 2, int64_t{8}});

  Writer writer(group);
  auto& params = writer.param<AttentionParams<>>(
      instance("FlashAttention", layout.node.dtype, group.output(0).dtype, tile->warpgroups, tile->keys,
               layout.key_size, value_size, op.zero_for_nan, op.has_count, op.has_spans,
               bias_arguments(group.graph, layout.node)),
      "kernel");
  bind_heads(writer, params.q, layout.ids[0], layout.heads, layout.strides[0], {layout.queries, layout.key_size},
             warp_rows);
  bind_heads(writer, params.k, layout.ids[1], layout.heads, layout.strides[1], {layout.keys, layout.key_size},
             tile->keys);
  bind_heads(writer, params.v, layout.ids[2], layout.heads, layout.strides[2], {layout.keys, value_size}, tile->keys);
  Shape tiles = layout.heads;
  tiles.push_back(ceil_div(layout.queries, wgmma_m * tile->warpgroups));
  params.tiles = index_space<4>(tiles);
  writer.bind(params.out, group.graph.outputs[0], layout.strides[3]);
  writer.bind(params.bias, layout.ids[4], layout.strides[4]);
  if (op.has_spans) writer.bind(params.spans, layout.ids[5], layout.strides[5]);
  params.section_heads = layout.section_heads();
  writer.bind(params.count, layout.node.key_count());
  std::tie(params.queries, params.capacity, params.stages, params.scale) =
      std::tie(layout.queries, layout.keys, stages, op.scale);
  writer.define_immediates();
  const ChannelChain finish = finish_of(group).value_or(ChannelChain{});
  writer.line("p.kernel(", finish.write(writer, group.graph, {layout.node.dtype, 4}, {group.output(0).dtype, 4}), ");");

  const int64_t threads = warpgroup_threads * tile->warpgroups;
  KernelSpec spec = writer.finish({"hopper/device/flash_attention.cuh"}, {threads, tile->ctas_per_sm, true},
                                  {{ctas, 1, threads, static_cast<size_t>(other_bytes + stages * stage_bytes)}});
  spec.takes_most_shared_memory = true;
  return spec;
}

}  // namespace rabbet::detail::cuda::hopper
