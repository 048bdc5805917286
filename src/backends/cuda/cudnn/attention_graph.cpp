#include "backends/cuda/cudnn/graphs.h"

#include <algorithm>

#include "backends/cuda/codegen/attention_operands.h"

namespace rabbet::detail::cuda {
namespace {

// By number, so that a build against headers that lack these names still uses a later library's attention.
constexpr auto sdpa_operation = static_cast<cudnnBackendDescriptorType_t>(41);
constexpr auto sdpa_q = static_cast<Descriptor::Attribute>(2800);
constexpr auto sdpa_k = static_cast<Descriptor::Attribute>(2801);
constexpr auto sdpa_v = static_cast<Descriptor::Attribute>(2802);
constexpr auto sdpa_output = static_cast<Descriptor::Attribute>(2803);
constexpr auto sdpa_scale = static_cast<Descriptor::Attribute>(2805);
#if CUDNN_VERSION >= 91400
static_assert(sdpa_operation == CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR &&
              sdpa_q == CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC && sdpa_k == CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC &&
              sdpa_v == CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC && sdpa_output == CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC &&
              sdpa_scale == CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC);
#endif

}  // namespace

Fit attention_fit(const Group& group) {
  const Node& node = *group.anchor();
  if (node.operands.size() > 3 || node.as<Attention>().zero_for_nan) return Fit::declined("it takes no mask");
  if (!suits_tensor_cores(group)) return Fit::declined();
  if (group.graph.inputs.size() != 3) return Fit::declined("a tensor may appear only once");
  const auto is_plain = [&](NodeId id) {
    const Node& operand = group.graph[id];
    return operand.shape.size() == 4 && operand.shape[0] == node.shape[0] && operand.shape[1] == node.shape[1] &&
           std::ranges::min(operand.strides) > 0;
  };
  if (!std::ranges::all_of(node.operands, is_plain))
    return Fit::declined("it needs one batch axis and one head axis, in full");
  if (std::ranges::any_of(group.graph.nodes, [](const Node& n) { return is_too_large(n.shape, n.strides); }))
    return Fit::declined("a tensor has too many elements");
  if (group.output(0).alignment < vector_bytes) return Fit::declined("its result needs 16-byte alignment");
  return {.is_poor_guess = true};
}

Descriptor attention_graph(const Group& group, cudnnHandle_t handle) {
  const Node& node = *group.anchor();
  const auto tensor = [&](const Node& value, size_t place) {
    return tensor_descriptor(value.dtype, value.shape, value.strides, place, vector_bytes).finalize();
  };
  const auto operand = [&](size_t i) {
    return tensor(group.graph.operand(node, i), group.input_index(node.operands[i]));
  };
  const Shape one(4, 1);
  const Descriptor attention = Descriptor(sdpa_operation)
                                   .set(sdpa_q, operand(0))
                                   .set(sdpa_k, operand(1))
                                   .set(sdpa_v, operand(2))
                                   .set(sdpa_output, tensor(group.output(0), 3))
                                   .set(sdpa_scale, tensor_descriptor(DType::f32, one, one, 4, vector_bytes)
                                                        .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, true)
                                                        .finalize())
                                   .finalize();
  return operation_graph({attention}, handle);
}

}  // namespace rabbet::detail::cuda
