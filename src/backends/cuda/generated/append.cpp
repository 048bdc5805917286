// Sets up the kernel of device/append.cuh.
#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {

KernelSpec generate_append(const Group& group) {
  const Node& node = *group.anchor();
  const Node& rows = group.graph.operand(node, 1);
  const Strides& to = group.output(0).strides;
  const int64_t axis = node.as<Append>().axis;
  Writer writer(group);
  const std::string append = writer.object(instance("Append", node.dtype, node.shape.size()), "append",
                                           {{"space", writer.space(rows.shape)},
                                            {"rows", writer.operand(node.operands[1], rows.strides)},
                                            {"cache", writer.operand(group.graph.outputs[0], to)},
                                            {"start", writer.operand(node.operands[2], {})},
                                            {"row_stride", writer.integer(to[axis])}});
  writer.line(append, "();");
  return writer.finish({"generated/device/append.cuh"}, {map_threads},
                       {{ceil_div(rows.size(), map_threads), 1, map_threads}});
}

}  // namespace rabbet::detail::cuda
