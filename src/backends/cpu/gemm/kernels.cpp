#include "backends/cpu/gemm/kernels.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "backends/cpu/loops/loops.h"
#include "core/parallel.h"
#include "graph/contraction.h"

namespace rabbet::detail::cpu {

namespace {

/// Turns a clip between two known numbers, at the end of a group, into a ReLU. Returns the bounds that this ReLU has.
Bounds take_bounds(Graph& graph) {
  Node& last = graph[graph.outputs[0]];
  if (last.is(Fn::clip)) {
    const std::optional<double> low = graph.literal_value(last.operands[1]);
    const std::optional<double> high = graph.literal_value(last.operands[2]);
    if (low && high && *low <= *high) {
      std::get<Elementwise>(last.op).fn = Fn::relu;
      last.operands.resize(1);
      return {*low, *high};
    }
  }
  return {0, std::numeric_limits<double>::infinity()};
}

}  // namespace

std::optional<RegisterEpilogue> RegisterEpilogue::of(Group group) {
  const Node& output = group.output(0);
  const Bounds bounds = take_bounds(group.graph);
  const std::optional<LinearEpilogue> linear = linear_epilogue(group);
  // An input that nothing reads, as in the first of two passes, may have any type.
  const auto reads_its_type = [&](const Node& node) {
    return &node == group.anchor() || std::ranges::all_of(node.operands, [&](NodeId id) {
      return group.graph[id].is<Literal>() || group.graph[id].dtype == output.dtype;
    });
  };
  const auto is_laid_out = group.anchored_by<Conv>() ? is_channels_last : is_row_major;
  if (!linear || !is_floating(output.dtype) || is_narrow_float(output.dtype) || output.shape != group.anchor()->shape ||
      !std::ranges::all_of(group.graph.nodes, reads_its_type) || !is_laid_out(output.shape, output.strides)) {
    return std::nullopt;
  }
  RegisterEpilogue epilogue;
  if (linear->activation != nullptr) epilogue.bounds_ = bounds;
  epilogue.element_bytes_ = static_cast<int64_t>(size_of(output.dtype));
  if (linear->bias != no_node) epilogue.bias_ = group.input_index(linear->bias);
  if (linear->residual != no_node) {
    epilogue.residual_ = group.input_index(linear->residual);
    if (group.graph.use_counts()[linear->residual] == 1) epilogue.overwritable_ = {*epilogue.residual_};
  }
  return epilogue;
}

Finish RegisterEpilogue::at(const Launch& launch, int64_t column, int64_t offset) const {
  return {.bias = bias_ ? advance(launch.inputs[*bias_], column * element_bytes_) : nullptr,
          .addend = residual_ ? advance(launch.inputs[*residual_], offset * element_bytes_) : nullptr,
          .bounds = bounds_ ? &*bounds_ : nullptr};
}

size_t operand_input(const Group& group, size_t operand) {
  return group.input_index(group.anchor()->operands[operand]);
}

Workers::Workers(double multiplications)
    : size_(static_cast<int64_t>(std::clamp<double>(multiplications / (1 << 18), 1, thread_count()))) {}

size_t Workers::reserve(int64_t bytes) {
  scratch_bytes_ = round_up(bytes, 64);
  return size_ * scratch_bytes_;
}

void Workers::run(const Launch& launch, int64_t tasks, const std::function<void(int64_t, void*)>& work) const {
  // Tiny tasks are taken several at a time.
  const int64_t batch = std::max<int64_t>(tasks / (64 * size_), 1);
  std::atomic<int64_t> next = 0;
  parallel_ranges(std::min(size_, tasks), 1, [&](int64_t member, int64_t /*end*/) {
    void* scratch = advance(launch.workspace, member * scratch_bytes_);
    for (int64_t first = next.fetch_add(batch); first < tasks; first = next.fetch_add(batch)) {
      for (int64_t task = first; task < std::min(first + batch, tasks); ++task) work(task, scratch);
    }
  });
}

void Grid::balance(const Workers& workers, int64_t items, int64_t rows, int64_t panels, int64_t panel_width) {
  while (items * size() % workers.size() != 0 && items * size() < 16 * workers.size()) {
    const bool rows_divide = rows / (row_blocks + 1) >= register_rows;
    const bool columns_divide = column_blocks < panels;
    if (!rows_divide && !columns_divide) return;
    const bool taller = rows / row_blocks > panels * panel_width / column_blocks;
    ++(rows_divide && (taller || !columns_divide) ? row_blocks : column_blocks);
  }
}

}  // namespace rabbet::detail::cpu
