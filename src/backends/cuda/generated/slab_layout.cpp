#include "backends/cuda/generated/slab_layout.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "backends/cuda/generated/device/sizes.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t widest_slab = 128;

bool has_f32_totals(const Group& group) {
  int merges = 0;
  for (const Node& node : group.graph.nodes) {
    if (node.is<Gather>() || (node.is<Reduce>() && compute_type(node.dtype) != DType::f32)) return false;
    merges += static_cast<int>(node.is<Reduce>());
  }
  return merges <= slab_most_merges;
}

/// Sets the slab, the cluster and the turns, from the sizes.
bool cut_into_slabs(SlabLayout& layout, const Target& target, bool is_narrow, int64_t streamed_bytes) {
  const int64_t channels = layout.groups * layout.group_size;
  const int64_t unit = std::lcm(layout.group_size, int64_t{8});
  const int64_t most_ctas = target.has_clusters ? 8 : 1;
  const auto turns_with = [&](int64_t slab, int64_t ctas) {
    return ceil_div(layout.pixels * slab_lanes(static_cast<int>(slab)), ctas * slab_threads);
  };
  const int64_t most_turns = std::clamp<int64_t>(32 / streamed_bytes, 1, 16);
  std::vector<int64_t> slabs;
  for (int64_t slab = unit; slab <= std::min(channels, widest_slab); slab += unit) {
    if (channels % slab != 0) continue;
    const bool is_wanted = slab <= 64 && layout.images * channels / slab * most_ctas >= target.processors * 3 / 4 &&
                           turns_with(slab, most_ctas) <= most_turns;
    if (slabs.empty() || slabs.back() < 16 || is_wanted) slabs.push_back(slab);
  }
  if (slabs.size() < (is_narrow ? 2 : 1) || (is_narrow && slabs.end()[-2] < 16)) return false;
  layout.slab_size = slabs.end()[is_narrow ? -2 : -1];
  const int64_t clusters = layout.images * layout.slabs();
  const auto turns = [&] { return turns_with(layout.slab_size, layout.ctas); };
  // A cluster's exchanges cost about as much as four more pixels for each thread.
  while (layout.ctas < most_ctas &&
         (turns() > most_turns || (turns() > (layout.ctas > 1 ? 2 : 4) && clusters * layout.ctas < target.processors)))
    layout.ctas *= 2;
  layout.turns = turns() <= most_turns ? turns() : 0;
  return true;
}

}  // namespace

std::optional<SlabLayout> SlabLayout::of(const Group& group, const Target& target, bool is_narrow) {
  if (!group.anchored_by<Reduce>() || !has_f32_totals(group)) return std::nullopt;
  const Graph& graph = group.graph;
  const Shape& shape = graph.operand(*group.anchor(), 0).shape;
  std::vector<NodeId> ids = graph.outputs;
  std::ranges::copy_if(graph.inputs, std::back_inserter(ids), [&](NodeId id) { return !graph[id].is_immediate(); });
  std::vector<Strides> strides(ids.size());
  std::ranges::transform(ids, strides.begin(), [&](NodeId id) {
    return broadcast_strides(graph[id].shape, graph[id].strides, shape.size());
  });
  const auto largest = std::ranges::max_element(ids, {}, [&](NodeId id) { return graph[id].size(); });

  // From the innermost axis outward, reduced and kept axes take turns.
  std::array<Axes, 4> runs;  // a group's channels, the groups, the pixels and the images
  size_t run = 0;
  const Axes order = memory_order(shape, strides[largest - ids.begin()]);
  for (const int64_t axis : std::views::reverse(order)) {
    if (shape[axis] == 1) continue;
    if ((group.anchor()->shape[axis] == 1) != (run % 2 == 0)) ++run;
    if (run == runs.size()) return std::nullopt;
    runs.at(run).insert(runs.at(run).begin(), axis);
  }
  SlabLayout layout;
  for (const auto& [axes, size] : {std::pair(&runs[3], &layout.images),
                                   {&runs[1], &layout.groups},
                                   {runs.data(), &layout.group_size},
                                   {&runs[2], &layout.pixels}}) {
    const LoopNest nest = coalesce(shape, *axes, strides);
    if (nest.sizes.size() > 1) return std::nullopt;
    *size = element_count(nest.sizes);
    for (size_t i = 0; i < ids.size(); ++i) {
      layout.operands[ids[i]].node = &graph[ids[i]];
      layout.operands[ids[i]].strides.push_back(*size > 1 ? nest.strides[i][0] : 0);
    }
  }
  int64_t streamed_bytes = 0;
  for (const auto& [id, operand] : layout.operands) {
    if (graph[id].is<Input>() && operand.strides[3] != 0)
      streamed_bytes += static_cast<int64_t>(size_of(graph[id].dtype));
  }
  const bool suits =
      layout.pixels >= 16 && streamed_bytes > 0 && layout.access(layout.operands[*largest]) == "Access::vector";
  return suits && cut_into_slabs(layout, target, is_narrow, streamed_bytes) ? std::optional(layout) : std::nullopt;
}

std::string SlabLayout::access(const OperandLayout& operand) const {
  const Strides& strides = operand.strides;
  if (strides[3] == 0) return "Access::broadcast";
  const bool is_dense = strides[1] == group_size && (group_size == 1 || strides[2] == 1);
  return is_dense && OperandLayout{operand.node, {strides[0], strides[3], 1}}.is_vector(2, 8) ? "Access::vector"
                                                                                              : "Access::strided";
}

}  // namespace rabbet::detail::cuda
