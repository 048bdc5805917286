// The fused epilogue of a GEMM or a convolution: elementwise work, generated as a lambda over its accumulators.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/codegen/writer.h"

namespace rabbet::detail::cuda {

/// The result is seen as a matrix. Its columns are a convolution's channels or a matmul's last axis, and its rows are
/// all the other axes, counted row-major.
class Epilogue {
 public:
  /// The work that leads to `result`. Nothing unless it is all elementwise, starts from one sum of GEMMs, and has no
  /// other reader. With `takes_residual`, the kernel fetches the residual itself and passes it in.
  static std::optional<Epilogue> of(const Group& group, NodeId result, bool takes_residual = false);
  /// The same for a GEMM's prologue, whose result is its A. That starts from one `source()` of its own shape and type,
  /// which takes the place of the accumulators, and all else that it reads is far smaller.
  static std::optional<Epilogue> before(const Group& group, NodeId gemm);

  /// The convolutions or matmuls that the kernel adds up. Only a merged group has more than one.
  std::vector<NodeId> gemms;
  /// A dense and aligned vector along the columns, which the kernel adds too; or no_node.
  NodeId bias = no_node;
  /// An aligned input with the result's shape, whose columns are dense and whose rows are evenly spaced; or no_node.
  /// It has the GEMMs' dtype, unless they widen.
  NodeId residual = no_node;
  NodeId result = no_node;
  /// 2 where the kernel takes two dense rows as one, of twice the width.
  int64_t rows_in_one = 1;

  NodeId source() const { return sum_; }
  size_t column_axis() const;
  int64_t columns() const { return rows_in_one * (*graph_)[result].shape[column_axis()]; }
  int64_t rows() const { return (*graph_)[result].size() / columns(); }
  /// The leading dimension of a tensor with the result's shape, if it has one and its columns are dense.
  std::optional<int64_t> row_stride(NodeId id) const;
  /// Whether the lambda reads memory. If so, it must be given only rows and columns that exist.
  bool has_loads() const { return !loads_.empty(); }

  DType sum_type() const { return compute_type((*graph_)[gemms[0]].dtype); }
  DType residual_type() const { return (*graph_)[residual != no_node ? residual : gemms[0]].dtype; }
  std::string bias_type() const { return type_of(*graph_, bias); }

  /// Declares its parameters, and a lambda over `vector_width` neighbouring columns, from a multiple of that:
  ///   Array<Result, N> name(Array<Sum, N> acc, Index row, Index column, Array<Residual, N> residual = {})
  /// The immediates must be defined already. Returns the name.
  std::string write(Writer& writer, int64_t vector_width) const;

 private:
  Epilogue(const Graph& graph, NodeId last) : result(last), graph_(&graph) {}

  bool gather_sum(NodeId id, const std::vector<bool>& is_free);
  /// Over the row axes, and then the columns.
  Strides strides_of(NodeId id) const;
  Shape row_shape() const;
  /// Writes what comes ahead of the loop, and gives the residual's value in it. A reader that only scales it may go
  /// too.
  std::map<NodeId, std::string> read_residual(Writer& writer) const;

  const Graph* graph_;
  NodeId sum_ = no_node;  ///< The node whose values the kernel supplies.
  std::vector<NodeId> nodes_;
  std::vector<NodeId> loads_;
};

}  // namespace rabbet::detail::cuda
