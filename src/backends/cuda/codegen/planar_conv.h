// What the convolutions that run without tensor cores share. See device/planar_conv.cuh.
#pragma once

#include <optional>
#include <string>

#include "backends/cuda/codegen/epilogue.h"

namespace rabbet::detail::cuda {

/// How a filter slides along one axis.
struct Slide {
  int64_t size;
  int64_t result_size;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;

  /// The inputs from the first that these neighbouring results read to the last.
  int64_t reach(int64_t results) const { return (results - 1) * stride + (taps - 1) * dilation + 1; }
  /// The part that a kernel is compiled for.
  std::string spelled() const { return cat('{', taps, ", ", stride, ", ", dilation, '}'); }
};

/// A convolution over images, and its epilogue. A batch of sequences is one image, with a row for each.
struct PlanarConv {
  static constexpr const char* requirement = "it takes a forward convolution in 1D or 2D, with one result";
  /// For a group that a convolution anchors. Nothing unless it meets the requirement.
  static std::optional<PlanarConv> of(const Group& group) {
    return of(group, group.graph.outputs[0], group.output(0).strides);
  }
  /// For a kernel that does more after the epilogue. The strides are the output's, over the convolution's axes.
  static std::optional<PlanarConv> of(const Group& group, NodeId last, const Strides& output_strides);

  const Node& input() const { return (*graph)[input_id]; }
  const Node& weight() const { return (*graph)[weight_id]; }
  int64_t channels() const { return input().shape[1]; }
  int64_t filters() const { return weight().shape[0]; }
  int64_t taps() const { return rows.taps * columns.taps; }

  /// Declares `p.kernel`, whose only member is a PlanarConvParams.
  void declare(Writer& writer, const std::string& type, const Shape& blocks, int64_t block_rows) const;
  /// Declares the immediates, and two lambdas over `vector_width` filters: one gives the bias, and the other is the
  /// epilogue. Returns them as a list of arguments.
  std::string write_lambdas(Writer& writer, int64_t vector_width) const;

  const Graph* graph;
  NodeId input_id;
  NodeId weight_id;
  /// Both over images, rows, columns and channels.
  OperandLayout input_layout;
  OperandLayout output_layout;
  Epilogue epilogue;
  int64_t images;
  Slide rows;
  Slide columns;
};

}  // namespace rabbet::detail::cuda
