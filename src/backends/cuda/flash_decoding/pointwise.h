// Elementwise work, concats and views as functions that give one element. That covers any spelling of a rotary
// embedding, where a kernel needs only a few of its elements.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "backends/cuda/codegen/writer.h"

namespace rabbet::detail::cuda {

/// Whether a value is made of such nodes alone, and of few enough. An append stands for its one new row.
bool is_pointwise(const Graph& graph, NodeId value);

class PointwiseWriter {
 public:
  /// The immediates must be defined already.
  PointwiseWriter(Writer& writer, const Graph& graph) : writer_(writer), graph_(graph) {}

  /// Declares what a value needs.
  void declare(NodeId value);
  /// An expression for one element of a declared value, in its compute type. The coordinates may be of a shape that it
  /// broadcasts to.
  std::string element(NodeId value, std::vector<std::string> at) const;

 private:
  std::string formula(NodeId id, std::vector<std::string> at);

  Writer& writer_;
  const Graph& graph_;
  std::set<NodeId> declared_;
};

}  // namespace rabbet::detail::cuda
