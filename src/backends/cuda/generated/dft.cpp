#include "backends/cuda/codegen/writer.h"
#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {

KernelSpec generate_dft(const Group& group) {
  constexpr int64_t threads = 128;
  const Node& node = *group.anchor();
  const Shape& shape = group.input(0).shape;
  Writer writer(group);
  const std::array arguments{writer.operand(node.operands[0], {}), writer.operand(group.anchor_id(), {0}) + ".data",
                             writer.integer(shape.end()[-2]), writer.integer(node.shape.end()[-2]),
                             writer.integer(node.size() / 2)};
  writer.line(instance("dft", shape.back(), node.as<Fft>().inverse ? 1 : -1), '(', join(arguments, ", "), ");");
  return writer.finish({"generated/device/dft.cuh"}, {threads}, {{ceil_div(node.size() / 2, threads), 1, threads}});
}

}  // namespace rabbet::detail::cuda
