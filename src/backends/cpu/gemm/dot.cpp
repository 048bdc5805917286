// A product with a vector, restated as a sum of elementwise products for the reduction kernel.
#include "backends/cpu/fused/kernels.h"
#include "backends/cpu/gemm/kernels.h"

namespace rabbet::detail::cpu {

bool suits_dot(const Group& group) {
  const Node& node = *group.anchor();
  if (!node.is<MatMul>() || (node.shape.back() > 1 && node.shape[node.shape.size() - 2] > 1)) return false;
  const size_t vector = node.shape.back() == 1 ? 1 : 0;
  const bool is_read_once =
      group.graph.operand(node, 1 - vector).size() / group.graph.operand(node, 0).shape.back() == node.size();
  return is_read_once && group.graph.use_counts()[node.operands[vector]] == 1;
}

std::unique_ptr<Kernel> make_dot(const Group& group) {
  const Node& matmul = *group.anchor();
  const NodeId anchor = group.anchor_id();
  const bool one_column = matmul.shape.back() == 1;
  const DType type = compute_type(matmul.dtype);

  // The products take the matmul's place, and their sum comes next.
  Group sums = group;
  Graph& graph = sums.graph;
  const auto make_room = [&](std::vector<NodeId>& ids) {
    for (NodeId& id : ids) id += static_cast<NodeId>(id >= anchor);
  };
  for (Node& node : graph.nodes) make_room(node.operands);
  make_room(graph.inputs);
  make_room(graph.outputs);

  // Transposed, the vector broadcasts along the matrix.
  Node& vector = graph[matmul.operands[one_column ? 1 : 0]];
  std::swap(vector.shape.back(), vector.shape[vector.shape.size() - 2]);
  std::swap(vector.strides.back(), vector.strides[vector.shape.size() - 2]);

  const size_t axis = matmul.shape.size() - (one_column ? 1 : 2);
  Node products{Elementwise{Fn::multiply, type}, matmul.operands, type, matmul.shape};
  products.shape[axis] = group.graph.operand(matmul, 0).shape.back();
  graph[anchor].op = Reduce{Reduction::sum, {static_cast<int64_t>(axis)}, matmul.dtype};
  graph[anchor].operands = {anchor};
  graph.nodes.insert(graph.nodes.begin() + anchor, std::move(products));

  std::unique_ptr<Kernel> kernel = make_reduction(sums);
  kernel->overwritable.clear();  // an operand with the result's shape may still be needed by other lanes
  return kernel;
}

}  // namespace rabbet::detail::cpu
