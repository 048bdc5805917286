// A transposed convolution with a stride, as one plain convolution for each phase: the results that lie a whole number
// of strides apart all meet the same taps. As an implicit GEMM, most of its multiplications would be by zero.
#include <algorithm>
#include <utility>

#include "backends/cpu/gemm/kernels.h"
#include "backends/cpu/loops/loops.h"
#include "core/text.h"

namespace rabbet::detail::cpu {
namespace {

/// Restricts a group to one phase along one axis. `offsets` holds how far each node's first element has moved.
void take_phase(Graph& graph, Node& anchor, size_t axis, int64_t phase, std::vector<int64_t>& offsets) {
  Window& window = std::get<Conv>(anchor.op).window;
  const int64_t stride = std::exchange(window.stride[axis - 2], 1);
  const int64_t size = anchor.shape[axis];
  const int64_t count = ceil_div(size - phase, stride);
  const size_t from_end = anchor.shape.size() - axis;
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph[id];
    if (contains(anchor.operands, id) || node.shape.size() < from_end) continue;
    const size_t own_axis = node.shape.size() - from_end;
    if (node.shape[own_axis] != size) continue;
    node.shape[own_axis] = count;
    if (node.strides.empty()) continue;
    offsets[id] += phase * node.strides[own_axis];
    node.strides[own_axis] *= stride;
  }

  // Every stride-th tap, from the last to the first.
  Node& filter = graph[anchor.operands[1]];
  const int64_t reach = phase + window.before[axis - 2];
  const int64_t taps = ceil_div(filter.shape[axis] - reach % stride, stride);
  offsets[anchor.operands[1]] += (reach % stride + (taps - 1) * stride) * filter.strides[axis];
  filter.shape[axis] = taps;
  filter.strides[axis] *= -stride;
  window.before[axis - 2] = taps - 1 - reach / stride;
  window.after[axis - 2] = count + reach / stride - graph.operand(anchor, 0).shape[axis];
}

class PhaseKernel final : public Kernel {
 public:
  explicit PhaseKernel(const Group& group) : weight_input_(operand_input(group, 1)) {
    const Window& window = group.anchor()->as<Conv>().window;
    Shape phase(window.stride.size(), 0);
    do {
      add_phase(group, phase);
    } while (next_index(phase, window.stride));
    if (parts_.empty()) return;

    const auto pack = [parts = parts_](auto from, void* to, StreamImpl& stream) {
      for (const Part& part : parts)
        part.packing.pack(std::array{advance(from[0], part.from)}, advance(to, part.to), stream);
    };
    packings.push_back({weight_input_, cat("phases/", window.stride, window.before, parts_[0].packing.format),
                        static_cast<size_t>(packed_bytes_), pack});
  }

  void launch(const Launch& launch) const override {
    std::vector<const void*> inputs(launch.inputs.size());
    std::vector<void*> outputs(launch.outputs.size());
    for (const Phase& phase : phases_) {
      for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = advance(launch.inputs[i], phase.input_offsets[i]);
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = advance(launch.outputs[i], phase.output_offsets[i]);
      phase.kernel->launch({inputs, outputs, launch.workspace, launch.stream});
    }
  }

 private:
  /// Offsets are in bytes.
  struct Phase {
    std::unique_ptr<Kernel> kernel;
    std::vector<int64_t> input_offsets;
    std::vector<int64_t> output_offsets;
  };

  /// One phase's share of the packed weights.
  struct Part {
    Packing packing;
    int64_t from;
    int64_t to;
  };

  void add_phase(Group group, const Shape& index) {
    Graph& graph = group.graph;
    Node& anchor = *std::ranges::find_if(graph.nodes, &Node::is<Conv>);
    Node& filter = graph[anchor.operands[1]];
    std::get<Conv>(anchor.op).transposed = false;
    std::swap(filter.shape[0], filter.shape[1]);
    std::swap(filter.strides[0], filter.strides[1]);
    std::vector<int64_t> offsets(graph.nodes.size());
    for (size_t i = 0; i < index.size(); ++i) take_phase(graph, anchor, i + 2, index[i], offsets);

    Phase phase{make_blocked_product(group, false)};
    const auto in_bytes = [&](NodeId id) { return offsets[id] * static_cast<int64_t>(size_of(graph[id].dtype)); };
    std::ranges::transform(graph.inputs, std::back_inserter(phase.input_offsets), in_bytes);
    std::ranges::transform(graph.outputs, std::back_inserter(phase.output_offsets), in_bytes);
    for (const Packing& packing : phase.kernel->packings) {
      parts_.push_back({packing, std::exchange(phase.input_offsets[weight_input_], packed_bytes_), packed_bytes_});
      packed_bytes_ += static_cast<int64_t>(packing.bytes);
    }
    workspace_bytes = std::max(workspace_bytes, phase.kernel->workspace_bytes);
    phases_.push_back(std::move(phase));
  }

  size_t weight_input_;
  std::vector<Phase> phases_;
  std::vector<Part> parts_;
  int64_t packed_bytes_ = 0;
};

}  // namespace

bool suits_phases(const Group& group) {
  const Node& node = *group.anchor();
  if (!node.is<Conv>() || !node.as<Conv>().transposed || node.as<Conv>().groups > 1) return false;
  const Window& window = node.as<Conv>().window;
  for (size_t i = 0; i < window.stride.size(); ++i) {
    const int64_t shortest = std::min(node.shape[i + 2], group.graph.operand(node, 1).shape[i + 2]);
    if (window.dilation[i] > 1 || shortest < window.stride[i]) return false;
  }
  const std::vector<int> uses = group.graph.use_counts();
  return element_count(window.stride) > 1 && uses[node.operands[0]] == 1 && uses[node.operands[1]] == 1;
}

std::unique_ptr<Kernel> make_phases(const Group& group) { return std::make_unique<PhaseKernel>(group); }

}  // namespace rabbet::detail::cpu
