// A recurrence. Each thread takes one direction of some rows through all their steps, so the weights stay in its cache.
#include "graph/recurrence.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/loops/loops.h"
#include "backends/cpu/loops/range.h"
#include "core/parallel.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

constexpr int64_t most_task_rows = 48;
/// The multiplications of one step that are worth waking a thread for.
constexpr int64_t least_shared_work = 1 << 17;

/// A cell as calls of loops over arrays. The first arrays are those of its nodes.
class CellProgram {
 public:
  explicit CellProgram(const Graph& cell) : arrays_(cell.size()) {
    for (NodeId id = 0; id < cell.size(); ++id) {
      const Node& node = cell[id];
      if (node.is<Literal>()) literals_.emplace_back(id, node);
      if (!node.is<Elementwise>()) continue;
      const auto& [fn, type] = node.as<Elementwise>();
      std::vector<NodeId> operands = node.operands;
      for (NodeId& operand : operands) {
        if (cell[operand].dtype == type) continue;
        calls_.push_back({conversion_loop(cell[operand].dtype, type), {operand, operand, operand}, arrays_});
        operand = arrays_++;
      }
      calls_.push_back({elementwise_loop(fn, type), {operands[0], operands[operands.size() / 2], operands.back()}, id});
    }
  }

  int64_t arrays() const { return arrays_; }

  void start(void* first, int64_t pitch, int64_t count) const {
    for (const auto& [id, node] : literals_)
      rectangle_copy(size_of(node.dtype))(advance(first, id * pitch), {0, 1}, &node.as<Literal>().word, {}, 1, count);
  }

  void run(void* first, int64_t pitch, int64_t count) const {
    const auto array = [&](NodeId id) { return advance(first, id * pitch); };
    for (const auto& [loop, from, to] : calls_) loop(array(from[0]), array(from[1]), array(from[2]), array(to), count);
  }

 private:
  struct Call {
    Loop loop;
    std::array<NodeId, 3> from;
    NodeId to;
  };

  NodeId arrays_;
  std::vector<std::pair<NodeId, Node>> literals_;
  std::vector<Call> calls_;
};

/// The weights, with each gate of each direction as whole panels. A packing may outlive its kernel.
struct GatePanels {
  int64_t gates;  ///< Of all directions.
  int64_t size;
  int64_t width;
  Transfer widen;

  int64_t of_a_gate() const { return ceil_div(size, width); }
  int64_t offset(int64_t panel) const { return panel * size * width * widen.to_bytes(); }
  int64_t bytes() const { return offset(gates * of_a_gate()); }

  void pack(const void* from, void* to) const {
    parallel_ranges(gates * of_a_gate(), ceil_div<int64_t>(2048, size), [&](int64_t begin, int64_t end) {
      std::memset(advance(to, offset(begin)), 0, offset(end - begin));
      for (int64_t panel = begin; panel < end; ++panel) {
        const int64_t unit = panel % of_a_gate() * width;
        const void* rows = advance(from, (panel / of_a_gate() * size + unit) * size * widen.from_bytes());
        widen(advance(to, offset(panel)), {1, width}, rows, {size, 1}, std::min(width, size - unit), size);
      }
    });
  }
};

class RecurrenceKernel final : public Kernel {
 public:
  RecurrenceKernel(const Group& group, DType type)
      : sizes_(group),
        op_(group.anchor()->as<Recurrence>()),
        program_(op_.cell->graph),
        kernel_(type == DType::f32 ? micro_kernels().f32 : micro_kernels().f64),
        widen_(group.anchor()->dtype, type),
        move_(type, type),
        narrow_(type, group.anchor()->dtype),
        panels_{sizes_.directions * sizes_.gates, sizes_.size, kernel_.width, widen_},
        pitch_(panels_.of_a_gate() * kernel_.width),
        workers_(static_cast<double>(sizes_.steps) * static_cast<double>(sizes_.step_multiplications()) *
                 static_cast<double>(ceil_div(register_rows, sizes_.batch))) {
    for (size_t i = 0; i < inputs_.size(); ++i) inputs_.at(i) = operand_input(group, i);
    const int64_t wanted =
        round_up(ceil_div(sizes_.batch, most_task_rows), ceil_div(workers_.size(), sizes_.directions));
    blocks_ = std::min(wanted, ceil_div(sizes_.batch, register_rows));
    const int64_t rows = ceil_div(sizes_.batch, blocks_);
    const int64_t tasks = blocks_ * sizes_.directions;
    shares_steps_ = std::min(workers_.size(), sizes_.step_multiplications() / tasks / least_shared_work) >= 2 * tasks;
    array_bytes_ = round_up(rows * pitch_ * move_.to_bytes(), 64) + 64;  // they fall on different cache sets
    workspace_bytes = workers_.reserve(program_.arrays() * array_bytes_);
    packed_offset_ = static_cast<int64_t>(workspace_bytes);
    if (group.has_packable_weights()) {
      packings.push_back({inputs_[1], cat("gates/", kernel_.width), static_cast<size_t>(panels_.bytes()),
                          [panels = panels_](auto from, void* to, StreamImpl&) { panels.pack(from[0], to); }});
    } else {
      workspace_bytes += panels_.bytes();
    }
  }

