// The kernels for groups that need no tiling of their own: one for each kind of anchor.
#pragma once

#include "backends/cuda/codegen/writer.h"
#include "backends/cuda/generated/device/sizes.h"

namespace rabbet::detail::cuda {

/// For any group but Recurrence, SvdOp and Custom. It needs no device.
KernelSpec generate(const Group& group, int processors);

/// A thread takes at most `widest` neighbouring elements.
KernelSpec generate_map(const Group& group, int64_t widest = 8);
/// Whether it takes one pass over the many rows of a batch, and gives a result for each column.
bool sums_columns(const Group& group);
/// `column_blocks` is for such a group: the blocks for each SM.
KernelSpec generate_reduction(const Group& group, int processors, int column_blocks = 4);
/// For norms and softmaxes of short rows. Its source depends on their length.
bool can_persist(const Group& group);
KernelSpec generate_persistent(const Group& group, int64_t most_blocks);
KernelSpec generate_scan(const Group& group, int processors);
KernelSpec generate_sort(const Group& group);
bool suits_attention(std::span<const TensorSpec> operands, const Target& target);
/// In f32 nothing splits the keys, so a few queries with many of them would leave most SMs idle.
bool is_better_unfused(std::span<const TensorSpec> operands, const Target& target);
KernelSpec generate_attention(const Group& group, int64_t processors);
/// Its time grows as the square of the length, so for any but a short one it is a last resort.
KernelSpec generate_dft(const Group& group);
KernelSpec generate_append(const Group& group);

/// Declares a struct of fetch.cuh, and returns the call that gives a tile of its values.
/// `order` lists the node's axes as the kernel walks them, with the tile's `vector_width` along the last.
std::string write_fetch(Writer& writer, const Graph& graph, NodeId id, const Axes& order, int64_t vector_width);

/// Whether an element costs so much that a thread should take only one, unless it can load vectors along `axis`.
bool wants_one_element(const Node& node, int64_t axis);

}  // namespace rabbet::detail::cuda
