#include "backends/cuda/hopper/attention.h"

#include <algorithm>
#include <array>

#include "backends/cuda/codegen/attention_operands.h"
#include "backends/cuda/hopper/tiling.h"

namespace rabbet::detail::cuda::hopper {
namespace {

constexpr int64_t usual_keys = 64;
constexpr size_t head_axes = 3;

struct Blocking {
  int64_t groups;
  int64_t share;  ///< Blocks for an SM.
  int64_t keys = usual_keys;

  std::string name() const { return cat(groups * slab_rows, 'x', keys, "-share", share); }
};

/// The operands with exactly three leading axes: q, k, v, the result, and the bias.
struct Layout {
  explicit Layout(const Group& group) : node(*group.anchor()), ids(attention_operands(group)) {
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

  int64_t jobs(const Blocking& blocking) const {
    return element_count(heads) * ceil_div(queries, slab_rows * blocking.groups);
  }

  const Node& node;
  std::vector<NodeId> ids;
  Shape heads;
  std::vector<Strides> strides;
  int64_t queries, keys, key_size;
};

std::vector<Blocking> blockings(const Layout& layout, int processors) {
  std::vector<Blocking> list{{2, 2}, {4, 1}, {1, 3}, {2, 1, 128}, {1, 2, 128}, {2, 1}, {1, 2}};
  // The groups of warps on an SM share its registers, of which wide heads need the most.
  const bool is_wide = std::max(layout.key_size, layout.node.shape.back()) > box_columns;
  std::erase_if(list, [&](const Blocking& one) {
    return is_wide ? one.groups * one.share > 2 || one.keys > usual_keys
                   : one.keys > usual_keys && one.keys >= 2 * layout.keys;
  });
  std::ranges::stable_partition(list, [&](const Blocking& one) {
    return one.groups == 1 || (layout.jobs(one) >= processors && layout.queries > slab_rows * (one.groups - 1));
  });
  return list;
}

void write_heads(Writer& writer, const Layout& layout, size_t i, int64_t rows, int64_t columns, int64_t box_rows) {
  const Strides& strides = layout.strides[i];
  TensorMapSpec map{{columns, rows}, {rows > 1 ? strides[head_axes] : columns}, box_rows};
  for (size_t axis = head_axes; axis-- > 0;) {
    map.sizes.push_back(strides[axis] != 0 ? layout.heads[axis] : 1);
    map.strides.push_back(strides[axis] != 0 ? strides[axis] : columns);
  }
  writer.tensor_map(layout.ids[i], map);
  for (size_t axis = 0; axis < head_axes; ++axis) writer.words({static_cast<int64_t>(strides[axis] != 0)});
  writer.align_for_tensor_map();
}

}  // namespace

Fit attention_fit(const Group& group) {
  const Layout layout(group);
  if (layout.heads.size() > head_axes) return Fit::declined("the heads lie along more than three axes");
  if (!fits_32_bits(group)) return Fit::declined("a tensor has too many elements");
  for (size_t i = 0; i < 3; ++i) {
    const Strides& strides = layout.strides[i];
    if (std::ranges::min(strides) < 0 || (strides[head_axes] == 0 && (i == 0 ? layout.queries : layout.keys) > 1))
      return Fit::declined("the copy engine cannot read reversed or repeated rows");
  }
  return {};
}

std::vector<std::string> attention_candidates(const Group& group, int processors) {
  std::vector<std::string> names;
  for (const Blocking& blocking : blockings(Layout(group), processors)) names.push_back(blocking.name());
  return names;
}

Program attention_program(const Group& group, int processors, const std::string& candidate) {
  const Layout layout(group);
  const std::vector<Blocking> list = blockings(layout, processors);
  const auto blocking = std::ranges::find(list, candidate, &Blocking::name);
  if (blocking == list.end()) fail("that blocking does not suit these sizes");
  const auto& op = layout.node.as<Attention>();
  const int64_t value_size = layout.node.shape.back();
  const int64_t blocks = std::min(layout.jobs(*blocking), processors * blocking->share);
  const int64_t stage_bytes =
      (ceil_div(layout.key_size, box_columns) + ceil_div(value_size, box_columns)) * blocking->keys * box_row_bytes;
  const int64_t other_bytes =
      barrier_bytes + blocking->groups * ceil_div(layout.key_size, box_columns) * slab_rows * box_row_bytes;
  const int64_t tiles = ceil_div(layout.keys, blocking->keys) * ceil_div(layout.jobs(*blocking), blocks);
  const int64_t stages =
      std::min({(shared_bytes_for(blocking->share) - other_bytes) / stage_bytes, tiles + 2, int64_t{8}});

  Writer writer(group);
  const std::string attention = writer.field(
      cat("Attention<", layout.node.dtype, ", ", blocking->groups, ", ", blocking->keys, ", ", layout.key_size, ", ",
          value_size, ", ", spelled(op.zero_for_nan), ", ", bias_arguments(group), '>'),
      "attention");
  write_heads(writer, layout, 0, layout.queries, layout.key_size, warp_rows);
  write_heads(writer, layout, 1, layout.keys, layout.key_size, blocking->keys);
  write_heads(writer, layout, 2, layout.keys, value_size, blocking->keys);
  Shape jobs = layout.heads;
  jobs.push_back(ceil_div(layout.queries, slab_rows * blocking->groups));
  writer.box(jobs);
  for (const size_t i : {3, 4}) writer.operand(layout.ids[i], layout.strides[i]);
  writer.words(
      {layout.queries, layout.keys, stages, static_cast<int64_t>(Word::of({.real = op.scale}, DType::f32).bits)});
  writer.line(attention, "();");

  const int64_t threads = group_threads * blocking->groups;
  Program program = writer.finish({"hopper/device/attention.cuh"}, {threads, blocking->share, true},
                                  {{blocks, 1, threads, static_cast<size_t>(other_bytes + stages * stage_bytes)}});
  program.takes_most_shared_memory = true;
  return program;
}

}  // namespace rabbet::detail::cuda::hopper
