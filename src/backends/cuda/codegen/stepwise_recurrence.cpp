#include "backends/cuda/codegen/stepwise_recurrence.h"

#include "backends/cuda/codegen/recurrence_cell.h"
#include "graph/recurrence.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t cell_threads = 256;

/// [directions, batch, size] by the weights.
Group step_product(const Group& group) {
  const RecurrenceSizes sizes(group);
  const Node& weights = group.graph.operand(*group.anchor(), 1);
  const Shape hidden{sizes.directions, sizes.batch, sizes.size};
  const int64_t width = sizes.gates * sizes.size;
  Group product{.allow_tf32 = group.allow_tf32};
  Graph& graph = product.graph;
  const NodeId a = graph.append({Input{}, {}, weights.dtype, hidden, row_major_strides(hidden)});
  const NodeId b = graph.append({Input{},
                                 {},
                                 weights.dtype,
                                 {sizes.directions, sizes.size, width},
                                 {width * sizes.size, 1, sizes.size},
                                 weights.alignment});
  graph.outputs = {graph.add(MatMul{}, {a, b})};
  graph.nodes.back().strides = row_major_strides(graph.nodes.back().shape);
  return product;
}

class StepwiseKernel final : public Kernel {
 public:
  StepwiseKernel(Group group, DeviceImpl& device, const Provider& gemms)
      : steps_(RecurrenceSizes(group).steps), weights_(group.input_index(group.anchor()->operands[1])) {
    const Group product = step_product(group);
    const std::vector<std::string> candidates = gemms.candidates(product, device, Tune::off);
    if (candidates.empty()) fail("it has no GEMM for a step");
    gemm_ = gemms.build(product, device, candidates[0]);

    group.graph.append({.op = Input{.on_host = true}, .dtype = DType::i64});  // the step
    const RecurrenceSizes sizes(group);
    Writer writer(group);
    write_recurrence(writer, group);
    const size_t hidden_bytes = byte_count(product.input(0).spec());
    const std::string hidden = writer.workspace(hidden_bytes);
    const std::string sums = writer.workspace(byte_count(product.output(0).spec()));
    const std::string states = writer.workspace(byte_count(group.graph.operand(*group.anchor(), 2).spec()));
    const std::string step = writer.patched("i64", ParamPatch::host_value, group.graph.inputs.size() - 1);
    writer.line(instance("recurrence_step", sizes.gates, sizes.states, group.anchor()->dtype), "(p.recurrence, ", step,
                ", ", hidden, ", ", sums, ", ", states, ", cell);");
    cells_ = load(writer.finish({"codegen/device/recurrence_step.cuh"}, {.most_threads = cell_threads},
                                {{ceil_div(product.input(0).size(), cell_threads), 1, cell_threads}}),
                  device);
    sums_offset_ = round_up(hidden_bytes, Arena::alignment);
    workspace_bytes = cells_->workspace_bytes + gemm_->workspace_bytes;
  }

  void launch(const Launch& launch) const override {
    auto* const workspace = static_cast<std::byte*>(launch.workspace);
    const std::array<const void*, 2> factors{workspace, launch.inputs[weights_]};
    const std::array<void*, 1> sums{workspace + sums_offset_};
    int64_t step = -1;
    std::array<const void*, 5> inputs{};
    *std::ranges::copy(launch.inputs, inputs.begin()).out = &step;
    for (; step < steps_; ++step) {
      if (step >= 0) gemm_->launch({factors, sums, workspace + cells_->workspace_bytes, launch.stream});
      cells_->launch({inputs, launch.outputs, workspace, launch.stream});
    }
  }

 private:
  int64_t steps_;
  size_t weights_;
  size_t sums_offset_ = 0;  ///< In the workspace, which starts with the hidden state and ends with the GEMM's own.
  std::unique_ptr<Kernel> gemm_;
  std::unique_ptr<Kernel> cells_;
};

}  // namespace

std::unique_ptr<Kernel> build_stepwise(const Group& group, DeviceImpl& device, const Provider& gemms) {
  return std::make_unique<StepwiseKernel>(group, device, gemms);
}

}  // namespace rabbet::detail::cuda
