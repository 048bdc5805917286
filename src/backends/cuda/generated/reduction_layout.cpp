#include "backends/cuda/generated/reduction_layout.h"

#include <algorithm>
#include <bit>
#include <set>

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t usual_threads = 256;
constexpr int64_t most_threads = 1024;
constexpr int64_t longest_short_row = 256;  // in chunks

int64_t power_of_two_above(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
}

/// The inputs that are read element by element, and then the outputs.
std::vector<NodeId> plain_operands(const Graph& graph) {
  std::set<NodeId> inputs;
  for (const Node& node : graph.nodes) {
    if (node.is<Gather>()) continue;
    std::ranges::copy_if(node.operands, std::inserter(inputs, inputs.end()),
                         [&](NodeId id) { return graph[id].is<Input>() && !graph[id].is_immediate(); });
  }
  std::vector<NodeId> ids(inputs.begin(), inputs.end());
  ids.insert(ids.end(), graph.outputs.begin(), graph.outputs.end());
  return ids;
}

/// Of the largest accumulator.
size_t total_bytes(const Graph& graph) {
  size_t bytes = 0;
  for (const Node& node : graph.nodes) {
    const auto* op = std::get_if<Reduce>(&node.op);
    if (op != nullptr)
      bytes = std::max(bytes, op->finds_position() ? size_t{partial_bytes} : size_of(compute_type(op->operand_type)));
  }
  return bytes;
}

}  // namespace

ReductionLayout::ReductionLayout(const Group& group, bool several_passes, int processors, int column_blocks)
    : graph_(group.graph),
      shape_(graph_.operand(*group.anchor(), 0).shape),
      row_shape_(group.anchor()->shape),
      several_passes_(several_passes) {
  choose_axes(group.finds_position());
  sums_columns = across_rows && !several_passes && row_shape_[0] < shape_[0] && length >= 2048;
  choose_threads(processors, column_blocks);
}

int64_t ReductionLayout::thread_limit() const { return several_passes_ && !across_rows ? most_threads : usual_threads; }

std::vector<KernelSpec::Grid> ReductionLayout::launches() const {
  if (parts == 1) return {grid(whole_rows, row_threads, 1)};
  return {grid(parts_of_rows, row_threads, parts),
          grid(merging_parts,
               std::min(power_of_two_above(parts), across_rows && !sums_columns ? warp_size : usual_threads), 1)};
}

size_t ReductionLayout::workspace_bytes() const {
  return parts > 1 ? element_count(row_shape_) * parts * partial_bytes : 0;
}

/// Follows the memory of the largest tensor.
void ReductionLayout::choose_axes(bool finds_position) {
  const std::vector<NodeId> ids = plain_operands(graph_);
  std::vector<Strides> strides;
  strides.reserve(ids.size());
  for (const NodeId id : ids) strides.push_back(broadcast_strides(graph_[id].shape, graph_[id].strides, shape_.size()));
  const auto largest = std::ranges::max_element(
      ids, {}, [&](NodeId id) { return extent_of(graph_[id].shape, graph_[id].strides).size(); });
  Axes order = memory_order(shape_, strides[largest - ids.begin()]);
  std::erase_if(order, [&](int64_t axis) { return shape_[axis] == 1; });

  Axes kept_axes;
  Axes reduced_axes;
  for (const int64_t axis : order) (row_shape_[axis] == 1 ? reduced_axes : kept_axes).push_back(axis);
  across_rows =
      !kept_axes.empty() && kept_axes.back() == order.back() && std::ranges::none_of(graph_.nodes, &Node::is<Gather>);
  // Positions are counted row-major.
  if (finds_position) std::ranges::sort(reduced_axes);
  const auto [outer, inner] = coalesce_with_lookups(kept_axes, reduced_axes, std::move(strides));
  kept = outer.sizes;
  reduced = inner.sizes;
  length = element_count(reduced);
  std::vector<OperandLayout> streamed;
  for (const auto& [id, lookup] : lookups) streamed.push_back(lookup.table);
  for (size_t i = 0; i < ids.size(); ++i) {
    OperandLayout& operand = operands[ids[i]] = {&graph_[ids[i]], outer.strides[i]};
    operand.strides.insert(operand.strides.end(), inner.strides[i].begin(), inner.strides[i].end());
    if (graph_[ids[i]].shape == shape_) streamed.push_back(operand);
  }

  int64_t& vector_axis_size = across_rows ? kept.back() : reduced.back();
  vector_width = widest_vector(streamed);
  // A whole tensor of any size gets the same kernel.
  ragged = !across_rows && reduced.size() == 1 && (kept_axes.empty() || vector_axis_size % vector_width != 0);
  if (!ragged) vector_width = vector_dividing(vector_axis_size, vector_width);
  vector_axis_size = ceil_div(vector_axis_size, vector_width);
}