  void launch(const Launch& launch) const override {
    if (packings.empty()) panels_.pack(launch.inputs[inputs_[1]], advance(launch.workspace, packed_offset_));
    const auto work = [this, &launch](int64_t task, void* scratch) {
      run_rows(launch, task / blocks_, part_of(sizes_.batch, blocks_, task % blocks_), scratch);
    };
    if (!shares_steps_) return workers_.run(launch, blocks_ * sizes_.directions, work);
    for (int64_t task = 0; task < blocks_ * sizes_.directions; ++task) work(task, launch.workspace);
  }

 private:
  void* array(void* scratch, int64_t id, int64_t row = 0) const {
    return advance(scratch, id * array_bytes_ + row * pitch_ * move_.to_bytes());
  }

  void multiply(const Launch& launch, int64_t direction, int64_t rows, void* scratch) const {
    const int64_t count = sizes_.gates * panels_.of_a_gate();
    const void* weights = packings.empty() ? advance(launch.workspace, packed_offset_) : launch.inputs[inputs_[1]];
    const auto work = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const void* panel = advance(weights, panels_.offset(direction * count + i));
        void* sums = advance(array(scratch, sizes_.gates + i / panels_.of_a_gate()),
                             i % panels_.of_a_gate() * kernel_.width * move_.to_bytes());
        kernel_.multiply({array(scratch, 2 * sizes_.gates),
                          pitch_,
                          panel,
                          sums,
                          pitch_,
                          rows,
                          sizes_.size,
                          {},
                          advance(panel, panels_.offset(1))});
      }
    };
    if (!shares_steps_) return work(0, count);
    parallel_ranges(count, least_shared_work / (rows * sizes_.size * kernel_.width), work);
  }

  void run_rows(const Launch& launch, int64_t direction, Range rows, void* scratch) const {
    const int64_t size = sizes_.size;
    const int64_t gates = sizes_.gates;
    const int64_t row_step = sizes_.directions * size;
    const auto corner = [&](int64_t place, int64_t row) {
      return (place * sizes_.batch + rows.begin + row) * row_step + direction * size;
    };
    const auto result = [&](int64_t place, int64_t row) {
      return advance(launch.outputs[0], corner(place, row) * narrow_.to_bytes());
    };
    const std::span lengths(static_cast<const int64_t*>(launch.inputs[inputs_[3]]) + rows.begin, rows.size());
    const int64_t steps = std::clamp<int64_t>(std::ranges::max(lengths), 0, sizes_.steps);

    std::memset(scratch, 0, program_.arrays() * array_bytes_);
    program_.start(scratch, array_bytes_, rows.size() * pitch_);
    for (int64_t i = 0; i < sizes_.states; ++i) {
      move_(array(scratch, 2 * gates + i), {pitch_, 1},
            advance(launch.inputs[inputs_[2]], corner(i, 0) * move_.to_bytes()), {row_step, 1}, rows.size(), size);
    }
    for (int64_t step = 0; step < sizes_.steps; ++step) {
      const int64_t time = step < steps && op_.backward != (direction == 1) ? steps - 1 - step : step;
      if (step < steps) {
        for (int64_t gate = 0; gate < gates; ++gate) {
          const int64_t first = corner(time, 0) * gates + gate * size;
          widen_(array(scratch, gate), {pitch_, 1}, advance(launch.inputs[inputs_[0]], first * widen_.from_bytes()),
                 {row_step * gates, 1}, rows.size(), size);
        }
        multiply(launch, direction, rows.size(), scratch);
        program_.run(scratch, array_bytes_, rows.size() * pitch_);
      }
      for (int64_t row = 0; row < rows.size(); ++row) {
        if (time >= lengths[row]) {
          std::memset(result(sizes_.states + time, row), 0, size * narrow_.to_bytes());
          continue;
        }
        for (int64_t i = 0; i < sizes_.states; ++i) {
          if (const NodeId next = op_.cell->graph.outputs[i]; next != 2 * gates + i)
            std::memcpy(array(scratch, 2 * gates + i, row), array(scratch, next, row), size * move_.to_bytes());
        }
        narrow_(result(sizes_.states + time, row), {0, 1}, array(scratch, 2 * gates, row), {0, 1}, 1, size);
      }
    }
    for (int64_t i = 0; i < sizes_.states; ++i)
      narrow_(result(i, 0), {row_step, 1}, array(scratch, 2 * gates + i), {pitch_, 1}, rows.size(), size);
  }

  RecurrenceSizes sizes_;
  Recurrence op_;
  CellProgram program_;
  PanelKernel kernel_;
  Transfer widen_;
  Transfer move_;
  Transfer narrow_;
  GatePanels panels_;
  int64_t pitch_;  ///< Of the rows of an array.
  Workers workers_;
  std::array<size_t, 4> inputs_{};
  int64_t blocks_ = 1;
  bool shares_steps_ = false;  ///< With few tasks and large weights, all threads work on each step.
  int64_t array_bytes_ = 0;
  int64_t packed_offset_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> make_recurrence(const Group& group) {
  return std::make_unique<RecurrenceKernel>(group, compute_type(group.anchor()->dtype));
}

}  // namespace rabbet::detail::cpu