/// Merges the kept axes and the reduced ones, and notes the lookups' strides over them.
std::pair<LoopNest, LoopNest> ReductionLayout::coalesce_with_lookups(const Axes& kept_axes, const Axes& reduced_axes,
                                                                     std::vector<Strides> strides) {
  size_t next = strides.size();
  for (NodeId id = 0; id < graph_.size(); ++id) {
    if (!graph_[id].is<Gather>()) continue;
    for (const NodeId operand : graph_[id].operands)
      strides.push_back(broadcast_strides(graph_[operand].shape, graph_[operand].strides, shape_.size()));
    int64_t& stride = strides[strides.size() - 2][graph_[id].as<Gather>().axis];
    lookups[id].table = {&graph_.operand(graph_[id], 0), {std::exchange(stride, 0)}};
  }
  LoopNest outer = coalesce(shape_, kept_axes, strides);
  LoopNest inner = coalesce(shape_, reduced_axes, strides);
  for (auto& [id, lookup] : lookups) {
    for (const LoopNest* nest : {&inner, &outer})
      lookup.table.strides.insert(lookup.table.strides.begin(), nest->strides[next].begin(), nest->strides[next].end());
    lookup.indices = outer.strides[next + 1];
    next += 2;
  }
  return {std::move(outer), std::move(inner)};
}

void ReductionLayout::choose_threads(int processors, int column_blocks) {
  const int64_t rows = element_count(kept);
  const int64_t chunks = element_count(reduced);
  const int64_t resident_threads = int64_t{processors} * 2048;
  row_threads = power_of_two_above(ceil_div(chunks, chunks_in_flight));
  // Merging costs a short row as much as reading it, so it is shared only while the device is nearly empty.
  const bool is_short = across_rows && chunks <= longest_short_row;
  if (across_rows) {
    const int64_t wanted_threads = is_short ? resident_threads / 4 : resident_threads;
    // Enough neighbouring rows to fill a line of the cache, and threads for each only until the device is full.
    const int64_t neighbours = std::min<int64_t>(power_of_two_above(rows), 16);
    row_threads =
        std::min({row_threads, usual_threads / neighbours, power_of_two_above(ceil_div(wanted_threads, rows))});
  } else {
    resident = several_passes_ && row_threads <= most_threads;
    row_threads = std::min(row_threads, several_passes_ ? most_threads : usual_threads);
  }
  // Several waves of parts, so that the last, partly empty one costs little.
  if (!several_passes_ && !is_short)
    parts = std::clamp<int64_t>(chunks / (row_threads * 4 * chunks_in_flight), 1,
                                std::max<int64_t>(4 * resident_threads / (rows * row_threads), 1));
  // With SMs to spare, a second launch takes less time than a thread's walk along a long row.
  if (!several_passes_ && !across_rows && chunks > 2 * row_threads * chunks_in_flight)
    parts = std::max(parts, std::min(chunks / row_threads, processors / rows));
  // One wave, which moves through memory together, and leaves few parts to merge.
  if (sums_columns) {
    row_threads = usual_threads / std::min<int64_t>(power_of_two_above(rows), 16);
    parts = std::clamp<int64_t>(int64_t{column_blocks} * processors / ceil_div(rows * row_threads, usual_threads), 1,
                                ceil_div(chunks, row_threads * chunks_in_flight));
  }
  parts = std::min<int64_t>(parts, 8192);
}

KernelSpec::Grid ReductionLayout::grid(ReductionPhase phase, int64_t sharing, int64_t row_parts) const {
  const int64_t rows = element_count(kept);
  const int64_t threads =
      std::clamp(power_of_two_above(rows) * sharing, int64_t{warp_size}, std::max(sharing, usual_threads));
  return {ceil_div(rows, threads / sharing),
          row_parts,
          threads,
          threads * (across_rows ? vector_width : 1) * total_bytes(graph_),
          {phase, std::countr_zero(static_cast<std::uint64_t>(sharing))}};
}

}  // namespace rabbet::detail::cuda
